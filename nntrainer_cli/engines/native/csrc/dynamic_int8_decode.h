/* Decoding the blocks of LANES rows to integer codes, with a row in each lane. The matrix is read as it is stored. */
#pragma once

#include "packed.h"
#include "transposed_load.h"
#if LANES > 1
#include "int8_dot.h"
#endif

/* x86 multiplies unsigned codes, so it adds this to those that fill a signed byte. */
#ifdef X86
enum { SIGNED_CODE_OFFSET = 128 };
#else
enum { SIGNED_CODE_OFFSET = 0 };
#endif

/* A value is scale * (code - zero_point) + offset. A group has one scale and offset, or one for each of two parts. */
typedef struct { int bits, zero_point, part_count; bool has_offsets; } CodeFormat;

INLINE CodeFormat get_code_format(const Storage storage) {
    switch (storage) {
    case Q4_0: return (CodeFormat){4, 8, 1, false};
    case Q5_0: return (CodeFormat){5, 16, 1, false};
    case Q4_1: case Q4_K: return (CodeFormat){4, 0, 1, true};
    case Q5_1: case Q5_K: return (CodeFormat){5, 0, 1, true};
    case Q2_K: return (CodeFormat){2, 0, 2, true};
    case Q3_K: return (CodeFormat){3, 4, 2, false};
    case Q6_K: return (CodeFormat){6, 32, 2, false};
    default: return (CodeFormat){8, SIGNED_CODE_OFFSET, 1, false};
    }
}

enum { GROUP_QUADS = GROUP / 4, EACH_BYTE = 0x01010101 };

/* A lane of a quad holds four consecutive codes of its row. */
typedef struct { uvec quads[GROUP_QUADS]; vec scales[2], offsets[2]; } WeightGroup;

/* The same block of LANES rows. While it is read, as many bytes are prefetched from a later panel. Memory is quickest
 * when several stretches are each read in order, so that panel is split into streams, which start at `prefetch`. */
typedef struct { const uint8_t *first; long stride; uintptr_t prefetch; } Blocks;
enum { STREAM_ROWS = 2 };

/* Loads `size` bytes from `offset` on, rounded up to whole pieces. */
INLINE void load_field(Blocks blocks, const int offset, const int size, uvec *words) {
    UNROLL for (int at = 0; at < size; at += PIECE_BYTES) {
        const int line = round_up((offset + at) * STREAM_ROWS, 4 * LINE);
        if (line < (offset + min(at + PIECE_BYTES, size)) * STREAM_ROWS)
            UNROLL for (int row = 0; row < LANES; row += STREAM_ROWS)
                __builtin_prefetch((const void *)(blocks.prefetch + row * blocks.stride + line), 0, 2);
        load_transposed(blocks.first + offset + at, blocks.stride, words + at / 4);
    }
}

/* The `count` bits from bit `first` on of every byte, moved to bit `target`. */
INLINE uvec move_bits(uvec words, const int first, const int count, const int target) {
    const uvec moved = first > target ? words >> (first - target) : words << (target - first);
    return moved & (((1u << count) - 1) << target) * EACH_BYTE;
}

/* The `count` bits from bit `first` on of byte number `index`. */
INLINE ivec get_bits(const uvec *words, const int index, const int first, const int count) {
    return (ivec)(words[index / 4] >> (index % 4 * 8 + first) & ((1u << count) - 1));
}

/* Quad q of a group whose 16 bytes hold the codes j and j + 16. */
INLINE uvec get_nibbles(const uvec words[4], const int q) { return move_bits(words[q % 4], q / 4 * 4, 4, 0); }

/* Adds four bits of byte number `index`, from bit `first` on, as the fifth bits of a quad. */
INLINE uvec add_fifth_bits(uvec quads, const uvec *words, const int index, const int first) {
#ifdef X86
    const X86Vector repeated = X86_BINARY(shuffle_epi8, words[index / 4], (lane_numbers() % 4 * 4 + index % 4) * EACH_BYTE);
#if LANES == 16
    const __mmask64 is_set = _mm512_test_epi8_mask(repeated, _mm512_set1_epi32(0x08040201u << first));
    return (uvec)_mm512_mask_add_epi8((__m512i)quads, is_set, (__m512i)quads, _mm512_set1_epi8(16));
#else
    return quads | ((((uvec)repeated >> first & 0x08040201) + 15 * EACH_BYTE) & 16 * EACH_BYTE);
#endif
#else
    return quads | ((uvec)get_bits(words, index, first, 4) * (0x00204081 << 4) & 16 * EACH_BYTE);
#endif
}

INLINE uvec look_up_levels(uvec quads) {
    static const int8_t LEVELS[64] = {IQ4_LEVELS, IQ4_LEVELS, IQ4_LEVELS, IQ4_LEVELS};
#if defined(X86)
    return (uvec)X86_BINARY(shuffle_epi8, load_bytes(LEVELS) ^ INT8_MIN, quads);
#elif defined(NEON)
    return (uvec)vqtbl1q_s8(vld1q_s8(LEVELS), (uint8x16_t)quads);
#else
    uint8_t codes[sizeof quads];
    memcpy(codes, &quads, sizeof quads);
    for (unsigned i = 0; i < sizeof quads; i++) codes[i] = LEVELS[codes[i]];
    memcpy(&quads, codes, sizeof quads);
    return quads;
#endif
}

/* The formats whose block is one group. */
INLINE void decode_small_block(const Storage storage, Blocks blocks, WeightGroup *group) {
    const CodeFormat format = get_code_format(storage);
    const int code_bytes = storage == Q8_0 ? 32 : 16, header_bytes = block_bytes(storage) - code_bytes;
    uvec header[PIECE_WORDS], codes[GROUP_QUADS];
    load_field(blocks, 0, header_bytes, header);
    load_field(blocks, header_bytes, code_bytes, codes);
    group->scales[0] = extract_halves(header[0], 0);
    if (format.has_offsets) group->offsets[0] = extract_halves(header[0], 1);
    UNROLL for (int q = 0; q < GROUP_QUADS; q++) {
        uvec quads = storage == Q8_0 ? codes[q] ^ (uint32_t)SIGNED_CODE_OFFSET * EACH_BYTE : get_nibbles(codes, q);
        if (format.bits == 5) quads = add_fifth_bits(quads, header, header_bytes - 4 + q / 2, q % 2 * 4);
        group->quads[q] = storage == IQ4_NL ? look_up_levels(quads) : quads;
    }
}

INLINE void decode_q4_k(const bool has_fifth_bits, Blocks blocks, WeightGroup *groups) {
    uvec header[PIECE_WORDS], high[GROUP_QUADS], low[GROUP_QUADS];
    load_field(blocks, 0, 16, header);
    if (has_fifth_bits) load_field(blocks, 16, 32, high);
    const vec scale_unit = extract_halves(header[0], 0), offset_unit = -extract_halves(header[0], 1);
    /* A byte for each group. */
    const uvec scales[2] = {move_bits(header[1], 0, 6, 0), move_bits(header[3], 0, 4, 0) | move_bits(header[1], 6, 2, 4)};
    const uvec minima[2] = {move_bits(header[2], 0, 6, 0), move_bits(header[3], 4, 4, 0) | move_bits(header[2], 6, 2, 4)};
    UNROLL for (int g = 0; g < 8; g++) {
        if (g % 2 == 0) load_field(blocks, (has_fifth_bits ? 48 : 16) + 16 * g, 32, low);
        UNROLL for (int q = 0; q < GROUP_QUADS; q++) {
            const uvec quads = move_bits(low[q], g % 2 * 4, 4, 0);
            groups[g].quads[q] = has_fifth_bits ? quads | move_bits(high[q], g, 1, 4) : quads;
        }
        groups[g].scales[0] = scale_unit * to_float(get_bits(scales, g, 0, 8));
        groups[g].offsets[0] = offset_unit * to_float(get_bits(minima, g, 0, 8));
    }
}

INLINE void decode_q6_k(Blocks blocks, WeightGroup *groups) {
    uvec scales[PIECE_WORDS], last[PIECE_WORDS], high[GROUP_QUADS], low[GROUP_QUADS];
    load_field(blocks, 192, 16, scales);
    load_field(blocks, 194, 16, last);
    const vec unit = extract_halves(last[3], 1);
    UNROLL for (int run = 0; run < 4; run++) { /* 32 bytes of low bits, for two groups */
        if (run % 2 == 0) load_field(blocks, 128 + 16 * run, 32, high);
        load_field(blocks, 32 * run, 32, low);
        UNROLL for (int nibble = 0; nibble < 2; nibble++) {
            const int g = run / 2 * 4 + run % 2 + 2 * nibble;
            UNROLL for (int q = 0; q < GROUP_QUADS; q++)
                groups[g].quads[q] = move_bits(low[q], 4 * nibble, 4, 0) | move_bits(high[q], g % 4 * 2, 2, 4);
            UNROLL for (int i = 2 * g; i < 2 * g + 2; i++)
                groups[g].scales[i % 2] = unit * to_float((ivec)(scales[i / 4] << (24 - i % 4 * 8)) >> 24);
        }
    }
}

INLINE void decode_q3_k(Blocks blocks, WeightGroup *groups) {
    uvec last[PIECE_WORDS], high[GROUP_QUADS], low[GROUP_QUADS];
    load_field(blocks, 94, 16, last); /* the scales start at its byte 2 */
    load_field(blocks, 0, 32, high);
    const vec unit = extract_halves(last[3], 1);
    UNROLL for (int g = 0; g < 8; g++) {
        if (g % 4 == 0) load_field(blocks, 32 + 8 * g, 32, low);
        UNROLL for (int q = 0; q < GROUP_QUADS; q++)
            groups[g].quads[q] = move_bits(low[q], g % 4 * 2, 2, 0) | move_bits(high[q], g, 1, 2);
        UNROLL for (int i = 2 * g; i < 2 * g + 2; i++) {
            const ivec scale = get_bits(last, 2 + i % 8, i / 8 * 4, 4) | get_bits(last, 10 + i % 4, i / 4 * 2, 2) << 4;
            groups[g].scales[i % 2] = unit * to_float(scale - 32);
        }
    }
}

INLINE void decode_q2_k(Blocks blocks, WeightGroup *groups) {
    uvec factors[PIECE_WORDS], last[PIECE_WORDS], codes[GROUP_QUADS];
    load_field(blocks, 0, 16, factors);
    load_field(blocks, 68, 16, last);
    const vec scale_unit = extract_halves(last[3], 0), offset_unit = -extract_halves(last[3], 1);
    UNROLL for (int g = 0; g < 8; g++) {
        if (g % 4 == 0) load_field(blocks, 16 + 8 * g, 32, codes);
        UNROLL for (int q = 0; q < GROUP_QUADS; q++) groups[g].quads[q] = move_bits(codes[q], g % 4 * 2, 2, 0);
        UNROLL for (int part = 0; part < 2; part++) {
            groups[g].scales[part] = scale_unit * to_float(get_bits(factors, 2 * g + part, 0, 4));
            groups[g].offsets[part] = offset_unit * to_float(get_bits(factors, 2 * g + part, 4, 4));
        }
    }
}

INLINE void decode_iq4_xs(Blocks blocks, WeightGroup *groups) {
    uvec header[PIECE_WORDS], codes[PIECE_WORDS];
    load_field(blocks, 0, 8, header);
    const vec unit = extract_halves(header[0], 0);
    UNROLL for (int g = 0; g < 8; g++) {
        load_field(blocks, 8 + 16 * g, 16, codes);
        UNROLL for (int q = 0; q < GROUP_QUADS; q++) groups[g].quads[q] = look_up_levels(get_nibbles(codes, q));
        const ivec scale = get_bits(header, 4 + g / 2, g % 2 * 4, 4) | get_bits(header, 2 + g / 4, g % 4 * 2, 2) << 4;
        groups[g].scales[0] = unit * to_float(scale - 32);
    }
}

/* Fills groups_in_block(storage) groups. No load reaches outside the block. */
INLINE void decode_block(const Storage storage, Blocks blocks, WeightGroup *groups) {
    if (storage == Q4_K || storage == Q5_K) decode_q4_k(storage == Q5_K, blocks, groups);
    else if (storage == Q6_K) decode_q6_k(blocks, groups);
    else if (storage == Q3_K) decode_q3_k(blocks, groups);
    else if (storage == Q2_K) decode_q2_k(blocks, groups);
    else if (storage == IQ4_XS) decode_iq4_xs(blocks, groups);
    else decode_small_block(storage, blocks, groups);
}
