/* The matmul of a language model under `compute_type = INT8`, as in ops/dynamic_int8.py.
 *
 * The bits of a row of y depend only on that row of x: not on m, the thread count or the processor's dot product. */
#pragma once

#include "packed.h"

/* They replace plan_packed_gemm and packed_gemm, for any storage. */
long plan_dynamic_int8_gemm(Packed *a, int threads);
void dynamic_int8_gemm(const Packed *a);

/* What those call for a matrix that has no int8 path. It computes in float32. */
long plan_rowwise_gemm(const Packed *a);
void rowwise_gemm(const Packed *a);
