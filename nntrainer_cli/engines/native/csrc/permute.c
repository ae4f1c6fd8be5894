/* Reordering of axes. */
#include "permute.h"

#include "grid.h"

/* For the few channels of an image, where a square would be mostly empty. */
NOINLINE void interleave(long rows, long columns, const float *restrict x, long x_stride, float *restrict y,
                         long y_stride) {
    if (rows == 3 && y_stride == 3) { /* with constants, the compiler uses vectors */
        for (long j = 0; j < columns; j++)
            UNROLL for (int i = 0; i < 3; i++) y[3 * j + i] = x[i * x_stride + j];
        return;
    }
    for (long i = 0; i < rows; i++)
        for (long j = 0; j < columns; j++) y[j * y_stride + i] = x[i * x_stride + j];
}

void transpose(long rows, long columns, const float *x, long x_stride, float *y, long y_stride) {
    if (rows <= 3 && rows < LANES / 2) return interleave(rows, columns, x, x_stride, y, y_stride);
    for (long i = 0; i < rows; i += LANES) {
        for (long j = 0; j < columns; j += LANES) {
            vec square[LANES];
            const float *from = x + i * x_stride + j;
            float *to = y + j * y_stride + i;
            if (i + LANES <= rows && j + LANES <= columns) {
                UNROLL for (int r = 0; r < LANES; r++) square[r] = load(from + r * x_stride);
                transpose_square(square);
                UNROLL for (int r = 0; r < LANES; r++) store(to + r * y_stride, square[r]);
                continue;
            }
            UNROLL for (int r = 0; r < LANES; r++)
                square[r] = i + r < rows ? load_part(from + r * x_stride, columns - j) : splat(0);
            transpose_square(square);
            UNROLL for (int r = 0; r < LANES; r++)
                if (j + r < columns) store_part(to + r * y_stride, square[r], rows - i);
        }
    }
}

/* x is (outer, first, middle, second, inner) and y is (outer, second, middle, first, inner). */
typedef struct {
    long outer, first, middle, second, inner, strips, tasks;
    const float *x;
    float *y;
} SwapAxes;

enum { STRIP = 64 }; /* of `first`, so that one matrix is also shared among threads */

static void swap_axes_part(const void *arguments, long task, int worker) {
    const SwapAxes *a = arguments;
    long x_stride = a->middle * a->second * a->inner, y_stride = a->middle * a->first * a->inner;
    Range part = share(a->outer * a->middle * a->strips, 1, task, a->tasks);
    for (long i = part.begin; i < part.end; i++) {
        long first = i % a->strips * STRIP, middle = i / a->strips % a->middle, outer = i / a->strips / a->middle;
        const float *x = a->x + (outer * a->first + first) * x_stride + middle * a->second * a->inner;
        float *y = a->y + outer * a->second * y_stride + (middle * a->first + first) * a->inner;
        long rows = min(STRIP, a->first - first);
        if (a->inner == 1) {
            transpose(rows, a->second, x, x_stride, y, y_stride);
            continue;
        }
        for (long column = 0; column < a->second; column++)
            for (long row = 0; row < rows; row++)
                copy_floats(y + column * y_stride + row * a->inner, x + row * x_stride + column * a->inner, a->inner);
    }
}

BIND(swap_axes, SwapAxes) {
    POSITIVE(outer); POSITIVE(first); POSITIVE(middle); POSITIVE(second); POSITIVE(inner);
    long count = a->outer * a->first * a->middle * a->second * a->inner;
    IN(x, count); OUT(y, count);
    a->strips = ceil_div(a->first, STRIP);
    a->tasks = tasks_for(count);
}
RUN(swap_axes, SwapAxes) { parallel(a->tasks, swap_axes_part, a); }

/* Any other order. A step along axis i of y is a step of `stride<i>` in x. */
typedef struct {
    Grid grid;
    long stride0, stride1, stride2, stride3;
    const float *x;
    float *y;
} Permute;

static void permute_part(const void *arguments, long task, int worker) {
    const Permute *a = arguments;
    EACH_RUN(run, &a->grid, task)
        for (long i = 0; i < run.length; i++) a->y[run.at + i] = a->x[run.offsets[0] + i * a->stride3];
}

BIND(permute, Permute) {
    bind_grid(&a->grid, binder);
    long *strides = a->grid.strides[0], last = 0;
    strides[0] = INT(stride0); strides[1] = INT(stride1); strides[2] = INT(stride2); strides[3] = INT(stride3);
    for (int axis = 0; axis < AXES; axis++) last += (a->grid.sizes[axis] - 1) * strides[axis];
    IN(x, last + 1); OUT(y, a->grid.count);
}
RUN(permute, Permute) { parallel(a->grid.tasks, permute_part, a); }
