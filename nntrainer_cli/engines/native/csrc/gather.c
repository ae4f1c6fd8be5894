/* Reading by index, as in ops/embedding.py. An index that is out of range or not an integer stops the step. */
#include "grid.h"
#include "indices.h"
#include "permute.h"

typedef struct {
    long count, limit;
    const float *x;
    int32_t *indices;
} ToIndices;

static void bind_indices(ToIndices *a, Binder *binder) {
    INT(count); POSITIVE(limit); IN(x, a->count); OUT(indices, a->count);
}

static void convert_indices(const ToIndices *a, bool truncate) {
    for (long i = 0; i < a->count; i++) {
        const int32_t index = a->x[i] > -1 && a->x[i] < 0x1p31f ? (int32_t)a->x[i] : -1;
        a->indices[i] = truncate || (float)index == a->x[i] ? index : -1;
    }
    accept_indices(a->indices, a->count, a->limit);
}

BIND(to_indices, ToIndices) { bind_indices(a, binder); }
RUN(to_indices, ToIndices) { convert_indices(a, false); }

BIND(truncate_to_indices, ToIndices) { bind_indices(a, binder); }
RUN(truncate_to_indices, ToIndices) { convert_indices(a, true); }

/* The grid is that of what is picked. The table is alike but for `axis`, where it has `limit` entries. */
typedef struct {
    Grid grid;
    long axis, limit, index_axes, index_count, table_count, entry_stride;
    const int32_t *indices;
    const float *x;
    float *y;
} Gather;

static void bind_gather(Gather *a, Binder *binder) {
    Grid *grid = &a->grid;
    bind_grid(grid, binder);
    INT(axis); POSITIVE(limit); INT(index_axes);
    REQUIRE(a->axis < AXES);
    long table_sizes[AXES];
    for (int axis = 0; axis < AXES; axis++) table_sizes[axis] = axis == a->axis ? a->limit : grid->sizes[axis];
    a->table_count = set_strides(table_sizes, (1 << AXES) - 1, grid->strides[0]);
    a->entry_stride = grid->strides[0][a->axis];
    grid->strides[0][a->axis] = 0;
    a->index_count = set_strides(grid->sizes, a->index_axes, grid->strides[1]);
    IN(indices, a->index_count);
}

static void gather_part(const void *arguments, long task, int worker) {
    const Gather *a = arguments;
    const long stride = last_stride(&a->grid, 0), index_stride = last_stride(&a->grid, 1);
    EACH_RUN(run, &a->grid, task) {
        const int32_t *indices = a->indices + run.offsets[1];
        const float *table = a->x + run.offsets[0];
        float *y = a->y + run.at;
        if (stride && !index_stride) copy_floats(y, table + *indices * a->entry_stride, run.length);
        else for (long i = 0; i < run.length; i++) y[i] = table[indices[i * index_stride] * a->entry_stride + i * stride];
    }
}

BIND(gather, Gather) { bind_gather(a, binder); IN(x, a->table_count); OUT(y, a->grid.count); }
RUN(gather, Gather) {
    if (accept_indices(a->indices, a->index_count, a->limit)) parallel(a->grid.tasks, gather_part, a);
}

/* Adds each element of x to its place in a zero table y. One thread does it all, so the order of sums is fixed. */
BIND(gather_gradient, Gather) {
    bind_gather(a, binder);
    IN(x, a->grid.count); OUT(y, a->table_count);
    a->grid.tasks = 1;
}
RUN(gather_gradient, Gather) {
    if (!accept_indices(a->indices, a->index_count, a->limit)) return;
    const long stride = last_stride(&a->grid, 0), index_stride = last_stride(&a->grid, 1);
    memset(a->y, 0, a->table_count * sizeof *a->y);
    EACH_RUN(run, &a->grid, 0) {
        const int32_t *indices = a->indices + run.offsets[1];
        float *table = a->y + run.offsets[0];
        for (long i = 0; i < run.length; i++)
            table[indices[i * index_stride] * a->entry_stride + i * stride] += a->x[run.at + i];
    }
}

/* Row i of dy is added to row indices[i] - first of a zero table y, if it has one. A task owns some rows, so the
 * order of sums is fixed. */
typedef struct {
    long m, first, height, width, tasks;
    const int32_t *indices;
    const float *dy;
    float *y;
} LookupGradient;

static void add_to_rows(const void *arguments, long task, int worker) {
    const LookupGradient *a = arguments;
    const long width = a->width;
    const Range part = share(a->height, 1, task, a->tasks);
    memset(a->y + part.begin * width, 0, (part.end - part.begin) * width * sizeof(float));
    for (long i = 0; i < a->m; i++) {
        const int64_t row = (int64_t)a->indices[i] - a->first;
        if (row < part.begin || row >= part.end) continue;
        const float *dy = a->dy + i * width;
        float *y = a->y + row * width;
        EACH_VECTOR(j, left, width) store_part(y + j, load_part(y + j, left) + load_part(dy + j, left), left);
    }
}

BIND(lookup_gradient, LookupGradient) {
    POSITIVE(m); INT(first); POSITIVE(height); POSITIVE(width);
    IN(indices, a->m); IN(dy, a->m * a->width); OUT(y, a->height * a->width);
    a->tasks = min(THREADS, tasks_for((a->m + a->height) * a->width));
}
RUN(lookup_gradient, LookupGradient) { parallel(a->tasks, add_to_rows, a); }
