/* The arithmetic that int8 routines share. It is TFLite Micro's, bit for bit, as in ops/int8_fixed_point.py. */
#pragma once

#include "kernel.h"

/* a * b / 2^31, with halves rounded up. */
INLINE int32_t multiply_high(int32_t a, int32_t b) { return ((int64_t)a * b + (1 << 30)) >> 31; }

/* x / 2^bit_count, with halves rounded away from zero, for a `bit_count` from 0 to 31. */
INLINE int32_t shift_rounding(int32_t x, int32_t bit_count) {
    const uint32_t magnitude = ((x < 0 ? -(uint32_t)x : (uint32_t)x) + (1u << bit_count >> 1)) >> bit_count;
    return x < 0 ? -magnitude : magnitude;
}

/* x * multiplier * 2^(shift - 31), rounded twice, for a multiplier that is not negative. The left shift may wrap. */
INLINE int32_t rescale(int32_t x, int32_t multiplier, int32_t shift) {
    const int32_t left = shift > 0 ? shift : 0;
    return shift_rounding(multiply_high((uint32_t)x << left, multiplier), left - shift);
}

INLINE int32_t clamp_code(int32_t x, int32_t low, int32_t high) { return x < low ? low : x > high ? high : x; }

/* A quad is four codes in a word. */
INLINE uint32_t splat_quad(int32_t code) { return (uint8_t)code * 0x01010101u; }

#if defined(__ARM_FEATURE_SIMD32) && defined(__ARM_FEATURE_UNALIGNED) && !defined(__aarch64__)
#define HAS_ARM_DSP
typedef uint32_t unaligned_word __attribute__((aligned(1), may_alias));

INLINE uint32_t max_quads(uint32_t a, uint32_t b) {
    uint32_t difference;
    __asm__("ssub8 %1, %0, %2\n sel %0, %0, %2" : "+r"(a), "=&r"(difference) : "r"(b) : "cc");
    return a;
}

INLINE uint32_t min_quads(uint32_t a, uint32_t b) {
    uint32_t difference;
    __asm__("ssub8 %1, %0, %2\n sel %0, %2, %0" : "+r"(a), "=&r"(difference) : "r"(b) : "cc");
    return a;
}
#endif

/* Any number of steps beyond this is out of int8's range, whatever the zero point. */
#define MAX_STEPS 512.0f

/* The code that is nearest to x / scale + zero_point, with halves away from the zero point, which NaN gives.
 * The number of half steps, truncated, decides the rounding. */
INLINE int8_t quantize_value(float x, float scale, int32_t zero_point) {
    float half_steps = x / (scale / 2);
#if defined(__ARM_FEATURE_SAT) && defined(__ARM_FP) && !defined(__aarch64__)
    int32_t code; /* the conversion saturates, and gives 0 for NaN */
    __asm__("vcvt.s32.f32 %1, %1\n vmov %0, %1\n ssat %0, #16, %0\n sub %0, %0, %0, lsr #31\n"
            "add %0, %0, %2\n ssat %0, #8, %0, asr #1"
            : "=&r"(code), "+t"(half_steps) : "r"(2 * zero_point + 1));
    return code;
#else
    if (!(fabsf(half_steps) < 2 * MAX_STEPS)) return half_steps > 0 ? INT8_MAX : half_steps < 0 ? INT8_MIN : zero_point;
    const int32_t truncated = half_steps;
    return clamp_code(((truncated + (truncated >= 0)) >> 1) + zero_point, INT8_MIN, INT8_MAX);
#endif
}

/* How an int32 becomes a code of a tensor with one scale. */
typedef struct { int32_t multiplier, shift, zero_point, low, high; } Requantization;

INLINE int8_t requantize(const Requantization *r, int32_t x) {
    const int32_t steps = rescale(x, r->multiplier, r->shift);
    return clamp_code(steps, r->low - r->zero_point, r->high - r->zero_point) + r->zero_point;
}

/* Takes the arguments y_multiplier, y_shift, y_zero_point, y_low and y_high. */
INLINE void bind_requantization(Requantization *a, Binder *binder) {
    INTEGER_FROM(multiplier, "y_multiplier", 0); INTEGER_FROM(shift, "y_shift", -31);
    INTEGER_FROM(zero_point, "y_zero_point", INT8_MIN);
    INTEGER_FROM(low, "y_low", INT8_MIN); INTEGER_FROM(high, "y_high", INT8_MIN);
}

/* The settings of Int8Add in ops/int8_arithmetic.py. Both terms get a common scale, with SUM_FRACTION_BITS. */
enum { SUM_FRACTION_BITS = 20 };
typedef struct {
    int32_t a_zero_point, a_multiplier, a_shift, b_zero_point, b_multiplier, b_shift;
    bool subtract;
    Requantization y;
} Int8Sum;

/* Takes the arguments that Int8Add.get_arguments gives. */
INLINE void bind_sum(Int8Sum *a, Binder *binder) {
    SIGNED(a_zero_point); INT(a_multiplier); SIGNED(a_shift);
    SIGNED(b_zero_point); INT(b_multiplier); SIGNED(b_shift);
    INT(subtract);
    bind_requantization(&a->y, binder);
}
