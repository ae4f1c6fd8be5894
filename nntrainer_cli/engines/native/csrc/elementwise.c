/* Sums and scaling of whole tensors. */
#include "kernel.h"

/* y = scale * x + shift, or x + other. */
typedef struct {
    long count, tasks;
    float scale, shift;
    const float *x, *other;
    const double *step;
    float *y;
} Sweep;

static void sweep_part(const void *arguments, long task, int worker) {
    const Sweep *a = arguments;
    Range part = share(a->count, LINE, task, a->tasks);
    const float *x = a->x + part.begin, scale = a->scale, shift = a->shift;
    float *y = a->y + part.begin;
    if (a->other) {
        const float *other = a->other + part.begin;
        EACH_VECTOR(i, left, part.end - part.begin)
            store_part(y + i, load_part(x + i, left) + load_part(other + i, left), left);
    } else {
        EACH_VECTOR(i, left, part.end - part.begin) store_part(y + i, load_part(x + i, left) * scale + shift, left);
    }
}

static void bind_sweep(Sweep *a, Binder *binder) {
    INT(count); IN(x, a->count); OUT(y, a->count);
    a->tasks = tasks_for(a->count);
}

BIND(add, Sweep) { bind_sweep(a, binder); IN(other, a->count); }
RUN(add, Sweep) { parallel(a->tasks, sweep_part, a); }

BIND(affine, Sweep) { bind_sweep(a, binder); REAL(scale); REAL(shift); }
RUN(affine, Sweep) { parallel(a->tasks, sweep_part, a); }

/* y += x, or y = x in the first part of a batch. */
BIND(accumulate, Sweep) { bind_sweep(a, binder); IN(step, STEP_SIZE); }
RUN(accumulate, Sweep) {
    Sweep sweep = *a;
    sweep.scale = 1;
    sweep.other = a->step[STEP_FIRST_PART] ? NULL : a->y;
    parallel(a->tasks, sweep_part, &sweep);
}

/* y[columns] = the sum of the rows of x. Each task sums a band of rows in a slice of the columns. */
typedef struct {
    long rows, columns, bands, slices;
    const float *x;
    float *y, *partials;
} ColumnSum;

enum { ROWS_AT_ONCE = 8, SLICE = 1024 };

static void sum_rows(long rows, long columns, const float *x, long stride, float *y) {
    for (long row = 0; row < rows; row += ROWS_AT_ONCE, x += ROWS_AT_ONCE * stride) {
        EACH_VECTOR(j, left, columns) {
            vec sum = {0};
            UNROLL for (int i = 0; i < ROWS_AT_ONCE; i++)
                if (row + i < rows) sum += load_part(x + i * stride + j, left);
            store_part(y + j, row ? sum + load_part(y + j, left) : sum, left);
        }
    }
}

static void column_sum_part(const void *arguments, long task, int worker) {
    const ColumnSum *a = arguments;
    long band = task / a->slices, column = task % a->slices * SLICE;
    Range rows = share(a->rows, 1, band, a->bands);
    float *sums = a->bands > 1 ? a->partials + band * round_up(a->columns, LINE) : a->y;
    sum_rows(rows.end - rows.begin, min(SLICE, a->columns - column), a->x + rows.begin * a->columns + column,
             a->columns, sums + column);
}

BIND(column_sum, ColumnSum) {
    POSITIVE(rows); POSITIVE(columns); IN(x, a->rows * a->columns); OUT(y, a->columns);
    a->slices = ceil_div(a->columns, SLICE);
    a->bands = max(1, min(tasks_for(a->rows * a->columns / 2) / a->slices, min(16, a->rows / 32)));
    SCRATCH(partials, a->bands > 1 ? a->bands * round_up(a->columns, LINE) : 0);
}
RUN(column_sum, ColumnSum) {
    parallel(a->bands * a->slices, column_sum_part, a);
    if (a->bands > 1) sum_rows(a->bands, a->columns, a->partials, round_up(a->columns, LINE), a->y);
}
