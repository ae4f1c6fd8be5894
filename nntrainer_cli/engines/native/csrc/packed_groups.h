/* Decoding the formats of quantization/, and 16-bit floats, a group of 32 values at a time. */
#pragma once

#include "half.h"
#include "packed.h"

enum { GROUP_VECTORS = GROUP / LANES };

typedef int8_t bvec __attribute__((vector_size(LANES)));

INLINE ivec load_bytes(const uint8_t *p, long count) {
    bvec bytes = {0};
    if (count >= LANES) memcpy(&bytes, p, LANES);
    else memcpy(&bytes, p, count);
#if defined(__AVX512F__) /* GCC would widen the lanes one by one */
    return (ivec)_mm512_cvtepi8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
    return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)&bytes));
#else
    return __builtin_convertvector(bytes, ivec);
#endif
}

/* A bfloat16 is the upper half of a float. */
INLINE vec load_brain_floats(const uint8_t *p, long count) {
    hvec h = {0};
    if (count >= LANES) memcpy(&h, p, sizeof h);
    else memcpy(&h, p, count * sizeof(half));
#if defined(__AVX512F__)
    return (vec)((uvec)_mm512_cvtepu16_epi32((__m256i)h) << 16);
#elif defined(__AVX2__)
    return (vec)((uvec)_mm256_cvtepu16_epi32((__m128i)h) << 16);
#else
    return (vec)(__builtin_convertvector(h, uvec) << 16);
#endif
}

/* One half in every lane. */
INLINE vec scale_at(const uint8_t *p) {
    uint16_t bits;
    memcpy(&bits, p, sizeof bits);
    return cast_from_half((hvec){EACH_LANE(LANE_SAME, bits)});
}

INLINE const uint8_t *block_of(const Storage storage, const uint8_t *packed, unsigned long group) {
    return packed + group / groups_in_block(storage) * block_bytes(storage);
}

/* Whether a group's values are whole numbers times the scale at the start of its block. */
INLINE bool has_one_scale(Storage storage) {
    return storage == Q8_0 || storage == Q4_0 || storage == Q5_0 || storage == IQ4_NL;
}

/* The codes from number j on of a group whose 16 bytes hold the codes j and j + 16. */
INLINE ivec load_nibbles(const uint8_t *p, int j) { return load_bytes(p + j % 16, LANES) >> j / 16 * 4 & 15; }

/* The same, for a word of fifth bits and the 16 bytes that follow it. */
INLINE ivec load_five_bits(const uint8_t *p, int j) {
    int32_t bits;
    memcpy(&bits, p, sizeof bits);
    return load_nibbles(p + 4, j) | ((ivec){EACH_LANE(LANE_SAME, bits)} >> (lane_numbers() + j) & 1) << 4;
}

INLINE vec look_up_levels(ivec codes) {
    static const float LEVELS[16] = {IQ4_LEVELS};
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)codes, load(LEVELS));
#elif defined(__AVX2__)
    const __m256i indices = (__m256i)codes;
    return choose(codes < 8, _mm256_permutevar8x32_ps(load(LEVELS), indices), _mm256_permutevar8x32_ps(load(LEVELS + 8), indices));
#else
#define LANE_LEVEL(lane, codes) LEVELS[codes[lane]]
    return (vec){EACH_LANE(LANE_LEVEL, codes)};
#endif
}

/* Group number `group` of a matrix, but for such a scale. `storage` is a constant, so that one branch is left. */
INLINE void decode_unscaled(const Storage storage, const uint8_t *packed, unsigned long group, vec y[GROUP_VECTORS]) {
    const uint8_t *block = block_of(storage, packed, group);
    const int g = group % groups_in_block(storage);
    UNROLL for (int v = 0; v < GROUP_VECTORS; v++) {
        const int j = v * LANES;
        if (storage == FP16) {
            y[v] = load_halves(block + 2 * j, LANES);
        } else if (storage == BF16) {
            y[v] = load_brain_floats(block + 2 * j, LANES);
        } else if (storage == Q8_0) {
            y[v] = to_float(load_bytes(block + 2 + j, LANES));
        } else if (storage == Q4_0) {
            y[v] = to_float(load_nibbles(block + 2, j) - 8);
        } else if (storage == Q5_0) {
            y[v] = to_float(load_five_bits(block + 2, j) - 16);
        } else if (storage == Q4_1 || storage == Q5_1) {
            const ivec codes = storage == Q4_1 ? load_nibbles(block + 4, j) : load_five_bits(block + 4, j);
            y[v] = to_float(codes) * scale_at(block) + scale_at(block + 2);
        } else if (storage == IQ4_NL) {
            y[v] = look_up_levels(load_nibbles(block + 2, j));
        } else if (storage == IQ4_XS) {
            const int scale = (block[4 + g / 2] >> g % 2 * 4 & 15) | (block[2 + g / 4] >> g % 4 * 2 & 3) << 4;
            y[v] = look_up_levels(load_nibbles(block + 8 + 16 * g, j)) * (scale_at(block) * (float)(scale - 32));
        } else if (storage == Q2_K) {
            const ivec codes = load_bytes(block + 16 + g / 4 * 32 + j, LANES) >> g % 4 * 2 & 3;
            const float scale = block[2 * g + j / 16] & 15, minimum = block[2 * g + j / 16] >> 4;
            y[v] = to_float(codes) * (scale_at(block + 80) * scale) - scale_at(block + 82) * minimum;
        } else if (storage == Q3_K) {
            const ivec low = load_bytes(block + 32 + g / 4 * 32 + j, LANES) >> g % 4 * 2 & 3;
            const ivec high = load_bytes(block + j, LANES) >> g & 1;
            const int i = 2 * g + j / 16;
            const int scale = (block[96 + i % 8] >> i / 8 * 4 & 15) | (block[104 + i % 4] >> i / 4 * 2 & 3) << 4;
            y[v] = to_float((low | high << 2) - 4) * (scale_at(block + 108) * (float)(scale - 32));
        } else if (storage == Q6_K) {
            ivec low = load_bytes(block + g / 4 * 64 + g % 2 * 32 + j, LANES) >> g % 4 / 2 * 4 & 15;
            ivec high = load_bytes(block + 128 + g / 4 * 32 + j, LANES) >> g % 4 * 2 & 3;
            y[v] = to_float((low | high << 4) - 32) * (scale_at(block + 208) * (float)(int8_t)block[192 + 2 * g + j / 16]);
        } else {
            const uint8_t *s = block + 4;
            const float scale = g < 4 ? s[g] & 63 : (s[g + 4] & 15) | s[g - 4] >> 6 << 4;
            const float minimum = g < 4 ? s[g + 4] & 63 : s[g + 4] >> 4 | s[g] >> 6 << 4;
            ivec codes = load_bytes(block + (storage == Q5_K ? 48 : 16) + g / 2 * 32 + j, LANES) >> g % 2 * 4 & 15;
            if (storage == Q5_K) codes |= (load_bytes(block + 16 + j, LANES) >> g & 1) << 4;
            y[v] = to_float(codes) * (scale_at(block) * scale) - scale_at(block + 2) * minimum;
        }
    }
}

/* Calls function(storage, ...) with the storage as a constant. */
#define WITH_BLOCKS(storage, function, ...)                   \
    switch (storage) {                                        \
    case FP16: function(FP16, __VA_ARGS__); break;            \
    case BF16: function(BF16, __VA_ARGS__); break;            \
    BLOCK_FORMAT_CASES(function, __VA_ARGS__);                \
    }
