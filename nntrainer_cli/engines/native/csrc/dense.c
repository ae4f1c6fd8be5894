/* The kernels of a dense layer. */
#include "gemm.h"

typedef struct {
    long m, n, k, panel;
    bool transpose_a, transpose_b;
    Activation activation;
    const float *a, *b, *bias, *residual, *gate;
    float *c, *scratch;
    Gemm gemm;
    GemmPlan plan;
} MatMul;

BIND(matmul, MatMul) {
    POSITIVE(m); POSITIVE(n); POSITIVE(k); INT(transpose_a); INT(transpose_b); INT(activation); INT(panel);
    IN(a, a->m * a->k); IN(b, a->k * a->n); OUT(c, a->m * a->n);
    OPTIONAL_IN(bias, a->n); OPTIONAL_IN(residual, a->m * a->n); OPTIONAL_IN(gate, a->m * a->n);
    REQUIRE(a->activation < IF_PORTABLE(ACTIVATION_RELU6 + 1, ACTIVATION_COUNT));
    REQUIRE(!a->panel || (a->panel == PANEL && a->n % PANEL == 0 && !a->transpose_a));
    a->gemm = whole_gemm(a->m, a->n, a->k, a->a, a->transpose_a, a->b, a->transpose_b, a->c);
    a->gemm.bias = a->bias;
    a->gemm.residual = a->residual;
    a->gemm.activation = a->activation;
    a->gemm.gate = a->gate;
    a->plan = plan_gemm(&a->gemm, THREADS);
    if (IF_PORTABLE(false, a->panel)) plan_for_panels(&a->gemm, &a->plan, THREADS);
    SCRATCH(scratch, a->plan.scratch);
}
RUN(matmul, MatMul) { parallel_gemm(&a->gemm, &a->plan, a->scratch); }

/* c[s, h] = a[s, h] b[s, h] for each sample and channel. An operand with one sample or channel serves all. */
typedef struct {
    long m, n, k, a_samples, a_channels, b_samples, b_channels;
    bool transpose_a, transpose_b;
    const float *a, *b;
    float *c, *scratch;
    long samples, channels, worker_scratch;
    GemmPlan plan; /* where there are too few matmuls to give each thread its own */
} BatchedMatMul;

static Gemm gemm_at(const BatchedMatMul *a, long index) {
    long sample = index / a->channels, channel = index % a->channels;
    long in_a = sample % a->a_samples * a->a_channels + channel % a->a_channels;
    long in_b = sample % a->b_samples * a->b_channels + channel % a->b_channels;
    return whole_gemm(a->m, a->n, a->k, a->a + in_a * a->m * a->k, a->transpose_a, a->b + in_b * a->k * a->n,
                         a->transpose_b, a->c + index * a->m * a->n);
}

static void multiply_one(const void *arguments, long task, int worker) {
    const BatchedMatMul *a = arguments;
    Gemm p = gemm_at(a, task);
    gemm(&p, a->scratch + worker * a->worker_scratch);
}

BIND(batched_matmul, BatchedMatMul) {
    POSITIVE(m); POSITIVE(n); POSITIVE(k); INT(transpose_a); INT(transpose_b);
    POSITIVE(a_samples); POSITIVE(a_channels); POSITIVE(b_samples); POSITIVE(b_channels);
    a->samples = max(a->a_samples, a->b_samples);
    a->channels = max(a->a_channels, a->b_channels);
    IN(a, a->a_samples * a->a_channels * a->m * a->k);
    IN(b, a->b_samples * a->b_channels * a->k * a->n);
    OUT(c, a->samples * a->channels * a->m * a->n);
    Gemm first = gemm_at(a, 0);
    if (a->samples * a->channels < 2 * THREADS) a->plan = plan_gemm(&first, THREADS);
    else a->worker_scratch = round_up(gemm_scratch(&first), LINE);
    SCRATCH(scratch, a->plan.scratch + THREADS * a->worker_scratch);
}
RUN(batched_matmul, BatchedMatMul) {
    if (a->worker_scratch) return parallel(a->samples * a->channels, multiply_one, a);
    for (long index = 0; index < a->samples * a->channels; index++) {
        Gemm p = gemm_at(a, index);
        parallel_gemm(&p, &a->plan, a->scratch);
    }
}
