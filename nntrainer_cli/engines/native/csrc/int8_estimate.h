/* Codes from a float32 estimate. The exact arithmetic, which is slower, runs only where that is in doubt. */
#pragma once

#include "int8_dot.h"

/* Most sums are far enough from a halfway point that a * a_factor + b * b_factor + offset, in float32, gives
 * the exact code. That fixed-point number is raised by the bound on its error, so it is uncertain only if its fraction is
 * below twice that bound: if it has none of `certain_bits`. */
enum { ESTIMATE_FRACTION_BITS = 17 };
typedef struct { float a_factor, b_factor, offset; int32_t certain_bits; } SumEstimate;

INLINE double compute_factor(int32_t multiplier, int32_t shift) { return ldexp(multiplier, shift - 31); }

/* The exact sum rounds three times, which moves it by less than 4 units of `sum->y`'s input from the linear formula.
 * Evaluating that in float32 moves it by less than 2^-22 of `magnitude`, which bounds every operand and partial result. */
INLINE SumEstimate prepare_sum_estimate(const Int8Sum *sum) {
    const double unit = ldexp(compute_factor(sum->y.multiplier, sum->y.shift), ESTIMATE_FRACTION_BITS);
    const double a = ldexp(unit * compute_factor(sum->a_multiplier, sum->a_shift), SUM_FRACTION_BITS);
    const double b_unit = sum->subtract ? -unit : unit;
    const double b = ldexp(b_unit * compute_factor(sum->b_multiplier, sum->b_shift), SUM_FRACTION_BITS);
    const double magnitude = 256 * (a + fabs(b)) + (1 << ESTIMATE_FRACTION_BITS);
    if (magnitude >= 1 << 30) return (SumEstimate){0}; /* every estimate is then uncertain */
    int32_t margin = 1;
    while (margin < 4 * unit + ldexp(magnitude, -22) + 2) margin *= 2;
    const double offset = (1 << (ESTIMATE_FRACTION_BITS - 1)) + margin - a * sum->a_zero_point - b * sum->b_zero_point;
    return (SumEstimate){a, b, offset, (1 << ESTIMATE_FRACTION_BITS) - 2 * margin};
}

/* The codes without their zero point. */
static __attribute__((noinline, unused)) void add_exactly(const Int8Sum *sum, const int8_t *a, const int8_t *b,
                                                          ivec steps[4]) {
    for (int j = 0; j < 4; j++, a += LANES, b += LANES) {
        steps[j] = add_steps(sum, load_codes(a, LANES) - sum->a_zero_point, load_codes(b, LANES) - sum->b_zero_point);
        steps[j] -= sum->y.zero_point;
    }
}

/* The sums of VECTOR_BYTES codes. `output` is a copy of `sum->y`, which no store of a code can alias. */
INLINE bvec add_code_vectors(const Int8Sum *sum, SumEstimate estimate, Requantization output, const int8_t *a,
                             const int8_t *b) {
    ivec steps[4], fractions = splat_int(INT32_MAX);
    UNROLL for (int j = 0; j < 4; j++) {
        const vec a_codes = to_float(load_codes(a + j * LANES, LANES));
        const vec b_codes = to_float(load_codes(b + j * LANES, LANES));
        const ivec fixed = to_int(a_codes * estimate.a_factor + (b_codes * estimate.b_factor + estimate.offset));
        fractions = min_ints(fractions, fixed & estimate.certain_bits);
        steps[j] = fixed >> ESTIMATE_FRACTION_BITS;
    }
    if (__builtin_expect(has_negative_lane(fractions - 1), false)) {
        ivec exact[4];
        add_exactly(sum, a, b, exact);
        UNROLL for (int j = 0; j < 4; j++) steps[j] = exact[j];
    }
    return pack_codes(steps, output.zero_point, output.low, output.high);
}
