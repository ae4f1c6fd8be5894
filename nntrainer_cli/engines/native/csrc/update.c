/* The optimizer steps of ops/update.py: in one sweep, or straight from the matmul that makes the gradient. */
#include "gemm.h"

typedef enum { SGD, ADAM, RULE_COUNT } Rule;

typedef struct {
    long count, tasks;
    Rule rule;
    bool torch_ref;
    double decay, beta1, beta2, epsilon, decoupled_decay; /* beta1 is also the momentum of SGD */
    const double *step, *factor;
    const float *gradient;
    float *weight, *first, *second; /* the moments; SGD's velocity, if it has one, is the first */

    /* Without `gradient`, it is a[m, k] b[k, n]. */
    long m, n, k;
    bool transpose_a, transpose_b;
    const float *a, *b;
    Gemm gemm;
    GemmPlan plan;
    long block_columns, slots, worker_scratch;
    float *packed_b, *scratch;
} Update;

/* The numbers of this step. */
typedef struct {
    const Update *update;
    float factor, decay, size, epsilon, shrink, beta1, beta2, rest1, rest2;
} Rates;

/* 1 - beta^t, for a whole t. On a microcontroller, pow and sqrt of doubles would take 4 KiB of flash. */
static double find_bias_correction(double beta, double t) {
#ifdef PORTABLE
    double power = 1;
    for (uint32_t exponent = t < UINT32_MAX ? t : UINT32_MAX; exponent; exponent >>= 1, beta *= beta)
        if (exponent & 1) power *= beta;
    return 1 - power;
#else
    return 1 - pow(beta, t);
#endif
}

static Rates rates_now(const Update *a) {
    double rate = a->step[STEP_LEARNING_RATE], t = a->step[STEP_ITERATION] + 1;
    double variance_correction = a->rule == ADAM ? find_bias_correction(a->beta2, t) : 1;
    double correction = IF_PORTABLE(sqrtf(variance_correction), sqrt(variance_correction));
    return (Rates){
        .update = a, .factor = a->factor ? *a->factor : 1, .decay = a->decay,
        .size = a->rule == ADAM ? rate * correction / find_bias_correction(a->beta1, t) : rate,
        .epsilon = a->torch_ref ? a->epsilon * correction : a->epsilon, .shrink = 1 - rate * a->decoupled_decay,
        .beta1 = a->beta1, .beta2 = a->beta2, .rest1 = 1 - a->beta1, .rest2 = 1 - a->beta2,
    };
}

/* Updates `count` elements, starting from element `at`. */
static void apply(const Rates *rates, long at, long count, const float *gradient) {
    const Rates r = *rates;
    const Update *a = r.update;
    const bool adam = a->rule == ADAM;
    float *weight = a->weight + at, *first = a->first ? a->first + at : NULL, *second = adam ? a->second + at : NULL;
    EACH_VECTOR(i, left, count) {
        vec w = load_part(weight + i, left), g = load_part(gradient + i, left) * r.factor + r.decay * w;
        if (adam) {
            vec m = r.beta1 * load_part(first + i, left) + r.rest1 * g;
            vec v = r.beta2 * load_part(second + i, left) + r.rest2 * g * g;
            store_part(first + i, m, left);
            store_part(second + i, v, left);
            g = m / (vsqrt(v) + r.epsilon);
            w *= r.shrink;
        } else if (first) {
            g += r.beta1 * load_part(first + i, left);
            store_part(first + i, g, left);
        }
        store_part(weight + i, w - r.size * g, left);
    }
}

static void bind_rule(Update *a, Binder *binder) {
    INT(rule); REAL(decay); REAL(beta1);
    IN(step, STEP_SIZE); OPTIONAL_IN(factor, 1); OUT(weight, a->count); OPTIONAL_OUT(first, a->count);
    REQUIRE(a->rule < RULE_COUNT);
    if (a->rule != ADAM) return;
    INT(torch_ref); REAL(beta2); REAL(epsilon); REAL(decoupled_decay); OUT(first, a->count); OUT(second, a->count);
}

static void update_part(const void *arguments, long task, int worker) {
    const Rates *rates = arguments;
    Range part = share(rates->update->count, LINE, task, rates->update->tasks);
    apply(rates, part.begin, part.end - part.begin, rates->update->gradient + part.begin);
}

BIND(update, Update) {
    INT(count); IN(gradient, a->count);
    bind_rule(a, binder);
    a->tasks = tasks_for(2 * a->count);
}
RUN(update, Update) {
    Rates rates = rates_now(a);
    parallel(a->tasks, update_part, &rates);
}

/* With state, the gradient is made a block at a time and used while it is in the cache. */
enum { BLOCK_ROWS = IF_PORTABLE(6, 48), BLOCK_COLUMNS = IF_PORTABLE(64, 512) };

static void pack_panel(const void *arguments, long task, int worker) {
    const Update *a = arguments;
    long column = task * PANEL;
    pack_b(a->k, min(PANEL, a->n - column), from(a->gemm.b, 0, column), a->packed_b + column * a->k);
}

static void update_block(const void *arguments, long task, int worker) {
    const Rates *rates = arguments;
    const Update *a = rates->update;
    long strips = ceil_div(a->m, BLOCK_ROWS);
    long row = task % strips * BLOCK_ROWS, column = task / strips * a->block_columns;
    float *block = a->scratch + slot_of(task, worker, a->tasks, a->slots) * a->worker_scratch;
    Gemm p = {
        .m = min(BLOCK_ROWS, a->m - row), .n = min(a->block_columns, a->n - column), .k = a->k,
        .a = from(a->gemm.a, row, 0), .packed_b = a->packed_b + column * a->k, .c = block,
    };
    p.c_row = p.n;
    gemm(&p, block + BLOCK_ROWS * a->block_columns);
    if (p.n == a->n) return apply(rates, row * a->n, p.m * p.n, block);
    for (long i = 0; i < p.m; i++) apply(rates, (row + i) * a->n + column, p.n, block + i * p.n);
}

BIND(update_from_matmul, Update) {
    POSITIVE(m); POSITIVE(n); POSITIVE(k); INT(transpose_a); INT(transpose_b);
    IN(a, a->m * a->k); IN(b, a->k * a->n);
    a->count = a->m * a->n;
    bind_rule(a, binder);
    a->gemm = whole_gemm(a->m, a->n, a->k, a->a, a->transpose_a, a->b, a->transpose_b, a->weight);
    if (!a->first) {
        a->plan = plan_gemm(&a->gemm, THREADS);
        SCRATCH(scratch, a->plan.scratch);
        return;
    }
    SCRATCH(packed_b, packed_b_size(a->k, a->n));
    a->gemm.packed_b = a->packed_b;
    a->block_columns = round_up(ceil_div(a->n, ceil_div(a->n, BLOCK_COLUMNS)), PANEL);
    a->worker_scratch = BLOCK_ROWS * a->block_columns + round_up(gemm_scratch(&a->gemm), LINE);
    a->tasks = ceil_div(a->m, BLOCK_ROWS) * ceil_div(a->n, a->block_columns);
    a->slots = min(a->tasks, THREADS);
    SCRATCH(scratch, a->slots * a->worker_scratch);
}
RUN(update_from_matmul, Update) {
    Rates rates = rates_now(a);
    if (a->first) {
        parallel(ceil_div(a->n, PANEL), pack_panel, a);
        parallel(a->tasks, update_block, &rates);
        return;
    }
    Gemm p = a->gemm; /* weight = (1 - rate decay) weight - rate factor a b */
    p.residual = a->weight;
    p.scaled = true;
    p.scale = -rates.size * rates.factor;
    p.residual_scale = 1 - rates.size * a->decay;
    parallel_gemm(&p, &a->plan, a->scratch);
}
