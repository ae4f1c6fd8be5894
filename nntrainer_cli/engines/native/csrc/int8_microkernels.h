/* The innermost loops of the scalar int8 convolutions, and the layouts that they read.
 *
 * These are in plain C, which makes no unaligned access. int8_microkernels_arm.h has the same functions for Arm's
 * DSP instructions. Sums wrap as 32-bit integers. engines/native/int8_scalar.py writes the weights.
 */
#pragma once

#include "int8.h"

/* A tile is so many consecutive output pixels. A quad is four consecutive codes. */
enum { TILE_PIXELS = 4 };

/* The sums of one filter for a tile. */
typedef struct { uint32_t pixels[TILE_PIXELS]; } Sums;

/* A patch is the input codes under a filter, in the order (row, column, channel), padded to whole quads.
 * This is one quad of each of a tile's patches: code i is at [i % 2][pixel][i / 2], where SXTB16 leaves it. */
typedef union { int16_t codes[2][TILE_PIXELS][2]; uint32_t words[2][TILE_PIXELS]; } TileQuad;

/* Two filters. Weight i of a quad is at [i % 2][i / 2][filter]. */
typedef struct { uint32_t bias[2]; int8_t quads[][2][2][2]; } FilterPair;

/* Four depthwise filters, with an odd number of taps from 3 on. Later taps are at [pair][filter][tap of the pair]. */
typedef struct { uint32_t bias[4]; int16_t first_tap[4], tap_pairs[][4][2]; } FilterQuad;

INLINE const FilterPair *skip_filter_pairs(const FilterPair *filters, long pair_count, long quad_count) {
    return (const void *)((const char *)filters + pair_count * (sizeof *filters + quad_count * sizeof *filters->quads));
}

INLINE const FilterQuad *skip_filter_quads(const FilterQuad *filters, long quad_count, long tap_pair_count) {
    const size_t size = sizeof *filters + tap_pair_count * sizeof *filters->tap_pairs;
    return (const void *)((const char *)filters + quad_count * size);
}

#ifdef HAS_ARM_DSP
#include "int8_microkernels_arm.h"
#else

/* addend + a * b / 2^32, with halves rounded up. */
INLINE int32_t multiply_add_high(int32_t a, int32_t b, int32_t addend) {
    return addend + (int32_t)(((int64_t)a * b + (1u << 31)) >> 32);
}

/* The code nearest to half_steps / 2 + zero_point, with halves rounded up, for an `offset` of 2 zero_point + 1. */
INLINE int32_t halve_to_code(int32_t half_steps, int32_t offset) {
    return (clamp_code(half_steps, 2 * INT8_MIN - offset, 2 * INT8_MAX - offset) + offset) >> 1;
}

INLINE void copy_codes(int8_t *to, const int8_t *from, long count) {
    for (const int8_t *end = from + count; from != end;) *to++ = *from++;
}

INLINE void clamp_codes(int8_t *codes, long count, int32_t low, int32_t high) {
    for (long i = 0; i < count; i++) codes[i] = clamp_code(codes[i], low, high);
}

/* Writes one quad of a patch to `tile`. */
INLINE void expand_quad(TileQuad *tile, long pixel, const int8_t *codes) {
    UNROLL_ALWAYS for (int i = 0; i < 4; i++) tile->codes[i % 2][pixel][i / 2] = codes[i];
}

/* Multiplies a tile's patches by 2 pair_count filters. Neither count is 0. */
LONG_INLINE void multiply_tile(const FilterPair *filters, const TileQuad *tile, Sums *sums, long pair_count,
                               long quad_count) {
    for (; pair_count--; sums += 2, filters = skip_filter_pairs(filters, 1, quad_count)) {
        uint32_t totals[2 * TILE_PIXELS];
        UNROLL_ALWAYS for (int i = 0; i < 2 * TILE_PIXELS; i++) totals[i] = filters->bias[i / TILE_PIXELS];
        const int8_t *weights = (const int8_t *)filters->quads;
        /* Half a quad at a time, which RISC-V's registers hold. */
        const int16_t *codes = (const int16_t *)tile, *end = (const int16_t *)(tile + quad_count);
        do {
            UNROLL_ALWAYS for (int i = 0; i < 2; i++)
                UNROLL_ALWAYS for (int pixel = 0; pixel < TILE_PIXELS; pixel++) {
                    totals[pixel] += codes[2 * pixel + i] * weights[2 * i];
                    totals[TILE_PIXELS + pixel] += codes[2 * pixel + i] * weights[2 * i + 1];
                }
            weights += 4;
        } while ((codes += 2 * TILE_PIXELS) != end);
        UNROLL_ALWAYS for (int i = 0; i < 2 * TILE_PIXELS; i++)
            sums[i / TILE_PIXELS].pixels[i % TILE_PIXELS] = totals[i];
    }
}

/* Multiplies one patch by two pairs of filters, and writes the first pixel of four `sums`. */
LONG_INLINE void multiply_patch(const FilterPair *first, const FilterPair *second, const int8_t *patch, Sums *sums,
                                long quad_count) {
    uint32_t totals[4] = {first->bias[0], first->bias[1], second->bias[0], second->bias[1]};
    for (long quad = 0; quad < quad_count; quad++, patch += 4)
        UNROLL_ALWAYS for (int i = 0; i < 4; i++)
            UNROLL_ALWAYS for (int filter = 0; filter < 4; filter++)
                totals[filter] += patch[i] * (filter < 2 ? first : second)->quads[quad][i % 2][i / 2][filter % 2];
    UNROLL_ALWAYS for (int filter = 0; filter < 4; filter++) sums[filter].pixels[0] = totals[filter];
}

/* Applies 4 quad_count depthwise filters to the channels from `offset` on of the pixels at `taps`, and writes
 * `pixel` of `sums`. Neither count is 0. */
LONG_INLINE void multiply_taps(const FilterQuad *filters, const int8_t *const *taps, long offset, Sums *sums,
                               long pixel, long quad_count, long tap_pair_count) {
    for (; quad_count--; sums += 4, offset += 4, filters = skip_filter_quads(filters, 1, tap_pair_count)) {
        uint32_t totals[4];
        UNROLL_ALWAYS for (int i = 0; i < 4; i++)
            totals[i] = filters->bias[i] + taps[0][offset + i] * filters->first_tap[i];
        for (long pair = 0; pair < tap_pair_count; pair++) {
            const int8_t *first = taps[2 * pair + 1] + offset, *second = taps[2 * pair + 2] + offset;
            UNROLL_ALWAYS for (int i = 0; i < 4; i++)
                totals[i] += first[i] * filters->tap_pairs[pair][i][0] + second[i] * filters->tap_pairs[pair][i][1];
        }
        UNROLL_ALWAYS for (int i = 0; i < 4; i++) sums[i].pixels[pixel] = totals[i];
    }
}
#endif
