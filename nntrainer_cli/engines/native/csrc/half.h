/* Vectors of IEEE half-precision numbers. Rounding is to the nearest, ties to even, and infinite from 65520 on. */
#pragma once

#include "kernel.h"

typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));

#if defined(__AVX512F__)
INLINE vec cast_from_half(hvec h) { return _mm512_cvtph_ps((__m256i)h); }
INLINE hvec cast_to_half(vec x) { return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__AVX2__)
INLINE vec cast_from_half(hvec h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE hvec cast_to_half(vec x) { return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__) && LANES == 4
INLINE vec cast_from_half(hvec h) { return vcvt_f32_f16((float16x4_t)h); }
INLINE hvec cast_to_half(vec x) { return (hvec)vcvt_f16_f32(x); }
#else
enum { EXPONENT_SHIFT = (127 - 15) << 23 }; /* the difference of the two biases, in a float's exponent */

INLINE vec cast_from_half(hvec h) {
    uvec bits = __builtin_convertvector(h, uvec);
    ivec magnitude = (ivec)(bits & 0x7fff);
    ivec normal = (magnitude << 13) + EXPONENT_SHIFT + ((magnitude >= 0x7c00) & EXPONENT_SHIFT);
    return with_sign_of(choose(magnitude < 0x400, to_float(magnitude) * 0x1p-24f, (vec)normal), (vec)(bits << 16));
}

INLINE hvec cast_to_half(vec x) {
    vec size = vmin(splat(65536), vabs(x));
    uvec bits = (uvec)size, normal = (bits - EXPONENT_SHIFT + 0xfff + (bits >> 13 & 1)) >> 13;
    uvec small = (uvec)(size + 0.5f) - (uvec)splat(0.5f); /* the last bit of 0.5 is worth that of a subnormal half */
    vec finite = choose(size < 0x1p-14f, (vec)small, (vec)normal);
    uvec magnitude = (uvec)choose(size != size, (vec)((uvec){0} + 0x7e00), finite);
    return __builtin_convertvector(magnitude | ((uvec)x >> 16 & 0x8000), hvec);
}
#endif

/* As load_part and store_part, for a count of at least 1. */
INLINE vec load_halves(const void *p, long count) {
    hvec h = {0};
    if (count >= LANES) memcpy(&h, p, sizeof h);
    else memcpy(&h, p, count * sizeof(half));
    return cast_from_half(h);
}

INLINE void store_halves(half *p, hvec h, long count) {
    if (count >= LANES) memcpy(p, &h, sizeof h);
    else memcpy(p, &h, count * sizeof(half));
}
