/* The matmul for `compute_type = BF16`: both operands are rounded to bfloat16, and the sums are float32.
 *
 * Operands are rounded a block at a time, on their way into the cache, so no rounded copy of a tensor exists.
 * Where the processor has the instructions they become the pairs of bf16_pairs.c, and elsewhere they stay floats. */
#pragma once

#include "packed.h"
#include "gemm_tile.h"

/* The nearest bfloat16, with ties to even. It is the upper half of a float. */
INLINE vec round_to_bf16(vec x) {
    const uvec bits = (uvec)x;
    return choose(x == x, (vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000), splat(NAN));
}

INLINE void copy_rounded(float *y, const float *x, long count) {
    EACH_VECTOR(i, left, count) store_part(y + i, round_to_bf16(load_part(x + i, left)), left);
}

/* A matrix that is the operand or, if `transposed`, its transpose. Its rows lie in memory, `stride` floats apart;
 * or there is no `data`, and `read` makes a part of a row from `source`. If it does so from values that lie in the
 * same order, `encoded` says where, so that they can be fetched ahead. */
typedef struct {
    const float *data;
    long stride;
    bool transposed;
    void (*read)(const void *source, long row, Range columns, float *to);
    const void *source;
    const Encoded *encoded;
    bool is_bf16; /* so `encoded` holds what rounding would give */
} Operand;

/* c[m, n] = activation(a[m, k] b[k, n] * scale[n] + bias[n] + residual[m, n]), times the derivative of `gated` at gate[m, n].
 * What is left out is not applied. The residual may be c itself. */
typedef struct {
    long m, n, k;
    Operand a, b;
    float *c;
    const float *scale, *bias, *residual, *gate;
    Activation activation, gated;
} Bf16Gemm;

/* As plan_gemm and parallel_gemm. A plan also serves for fewer rows, and for any processor. */
GemmPlan plan_bf16_gemm(const Bf16Gemm *p, int threads);
void bf16_gemm(const Bf16Gemm *p, const GemmPlan *plan, float *scratch);

/* As plan_packed_gemm and packed_gemm. */
long plan_bf16_packed_gemm(Packed *a, int threads);
void bf16_packed_gemm(const Packed *a);

/* How rounded values are held and multiplied. The instructions take two bfloat16 that are neighbours along k in the
 * 32 bits of a lane. Such a pair is stored and moved as if it were a float. */
typedef struct {
    long per_lane;
    /* Both round x[lines, depth]. Where x runs along its depth, lane p of line i goes to to[i * stride + p]. Where it
     * runs across its lines, that goes to to[p * stride + i]. */
    void (*round_along)(long lines, long depth, Matrix x, float *to, long stride);
    void (*round_across)(long lines, long depth, Matrix x, float *to, long stride);
    const Tiles *tiles;
} Form;

/* NULL where the processor or the build has no such instructions. */
const Form *pair_form(void);
