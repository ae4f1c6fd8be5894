/* Dense layers with bfloat16 operands, and the rounding alone. */
#include "bf16.h"

static void read_encoded(const void *source, long row, Range columns, float *to) {
    const Packed *b = source;
    expand_range(b, row * b->width + columns.begin, columns.end - columns.begin, to);
}

static Bf16Gemm as_bf16_gemm(const Packed *a) {
    const long n = a->transposed ? a->height : a->width, k = a->transposed ? a->width : a->height;
    return (Bf16Gemm){
        a->m, n, k, .a = {a->x, k}, .c = a->y, .bias = a->bias,
        .b = {a->values, a->width, a->transposed, read_encoded, a, a->values ? NULL : &a->encoded, a->storage == BF16},
    };
}

long plan_bf16_packed_gemm(Packed *a, int threads) {
    const Bf16Gemm p = as_bf16_gemm(a);
    a->plan = plan_bf16_gemm(&p, threads);
    return a->plan.scratch;
}

void bf16_packed_gemm(const Packed *a) {
    const Bf16Gemm p = as_bf16_gemm(a);
    bf16_gemm(&p, &a->plan, a->scratch);
}

/* As `matmul`, with a b in any encoding. */
typedef struct {
    Packed b;
    long m;
    bool transpose_a, transpose_b;
    Activation activation;
    const float *a, *bias, *residual, *gate;
    float *c, *scratch;
    GemmPlan plan;
} MatMul;

static Bf16Gemm gemm_of(const MatMul *a) {
    Bf16Gemm p = as_bf16_gemm(&a->b);
    p.a = (Operand){a->a, a->transpose_a ? p.m : p.k, a->transpose_a};
    p.c = a->c, p.bias = a->bias, p.residual = a->residual, p.activation = a->activation;
    p.gate = a->gate, p.gated = ACTIVATION_RELU;
    return p;
}

BIND(bf16_matmul, MatMul) {
    bind_matrix(&a->b, binder);
    a->b.m = POSITIVE(m);
    a->b.transposed = INT(transpose_b);
    INT(transpose_a); INT(activation);
    REQUIRE(a->activation < ACTIVATION_COUNT);
    const long n = gemm_of(a).n, k = gemm_of(a).k;
    IN(a, a->m * k); OUT(c, a->m * n);
    OPTIONAL_IN(bias, n); OPTIONAL_IN(residual, a->m * n); OPTIONAL_IN(gate, a->m * n);
    const Bf16Gemm p = gemm_of(a);
    a->plan = plan_bf16_gemm(&p, THREADS);
    SCRATCH(scratch, a->plan.scratch);
}
RUN(bf16_matmul, MatMul) {
    const Bf16Gemm p = gemm_of(a);
    bf16_gemm(&p, &a->plan, a->scratch);
}

typedef struct { long count; const float *x; float *y; } Rounding;

static void round_part(const void *arguments, long task, int worker) {
    const Rounding *a = arguments;
    const Range part = share(a->count, LINE, task, tasks_for(a->count));
    copy_rounded(a->y + part.begin, a->x + part.begin, part.end - part.begin);
}

/* For the operands of a routine that is faster in float32 than any plain matmul. */
BIND(bf16_round, Rounding) { INT(count); IN(x, a->count); OUT(y, a->count); }
RUN(bf16_round, Rounding) { parallel(tasks_for(a->count), round_part, a); }
