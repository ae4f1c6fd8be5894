/* A process's rows within a shared batch, as in ops/batch_gather.py. */
#include "kernel.h"

typedef struct {
    long samples, batch_size, width;
    const float *x;
    const double *step;
    float *y;
} GatherBatch;

/* The index of the process's first value in the batch. It is clamped, so that its rows lie inside. */
static long get_first_index(const GatherBatch *a) {
    return max(0, min((long)a->step[STEP_FIRST_SAMPLE], a->batch_size - a->samples)) * a->width;
}

static void bind_sizes(GatherBatch *a, Binder *binder) {
    POSITIVE(samples); POSITIVE(batch_size); POSITIVE(width); REQUIRE(a->samples <= a->batch_size); IN(step, STEP_SIZE);
}

BIND(gather_batch, GatherBatch) { bind_sizes(a, binder); IN(x, a->samples * a->width); OUT(y, a->batch_size * a->width); }
RUN(gather_batch, GatherBatch) {
    memset(a->y, 0, a->batch_size * a->width * sizeof *a->y);
    memcpy(a->y + get_first_index(a), a->x, a->samples * a->width * sizeof *a->y);
}

BIND(gather_batch_gradient, GatherBatch) { bind_sizes(a, binder); IN(x, a->batch_size * a->width); OUT(y, a->samples * a->width); }
RUN(gather_batch_gradient, GatherBatch) { memcpy(a->y, a->x + get_first_index(a), a->samples * a->width * sizeof *a->y); }
