/* Conversions between float32 and float16. */
#include "half.h"

typedef struct {
    long count;
    const float *x;
    half *halves;
    float *y;
    const double *factor;
    double *squares, *partials;
} Conversion;

static Range part_of(const Conversion *a, long task) { return share(a->count, 2 * LINE, task, tasks_for(a->count)); }

static void cast_to_half_part(const void *arguments, long task, int worker) {
    enum { STRETCH = 1024 }; /* values whose squares are added up in float32 */
    const Conversion *a = arguments;
    Range part = part_of(a, task);
    double total = 0;
    for (long start = part.begin; start < part.end; start += STRETCH) {
        vec sum = {0};
        EACH_VECTOR(i, left, min(STRETCH, part.end - start)) {
            hvec h = cast_to_half(load_part(a->x + start + i, left));
            store_halves(a->halves + start + i, h, left);
            if (a->squares) sum += cast_from_half(h) * cast_from_half(h);
        }
        total += sum_lanes(sum);
    }
    if (a->squares) a->partials[task] = total;
}

BIND(cast_to_half, Conversion) {
    POSITIVE(count); IN(x, a->count); OUT(halves, a->count); OPTIONAL_OUT(squares, 1);
    SCRATCH(partials, a->squares ? tasks_for(a->count) : 0);
}
RUN(cast_to_half, Conversion) {
    parallel(tasks_for(a->count), cast_to_half_part, a);
    if (!a->squares) return;
    *a->squares = 0;
    for (long task = 0; task < tasks_for(a->count); task++) *a->squares += a->partials[task];
}

static void cast_from_half_part(const void *arguments, long task, int worker) {
    const Conversion *a = arguments;
    Range part = part_of(a, task);
    float factor = a->factor ? *a->factor : 1;
    EACH_VECTOR(i, left, part.end - part.begin)
        store_part(a->y + part.begin + i, load_halves(a->halves + part.begin + i, left) * factor, left);
}

BIND(cast_from_half, Conversion) { POSITIVE(count); IN(halves, a->count); OPTIONAL_IN(factor, 1); OUT(y, a->count); }
RUN(cast_from_half, Conversion) { parallel(tasks_for(a->count), cast_from_half_part, a); }

static void round_part(const void *arguments, long task, int worker) {
    const Conversion *a = arguments;
    Range part = part_of(a, task);
    EACH_VECTOR(i, left, part.end - part.begin)
        store_part(a->y + part.begin + i, cast_from_half(cast_to_half(load_part(a->x + part.begin + i, left))), left);
}

BIND(round_to_half, Conversion) { POSITIVE(count); IN(x, a->count); OUT(y, a->count); }
RUN(round_to_half, Conversion) { parallel(tasks_for(a->count), round_part, a); }
