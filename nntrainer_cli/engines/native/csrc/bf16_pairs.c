/* Matmuls of bfloat16 pairs, by AVX-512's vdpbf16ps or Arm's bfdot. Only this file holds those instructions, so the
 * one build also runs on processors without them. */
#include "bf16.h"

/* multiply_accumulate adds to each lane of the sum the products of the two halves of that lane of a and b. */
#if defined(ONLY_MEASURES)
/* Such a build never multiplies. */
#elif defined(BF16_STAND_IN) /* vdpbf16ps in plain arithmetic, to test all the rest on a processor that lacks it */
#define HAS_INSTRUCTION true
#define TILE_FUNCTION static
NOINLINE void multiply_accumulate(vec *sum, vec a, vec b, const bool unrolled) {
    *sum += (vec)((uvec)a & 0xffff0000) * (vec)((uvec)b & 0xffff0000);
    *sum += (vec)((uvec)a << 16) * (vec)((uvec)b << 16);
}
#elif defined(__AVX512F__) && LANES == 16 && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define HAS_INSTRUCTION __builtin_cpu_supports("avx512bf16")
#define HAS_CONVERSION
#define TILE_FUNCTION static
INLINE void multiply_accumulate(vec *sum, vec a, vec b, const bool unrolled) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
}
#elif defined(__aarch64__) && defined(__linux__) && LANES == 4 && (__GNUC__ >= 11 || __clang_major__ >= 16)
#include <sys/auxv.h>
#define HAS_INSTRUCTION (getauxval(AT_HWCAP2) >> 14 & 1) /* HWCAP2_BF16, which older headers lack */
#define TILE_FUNCTION __attribute__((target("+bf16"))) static
/* GCC's intrinsic would ask for all of Armv8.2, and then refuse to inline into a build for a later processor. */
INLINE void multiply_accumulate(vec *sum, vec a, vec b, const bool unrolled) {
    __asm__("bfdot %0.4s, %1.8h, %2.8h" : "+w"(*sum) : "w"(a), "w"(b));
}
#endif

#ifdef HAS_INSTRUCTION

#include "gemm_tile_body.h"

/* pairs_in rounds the values of two vectors and pairs each with its neighbour. pairs_of pairs them lane by lane. */
#ifdef HAS_CONVERSION
INLINE vec pairs_in(vec low, vec high) {
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(low) : "v"(low), "v"(high));
    return low;
}
#define LANE_HALVES(lane, x) ((lane) | ((lane) + LANES) << 16)
INLINE vec pairs_of(vec first, vec second) {
    return (vec)_mm512_permutexvar_epi16((__m512i)(ivec){EACH_LANE(LANE_HALVES, 0)}, (__m512i)pairs_in(first, second));
}
#else
INLINE vec pairs_of(vec first, vec second) {
    return (vec)((uvec)round_to_bf16(first) >> 16 | (uvec)round_to_bf16(second));
}
INLINE vec pairs_in(vec low, vec high) { return pairs_of(even_lanes(low, high), odd_lanes(low, high)); }
#endif

static void pair_along(long lines, long depth, Matrix x, float *to, long stride) {
    for (long i = 0; i < lines; i++, to += stride) {
        const float *line = from(x, i, 0).data;
        long l = 0;
        for (; l + 2 * LANES <= depth; l += 2 * LANES) store(to + l / 2, pairs_in(load(line + l), load(line + l + LANES)));
        if (l == depth) continue;
        const vec last = pairs_in(load_part(line + l, depth - l), load_part(line + l + LANES, depth - l - LANES));
        store_part(to + l / 2, last, ceil_div(depth - l, 2));
    }
}

static void pair_across(long lines, long depth, Matrix x, float *to, long stride) {
    const long whole = lines / LANES * LANES, left = lines - whole;
    for (long l = 0; l + 1 < depth; l += 2, to += stride) {
        const float *first = from(x, 0, l).data, *second = first + x.column;
        for (long i = 0; i < whole; i += LANES) store(to + i, pairs_of(load(first + i), load(second + i)));
        if (left) store_part(to + whole, pairs_of(load_part(first + whole, left), load_part(second + whole, left)), left);
    }
    if (depth % 2)
        EACH_VECTOR(i, rest, lines) store_part(to + i, pairs_of(load_part(from(x, i, depth - 1).data, rest), splat(0)), rest);
}

const Form *pair_form(void) {
    static const Tiles tiles = {EACH_TILE(LIST_TILE)};
    static const Form form = {2, pair_along, pair_across, &tiles};
    return HAS_INSTRUCTION ? &form : NULL;
}

#else

const Form *pair_form(void) { return NULL; }

#endif
