/* A matrix in one of the encodings of ops/encoding.py, for any kernel to read. */
#pragma once

#include "gemm.h"

typedef enum {
    FP16, QINT8, Q4_0, BF16, Q8_0, Q5_0, Q4_K, Q5_K, Q6_K, FP32, Q4_1, Q5_1, Q2_K, Q3_K, IQ4_NL, IQ4_XS, STORAGE_COUNT
} Storage;

enum { GROUP = 32 }; /* A block has one group of values, or eight. */

INLINE long groups_in_block(Storage storage) {
    return storage == Q2_K || storage == Q3_K || storage == Q4_K || storage == Q5_K || storage == Q6_K || storage == IQ4_XS ? 8 : 1;
}

INLINE long block_bytes(Storage storage) {
    static const uint8_t SIZES[STORAGE_COUNT] = {
        [FP16] = 64, [BF16] = 64, [Q4_0] = 18, [Q4_1] = 20, [Q5_0] = 22, [Q5_1] = 24, [Q8_0] = 34, [IQ4_NL] = 18,
        [Q2_K] = 84, [Q3_K] = 110, [Q4_K] = 144, [Q5_K] = 176, [Q6_K] = 210, [IQ4_XS] = 136};
    return SIZES[storage];
}

/* The values of the codes of IQ4_NL and IQ4_XS. */
#define IQ4_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

/* The cases of a switch that call function(storage, ...) with a block format as a constant. */
#define BLOCK_FORMAT_CASES(function, ...)                     \
    case Q4_0: function(Q4_0, __VA_ARGS__); break;            \
    case Q4_1: function(Q4_1, __VA_ARGS__); break;            \
    case Q5_0: function(Q5_0, __VA_ARGS__); break;            \
    case Q5_1: function(Q5_1, __VA_ARGS__); break;            \
    case Q8_0: function(Q8_0, __VA_ARGS__); break;            \
    case IQ4_NL: function(IQ4_NL, __VA_ARGS__); break;        \
    case IQ4_XS: function(IQ4_XS, __VA_ARGS__); break;        \
    case Q2_K: function(Q2_K, __VA_ARGS__); break;            \
    case Q3_K: function(Q3_K, __VA_ARGS__); break;            \
    case Q4_K: function(Q4_K, __VA_ARGS__); break;            \
    case Q5_K: function(Q5_K, __VA_ARGS__); break;            \
    default: function(Q6_K, __VA_ARGS__)

typedef struct {
    Encoded encoded; /* first, so that it leads to the rest */
    Storage storage;
    long height, width; /* of the stored matrix; the width is the weight's last axis */
    const uint8_t *packed;
    const float *values; /* how FP32 is given */
    float *y;
    /* Of the matmul: y[m, n] = x[m, k] b + bias, with b stored as [k, n] or, if transposed, as [n, k]. */
    long m, n, k;
    bool transposed, by_dots;
    const float *x, *bias;
    GemmPlan plan;
    float *scratch;
    /* Of dynamic_int8.h. */
    long thread_count;
    bool has_dot_product;
} Packed;

/* Takes the arguments storage, height, width, and packed or values. */
void bind_matrix(Packed *a, Binder *binder);

/* `count` values from position `start` on, in row-major order. */
void expand_range(const Packed *a, long start, long count, float *y);

/* Once m and transposed are set. Returns the floats of scratch, which are enough for any smaller m. */
long plan_packed_gemm(Packed *a, int threads);
/* On all threads. Not from inside a task. */
void packed_gemm(const Packed *a);
