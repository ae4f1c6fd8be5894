/* MaxPool2d of ops/pooling.py on (batch, channels, height, width), for windows with more cells than a byte counts. */
#include "conv.h"

/* `max_indices` has the cell that held each maximum, counted row by row from 1, or 0 for a window off the image. */
typedef struct {
    Geometry geometry;
    const float *source;
    float *result;
    uint32_t *max_indices;
    long tasks;
} WidePooling;

static void bind_wide_pooling(WidePooling *a, Binder *binder) {
    const Geometry *g = &a->geometry;
    bind_geometry(&a->geometry, binder);
    REQUIRE(g->filters == g->channels && g->dilation_y == 1 && g->dilation_x == 1);
    a->tasks = min(g->batch * g->channels, tasks_for(x_size(g)));
}

static void wide_pool_part(const void *arguments, long task, int worker) {
    const WidePooling *a = arguments;
    const Geometry *g = &a->geometry;
    const long positions = g->out_height * g->out_width;
    const Range part = share(y_size(g), 1, task, a->tasks);
    for (long at = part.begin; at < part.end; at++) {
        const long top = at % positions / g->out_width * g->stride_y - g->top;
        const long left = at % g->out_width * g->stride_x - g->left;
        const Range rows = inside(g->rows, top, 1, g->height), columns = inside(g->columns, left, 1, g->width);
        float best = 0;
        uint32_t max_index = 0;
        for (long row = rows.begin; row < rows.end; row++) {
            const float *line = a->source + (at / positions * g->height + top + row) * g->width;
            for (long column = columns.begin; column < columns.end; column++) {
                const float value = line[left + column];
                if (!max_index || value > best) best = value, max_index = row * g->columns + column + 1;
                else if (isnan(value)) best = value;
            }
        }
        a->result[at] = best, a->max_indices[at] = max_index;
    }
}

BIND(wide_pool, WidePooling) {
    const Geometry *g = &a->geometry;
    bind_wide_pooling(a, binder);
    IN(source, x_size(g)); OUT(result, y_size(g)); OUT(max_indices, y_size(g));
}
RUN(wide_pool, WidePooling) { parallel(a->tasks, wide_pool_part, a); }

/* Windows go from the last to the first, so that a pixel adds up its terms in the order of the NumPy body. */
static void wide_spread_part(const void *arguments, long task, int worker) {
    const WidePooling *a = arguments;
    const Geometry *g = &a->geometry;
    const long positions = g->out_height * g->out_width;
    const Range planes = share(g->batch * g->channels, 1, task, a->tasks);
    for (long plane = planes.begin; plane < planes.end; plane++) {
        float *dx = a->result + plane * g->height * g->width;
        fill_zeros(dx, g->height * g->width);
        for (long position = positions - 1; position >= 0; position--) {
            const long at = plane * positions + position, cell = (long)a->max_indices[at] - 1;
            if (cell < 0) continue;
            const long row = position / g->out_width * g->stride_y - g->top + cell / g->columns;
            const long column = position % g->out_width * g->stride_x - g->left + cell % g->columns;
            if (0 <= row && row < g->height && 0 <= column && column < g->width)
                dx[row * g->width + column] += a->source[at];
        }
    }
}

BIND(wide_pool_gradient, WidePooling) {
    const Geometry *g = &a->geometry;
    bind_wide_pooling(a, binder);
    IN(source, y_size(g)); IN(max_indices, y_size(g)); OUT(result, x_size(g));
}
RUN(wide_pool_gradient, WidePooling) { parallel(a->tasks, wide_spread_part, a); }
