/* The vector type of the instruction set being compiled, and the only place that knows one set from another.
 *
 * The arithmetic operators work on `vec`, also with a float on one side, and a * b + c is one fused instruction
 * where there is one. A comparison gives an `ivec` with all bits set in the lanes where it holds.
 */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "build.h"

/* An exported project is given the LANES and REGISTERS of its plan. Any other build that is given them only
 * measures scratch, to plan for another processor. */
#if defined(LANES)
#ifndef EXPORTED
#define ONLY_MEASURES
#endif
#elif defined(PORTABLE)
#define LANES 1
#define REGISTERS 16
#elif defined(__AVX512F__)
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__)
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__)
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifdef PORTABLE
#define __builtin_prefetch(address, ...) ((void)(address))
#endif

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
/* UNROLL goes before a loop with a small constant count, so that arrays of vectors live in registers. Flash has
 * room for that only in the innermost loop of a matmul, and for only one copy of a LONG_INLINE function. */
#define UNROLL_ALWAYS _Pragma("GCC unroll 32")
#ifdef PORTABLE
#define UNROLL
#define LONG_INLINE static __attribute__((noinline, unused))
#else
#define UNROLL UNROLL_ALWAYS
#define LONG_INLINE INLINE
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));

#if LANES == 16
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), \
    f(8, x), f(9, x), f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#elif LANES == 8
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#elif LANES == 4
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#else
#define EACH_LANE(f, x) f(0, x)
#endif
#define LANE_SAME(lane, x) (x)
#define LANE_PLUS(lane, x) ((lane) + (x))
#define LANE_XOR(lane, x) ((lane) ^ (x))

/* Lanes of a (0..LANES) and b (LANES..2 LANES) by constant indices. */
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

INLINE vec splat(float x) { return (vec){EACH_LANE(LANE_SAME, x)}; }
INLINE ivec lane_numbers(void) { return (ivec){EACH_LANE(LANE_PLUS, 0)}; }
/* True in the first `count` lanes. */
INLINE ivec first_lanes(long count) { return lane_numbers() < (int32_t)(count < LANES ? count : LANES); }
INLINE vec to_float(ivec x) { return __builtin_convertvector(x, vec); }
INLINE ivec to_int(vec x) { return __builtin_convertvector(x, ivec); }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec keep(ivec mask, vec x) { return (vec)(mask & (ivec)x); }

INLINE vec load(const float *p) { return *(const unaligned_vec *)p; }
INLINE void store(float *p, vec x) { *(unaligned_vec *)p = x; }

/* For a vector with several uses. GCC would else load it again for each, which is slow where it is unaligned. */
INLINE vec load_once(const float *p) {
    vec value = load(p);
#if defined(__x86_64__) && !defined(ONLY_MEASURES) && LANES > 1
    __asm__("" : "+v"(value));
#endif
    return value;
}

/* The first `count` lanes (all from LANES on, none up to 0); the others read as zero and touch no memory. */
#if defined(__AVX512F__)
INLINE __mmask16 part_mask(long count) { return count >= 16 ? 0xffff : count <= 0 ? 0 : (1u << count) - 1; }
INLINE vec load_part(const float *p, long count) { return _mm512_maskz_loadu_ps(part_mask(count), p); }
INLINE void store_part(float *p, vec x, long count) { _mm512_mask_storeu_ps(p, part_mask(count), x); }
#elif defined(__AVX2__)
INLINE vec load_part(const float *p, long count) {
    return count >= LANES ? load(p) : (vec)_mm256_maskload_ps(p, (__m256i)first_lanes(count));
}
INLINE void store_part(float *p, vec x, long count) {
    if (count >= LANES) store(p, x);
    else _mm256_maskstore_ps(p, (__m256i)first_lanes(count), x);
}
#elif LANES == 1
INLINE vec load_part(const float *p, long count) { return splat(count > 0 ? *p : 0); }
INLINE void store_part(float *p, vec x, long count) {
    if (count > 0) *p = x[0];
}
#else
INLINE vec load_part(const float *p, long count) {
    if (count >= LANES) return load(p);
    return (vec){count > 0 ? p[0] : 0, count > 1 ? p[1] : 0, count > 2 ? p[2] : 0, 0};
}
INLINE void store_part(float *p, vec x, long count) {
    if (count >= LANES) return store(p, x);
    if (count > 0) p[0] = x[0];
    if (count > 1) p[1] = x[1];
    if (count > 2) p[2] = x[2];
}
#endif

/* a > b ? a : b and a < b ? a : b, so a NaN in `b` comes through and one in `a` does not. */
#if defined(__AVX512F__)
INLINE vec vmax(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec vsqrt(vec x) { return _mm512_sqrt_ps(x); }
#elif defined(__AVX2__)
INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec vsqrt(vec x) { return _mm256_sqrt_ps(x); }
#elif defined(__SSE2__) && LANES == 4
INLINE vec vmax(vec a, vec b) { return _mm_max_ps(a, b); }
INLINE vec vmin(vec a, vec b) { return _mm_min_ps(a, b); }
INLINE vec vsqrt(vec x) { return _mm_sqrt_ps(x); }
#elif LANES == 1
INLINE vec vmax(vec a, vec b) { return splat(a[0] > b[0] ? a[0] : b[0]); }
INLINE vec vmin(vec a, vec b) { return splat(a[0] < b[0] ? a[0] : b[0]); }
INLINE vec vsqrt(vec x) { return splat(sqrtf(x[0])); }
#else
INLINE vec vmax(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec vmin(vec a, vec b) { return choose(a < b, a, b); }
#if defined(__aarch64__) && LANES == 4
INLINE vec vsqrt(vec x) { return vsqrtq_f32(x); }
#else
#define LANE_ROOT(lane, x) sqrtf(x[lane])
INLINE vec vsqrt(vec x) { return (vec){EACH_LANE(LANE_ROOT, x)}; }
#endif
#endif

/* sum + a * b, for two pieces of code that must round alike. The compiler does not always fuse the plain formula. */
#if defined(__AVX512F__)
INLINE vec plus_product(vec sum, vec a, vec b) { return _mm512_fmadd_ps(a, b, sum); }
#elif defined(__AVX2__)
INLINE vec plus_product(vec sum, vec a, vec b) { return _mm256_fmadd_ps(a, b, sum); }
#elif defined(__aarch64__) && LANES == 4
INLINE vec plus_product(vec sum, vec a, vec b) { return vfmaq_f32(sum, a, b); }
#else
INLINE vec plus_product(vec sum, vec a, vec b) { return sum + a * b; }
#endif

/* *sum += a * b. Unrolling a loop of these pays on x86, but only with the instruction spelled out: GCC would move
 * the sums from register to register. */
#if defined(__AVX2__) && LANES >= 8 && !defined(ONLY_MEASURES)
#define UNROLL_SUMS 1
INLINE void add_product(vec *sum, vec a, vec b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
}
#else
#define UNROLL_SUMS 0
INLINE void add_product(vec *sum, vec a, vec b) { *sum = plus_product(*sum, a, b); }
#endif

/* sums[i][j] = the sum of left * right over k up to `depth`. With a single lane it takes plain floats: GCC would keep such
 * vectors in memory. */
#define SUM_SCALAR_PRODUCTS(sums, rows, columns, depth, left, right)                        \
    do {                                                                                    \
        float own[8][4] = {0};                                                              \
        for (long k = 0; k < (depth); k++)                                                  \
            UNROLL_ALWAYS for (int i = 0; i < rows; i++)                                    \
                UNROLL_ALWAYS for (int j = 0; j < columns; j++) own[i][j] += left * right;  \
        UNROLL_ALWAYS for (int i = 0; i < rows; i++)                                        \
            UNROLL_ALWAYS for (int j = 0; j < columns; j++) sums[i][j] = splat(own[i][j]);  \
    } while (0)

INLINE vec vabs(vec x) { return (vec)((ivec)x & INT32_MAX); }
INLINE vec with_sign_of(vec magnitude, vec x) { return (vec)((ivec)magnitude | ((ivec)x & INT32_MIN)); }
INLINE vec vrelu(vec x) { return vmax(splat(0), x); } /* keeps NaN */

#define SWAPPED(x, distance) SHUFFLE(x, x, EACH_LANE(LANE_XOR, (distance) % LANES))

#if LANES == 1
INLINE float sum_lanes(vec x) { return x[0]; }
INLINE float max_lanes(vec x) { return x[0]; }
#else
INLINE float sum_lanes(vec x) {
    if (LANES > 8) x += SWAPPED(x, 8);
    if (LANES > 4) x += SWAPPED(x, 4);
    x += SWAPPED(x, 2);
    return x[0] + x[1];
}

/* May pass over a NaN. */
INLINE float max_lanes(vec x) {
    if (LANES > 8) x = vmax(x, SWAPPED(x, 8));
    if (LANES > 4) x = vmax(x, SWAPPED(x, 4));
    x = vmax(x, SWAPPED(x, 2));
    return x[0] > x[1] ? x[0] : x[1];
}
#endif

#define LANE_ZIP(lane, from) ((from) + (lane) / 2 + (lane) % 2 * LANES)
#define LANE_UNZIP(lane, from) ((from) + 2 * (lane))
/* a0 b0 a1 b1 ... from the low or the high halves, and the inverse. */
INLINE vec zip_low(vec a, vec b) { return SHUFFLE(a, b, EACH_LANE(LANE_ZIP, 0)); }
INLINE vec zip_high(vec a, vec b) { return SHUFFLE(a, b, EACH_LANE(LANE_ZIP, (LANES + 1) / 2)); }
INLINE vec even_lanes(vec a, vec b) { return SHUFFLE(a, b, EACH_LANE(LANE_UNZIP, 0)); }
INLINE vec odd_lanes(vec a, vec b) { return SHUFFLE(a, b, EACH_LANE(LANE_UNZIP, 1)); }

/* Transposes a square of LANES rows in place. */
INLINE void transpose_square(vec rows[LANES]) {
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec mixed[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = zip_low(rows[i], rows[i + LANES / 2]);
            mixed[2 * i + 1] = zip_high(rows[i], rows[i + LANES / 2]);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

/* Splits x into n ln 2 + r with |r| <= ln 2 / 2. Returns e^r - 1 by its series and gives 2^(n-1), which unlike
 * 2^n is finite wherever e^x is. For x from -86.5 to 89. */
INLINE vec reduce_exponent(vec x, vec *half_power) {
    const float rounder = 0x1.8p23f + 126; /* adding it leaves n + 126 in the low bits */
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
    *half_power = (vec)((uvec)shifted << 23);
    vec series = ((((r * (1.0f / 5040) + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
    return series * (r * r) + r;
}

/* Exactly 0 below -86.5, so also for -inf; inf where float32 overflows; NaN stays NaN. */
LONG_INLINE vec vexp(vec x) {
    vec half_power, rest = reduce_exponent(vmin(splat(89), x), &half_power);
    return keep(~(x < -86.5f), (rest * 2 + 2) * half_power);
}

/* e^x - 1, accurate near 0. */
LONG_INLINE vec vexpm1(vec x) {
    vec half_power, rest = reduce_exponent(vmax(splat(-30), vmin(splat(89), x)), &half_power);
    return (rest * half_power + (half_power - 0.5f)) * 2;
}

LONG_INLINE vec vsigmoid(vec x) { return 1 / (1 + vexp(-x)); }

LONG_INLINE vec vtanh(vec x) {
    vec grown = vexpm1(vmin(splat(20), 2 * vabs(x)));
    return with_sign_of(grown / (grown + 2), x);
}

INLINE vec vsoftcap(vec x, float softcap) { return softcap * vtanh(x / softcap); }
/* From the result y of vsoftcap. */
INLINE vec vsoftcap_derivative(vec y, float softcap) { return 1 - (y / softcap) * (y / softcap); }

/* With x = 2^n m and m near 1, log x = n ln 2 + 2 atanh((m - 1) / (m + 1)). */
LONG_INLINE vec vlog(vec x) {
    ivec n = (ivec)((uvec)x - 0x3f3504f3) >> 23; /* the bits of sqrt(1/2) */
    vec m = (vec)((uvec)x - ((uvec)n << 23)), s = (m - 1) / (m + 1), z = s * s;
    vec series = (((z * (2.0f / 9) + 2.0f / 7) * z + 2.0f / 5) * z + 2.0f / 3) * z + 2;
    vec unusual = choose(x == 0, splat(-INFINITY), choose(x < 0, splat(NAN), x));
    return choose((x > 0) & (x < INFINITY), to_float(n) * 0.693147181f + series * s, unusual);
}
