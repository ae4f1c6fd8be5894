/* One value of a matrix in each storage of ops/encoding.py and quantization/. `width` is a row's length. */

#define DECODED(storage) JOIN(decoded_, storage)

/* What a matmul multiplies: x itself, or with BF16_OPERANDS the nearest bfloat16, with ties to even. */
INLINE float round_operand(float x) {
#ifdef BF16_OPERANDS
    uint bits = as_uint(x);
    return isnan(x) ? x : as_float((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000u);
#else
    return x;
#endif
}

INLINE float decoded_FP32(const __global uchar *bytes, int width, int at) { return ((const __global float *)bytes)[at]; }

INLINE float decoded_FP16(const __global uchar *bytes, int width, int at) {
    return vload_half(at, (const __global half *)bytes);
}

INLINE float decoded_QINT8(const __global uchar *bytes, int width, int at) {
    return as_char(bytes[4L * width + at]) * ((const __global float *)bytes)[at % width];
}

INLINE float decoded_BF16(const __global uchar *bytes, int width, int at) {
    return as_float((uint)((const __global ushort *)bytes)[at] << 16);
}

INLINE float half_at(const __global uchar *bytes) { return vload_half(0, (const __global half *)bytes); }

/* Code i, where each `run` of bytes holds 8 / `bits` runs of codes, the first in its lowest bits. */
INLINE int field(const __global uchar *bytes, uint bits, uint run, uint i) {
    uint runs = 8 / bits;
    return bytes[i / (run * runs) * run + i % run] >> (i / run % runs * bits) & ((1 << bits) - 1);
}

/* A block of `size` bytes has `count` values. The formula is in `block`, and i, the value's place in that. */
#define BLOCK_FORMAT(name, count, size, formula)                                      \
    INLINE float decoded_##name(const __global uchar *bytes, int width, int at) {     \
        const __global uchar *block = bytes + (ulong)((uint)at / count) * size;       \
        uint i = (uint)at % count;                                                    \
        return formula;                                                               \
    }

/* The 6-bit scale, or minimum, of one of the eight groups of a K block. */
INLINE int six_bits(const __global uchar *block, uint group, uint of_minimum) {
    int first = block[4 + 4 * of_minimum + group % 4];
    return group < 4 ? first & 63 : (block[12 + group % 4] >> 4 * of_minimum & 15) | first >> 6 << 4;
}

INLINE float k_value(const __global uchar *block, uint i, int code) {
    return code * (half_at(block) * six_bits(block, i / 32, 0)) - half_at(block + 2) * six_bits(block, i / 32, 1);
}

/* The value of a code of IQ4_NL or IQ4_XS. The constants hold the 16 levels, a byte each. */
INLINE int get_level(int code) {
    return as_char((uchar)((code < 8 ? 0xF6EADDCFBFAD9881UL : 0x7159453526190D01UL) >> code % 8 * 8));
}

BLOCK_FORMAT(Q8_0, 32, 34, as_char(block[2 + i]) * half_at(block))
BLOCK_FORMAT(Q4_0, 32, 18, (field(block + 2, 4, 16, i) - 8) * half_at(block))
BLOCK_FORMAT(Q5_0, 32, 22, ((field(block + 6, 4, 16, i) | field(block + 2, 1, 1, i) << 4) - 16) * half_at(block))
BLOCK_FORMAT(Q4_1, 32, 20, field(block + 4, 4, 16, i) * half_at(block) + half_at(block + 2))
BLOCK_FORMAT(Q5_1, 32, 24,
             (field(block + 8, 4, 16, i) | field(block + 4, 1, 1, i) << 4) * half_at(block) + half_at(block + 2))
BLOCK_FORMAT(IQ4_NL, 32, 18, get_level(field(block + 2, 4, 16, i)) * half_at(block))
BLOCK_FORMAT(IQ4_XS, 256, 136,
             get_level(field(block + 8, 4, 16, i)) *
                 (half_at(block) * ((field(block + 4, 4, 1, i / 32) | field(block + 2, 2, 1, i / 32) << 4) - 32)))
BLOCK_FORMAT(Q2_K, 256, 84,
             field(block + 16, 2, 32, i) * (half_at(block + 80) * (block[i / 16] & 15)) -
                 half_at(block + 82) * (block[i / 16] >> 4))
BLOCK_FORMAT(Q3_K, 256, 110,
             ((field(block + 32, 2, 32, i) | field(block, 1, 32, i) << 2) - 4) *
                 (half_at(block + 108) * ((field(block + 96, 4, 8, i / 16) | field(block + 104, 2, 4, i / 16) << 4) - 32)))
BLOCK_FORMAT(Q4_K, 256, 144, k_value(block, i, field(block + 16, 4, 32, i)))
BLOCK_FORMAT(Q5_K, 256, 176, k_value(block, i, field(block + 48, 4, 32, i) | field(block + 16, 1, 32, i) << 4))
BLOCK_FORMAT(Q6_K, 256, 210,
             ((field(block, 4, 64, i) | field(block + 128, 2, 32, i) << 4) - 32) *
                 (half_at(block + 208) * as_char(block[192 + i / 16])))
