/* The primitives of the int8 panel routines: all that differs there between instruction sets.
 *
 * A lane of int32 sums products in quads, which are four neighbours along the K dimension. With `dot`, one instruction
 * does that (vpdpbusd or sdot). Without it a quad takes two steps, of a pair of 16-bit products each, which are widened
 * before they are added, so that no sum saturates. */
#pragma once

#include "int8_lanes.h"

typedef int8_t bvec __attribute__((vector_size(4 * LANES)));
enum { VECTOR_BYTES = 4 * LANES, QUAD = 4 };

/* vpdpbusd takes unsigned inputs, so the sets that may have it add this to every input. The packed bias makes up for it. */
enum { INPUT_OFFSET = LANES > 4 ? 128 : 0 };

#if defined(ONLY_MEASURES)
/* Such a build never multiplies. */
#elif defined(__AVX512BW__) && LANES == 16
#define X86(operation) _mm512_##operation
typedef __m512i X86Vector;
#elif defined(__AVX2__) && LANES == 8
#define X86(operation) _mm256_##operation
typedef __m256i X86Vector;
#elif defined(__aarch64__) && LANES == 4
#define NEON
#endif

INLINE bvec load_bytes(const void *p) {
    bvec x;
    memcpy(&x, p, sizeof x);
    return x;
}
INLINE void store_bytes(void *p, bvec x) { memcpy(p, &x, sizeof x); }
INLINE ivec load_ints(const int32_t *p) { return (ivec)load_bytes(p); }
INLINE void store_ints(int32_t *p, ivec x) { store_bytes(p, (bvec)x); }
INLINE bvec splat_byte(int8_t x) { return (bvec){0} + x; }
INLINE int32_t load_word(const void *p) {
    int32_t word;
    memcpy(&word, p, sizeof word);
    return word;
}

INLINE bool has_negative_lane(ivec x) {
#if defined(X86) && LANES == 16
    return _mm512_movepi32_mask((__m512i)x);
#elif defined(X86)
    return _mm256_movemask_ps((__m256)x);
#elif defined(NEON)
    return vminvq_s32(x) < 0;
#else
    for (int lane = 1; lane < LANES; lane++) x[0] |= x[lane];
    return x[0] < 0;
#endif
}

/* Copies from 1 to `max_count` bytes. That is a power of two, up to VECTOR_BYTES. */
INLINE void copy_few_bytes(int8_t *to, const int8_t *from, long count, const int max_count) {
#if defined(X86) && LANES == 16
    const uint64_t mask = ~0ull >> (64 - count);
    if (max_count == 64) _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from));
    else if (max_count == 32) _mm256_mask_storeu_epi8(to, mask, _mm256_maskz_loadu_epi8(mask, from));
    else _mm_mask_storeu_epi8(to, mask, _mm_maskz_loadu_epi8(mask, from));
#else
    UNROLL for (int size = VECTOR_BYTES / 2; size > 0; size /= 2) {
        if (size >= max_count || count < size) continue;
        memcpy(to, from, size); /* two moves, which may overlap */
        memcpy(to + count - size, from + count - size, size);
        return;
    }
#endif
}

/* Every set defines these:
 *
 *   get_step_count(dot)                       the steps that a quad takes
 *   get_input_bytes(dot)                   the size of a staged input
 *   stage_codes(to, from, dot)             converts VECTOR_BYTES codes to staged inputs, in order
 *   stage_quads(to, quads, dot)            converts a vector of quads, which already have INPUT_OFFSET
 *   broadcast_inputs(p, step, dot)         a step's part of the quad of staged inputs at p, for all lanes
 *   load_inputs(p, step, dot)              a step's part of what stage_quads wrote at p
 *   select_weights(quads, step, dot)       a step's part of a vector of packed weights
 *   accumulate(sums, inputs, weights, dot, is_broadcast)
 *   interleave_rows(rows, quads)           byte i of the four rows becomes quad i of the four vectors
 *   load_pieces(p, stride, count)          a vector from 2 or 4 equal pieces, `stride` bytes apart
 *   pack_codes(steps, zero_point, low, high)   four vectors plus the zero point, clamped, in order
 *
 * prepare_scaling makes a Scaling of the multipliers and shifts of a vector of channels. rescale_sums is then `rescale`
 * for a vector of sums that have SUM_OFFSET added. */
typedef enum {
    ANY_SCALING,
    FAST_SCALING,     /* prepare_scaling returned true */
    POSITIVE_SCALING, /* the same, and a result that is not positive may be any such number */
} ScalingMode;

#if defined(X86)

#if __GNUC__ >= 11 || __clang_major__ >= 13
#define HAS_DOT_PRODUCT
#endif

typedef uint64_t u64vec __attribute__((vector_size(VECTOR_BYTES)));
#define X86_BINARY(operation, a, b) X86(operation)((X86Vector)(a), (X86Vector)(b))

INLINE int get_step_count(bool dot) { return dot ? 1 : 2; }
INLINE int get_input_bytes(bool dot) { return dot ? 1 : 2; }

INLINE void stage_codes(int8_t *to, const int8_t *from, bool dot) {
    if (dot) return store_bytes(to, load_bytes(from) ^ INT8_MIN);
    UNROLL for (int part = 0; part < 2; part++) {
        const void *codes = from + part * VECTOR_BYTES / 2;
#if LANES == 16
        const X86Vector wide = _mm512_cvtepi8_epi16(_mm256_loadu_si256(codes));
#else
        const X86Vector wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(codes));
#endif
        store_bytes(to + part * VECTOR_BYTES, (bvec)X86(add_epi16)(wide, X86(set1_epi16)(INPUT_OFFSET)));
    }
}

/* The bytes 2 step and 2 step + 1 of each lane, as the low bytes of its two halves, or as the high ones. */
INLINE X86Vector select_pair(bvec quads, int step, bool high) {
    const ivec first = lane_numbers() % 4 * QUAD + 2 * step, indices = first | (first + 1) << 16;
    return X86_BINARY(shuffle_epi8, quads, high ? indices << 8 | 0x00800080 : indices | (int32_t)0x80008000);
}

INLINE void stage_quads(int8_t *to, bvec quads, bool dot) {
    if (dot) return store_bytes(to, quads);
    UNROLL for (int step = 0; step < 2; step++) store_bytes(to + step * VECTOR_BYTES, (bvec)select_pair(quads, step, false));
}

INLINE bvec broadcast_inputs(const int8_t *p, int step, bool dot) { return (bvec)splat_int(load_word(p + 4 * step)); }
INLINE bvec load_inputs(const int8_t *p, int step, bool dot) { return load_bytes(p + step * VECTOR_BYTES); }

INLINE bvec select_weights(bvec quads, int step, bool dot) {
    return dot ? quads : (bvec)X86(srai_epi16)(select_pair(quads, step, true), 8);
}

/* In assembly, so that the build needs no flag for VNNI, and the compiler keeps each sum in its register. */
INLINE void accumulate(ivec *sums, bvec inputs, bvec weights, bool dot, bool is_broadcast) {
    ivec products;
    if (!dot)
        __asm__ volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0"
                         : "+v"(*sums), "=&v"(products) : "v"(inputs), "v"(weights));
    else if (LANES == 16)
        __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(*sums) : "v"(inputs), "v"(weights));
    else
        __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(*sums) : "x"(inputs), "x"(weights));
}

/* Packing and unpacking instructions work within blocks of four lanes. These orders of lanes make up for that. */
#define LANE_BEFORE_UNPACK(lane, x) ((lane) % 4 * (LANES / 4) + (lane) / 4)
#define LANE_AFTER_PACK(lane, x) ((lane) % (LANES / 4) * 4 + (lane) / (LANES / 4))

INLINE void interleave_rows(const bvec rows[4], bvec quads[4]) {
    ivec ordered[4];
    UNROLL for (int i = 0; i < 4; i++) ordered[i] = SHUFFLE((ivec)rows[i], (ivec)rows[i], EACH_LANE(LANE_BEFORE_UNPACK, 0));
    UNROLL for (int part = 0; part < 2; part++) {
        X86Vector pairs[2];
        UNROLL for (int i = 0; i < 2; i++)
            pairs[i] = part ? X86_BINARY(unpackhi_epi8, ordered[2 * i], ordered[2 * i + 1])
                            : X86_BINARY(unpacklo_epi8, ordered[2 * i], ordered[2 * i + 1]);
        quads[2 * part] = (bvec)X86(unpacklo_epi16)(pairs[0], pairs[1]);
        quads[2 * part + 1] = (bvec)X86(unpackhi_epi16)(pairs[0], pairs[1]);
    }
}

INLINE __m256i load_two_blocks(const int8_t *p, long stride) {
    const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)p));
    return _mm256_inserti128_si256(low, _mm_loadu_si128((const void *)(p + stride)), 1);
}

INLINE bvec load_pieces(const int8_t *p, long stride, int count) {
#if LANES == 16
    const __m256i low = count == 2 ? _mm256_loadu_si256((const void *)p) : load_two_blocks(p, stride);
    p += count / 2 * stride;
    const __m256i high = count == 2 ? _mm256_loadu_si256((const void *)p) : load_two_blocks(p, stride);
    return (bvec)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
#else
    if (count == 2) return (bvec)load_two_blocks(p, stride);
    uint64_t pieces[4];
    UNROLL for (int i = 0; i < 4; i++) memcpy(&pieces[i], p + i * stride, 8);
    return (bvec)(u64vec){pieces[0], pieces[1], pieces[2], pieces[3]};
#endif
}

INLINE bvec pack_codes(const ivec steps[4], int32_t zero_point, int32_t low, int32_t high) {
    X86Vector shorts[2];
    UNROLL for (int i = 0; i < 2; i++)
        shorts[i] = X86(adds_epi16)(X86_BINARY(packs_epi32, steps[2 * i], steps[2 * i + 1]), X86(set1_epi16)(zero_point));
    const X86Vector codes = X86(packs_epi16)(shorts[0], shorts[1]);
    const ivec clamped = (ivec)X86(min_epi8)(X86(max_epi8)(codes, X86(set1_epi8)(low)), X86(set1_epi8)(high));
    return (bvec)SHUFFLE(clamped, clamped, EACH_LANE(LANE_AFTER_PACK, 0));
}

/* With u = x + 2^31, the high word of the unsigned u * 2 multiplier + 2^31 + (half - multiplier) * 2^32 is
 * multiply_high(x, multiplier) + half, where `half` rounds the right shift. So both roundings take one addition. */
enum { SUM_OFFSET = INT32_MIN };
typedef struct {
    u64vec even_multiplier, odd_multiplier, even_addend, odd_addend;
    ivec left, right;
} Scaling;

INLINE bool prepare_scaling(Scaling *scaling, ivec multiplier, ivec shift) {
    const uint64_t high_word = 0xffffffff00000000, rounding = 1u << 31;
    shift |= multiplier == 0; /* any shift gives 0 then */
    scaling->left = max_ints(shift, splat_int(0));
    scaling->right = scaling->left - shift;
    const uvec half = (uvec)splat_int(1) << (uvec)scaling->right >> 1;
    const u64vec doubled = (u64vec)((uvec)multiplier << 1), addend = (u64vec)(half - (uvec)multiplier);
    scaling->even_multiplier = doubled;
    scaling->odd_multiplier = doubled >> 32;
    scaling->even_addend = addend << 32 | rounding;
    scaling->odd_addend = (addend & high_word) | rounding;
    /* The sign is set where no right shift follows, or where adding `half` may overflow. */
    return !has_negative_lane(~shift | (ivec)(half + (uvec)multiplier));
}

INLINE ivec rescale_sums(const Scaling *scaling, const int32_t *sums, ScalingMode mode) {
    uvec x = (uvec)load_ints(sums), odd;
    if (mode == ANY_SCALING) {
        x = (x ^ 1u << 31) << (uvec)scaling->left ^ 1u << 31;
        odd = (uvec)((u64vec)x >> 32);
    } else {
        __asm__("vmovshdup %1, %0" : "=v"(odd) : "m"(*(const ivec *)sums)); /* from memory it takes no arithmetic unit */
    }
    const ivec even_products = (ivec)((u64vec)X86_BINARY(mul_epu32, x, scaling->even_multiplier) + scaling->even_addend);
    const ivec odd_products = (ivec)((u64vec)X86_BINARY(mul_epu32, odd, scaling->odd_multiplier) + scaling->odd_addend);
#if LANES == 16
    const ivec high = (ivec)_mm512_mask_shuffle_epi32((__m512i)odd_products, 0x5555, (__m512i)even_products, _MM_PERM_DDBB);
#else
    const __m256i even_high = _mm256_shuffle_epi32((__m256i)even_products, 0xf5);
    const ivec high = (ivec)_mm256_blend_epi32(even_high, (__m256i)odd_products, 0xaa);
#endif
    if (mode == POSITIVE_SCALING) return high >> scaling->right;
    if (mode == FAST_SCALING) return (high - (ivec)(~x >> 31)) >> scaling->right;
    const uvec half = (uvec)splat_int(1) << (uvec)scaling->right >> 1;
    const ivec product = (ivec)((uvec)high - half), sign = product >> 31;
    return ((ivec)(((uvec)((product ^ sign) - sign) + half) >> (uvec)scaling->right) ^ sign) - sign;
}

#else

enum { SUM_OFFSET = 0 };
typedef struct { ivec multiplier, left, negative_right; } Scaling;

INLINE bool prepare_scaling(Scaling *scaling, ivec multiplier, ivec shift) {
    *scaling = (Scaling){multiplier, max_ints(shift, splat_int(0)), min_ints(shift, splat_int(0))};
    return !has_negative_lane(-shift);
}

INLINE int get_input_bytes(bool dot) { return 1; }
INLINE void stage_codes(int8_t *to, const int8_t *from, bool dot) {
    store_bytes(to, load_bytes(from) ^ (int8_t)INPUT_OFFSET);
}

#if defined(NEON)

#if defined(__linux__)
#define HAS_DOT_PRODUCT
#endif

INLINE int get_step_count(bool dot) { return dot ? 1 : 2; }

/* Without `dot`, a step uses the low half of its operands, which has a pair for each lane. */
INLINE bvec select_weights(bvec quads, int step, bool dot) {
    const int16x8_t pairs = (int16x8_t)quads;
    return dot ? quads : (bvec)(step ? vuzp2q_s16(pairs, pairs) : vuzp1q_s16(pairs, pairs));
}

INLINE void stage_quads(int8_t *to, bvec quads, bool dot) {
    store_bytes(to, dot ? quads : (bvec)vuzp1q_s16((int16x8_t)quads, (int16x8_t)vshrq_n_s32((int32x4_t)quads, 16)));
}

INLINE bvec load_inputs(const int8_t *p, int step, bool dot) {
    return dot ? load_bytes(p) : (bvec)vcombine_s8(vld1_s8(p + 8 * step), vdup_n_s8(0));
}

/* sdot takes the quad from the first lane. */
INLINE bvec broadcast_inputs(const int8_t *p, int step, bool dot) {
    int16_t pair;
    memcpy(&pair, p + 2 * step, sizeof pair);
    if (!dot) return (bvec)vdupq_n_s16(pair);
    bvec quad;
    __asm__("ldr %s0, %1" : "=w"(quad) : "m"(*(const int8_t(*)[QUAD])p));
    return quad;
}

/* The assembler takes sdot only for Armv8.2, and a function with that target cannot inline those of a build for another
 * processor. So it is encoded here, with the register numbers of the operands. */
#define SDOT(opcode)                                                                                    \
    ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"    \
    ".set .Lnumber_v\\n, \\n\n.endr\n.inst " #opcode " + .Lnumber_%0 + (.Lnumber_%1 << 5) + (.Lnumber_%2 << 16)"

INLINE void accumulate(ivec *sums, bvec inputs, bvec weights, bool dot, bool is_broadcast) {
    if (!dot) *sums = vpadalq_s16(*sums, vmull_s8(vget_low_s8(inputs), vget_low_s8(weights)));
    else if (is_broadcast) __asm__(SDOT(0x4f80e000) : "+w"(*sums) : "w"(weights), "w"(inputs)); /* .16b, .4b[0] */
    else __asm__(SDOT(0x4e809400) : "+w"(*sums) : "w"(weights), "w"(inputs)); /* .16b, .16b */
}

INLINE void interleave_rows(const bvec rows[4], bvec quads[4]) {
    const int8x16x2_t upper = vzipq_s8(rows[0], rows[1]), lower = vzipq_s8(rows[2], rows[3]);
    UNROLL for (int i = 0; i < 2; i++) {
        quads[2 * i] = (bvec)vzip1q_s16((int16x8_t)upper.val[i], (int16x8_t)lower.val[i]);
        quads[2 * i + 1] = (bvec)vzip2q_s16((int16x8_t)upper.val[i], (int16x8_t)lower.val[i]);
    }
}

INLINE bvec load_pieces(const int8_t *p, long stride, int count) {
    if (count == 2) return vcombine_s8(vld1_s8(p), vld1_s8(p + stride));
    return (bvec)(ivec){load_word(p), load_word(p + stride), load_word(p + 2 * stride), load_word(p + 3 * stride)};
}

INLINE bvec pack_codes(const ivec steps[4], int32_t zero_point, int32_t low, int32_t high) {
    int16x8_t shorts[2];
    UNROLL for (int i = 0; i < 2; i++)
        shorts[i] = vqaddq_s16(vqmovn_high_s32(vqmovn_s32(steps[2 * i]), steps[2 * i + 1]), vdupq_n_s16(zero_point));
    return vminq_s8(vmaxq_s8(vqmovn_high_s16(vqmovn_s16(shorts[0]), shorts[1]), vdupq_n_s8(low)), vdupq_n_s8(high));
}

/* srshl rounds halves up, so a negative product that is shifted first loses 1. */
INLINE ivec rescale_sums(const Scaling *scaling, const int32_t *sums, ScalingMode mode) {
    ivec x = load_ints(sums);
    if (mode == ANY_SCALING) x = vshlq_s32(x, scaling->left);
    ivec product = vqrdmulhq_s32(x, scaling->multiplier);
    if (mode != POSITIVE_SCALING) product += (product & scaling->negative_right) >> 31;
    return vrshlq_s32(product, scaling->negative_right);
}

#else /* Plain C, for an exported project that is compiled without its instruction set. */

#define PLAIN static __attribute__((noinline, unused))

INLINE int get_step_count(bool dot) { return 1; }
INLINE void stage_quads(int8_t *to, bvec quads, bool dot) { store_bytes(to, quads); }
INLINE bvec broadcast_inputs(const int8_t *p, int step, bool dot) { return (bvec)splat_int(load_word(p)); }
INLINE bvec load_inputs(const int8_t *p, int step, bool dot) { return load_bytes(p); }
INLINE bvec select_weights(bvec quads, int step, bool dot) { return quads; }

PLAIN void accumulate(ivec *sums, bvec inputs, bvec weights, bool dot, bool is_broadcast) {
    for (int i = 0; i < VECTOR_BYTES; i++)
        (*sums)[i / QUAD] = (uint32_t)(*sums)[i / QUAD] + (INPUT_OFFSET ? (uint8_t)inputs[i] : inputs[i]) * weights[i];
}

PLAIN void interleave_rows(const bvec rows[4], bvec quads[4]) {
    for (int i = 0; i < 4 * VECTOR_BYTES; i++) quads[i / VECTOR_BYTES][i % VECTOR_BYTES] = rows[i % QUAD][i / QUAD];
}

INLINE bvec load_pieces(const int8_t *p, long stride, int count) {
    int8_t bytes[VECTOR_BYTES];
    for (int i = 0; i < count; i++) memcpy(bytes + i * VECTOR_BYTES / count, p + i * stride, VECTOR_BYTES / count);
    return load_bytes(bytes);
}

PLAIN bvec pack_codes(const ivec steps[4], int32_t zero_point, int32_t low, int32_t high) {
    bvec codes = {0};
    for (int i = 0; i < VECTOR_BYTES; i++)
        codes[i] = clamp_code(steps[i / LANES][i % LANES], low - zero_point, high - zero_point) + zero_point;
    return codes;
}

PLAIN ivec rescale_sums(const Scaling *scaling, const int32_t *sums, ScalingMode mode) {
    ivec steps = {0};
    for (int lane = 0; lane < LANES; lane++)
        steps[lane] = rescale(sums[lane], scaling->multiplier[lane], scaling->left[lane] + scaling->negative_right[lane]);
    return steps;
}

#endif
#endif

#if defined(HAS_DOT_PRODUCT) && defined(NEON)
#include <sys/auxv.h>
INLINE bool has_dot_product(void) { return getauxval(AT_HWCAP) >> 20 & 1; } /* HWCAP_ASIMDDP */
#elif defined(HAS_DOT_PRODUCT) && LANES == 16
INLINE bool has_dot_product(void) { return __builtin_cpu_supports("avx512vnni"); }
#elif defined(HAS_DOT_PRODUCT) && (__GNUC__ >= 11 || __clang_major__ >= 19)
INLINE bool has_dot_product(void) { return __builtin_cpu_supports("avxvnni"); }
#else
INLINE bool has_dot_product(void) { return false; }
#endif

/* The next 4 / vector_count pixels, `stride` bytes apart, with `vector_count` * LANES codes of each. */
INLINE bvec load_pixels(const int8_t *p, long stride, const int vector_count) {
    if (vector_count == 4 || stride == vector_count * LANES) return load_bytes(p);
    return load_pieces(p, stride, 4 / vector_count);
}
