/* Int8 depthwise convolution without vectors, for a window of any size, stride and dilation.
 *
 * It reads x in place, through a table with the address of each tap's pixel. Windows inside the image share one
 * table, and add their offset. Each other window gets its own, where padding points to a pixel of zero points.
 */
#include "int8_scalar.h"

typedef struct { ScalarConvolution base; long tap_pair_count; } DepthwiseConvolution;

INLINE long count_taps(const DepthwiseConvolution *p) { return 2 * p->tap_pair_count + 1; }

/* Taps past the window have zero weights, and repeat the first. */
NOINLINE void fill_taps(const DepthwiseConvolution *p, const int8_t *x, const Cursor *cursor, const int8_t *padding,
                        const int8_t **taps) {
    const ScalarConvolution *a = &p->base;
    const long width = a->width, channels = a->channels, dilation = a->dilation_x;
    const long left = cursor->left, right = left + a->columns * dilation;
    const int8_t **tap = taps;
    x += cursor->sample_offset;
    for (long row = cursor->top, count = a->rows; count--; row += a->dilation_y) {
        const long limit = is_below(row, a->height) ? width : 0, start = row * width * channels;
        long column = left;
        do *tap++ = is_below(column, limit) ? x + (start + column * channels) : padding;
        while ((column += dilation) != right);
    }
    while (tap < taps + count_taps(p)) *tap++ = *taps;
}

/* One filter at a time: for those that fill no quad, and where several filters read one channel. */
NOINLINE uint32_t apply_filter(const DepthwiseConvolution *p, long index, const int8_t *const *taps, long offset) {
    const FilterQuad *filters = skip_filter_quads((const FilterQuad *)p->base.weights, index / 4, p->tap_pair_count);
    const long lane = index % 4;
    offset += index / (p->base.filters / p->base.channels);
    uint32_t sum = filters->bias[lane] + (*taps++)[offset] * filters->first_tap[lane];
    for (long pair = 0; pair < p->tap_pair_count; pair++, taps += 2)
        UNROLL_ALWAYS for (int tap = 0; tap < 2; tap++) sum += taps[tap][offset] * filters->tap_pairs[pair][lane][tap];
    return sum;
}

typedef struct { const int8_t **taps; long offset; } Window;

NOINLINE void convolve_tile(const DepthwiseConvolution *p, const Window *windows, long pixel_count, int8_t *codes) {
    const ScalarConvolution *a = &p->base;
    const FilterQuad *filters = (const FilterQuad *)a->weights;
    Sums sums[FILTER_BLOCK];
    for (long first = 0; first < a->filters; first += FILTER_BLOCK) {
        const long filter_count = min(a->filters - first, FILTER_BLOCK);
        const long quad_count = a->filters == a->channels ? filter_count >> 2 : 0;
        for (long pixel = 0; quad_count && pixel < pixel_count; pixel++)
            multiply_taps(filters, windows[pixel].taps, windows[pixel].offset + first, sums, pixel, quad_count,
                          p->tap_pair_count);
        for (long i = 4 * quad_count; i < filter_count; i++)
            for (long pixel = 0; pixel < pixel_count; pixel++)
                sums[i].pixels[pixel] = apply_filter(p, first + i, windows[pixel].taps, windows[pixel].offset);
        requantize_sums(a, sums, codes, first, filter_count, pixel_count);
        filters = skip_filter_quads(filters, quad_count, p->tap_pair_count);
    }
}

static void convolve_depthwise_part(const void *arguments, long task_index, int worker) {
    const DepthwiseConvolution *p = arguments;
    const ScalarConvolution *a = &p->base;
    ScalarTask task;
    start_scalar_task(a, task_index, worker, &task);
    const int8_t **inner_taps = (const int8_t **)task.scratch;
    int8_t *padding = (int8_t *)(inner_taps + (1 + TILE_PIXELS) * count_taps(p));
    memset(padding, a->x_zero_point, a->channels);
    fill_taps(p, task.x, &(Cursor){0}, padding, inner_taps);
    while (length(task.pixels)) {
        const long pixel_count = length(task.pixels) < TILE_PIXELS ? 1 : TILE_PIXELS;
        Window windows[TILE_PIXELS];
        for (long pixel = 0; pixel < pixel_count; pixel++, advance_cursor(a, &task.cursor)) {
            if (is_window_inside(a, &task.cursor)) {
                windows[pixel] = (Window){inner_taps, get_window_offset(a, &task.cursor)};
            } else {
                windows[pixel] = (Window){inner_taps + (1 + pixel) * count_taps(p), 0};
                fill_taps(p, task.x, &task.cursor, padding, windows[pixel].taps);
            }
        }
        convolve_tile(p, windows, pixel_count, get_tile_codes(a, &task));
        finish_tile(a, &task, pixel_count);
    }
}

BIND(int8_scalar_depthwise, DepthwiseConvolution) {
    enum { MAX_POINTER_BYTES = 8 }; /* the scratch's size must not depend on the processor */
    const ScalarConvolution *base = &a->base;
    bind_scalar_convolution(&a->base, binder);
    if (binder->error[0]) return;
    REQUIRE(base->groups == base->channels && base->filters % base->channels == 0);
    a->tap_pair_count = max(1, base->rows * base->columns / 2);
    ARRAY(base.weights, "weights", ceil_div(base->filters, 4) * (6 + 4 * a->tap_pair_count), 0);
    bind_scalar_scratch(&a->base, binder, (1 + TILE_PIXELS) * count_taps(a) * MAX_POINTER_BYTES + base->channels);
}
RUN(int8_scalar_depthwise, DepthwiseConvolution) { parallel(a->base.task_count, convolve_depthwise_part, a); }
