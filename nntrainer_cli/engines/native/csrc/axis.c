/* Work along one axis of a tensor seen as (outer, count, inner): sums, repeats, resampling and partial copies. */
#include "kernel.h"

enum { STRIP = 512 }; /* floats of a sum that stay in the first cache while the terms stream by */

INLINE void add_scaled(float *y, float factor, const float *x, long count) {
    EACH_VECTOR(i, left, count) store_part(y + i, load_part(y + i, left) + factor * load_part(x + i, left), left);
}

INLINE void copy(float *y, const float *x, long count) {
    if (count > 4 * LANES) memcpy(y, x, count * sizeof *y);
    else EACH_VECTOR(i, left, count) store_part(y + i, load_part(x + i, left), left);
}

/* y (outer, inner) is the sum of x (outer, count, inner) over the middle axis. */
typedef struct {
    long outer, count, inner;
    const float *x;
    float *y;
    long strips, tasks;
} SumAxis;

static void sum_axis_part(const void *arguments, long task, int worker) {
    const SumAxis *a = arguments;
    Range part = share(a->outer * a->strips, 1, task, a->tasks);
    for (long at = part.begin; at < part.end; at++) {
        if (a->inner == 1) {
            vec total = splat(0);
            EACH_VECTOR(i, left, a->count) total += load_part(a->x + at * a->count + i, left);
            a->y[at] = sum_lanes(total);
            continue;
        }
        long row = at / a->strips, start = at % a->strips * STRIP, length = min(STRIP, a->inner - start);
        const float *x = a->x + row * a->count * a->inner + start;
        float *y = a->y + row * a->inner + start;
        copy(y, x, length);
        for (long term = 1; term < a->count; term++) add_scaled(y, 1, x + term * a->inner, length);
    }
}

BIND(sum_axis, SumAxis) {
    POSITIVE(outer); POSITIVE(count); POSITIVE(inner);
    IN(x, a->outer * a->count * a->inner);
    OUT(y, a->outer * a->inner);
    a->strips = ceil_div(a->inner, STRIP);
    a->tasks = tasks_for(a->outer * a->count * a->inner);
}
RUN(sum_axis, SumAxis) { parallel(a->tasks, sum_axis_part, a); }

/* Between a small tensor, (outer, count, inner), and a large one, (outer, count, factor, inner). */
typedef struct {
    long outer, count, factor, inner;
    bool linear;
    const float *x;
    float *y;
    long tasks;
} Resample;

/* Each small pixel becomes `factor` large ones, its phases. This is how far one lies from the small pixel's centre.
 * The sign says which neighbour it is blended with, and the magnitude is that neighbour's weight. */
INLINE float phase_offset(const Resample *a, long phase) {
    return a->linear ? (float)(2 * phase + 1 - a->factor) / (float)(2 * a->factor) : 0;
}

INLINE bool inside(const Resample *a, long pixel) { return 0 <= pixel && pixel < a->count; }

static void upsample_part(const void *arguments, long task, int worker) {
    const Resample *a = arguments;
    const long inner = a->inner;
    Range part = share(a->outer * a->count, 1, task, a->tasks);
    for (long row = part.begin, pixel = row % a->count; row < part.end; row++) {
        const float *x = a->x + row * inner;
        float *y = a->y + row * a->factor * inner;
        if (inner == 1 && !a->linear) {
            EACH_VECTOR(i, left, a->factor) store_part(y + i, splat(*x), left);
            continue;
        }
        for (long phase = 0; phase < a->factor; phase++, y += inner) {
            float offset = phase_offset(a, phase);
            long side = offset < 0 ? -1 : 1;
            if (offset == 0 || !inside(a, pixel + side)) copy(y, x, inner);
            else EACH_VECTOR(i, left, inner) {
                vec own = load_part(x + i, left);
                store_part(y + i, own + fabsf(offset) * (load_part(x + side * inner + i, left) - own), left);
            }
        }
        if (++pixel == a->count) pixel = 0;
    }
}

static void upsample_gradient_part(const void *arguments, long task, int worker) {
    const Resample *a = arguments;
    const long inner = a->inner;
    Range part = share(a->outer * a->count, 1, task, a->tasks);
    for (long row = part.begin, pixel = row % a->count; row < part.end; row++) {
        EACH_VECTOR(i, left, inner) {
            const float *dy = a->x + row * a->factor * inner + i;
            vec total = splat(0);
            for (long phase = 0; phase < a->factor; phase++, dy += inner) {
                float offset = phase_offset(a, phase), blend = fabsf(offset);
                long side = offset < 0 ? -1 : 1;
                total += (inside(a, pixel + side) ? 1 - blend : 1) * load_part(dy, left);
                if (offset != 0 && inside(a, pixel - side)) total += blend * load_part(dy - side * a->factor * inner, left);
            }
            store_part(a->y + row * inner + i, total, left);
        }
        if (++pixel == a->count) pixel = 0;
    }
}

static void bind_resample(Resample *a, Binder *binder, bool from_large) {
    POSITIVE(outer); POSITIVE(count); POSITIVE(factor); POSITIVE(inner); INT(linear);
    long small = a->outer * a->count * a->inner, large = small * a->factor;
    IN(x, from_large ? large : small);
    OUT(y, from_large ? small : large);
    a->tasks = tasks_for(large);
}

BIND(upsample, Resample) { bind_resample(a, binder, false); }
RUN(upsample, Resample) { parallel(a->tasks, upsample_part, a); }

BIND(upsample_gradient, Resample) { bind_resample(a, binder, true); }
RUN(upsample_gradient, Resample) { parallel(a->tasks, upsample_gradient_part, a); }

/* In each row, `count` floats of x from `x_start` on go to y from `y_start` on. Without x they are zeros. */
typedef struct {
    long rows, count, x_width, x_start, y_width, y_start;
    const float *x;
    float *y;
    long tasks;
} CopyColumns;

static void copy_columns_part(const void *arguments, long task, int worker) {
    const CopyColumns *a = arguments;
    Range part = share(a->rows, 1, task, a->tasks);
    for (long row = part.begin; row < part.end; row++) {
        float *y = a->y + row * a->y_width + a->y_start;
        if (a->x) copy(y, a->x + row * a->x_width + a->x_start, a->count);
        else memset(y, 0, a->count * sizeof *y);
    }
}

BIND(copy_columns, CopyColumns) {
    POSITIVE(rows); INT(count); INT(x_width); INT(x_start); INT(y_width); INT(y_start);
    REQUIRE(a->x_start + a->count <= a->x_width && a->y_start + a->count <= a->y_width);
    OPTIONAL_IN(x, a->rows * a->x_width);
    OUT(y, a->rows * a->y_width);
    a->tasks = tasks_for(a->rows * a->count);
}
RUN(copy_columns, CopyColumns) { parallel(a->tasks, copy_columns_part, a); }

/* Each row of `inner` indices of x goes to y `factor` times. */
typedef struct {
    long outer, factor, inner;
    const int32_t *x;
    int32_t *y;
} RepeatIndices;

BIND(repeat_indices, RepeatIndices) {
    POSITIVE(outer); POSITIVE(factor); POSITIVE(inner);
    IN(x, a->outer * a->inner);
    OUT(y, a->outer * a->factor * a->inner);
}
RUN(repeat_indices, RepeatIndices) {
    for (long row = 0; row < a->outer * a->factor; row++)
        memcpy(a->y + row * a->inner, a->x + row / a->factor * a->inner, a->inner * sizeof *a->y);
}
