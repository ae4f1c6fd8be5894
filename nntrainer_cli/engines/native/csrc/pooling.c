/* Pooling of (batch, height, width, channels) images, with vectors along the channels. A `planar` image, which is
 * (batch, channels, height, width), can only be halved with 2 x 2 windows; vectors then run along its rows. */
#include "conv.h"

typedef uint8_t byte_lanes __attribute__((vector_size(LANES), aligned(1), may_alias));

/* `max_indices` has, for each output, the cell of the window that held the maximum, counted row by row from 1, or 0 if
 * no derivative is to pass. Its last axis is padded to a multiple of 16. */
typedef struct {
    Geometry geometry;
    bool average, relu, planar;
    const float *source;
    float *result;
    uint8_t *max_indices;
    long max_index_stride, max_index_count, tasks;
} Pooling;

/* The cells of one window that lie on the image, and where its first cell is or would be. */
typedef struct {
    Range rows, columns;
    long at;
} Window;

INLINE Window window_at(const Geometry *g, long sample, long i, long j) {
    long top = i * g->stride_y - g->top, left = j * g->stride_x - g->left;
    return (Window){inside(g->rows, top, 1, g->height), inside(g->columns, left, 1, g->width),
                    ((sample * g->height + top) * g->width + left) * g->channels};
}

INLINE long cell_at(const Geometry *g, Window w, long row, long column) {
    return w.at + (row * g->width + column) * g->channels;
}

INLINE int32_t cell_number(const Geometry *g, long row, long column) { return row * g->columns + column + 1; }
INLINE float cell_count(Window w) { return max(1, length(w.rows) * length(w.columns)); }

#define EACH_CELL(w)                                        \
    for (long row = w.rows.begin; row < w.rows.end; row++) \
        for (long column = w.columns.begin; column < w.columns.end; column++)

/* Windows that tile the image, the common case, whose loops unroll. */
__attribute__((unused)) INLINE bool is_halving(const Geometry *g) {
    return g->rows == 2 && g->columns == 2 && g->stride_y == 2 && g->stride_x == 2 && !g->top && !g->left &&
           g->out_height == g->height / 2 && g->out_width == g->width / 2;
}

INLINE Window halving_window(const Geometry *g, long sample, long i, long j) {
    return (Window){{0, 2}, {0, 2}, ((sample * g->height + 2 * i) * g->width + 2 * j) * g->channels};
}

typedef struct { vec best; ivec max_index; } Argmax;

/* With relu the maximum has to beat 0. Without, the first cell wins unless it is beaten. */
INLINE Argmax start_argmax(bool from_zero, int32_t first_cell) {
    return (Argmax){splat(from_zero ? 0 : -INFINITY), (ivec){0} + (from_zero ? 0 : first_cell)};
}

INLINE void update_argmax(Argmax *argmax, vec value, int32_t cell) {
    ivec wins = (value > argmax->best) | (value != value);
    argmax->best = choose(wins, value, argmax->best);
    argmax->max_index = (ivec)choose(wins, (vec)((ivec){0} + cell), (vec)argmax->max_index);
}

INLINE void store_max_indices(uint8_t *to, ivec max_indices) {
    *(byte_lanes *)to = __builtin_convertvector(max_indices, byte_lanes);
}

INLINE ivec load_max_indices(const uint8_t *from) { return __builtin_convertvector(*(const byte_lanes *)from, ivec); }

INLINE void pool_average(const Pooling *a, Window w, long pixel) {
    const Geometry *g = &a->geometry;
    for (long c = 0; c < g->channels; c += LANES) {
        vec sum = splat(0);
        EACH_CELL(w) sum += load_part(a->source + cell_at(g, w, row, column) + c, g->channels - c);
        store_part(a->result + pixel * g->channels + c, sum / cell_count(w), g->channels - c);
    }
}

INLINE void pool_maximum(const Pooling *a, Window w, long pixel) {
    const Geometry *g = &a->geometry;
    bool from_zero = a->relu || !length(w.rows) || !length(w.columns);
    for (long c = 0; c < a->max_index_stride; c += LANES) {
        Argmax argmax = start_argmax(from_zero, cell_number(g, w.rows.begin, w.columns.begin));
        EACH_CELL(w) {
            vec value = load_part(a->source + cell_at(g, w, row, column) + c, g->channels - c);
            update_argmax(&argmax, value, cell_number(g, row, column));
        }
        store_part(a->result + pixel * g->channels + c, argmax.best, g->channels - c);
        store_max_indices(a->max_indices + pixel * a->max_index_stride + c, argmax.max_index);
    }
}

static void pool_task(const void *arguments, long task, int worker) {
    const Pooling a = *(const Pooling *)arguments;
    const Geometry *g = &a.geometry;
    const bool halving = IF_PORTABLE(false, is_halving(g));
    Range lines = share(g->batch * g->out_height, 1, task, a.tasks);
    for (long line = lines.begin; line < lines.end; line++) {
        long sample = line / g->out_height, i = line % g->out_height;
        for (long j = 0, pixel = line * g->out_width; j < g->out_width; j++, pixel++) {
            if (a.average) pool_average(&a, window_at(g, sample, i, j), pixel);
            else if (halving) pool_maximum(&a, halving_window(g, sample, i, j), pixel);
            else pool_maximum(&a, window_at(g, sample, i, j), pixel);
        }
    }
}

/* `line` counts the rows of all output planes. */
INLINE void halve_row(const Pooling *a, const float *x, long line) {
    const long width = a->geometry.width, out_width = a->geometry.out_width;
    for (long j = 0; j < a->max_index_stride; j += LANES) {
        long left = 2 * (out_width - j);
        Argmax argmax = start_argmax(a->relu, 1);
        vec sum = splat(0);
        UNROLL for (int row = 0; row < 2; row++) {
            const float *pairs = x + row * width + 2 * j;
            vec low = load_part(pairs, left), high = load_part(pairs + LANES, left - LANES);
            vec even = even_lanes(low, high), odd = odd_lanes(low, high);
            sum += even + odd;
            update_argmax(&argmax, even, 2 * row + 1), update_argmax(&argmax, odd, 2 * row + 2);
        }
        store_part(a->result + line * out_width + j, a->average ? sum / 4 : argmax.best, out_width - j);
        if (!a->average) store_max_indices(a->max_indices + line * a->max_index_stride + j, argmax.max_index);
    }
}

static void planar_pool_task(const void *arguments, long task, int worker) {
    const Pooling a = *(const Pooling *)arguments;
    const Geometry *g = &a.geometry;
    Range planes = share(g->batch * g->channels, 1, task, a.tasks);
    for (long plane = planes.begin; plane < planes.end; plane++)
        for (long i = 0; i < g->out_height; i++)
            halve_row(&a, a.source + (plane * g->height + 2 * i) * g->width, plane * g->out_height + i);
}

static void bind_pooling(Pooling *a, Binder *binder) {
    const Geometry *g = &a->geometry;
    bind_geometry(&a->geometry, binder);
    INT(planar);
    a->max_index_stride = round_up(a->planar ? g->out_width : g->channels, 16);
    a->max_index_count = a->max_index_stride * g->batch * g->out_height * (a->planar ? g->channels : g->out_width);
    REQUIRE(!a->planar || IF_PORTABLE(false, is_halving(g)));
    REQUIRE(g->filters == g->channels && g->dilation_y == 1 && g->dilation_x == 1);
}

BIND(pool, Pooling) {
    const Geometry *g = &a->geometry;
    bind_pooling(a, binder);
    INT(relu); IN(source, x_size(g)); OUT(result, y_size(g));
    OPTIONAL_OUT(max_indices, a->max_index_count);
    a->average = !a->max_indices;
    REQUIRE(a->average || g->rows * g->columns <= UINT8_MAX);
    a->tasks = min(g->batch * g->out_height, tasks_for(x_size(g)));
}
RUN(pool, Pooling) { parallel(a->tasks, IF_PORTABLE(false, a->planar) ? planar_pool_task : pool_task, a); }

INLINE void spread(const Pooling *a, Window w, long pixel, bool overlapping) {
    const Geometry *g = &a->geometry;
    for (long c = 0; c < g->channels; c += LANES) {
        long count = g->channels - c;
        vec derivative = load_part(a->source + pixel * g->channels + c, count);
        ivec max_index = {0};
        if (a->average) derivative /= cell_count(w);
        else max_index = load_max_indices(a->max_indices + pixel * a->max_index_stride + c);
        EACH_CELL(w) {
            float *dx = a->result + cell_at(g, w, row, column) + c;
            vec value = a->average ? derivative : keep(max_index == cell_number(g, row, column), derivative);
            store_part(dx, overlapping ? value + load_part(dx, count) : value, count);
        }
    }
}

static void spread_task(const void *arguments, long task, int worker) {
    const Pooling a = *(const Pooling *)arguments;
    const Geometry *g = &a.geometry;
    long size = g->height * g->width * g->channels;
    bool halving = IF_PORTABLE(false, is_halving(g)), overlapping = g->rows > g->stride_y || g->columns > g->stride_x;
    bool covering = g->rows == g->stride_y && g->out_height * g->rows - g->top >= g->height &&
                    g->columns == g->stride_x && g->out_width * g->columns - g->left >= g->width;
    Range samples = share(g->batch, 1, task, a.tasks);
    for (long sample = samples.begin, pixel = sample * g->out_height * g->out_width; sample < samples.end; sample++) {
        if (!covering) fill_zeros(a.result + sample * size, size);
        for (long i = 0; i < g->out_height; i++) {
            for (long j = 0; j < g->out_width; j++, pixel++) {
                if (halving) spread(&a, halving_window(g, sample, i, j), pixel, false);
                else spread(&a, window_at(g, sample, i, j), pixel, overlapping);
            }
        }
    }
}

INLINE void double_row(const Pooling *a, float *dx, long line) {
    const long width = a->geometry.width, out_width = a->geometry.out_width;
    for (long j = 0; 2 * j < width; j += LANES) {
        vec derivative = load_part(a->source + line * out_width + j, out_width - j);
        ivec max_index = a->average || j >= out_width ? (ivec){0} : load_max_indices(a->max_indices + line * a->max_index_stride + j);
        UNROLL for (int row = 0; row < 2; row++) {
            vec even = a->average ? derivative / 4 : keep(max_index == 2 * row + 1, derivative);
            vec odd = a->average ? even : keep(max_index == 2 * row + 2, derivative);
            store_part(dx + row * width + 2 * j, zip_low(even, odd), width - 2 * j);
            store_part(dx + row * width + 2 * j + LANES, zip_high(even, odd), width - 2 * j - LANES);
        }
    }
}

static void planar_spread_task(const void *arguments, long task, int worker) {
    const Pooling a = *(const Pooling *)arguments;
    const Geometry *g = &a.geometry;
    Range planes = share(g->batch * g->channels, 1, task, a.tasks);
    for (long plane = planes.begin; plane < planes.end; plane++) {
        float *dx = a.result + plane * g->height * g->width;
        for (long i = 0; i < g->out_height; i++, dx += 2 * g->width) double_row(&a, dx, plane * g->out_height + i);
        fill_zeros(dx, g->height % 2 * g->width);
    }
}

BIND(pool_gradient, Pooling) {
    const Geometry *g = &a->geometry;
    bind_pooling(a, binder);
    IN(source, y_size(g)); OUT(result, x_size(g));
    OPTIONAL_IN(max_indices, a->max_index_count);
    a->average = !a->max_indices;
    REQUIRE(a->average || g->rows * g->columns <= UINT8_MAX);
    a->tasks = min(g->batch, tasks_for(x_size(g)));
}
RUN(pool_gradient, Pooling) { parallel(a->tasks, IF_PORTABLE(false, a->planar) ? planar_spread_task : spread_task, a); }
