/* Between floats and int8 codes, and the rounding that quantization-aware training simulates. */
#include "int8_lanes.h"
#if LANES > 1
#include "int8_estimate.h"
#endif

typedef struct {
    long count, tasks;
    float scale;
    int32_t zero_point;
    const float *values, *dy;
    const int8_t *codes;
    float *y;
    int8_t *y_codes;
} Conversion;

static void bind_conversion(Conversion *a, Binder *binder) {
    INT(count); REAL(scale); SIGNED(zero_point);
    a->tasks = tasks_for(a->count);
}

/* x / scale, with halves rounded away from zero, up to MAX_STEPS. NaN gives 0. */
INLINE ivec count_steps(vec x, float scale) {
    const vec ratio = keep(x == x, x) / scale;
    /* With 0.5 itself, the sum would round the largest number below 0.5 up to 1. */
    return to_int(with_sign_of(vmin(vabs(ratio), splat(MAX_STEPS)) + 0x1.fffffep-2f, ratio));
}

#if LANES > 1
INLINE void quantize_exactly(const Conversion *a, long begin, long end) {
    EACH_VECTOR(i, left, end - begin) {
        const ints codes = count_steps(load_part(a->values + begin + i, left), a->scale) + a->zero_point;
        store_codes(a->y_codes + begin + i, clamp_ints(codes, INT8_MIN, INT8_MAX), left);
    }
}

/* Within int8's range, a product with the reciprocal is less than MARGIN units from the quotient, so it decides the
 * code as a SumEstimate does. NaN, and on x86 an overflow, convert to a fraction of 0, which is in doubt. */
static void quantize_part(const void *arguments, long task, int worker) {
    enum { ONE = 1 << ESTIMATE_FRACTION_BITS, MARGIN = 16 };
    const Conversion a = *(const Conversion *)arguments;
    const Range part = share(a.count, 4 * LINE, task, a.tasks);
    const float reciprocal = 1 / a.scale;
    long i = part.begin;
    for (; i + VECTOR_BYTES <= part.end; i += VECTOR_BYTES) {
        ivec steps[4], fractions = splat_int(INT32_MAX);
        UNROLL for (int j = 0; j < 4; j++) {
            const vec ratio = load(a.values + i + j * LANES) * reciprocal;
            const ivec fixed = to_int(ratio * (float)ONE + (float)(ONE / 2 + MARGIN));
            fractions = min_ints(fractions, fixed & (ONE - 2 * MARGIN));
            steps[j] = fixed >> ESTIMATE_FRACTION_BITS;
        }
        if (__builtin_expect(has_negative_lane(fractions - 1), false)) quantize_exactly(&a, i, i + VECTOR_BYTES);
        else store_bytes(a.y_codes + i, pack_codes(steps, a.zero_point, INT8_MIN, INT8_MAX));
    }
    quantize_exactly(&a, i, part.end);
}
#else
static void quantize_part(const void *arguments, long task, int worker) {
    const Conversion *a = arguments;
    const Range part = share(a->count, 1, task, a->tasks);
    const float *x = a->values + part.begin, scale = a->scale;
    const int32_t zero_point = a->zero_point;
    int8_t *y = a->y_codes + part.begin;
    for (long i = 0; i < length(part); i++) y[i] = quantize_value(x[i], scale, zero_point);
}
#endif

BIND(quantize, Conversion) { bind_conversion(a, binder); IN(values, a->count); OUT(y_codes, a->count); }
RUN(quantize, Conversion) { parallel(a->tasks, quantize_part, a); }

static void dequantize_part(const void *arguments, long task, int worker) {
    const Conversion a = *(const Conversion *)arguments;
    const Range part = share(a.count, LINE, task, a.tasks);
    EACH_VECTOR(i, left, length(part)) {
        const ints steps = load_codes(a.codes + part.begin + i, left) - a.zero_point;
        store_part(a.y + part.begin + i, ints_to_floats(steps) * a.scale, left);
    }
}

BIND(dequantize, Conversion) { bind_conversion(a, binder); IN(codes, a->count); OUT(y, a->count); }
RUN(dequantize, Conversion) { parallel(a->tasks, dequantize_part, a); }

static void fake_quantize_part(const void *arguments, long task, int worker) {
    const Conversion a = *(const Conversion *)arguments;
    const Range part = share(a.count, LINE, task, a.tasks);
    const vec low = splat(INT8_MIN - a.zero_point), high = splat(INT8_MAX - a.zero_point);
    EACH_VECTOR(i, left, length(part)) {
        const vec x = load_part(a.values + part.begin + i, left), steps = to_float(count_steps(x, a.scale));
        const vec clamped = vmin(vmax(steps, low), high);
        const vec y = a.dy ? keep((steps == clamped) & (x == x), load_part(a.dy + part.begin + i, left))
                           : choose(x == x, clamped * a.scale, x);
        store_part(a.y + part.begin + i, y, left);
    }
}

/* With dy, y is the gradient: dy where the code of the value is in range. */
BIND(fake_quantize, Conversion) {
    bind_conversion(a, binder);
    IN(values, a->count); OPTIONAL_IN(dy, a->count); OUT(y, a->count);
}
RUN(fake_quantize, Conversion) { parallel(a->tasks, fake_quantize_part, a); }
