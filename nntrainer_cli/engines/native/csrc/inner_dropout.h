/* Dropout inside another kernel, on values that never exist as a whole tensor. */
#pragma once

#include "random.h"

typedef struct {
    uint32_t stream;
    long sample_size;
    float rate, scale;
    const double *step; /* NULL for no dropout */
} InnerDropout;

INLINE void bind_dropout(InnerDropout *a, Binder *binder) {
    OPTIONAL_IN(step, STEP_SIZE);
    if (!a->step) return;
    INT(stream); INT(sample_size); REAL(rate); REAL(scale);
}

/* In place, on what would be elements `start` to `start + count` of that tensor. */
INLINE void drop(const InnerDropout *d, long start, long count, float *x) {
    if (!d->step) return;
    uint64_t key = noise_key(d->step, d->stream);
    uint64_t position = (uint64_t)d->step[STEP_FIRST_SAMPLE] * d->sample_size + start;
    EACH_VECTOR(i, left, count)
        store_part(x + i, load_part(x + i, left) * keep(uniform(key, position + i) >= d->rate, splat(d->scale)), left);
}
