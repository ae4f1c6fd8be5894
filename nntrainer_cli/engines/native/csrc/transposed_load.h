/* Loading a few bytes from each of LANES rows, with a row in each lane. */
#pragma once

#include "half.h"

enum { PIECE_BYTES = 16, PIECE_WORDS = 4 };

#if LANES >= 4
/* The pieces of the rows 0, 4, 8..., one after another. An insertion from memory needs no shuffle unit. */
INLINE uvec load_every_fourth_piece(const uint8_t *p, long stride) {
#if defined(__AVX512F__) && LANES == 16
    __m512i pieces = _mm512_castsi128_si512(_mm_loadu_si128((const void *)p));
    pieces = _mm512_mask_broadcast_i32x4(pieces, 0x00f0, _mm_loadu_si128((const void *)(p + 4 * stride)));
    pieces = _mm512_mask_broadcast_i32x4(pieces, 0x0f00, _mm_loadu_si128((const void *)(p + 8 * stride)));
    return (uvec)_mm512_mask_broadcast_i32x4(pieces, 0xf000, _mm_loadu_si128((const void *)(p + 12 * stride)));
#elif defined(__AVX2__) && LANES == 8
    const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)p));
    return (uvec)_mm256_inserti128_si256(low, _mm_loadu_si128((const void *)(p + 4 * stride)), 1);
#else
    uvec pieces;
    UNROLL for (int i = 0; i < LANES / 4; i++) memcpy((char *)&pieces + i * PIECE_BYTES, p + 4 * i * stride, PIECE_BYTES);
    return pieces;
#endif
}

/* Within each four lanes: a0 b0 a1 b1 and a0 a1 b0 b1, counted from lane `from`. */
#define LANE_ZIP_WORDS(lane, from) ((lane) / 4 * 4 + (from) + (lane) % 4 / 2 + (lane) % 2 * LANES)
#define LANE_ZIP_PAIRS(lane, from) ((lane) / 4 * 4 + (from) + (lane) % 2 + (lane) % 4 / 2 * LANES)
#endif

/* Lane i of words[j] becomes the j-th 32-bit word of the PIECE_BYTES bytes at p + i * stride. */
INLINE void load_transposed(const uint8_t *p, long stride, uvec words[PIECE_WORDS]) {
#if LANES >= 4
    uvec rows[4];
    UNROLL for (int i = 0; i < 4; i++) rows[i] = load_every_fourth_piece(p + i * stride, stride);
    const uvec first_low = SHUFFLE(rows[0], rows[1], EACH_LANE(LANE_ZIP_WORDS, 0));
    const uvec last_low = SHUFFLE(rows[2], rows[3], EACH_LANE(LANE_ZIP_WORDS, 0));
    const uvec first_high = SHUFFLE(rows[0], rows[1], EACH_LANE(LANE_ZIP_WORDS, 2));
    const uvec last_high = SHUFFLE(rows[2], rows[3], EACH_LANE(LANE_ZIP_WORDS, 2));
    words[0] = SHUFFLE(first_low, last_low, EACH_LANE(LANE_ZIP_PAIRS, 0));
    words[1] = SHUFFLE(first_low, last_low, EACH_LANE(LANE_ZIP_PAIRS, 2));
    words[2] = SHUFFLE(first_high, last_high, EACH_LANE(LANE_ZIP_PAIRS, 0));
    words[3] = SHUFFLE(first_high, last_high, EACH_LANE(LANE_ZIP_PAIRS, 2));
#else
    memcpy(words, p, PIECE_BYTES);
#endif
}

/* The float16 in the low (index 0) or the high (index 1) half of each word. */
INLINE vec extract_halves(uvec words, const int index) {
#if defined(__AVX512BW__) && LANES == 16
    const __m512i order = (__m512i)(lane_numbers() * 0x00040004 + 0x00020000 + index * 0x00010001);
    return cast_from_half((hvec)_mm512_castsi512_si256(_mm512_permutexvar_epi16(order, (__m512i)words)));
#else
    return cast_from_half(__builtin_convertvector(words >> 16 * index, hvec));
#endif
}
