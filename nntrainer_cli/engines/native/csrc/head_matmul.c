/* The matmuls of attention where its weights are a tensor of their own: HeadScores and HeadMix. */
#include "gemm.h"

/* c[m, n] = scale a[m, k] b[k, n] for each sample and head. A sequence is (samples, rows, heads, columns), and
 * scores are (samples, heads, rows, columns). b is a sequence. If `mixes`, a holds scores and c is a sequence;
 * otherwise it is the other way round. */
typedef struct {
    long samples, heads, m, n, k, slots, slot_size;
    bool mixes, transpose_a, transpose_b;
    float scale;
    const float *a, *b;
    float *c, *scratch;
} HeadMatMul;

/* Where a matrix starts in its tensor, and the distance between its rows. */
typedef struct { long start, stride; } Place;

static Place place_of(const HeadMatMul *a, long index, long rows, long columns, bool in_sequence) {
    if (!in_sequence) return (Place){index * rows * columns, columns};
    return (Place){(index / a->heads * rows * a->heads + index % a->heads) * columns, a->heads * columns};
}

static Matrix operand_of(const HeadMatMul *a, long index, const float *x, long rows, long columns, bool transposed,
                        bool in_sequence) {
    const Place place = place_of(a, index, transposed ? columns : rows, transposed ? rows : columns, in_sequence);
    return transposed ? by_columns(x + place.start, place.stride) : by_rows(x + place.start, place.stride);
}

static Gemm gemm_of(const HeadMatMul *a, long index) {
    const Place c = place_of(a, index, a->m, a->n, a->mixes);
    return (Gemm){
        .m = a->m, .n = a->n, .k = a->k, .c = a->c + c.start, .c_row = c.stride,
        .a = operand_of(a, index, a->a, a->m, a->k, a->transpose_a, !a->mixes),
        .b = operand_of(a, index, a->b, a->k, a->n, a->transpose_b, true),
        .scaled = true, .scale = a->scale, .residual_scale = 1,
    };
}

static void head_matmul_part(const void *arguments, long task, int worker) {
    const HeadMatMul *a = arguments;
    const Gemm p = gemm_of(a, task);
    gemm(&p, a->scratch + slot_of(task, worker, a->samples * a->heads, a->slots) * a->slot_size);
}

BIND(head_matmul, HeadMatMul) {
    POSITIVE(samples); POSITIVE(heads); POSITIVE(m); POSITIVE(n); POSITIVE(k);
    INT(mixes); INT(transpose_a); INT(transpose_b); REAL(scale);
    const long count = a->samples * a->heads;
    IN(a, count * a->m * a->k); IN(b, count * a->k * a->n); OUT(c, count * a->m * a->n);
    const Gemm first = gemm_of(a, 0);
    a->slots = min(count, THREADS), a->slot_size = round_up(gemm_scratch(&first), LINE);
    SCRATCH(scratch, a->slots * a->slot_size);
}
RUN(head_matmul, HeadMatMul) { parallel(a->samples * a->heads, head_matmul_part, a); }
