/* A weight as quantization-aware training sees it: rounded to int8 codes, with a scale for each channel. */
#include <float.h>

#include "kernel.h"

#define MAX_WEIGHT_CODE 127
/* Adding and subtracting it rounds a small number to the nearest whole one, and a half to the even one. */
#define ROUNDING_SHIFT 0x1.8p23f

typedef struct {
    long outer, channels, inner, tasks;
    const float *w;
    float *y;
} Rounding;

INLINE vec get_scale(vec maximum) { return vmax(maximum / (float)MAX_WEIGHT_CODE, splat(FLT_MIN)); }

INLINE vec round_to_scale(vec x, vec scale) { return (x / scale + ROUNDING_SHIFT - ROUNDING_SHIFT) * scale; }

/* The channels are the last axis, so each lane has one. */
static void round_columns_part(const void *arguments, long task, int worker) {
    const Rounding a = *(const Rounding *)arguments;
    const Range part = share(a.channels, LINE, task, a.tasks);
    EACH_VECTOR(i, left, length(part)) {
        const long first = part.begin + i, end = a.outer * a.channels;
        vec maximum = splat(0);
        for (long at = first; at < end; at += a.channels) maximum = vmax(maximum, vabs(load_part(a.w + at, left)));
        const vec scale = get_scale(maximum);
        for (long at = first; at < end; at += a.channels)
            store_part(a.y + at, round_to_scale(load_part(a.w + at, left), scale), left);
    }
}

static void round_rows_part(const void *arguments, long task, int worker) {
    const Rounding a = *(const Rounding *)arguments;
    const Range part = share(a.channels, 1, task, a.tasks);
    const long stride = a.channels * a.inner, end = a.outer * stride;
    for (long channel = part.begin; channel < part.end; channel++) {
        vec maximum = splat(0);
        for (long at = channel * a.inner; at < end; at += stride) {
            EACH_VECTOR(i, left, a.inner) maximum = vmax(maximum, vabs(load_part(a.w + at + i, left)));
        }
        const vec scale = get_scale(splat(max_lanes(maximum)));
        for (long at = channel * a.inner; at < end; at += stride) {
            EACH_VECTOR(i, left, a.inner)
                store_part(a.y + at + i, round_to_scale(load_part(a.w + at + i, left), scale), left);
        }
    }
}

BIND(round_channels, Rounding) {
    INT(outer); INT(channels); INT(inner);
    const long count = a->outer * a->channels * a->inner;
    IN(w, count); OUT(y, count);
    a->tasks = tasks_for(count);
}
RUN(round_channels, Rounding) { parallel(a->tasks, a->inner == 1 ? round_columns_part : round_rows_part, a); }
