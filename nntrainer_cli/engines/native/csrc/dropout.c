/* Dropout, which is also its own gradient. */
#include "random.h"

typedef struct {
    long count, sample_size, tasks;
    uint32_t stream;
    float rate, scale;
    const float *x;
    const double *step;
    float *y;
} Dropout;

static void dropout_part(const void *arguments, long task, int worker) {
    const Dropout *a = arguments;
    Range part = share(a->count, LINE, task, a->tasks);
    uint64_t key = noise_key(a->step, a->stream);
    uint64_t start = (uint64_t)a->step[STEP_FIRST_SAMPLE] * a->sample_size + part.begin;
    const float *x = a->x + part.begin;
    float *y = a->y + part.begin;
    vec rate = splat(a->rate), scale = splat(a->scale);
    EACH_VECTOR(i, left, part.end - part.begin)
        store_part(y + i, load_part(x + i, left) * keep(uniform(key, start + i) >= rate, scale), left);
}

BIND(dropout, Dropout) {
    INT(count); INT(sample_size); INT(stream); REAL(rate); REAL(scale);
    IN(x, a->count); IN(step, STEP_SIZE); OUT(y, a->count);
    a->tasks = tasks_for(a->count);
}
RUN(dropout, Dropout) { parallel(a->tasks, dropout_part, a); }
