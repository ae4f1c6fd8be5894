/* The matmul of a processor without vectors or a cache. It reads both operands in place, and needs no scratch. */
#pragma once

#include "kernel.h"

/* One of the nested loops that make up the K dimension. The steps are in floats. */
typedef struct { long count, a_step, b_step; } SumLoop;

/* Element (i, j) of the result is the sum of a[i * a_row + ...] * b[j * b_column + ...] over three nested loops, so the
 * window of a convolution needs no unfolding. It is stored as
 * min(maximum, relu(sum * scale * scales[j] + residual + bias[j])), or as 0 unless 0 < gate < maximum.
 * The parts that are NULL, false or 0 are not applied, except `scale`. */
typedef struct {
    long m, n;
    const float *a, *b;
    long a_row, b_column;
    bool is_depthwise; /* column j then also adds j to the index into a. It requires a b_column of 1. */
    SumLoop loops[3];  /* the innermost first */
    float *c;
    const float *residual, *gate;
    long c_start, c_row; /* element (i, j) of c, residual and gate is at c_start + i * c_row + j */
    const float *scales, *bias;
    float scale, residual_change; /* the residual is multiplied by 1 + residual_change */
    float maximum;                /* with a gate, it only bounds the gate */
    bool relu;
} ScalarGemm;

void scalar_gemm(const ScalarGemm *p);
