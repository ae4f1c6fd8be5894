/* Decoding a block of a matmul's b straight into the panels of pack_b, for the commonest storage types.
 *
 * `start` is the number of the block's first value, and `stride` the values in a stored row. The results equal those of
 * expand_range bit for bit: in Q4_K every product is exact, so only the subtraction rounds. */
#pragma once

#include "gemm_tile.h"
#include "packed_groups.h"
#include "transposed_load.h"

enum {
    K_VALUES = 256, K_BYTES = 144, K_HEADER_BYTES = 16, /* of a Q4_K block */
    K_RUN = 2 * GROUP, /* values whose codes share 32 bytes */
    PANEL_PREFETCH_ROWS = 8,
};

INLINE void prefetch_bytes(const uint8_t *p, long offset, long count) {
    for (long byte = 0; byte < count; byte += 4 * LINE) __builtin_prefetch((const void *)((uintptr_t)p + offset + byte));
}

/* Where column j of row 0 goes. */
INLINE float *locate_column(float *packed, long k, long j) { return packed + j / PANEL * PANEL * k + j % PANEL; }

/* The stored rows are the rows of b. */
static void pack_bf16_rows(const uint8_t *bytes, long start, long stride, long k, long n, float *packed) {
    for (long i = 0; i < k; i++) {
        const uint8_t *row = bytes + 2 * (start + i * stride);
        prefetch_bytes(row, 2 * PANEL_PREFETCH_ROWS * stride, 2 * n);
        for (long j = 0; j < n; j += PANEL)
            UNROLL for (int v = 0; v < PANEL; v += LANES)
                store(packed + j * k + i * PANEL + v, load_brain_floats(row + 2 * (j + v), LANES));
    }
}

/* The stored rows are the columns of b. A transposed word holds two of its rows. */
static void pack_bf16_columns(const uint8_t *bytes, long start, long stride, long k, long n, float *packed) {
    for (long j = 0; j < n; j += LANES) {
        const uint8_t *rows = bytes + 2 * (start + j * stride);
        float *target = locate_column(packed, k, j);
        for (long i = 0; i < k; i += 2 * PIECE_WORDS) {
            uvec words[PIECE_WORDS];
            load_transposed(rows + 2 * i, 2 * stride, words);
            UNROLL for (int w = 0; w < PIECE_WORDS; w++) {
                store(target + (i + 2 * w) * PANEL, (vec)(words[w] << 16));
                store(target + (i + 2 * w + 1) * PANEL, (vec)(words[w] & 0xffff0000));
            }
        }
    }
}

/* From the three words that follow d and dmin: the 6-bit scales (kind 0) or minima (kind 1) of four groups, a byte each. */
#define K_FIELDS(words, kind, upper_half)                                                     \
    ((upper_half) ? ((words)[2] >> 4 * (kind) & 0x0f0f0f0f) | ((words)[kind] >> 2 & 0x30303030) \
                  : (words)[kind] & 0x3f3f3f3f)

/* factors[g] = d * scale, and factors[8 + g] = dmin * minimum. */
INLINE void decode_k_factors(const uint8_t *block, float factors[16]) {
    uint32_t words[3];
    memcpy(words, block + 4, sizeof words);
    const uint32_t fields[4] = {K_FIELDS(words, 0, 0), K_FIELDS(words, 0, 1), K_FIELDS(words, 1, 0), K_FIELDS(words, 1, 1)};
    typedef uint32_t Words __attribute__((vector_size(16)));
    const Words joined = {fields[0], fields[1], fields[2], fields[3]}; /* one store, which the loads are forwarded from */
    UNROLL for (int i = 0; i < 16; i += LANES) {
        const vec unit = choose(lane_numbers() + i < 8, scale_at(block), scale_at(block + 2));
        store(factors + i, to_float(load_bytes((const uint8_t *)&joined + i, LANES)) * unit);
    }
}

/* code * scale - minimum, for the low four bits of each lane. */
INLINE vec decode_k_codes(ivec codes, float scale, float minimum) {
#if defined(__AVX512F__) && LANES == 16
    return _mm512_permutexvar_ps((__m512i)codes, to_float(lane_numbers()) * scale - minimum);
#else
    return to_float(codes & 15) * scale - minimum;
#endif
}

static void pack_q4_k_rows(const uint8_t *bytes, long start, long stride, long k, long n, float *packed) {
    const long row_bytes = stride / K_VALUES * K_BYTES;
    for (long j = 0, count; j < n; j += count) {
        const long offset = (start + j) % K_VALUES;
        const uint8_t *block = bytes + (start + j) / K_VALUES * K_BYTES;
        count = min(n - j, K_VALUES - offset);
        for (long i = 0; i < k; i++, block += row_bytes) {
            float factors[16];
            prefetch_bytes(block, PANEL_PREFETCH_ROWS * row_bytes, K_BYTES);
            decode_k_factors(block, factors);
            for (long done = 0; done < count; done += K_RUN) {
                const long g = (offset + done) / GROUP;
                const float low_scale = factors[g], low_minimum = factors[8 + g];
                const float high_scale = factors[g + 1], high_minimum = factors[9 + g];
                float *target = packed + (j + done) * k + i * PANEL;
                UNROLL for (int v = 0; v < GROUP; v += LANES) {
                    const ivec codes = load_bytes(block + K_HEADER_BYTES + g * GROUP / 2 + v, LANES);
                    store(locate_column(target, k, v), decode_k_codes(codes, low_scale, low_minimum));
                    store(locate_column(target, k, GROUP + v), decode_k_codes(codes >> 4, high_scale, high_minimum));
                }
            }
        }
    }
}

/* Each lane decodes its own stored row, with its own scales. */
static void pack_q4_k_columns(const uint8_t *bytes, long start, long stride, long k, long n, float *packed) {
    const long row_bytes = stride / K_VALUES * K_BYTES;
    for (long j = 0; j < n; j += LANES)
        for (long i = 0; i < k; i += K_RUN) {
            const uint8_t *block = bytes + (start + i) / K_VALUES * K_BYTES + j * row_bytes;
            const int g = (start + i) % K_VALUES / GROUP;
            uvec words[PIECE_WORDS];
            load_transposed(block, row_bytes, words);
            const uvec scale_fields = K_FIELDS(words + 1, 0, g >= 4), minimum_fields = K_FIELDS(words + 1, 1, g >= 4);
            vec scales[2], minima[2];
            UNROLL for (int h = 0; h < 2; h++) {
                scales[h] = extract_halves(words[0], 0) * to_float((ivec)(scale_fields >> 8 * (g % 4 + h) & 63));
                minima[h] = extract_halves(words[0], 1) * to_float((ivec)(minimum_fields >> 8 * (g % 4 + h) & 63));
            }
            for (int piece = 0; piece < GROUP; piece += PIECE_BYTES) {
                float *target = locate_column(packed, k, j) + (i + piece) * PANEL;
                load_transposed(block + K_HEADER_BYTES + g * GROUP / 2 + piece, row_bytes, words);
                UNROLL for (int byte = 0; byte < PIECE_BYTES; byte++)
                    UNROLL for (int h = 0; h < 2; h++) {
                        const ivec codes = (ivec)(words[byte / 4] >> (byte % 4 * 8 + 4 * h) & 15);
                        store(target + (h * GROUP + byte) * PANEL, to_float(codes) * scales[h] - minima[h]);
                    }
            }
        }
}

/* The `pack` of an `Encoded`. */
static bool decode_to_panels(const Encoded *encoded, long start, Matrix b, long k, long n, float *packed) {
    const Storage storage = ((const Packed *)encoded)->storage;
    const bool by_rows = b.column == 1;
    const long stride = by_rows ? b.row : b.column, run = by_rows ? n : k;
    if (n % PANEL) return false;
    if (storage == BF16 && run % (2 * PIECE_WORDS) == 0)
        (by_rows ? pack_bf16_rows : pack_bf16_columns)(encoded->bytes, start, stride, k, n, packed);
    else if (storage == Q4_K && stride % K_VALUES == 0 && start % K_RUN == 0 && run % K_RUN == 0)
        (by_rows ? pack_q4_k_rows : pack_q4_k_columns)(encoded->bytes, start, stride, k, n, packed);
    else return false;
    return true;
}
