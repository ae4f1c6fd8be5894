/* Int8 codes in the int32 lanes of a vector, for the routines that work element by element.
 * With one lane they are plain integers, which compilers for microcontrollers handle better than vectors. */
#pragma once

#include "int8.h"

#if LANES == 1
typedef int32_t ints;
typedef uint32_t uints;
INLINE ints splat_int(int32_t x) { return x; }
INLINE ints load_codes(const int8_t *p, long count) { return *p; }
INLINE void store_codes(int8_t *p, ints x, long count) { *p = x; }
INLINE ints max_ints(ints a, ints b) { return a > b ? a : b; }
INLINE ints min_ints(ints a, ints b) { return a < b ? a : b; }
INLINE ints multiply_high_ints(ints x, int32_t multiplier) { return multiply_high(x, multiplier); }
INLINE ints divide_ints(ints x, int32_t divisor) { return x / divisor; }
INLINE vec ints_to_floats(ints x) { return splat(x); }
#else
typedef ivec ints;
typedef uvec uints;
INLINE ints splat_int(int32_t x) { return (ints){EACH_LANE(LANE_SAME, x)}; }
INLINE vec ints_to_floats(ints x) { return to_float(x); }

/* Truncates. No set divides integer vectors, and a float64 quotient is exact enough. */
INLINE ints divide_ints(ints x, int32_t divisor) {
    typedef double doubles __attribute__((vector_size(8 * LANES)));
    return __builtin_convertvector(__builtin_convertvector(x, doubles) / (double)divisor, ints);
}

/* load_codes and store_codes touch only the first `count` lanes, or all from LANES on. The multiplier of
 * multiply_high_ints is not negative. */
#if defined(__AVX512BW__) && !defined(ONLY_MEASURES)
INLINE ints load_codes(const int8_t *p, long count) {
    return (ints)_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(part_mask(count), p));
}
INLINE void store_codes(int8_t *p, ints x, long count) {
    _mm_mask_storeu_epi8(p, part_mask(count), _mm512_cvtepi32_epi8((__m512i)x));
}
INLINE ints max_ints(ints a, ints b) { return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE ints min_ints(ints a, ints b) { return (ints)_mm512_min_epi32((__m512i)a, (__m512i)b); }
INLINE ints multiply_high_ints(ints x, int32_t multiplier) {
    const __m512i factor = _mm512_set1_epi32(multiplier), rounding = _mm512_set1_epi64(1 << 30);
    const __m512i even = _mm512_mul_epi32((__m512i)x, factor) + rounding;
    const __m512i odd = _mm512_mul_epi32(_mm512_srli_epi64((__m512i)x, 32), factor) + rounding;
    return (ints)_mm512_mask_blend_epi32(0xaaaa, _mm512_srli_epi64(even, 31), _mm512_slli_epi64(odd, 1));
}
#else
#if defined(__AVX2__) && LANES == 8
INLINE ints load_all_codes(const int8_t *p) { return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)p)); }
INLINE void store_all_codes(int8_t *p, ints x) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((void *)p, _mm_packs_epi16(shorts, shorts));
}
INLINE ints max_ints(ints a, ints b) { return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE ints min_ints(ints a, ints b) { return (ints)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE ints multiply_high_ints(ints x, int32_t multiplier) {
    const __m256i factor = _mm256_set1_epi32(multiplier), rounding = _mm256_set1_epi64x(1 << 30);
    const __m256i even = _mm256_mul_epi32((__m256i)x, factor) + rounding;
    const __m256i odd = _mm256_mul_epi32(_mm256_srli_epi64((__m256i)x, 32), factor) + rounding;
    return (ints)_mm256_blend_epi32(_mm256_srli_epi64(even, 31), _mm256_slli_epi64(odd, 1), 0xaa);
}
#elif defined(__aarch64__) && LANES == 4
INLINE ints load_all_codes(const int8_t *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word)))));
}
INLINE void store_all_codes(int8_t *p, ints x) {
    const int16x4_t shorts = vmovn_s32(x);
    const int32_t word = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
    memcpy(p, &word, sizeof word);
}
INLINE ints max_ints(ints a, ints b) { return vmaxq_s32(a, b); }
INLINE ints min_ints(ints a, ints b) { return vminq_s32(a, b); }
INLINE ints multiply_high_ints(ints x, int32_t multiplier) { return vqrdmulhq_n_s32(x, multiplier); }
#else
#define LANE_ELEMENT(lane, p) (p)[lane]
INLINE ints load_all_codes(const int8_t *p) { return (ints){EACH_LANE(LANE_ELEMENT, p)}; }
INLINE void store_all_codes(int8_t *p, ints x) { UNROLL for (int lane = 0; lane < LANES; lane++) p[lane] = x[lane]; }
INLINE ints max_ints(ints a, ints b) { return b ^ ((a ^ b) & (a > b)); }
INLINE ints min_ints(ints a, ints b) { return b ^ ((a ^ b) & (a < b)); }
INLINE ints multiply_high_ints(ints x, int32_t multiplier) {
    UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] = multiply_high(x[lane], multiplier);
    return x;
}
#endif

INLINE ints load_codes(const int8_t *p, long count) {
    if (count >= LANES) return load_all_codes(p);
    int8_t part[LANES] = {0};
    UNROLL for (int lane = 0; lane < LANES - 1; lane++)
        if (lane < count) part[lane] = p[lane];
    return load_all_codes(part);
}
INLINE void store_codes(int8_t *p, ints x, long count) {
    if (count >= LANES) return store_all_codes(p, x);
    UNROLL for (int lane = 0; lane < LANES - 1; lane++)
        if (lane < count) p[lane] = x[lane];
}
#endif
#endif

INLINE ints clamp_ints(ints x, int32_t low, int32_t high) {
    return min_ints(max_ints(x, splat_int(low)), splat_int(high));
}

/* As shift_rounding, for magnitudes below 2^30. */
INLINE ints shift_rounding_ints(ints x, int32_t bit_count) {
    return bit_count ? (x + (x >> 31) + (1 << (bit_count - 1))) >> bit_count : x;
}

/* As requantize, for magnitudes below 2^30. */
INLINE ints requantize_ints(const Requantization *r, ints x) {
    const int32_t left = r->shift > 0 ? r->shift : 0;
    const ints product = multiply_high_ints((ints)((uints)x << left), r->multiplier);
    const ints steps = shift_rounding_ints(product, left - r->shift);
    return clamp_ints(steps, r->low - r->zero_point, r->high - r->zero_point) + r->zero_point;
}

/* The term with the larger scale has the factor 1/2, which needs no product. */
INLINE ints scale_terms(ints steps, int32_t multiplier, int32_t shift) {
    if (multiplier == 1 << 30 && shift == 0) return steps * (1 << (SUM_FRACTION_BITS - 1));
    return shift_rounding_ints(multiply_high_ints(steps * (1 << SUM_FRACTION_BITS), multiplier), -shift);
}

INLINE ints add_steps(const Int8Sum *sum, ints a, ints b) {
    a = scale_terms(a, sum->a_multiplier, sum->a_shift);
    b = scale_terms(b, sum->b_multiplier, sum->b_shift);
    return requantize_ints(&sum->y, sum->subtract ? a - b : a + b);
}
