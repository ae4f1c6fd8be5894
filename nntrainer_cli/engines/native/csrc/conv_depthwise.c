/* Convolution with one filter for each channel. Vectors run along the channels. */
#include "conv_slide.h"

enum { BUNDLE = 4 }; /* vectors of channels that are summed side by side */

INLINE void require_depthwise(const Geometry *g, Binder *binder) {
    REQUIRE(g->groups == g->channels && g->filters == g->channels);
}

/* Runs a statement for all channels: `c` is the first of `vectors` vectors, of which the last has `count` lanes. */
#define EACH_BUNDLE(channels, statement)                                   \
    do {                                                                   \
        long c = 0;                                                        \
        for (; c + BUNDLE * LANES <= (channels); c += BUNDLE * LANES) {    \
            enum { vectors = BUNDLE, count = LANES };                      \
            statement;                                                     \
        }                                                                  \
        for (; c + 2 * LANES <= (channels); c += 2 * LANES) {              \
            enum { vectors = 2, count = LANES };                           \
            statement;                                                     \
        }                                                                  \
        for (; c < (channels); c += LANES) {                               \
            const long vectors = 1, count = (channels) - c;                \
            statement;                                                     \
        }                                                                  \
    } while (0)

/* Along one axis, a place of the source that goes into a result, and the cell of the filter that it meets there.
 * Both are offsets in floats. */
typedef struct { long source, w; } Tap;

/* One axis of the convolution. */
typedef struct { long cells, stride, dilation, padding, sources, source_step, w_step; } Axis;

/* Lists the taps of the result at `place`, and one more with a negative source. */
static void list_taps(const Axis *axis, bool transposed, long place, Tap *taps) {
    for (long cell = 0; cell < axis->cells; cell++) {
        const long shift = cell * axis->dilation - axis->padding;
        if (transposed && (place - shift) % axis->stride) continue;
        const long source = transposed ? (place - shift) / axis->stride : place * axis->stride + shift;
        if (source >= 0 && source < axis->sources) *taps++ = (Tap){source * axis->source_step, cell * axis->w_step};
    }
    taps->source = -1;
}

typedef struct {
    Convolution convolution;
    long height, width, tasks; /* of the result */
    Axis down, across;
    Tap *row_taps, *column_taps; /* for each row and each column of the result */
} Depthwise;

INLINE void convolve_bundle(const int vectors, long count, const Convolution *c, const float *image, const Tap *rows,
                            const Tap *columns, long channel, long at) {
    vec sums[BUNDLE] = {0};
    for (const Tap *row = rows; row->source >= 0; row++) {
        const float *line = image + row->source + channel, *w = c->w + row->w + channel;
        for (const Tap *tap = columns; tap->source >= 0; tap++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[v] += load_part(w + tap->w + v * LANES, count) * load_part(line + tap->source + v * LANES, count);
    }
    UNROLL for (int v = 0; v < vectors; v++, channel += LANES) {
        const vec scale = channel_values(c->epilogue.scale, channel, count, 1);
        put_result(&c->epilogue, sums[v] * scale + channel_values(c->epilogue.shift, channel, count, 0), at + channel, count);
    }
}

/* At a stride of 1, the input gradient is a convolution with the filter turned by half a circle. */
static bool slides(const Convolution *c) {
    const Geometry *g = &c->geometry;
    return can_slide(g) && (!c->transposed || (g->stride_y == 1 && g->stride_x == 1));
}

static void slide_task(const void *arguments, long task, int worker) {
    const Depthwise *a = arguments;
    const Convolution *c = &a->convolution;
    const Geometry *g = &c->geometry;
    const long channels = g->channels;
    Slide s = {c->source, c->w, c->epilogue, channels, channels, channels, channels, a->down.sources, a->across.sources,
               a->width, g->stride_y, g->stride_x, g->top, g->left};
    if (c->transposed) s.w += 8 * channels, s.w_cell = -channels, s.top = 2 - g->top, s.left = 2 - g->left;
    const Range lines = share(g->batch * a->height, 1, task, a->tasks);
    for (long line = lines.begin; line < lines.end; line++) {
        const long at = line * a->width * channels, y = line % a->height;
        s.epilogue.result = c->epilogue.result + at;
        if (s.epilogue.residual) s.epilogue.residual = c->epilogue.residual + at;
        if (s.epilogue.gate) s.epilogue.gate = c->epilogue.gate + at;
        slide_lines(&s, -line / a->height * s.height, (Range){y, y + 1});
    }
}

static void depthwise_task(const void *arguments, long task, int worker) {
    const Depthwise *a = arguments;
    const Convolution convolution = a->convolution;
    const long channels = convolution.geometry.channels;
    const Range lines = share(convolution.geometry.batch * a->height, 1, task, a->tasks);
    for (long line = lines.begin; line < lines.end; line++) {
        const float *image = convolution.source + line / a->height * a->down.sources * a->down.source_step;
        const Tap *rows = a->row_taps + line % a->height * (a->down.cells + 1), *columns = a->column_taps;
        for (long pixel = line * a->width; pixel < (line + 1) * a->width; pixel++, columns += a->across.cells + 1)
            EACH_BUNDLE(channels, convolve_bundle(vectors, count, &convolution, image, rows, columns, c, pixel * channels));
    }
}

BIND(depthwise_convolution, Depthwise) {
    const Geometry *g = &a->convolution.geometry;
    bind_convolution(&a->convolution, binder);
    require_depthwise(g, binder);
    const bool transposed = a->convolution.transposed;
    const long rows = transposed ? g->out_height : g->height, columns = transposed ? g->out_width : g->width;
    a->height = transposed ? g->height : g->out_height;
    a->width = transposed ? g->width : g->out_width;
    a->down = (Axis){g->rows, g->stride_y, g->dilation_y, g->top, rows, columns * g->channels, g->columns * g->channels};
    a->across = (Axis){g->columns, g->stride_x, g->dilation_x, g->left, columns, g->channels, g->channels};
    a->tasks = min(g->batch * a->height, tasks_for((int64_t)y_size(g) * g->rows));
    if (slides(&a->convolution)) return;
    /* In units that have the same size on every machine, since a plan may be made on another. */
    a->row_taps = bind_scratch(binder, a->height * (g->rows + 1), 2 * sizeof(int64_t));
    a->column_taps = bind_scratch(binder, a->width * (g->columns + 1), 2 * sizeof(int64_t));
}
RUN(depthwise_convolution, Depthwise) {
    if (slides(&a->convolution)) return parallel(a->tasks, slide_task, a);
    const bool transposed = a->convolution.transposed;
    for (long y = 0; y < a->height; y++) list_taps(&a->down, transposed, y, a->row_taps + y * (a->down.cells + 1));
    for (long x = 0; x < a->width; x++) list_taps(&a->across, transposed, x, a->column_taps + x * (a->across.cells + 1));
    parallel(a->tasks, depthwise_task, a);
}

/* dw += the sum over `pixels` values of j of x[j * step] * dy[j * channels]. */
INLINE void add_dots(const int vectors, long count, float *dw, const float *x, long step, const float *dy, long pixels,
                     long channels) {
    vec sums[BUNDLE] = {0};
    for (long j = 0; j < pixels; j++, x += step, dy += channels)
        UNROLL for (int v = 0; v < vectors; v++) sums[v] += load_part(x + v * LANES, count) * load_part(dy + v * LANES, count);
    UNROLL for (int v = 0; v < vectors; v++) store_part(dw + v * LANES, load_part(dw + v * LANES, count) + sums[v], count);
}

static void gradient_task(const void *arguments, long task, int worker) {
    const FilterGradient *a = arguments;
    const Geometry *g = &a->geometry;
    const long channels = g->channels;
    float *dw = partial_of(a, task);
    fill_zeros(dw, filter_size(g));
    Range lines = share(g->batch * g->out_height, 1, task, a->parts);
    for (long line = lines.begin; line < lines.end; line++) {
        long sample = line / g->out_height, top = line % g->out_height * g->stride_y - g->top;
        Range rows = inside(g->rows, top, g->dilation_y, g->height);
        for (long column = 0; column < g->columns; column++) {
            long left = column * g->dilation_x - g->left;
            Range real = inside(g->out_width, left, g->stride_x, g->width);
            for (long row = rows.begin; row < rows.end && length(real); row++) {
                long y = top + row * g->dilation_y, x = left + real.begin * g->stride_x;
                float *sums = dw + (row * g->columns + column) * channels;
                const float *image = a->x + ((sample * g->height + y) * g->width + x) * channels;
                const float *dy = a->dy + (line * g->out_width + real.begin) * channels;
                EACH_BUNDLE(channels, add_dots(vectors, count, sums + c, image + c, g->stride_x * channels, dy + c,
                                               length(real), channels));
            }
        }
    }
}

BIND(depthwise_filter_gradient, FilterGradient) {
    bind_filter_gradient(a, binder);
    require_depthwise(&a->geometry, binder);
    bind_partials(a, binder, min(a->geometry.batch * a->geometry.out_height, 4 * THREADS));
}
RUN(depthwise_filter_gradient, FilterGradient) {
    parallel(a->parts, gradient_task, a);
    add_partials(a);
}
