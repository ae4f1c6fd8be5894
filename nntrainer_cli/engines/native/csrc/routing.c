/* The routing weights of a mixture of experts, and the activation that applies them, as in ops/experts.py. */
#include "activation.h"

typedef struct {
    long tokens, experts, top_k, tasks;
    bool normalize;
    const float *logits, *dweights;
    const int32_t *positions;
    int32_t *indices;
    float *weights, *dlogits;
} Route;

/* Whether `x` is selected before a logit of a lower index. A NaN is, so that it reaches the loss. */
INLINE bool outranks(float x, float earlier) { return x > earlier || (x != x && earlier == earlier); }

/* An insertion sort that keeps the `top_k` largest. */
static void select_experts(const Route *a, const float *logits, int32_t *indices) {
    for (long expert = 0; expert < a->experts; expert++) {
        long slot = min(expert, a->top_k);
        for (; slot > 0 && outranks(logits[expert], logits[indices[slot - 1]]); slot--)
            if (slot < a->top_k) indices[slot] = indices[slot - 1];
        if (slot < a->top_k) indices[slot] = expert;
    }
}

static void route_token(const Route *a, const float *logits, int32_t *indices, float *weights) {
    select_experts(a, logits, indices);
    for (long j = 0; j < a->top_k; j++) weights[j] = logits[indices[j]];
    if (a->normalize) {
        softmax_row(a->top_k, weights, weights);
        return;
    }
    const float peak = weights[0];
    vec sums = {0};
    EACH_VECTOR(i, left, a->experts) sums += keep(first_lanes(left), vexp(load_part(logits + i, left) - peak));
    const float inverse = 1 / sum_lanes(sums);
    EACH_VECTOR(j, left, a->top_k) store_part(weights + j, vexp(load_part(weights + j, left) - peak) * inverse, left);
}

static void route_part(const void *arguments, long task, int worker) {
    const Route *a = arguments;
    const Range part = share(a->tokens, 1, task, a->tasks);
    for (long token = part.begin; token < part.end; token++) {
        int32_t *indices = a->indices + token * a->top_k;
        float *weights = a->weights + token * a->top_k;
        if (!a->positions || a->positions[token] >= 0) route_token(a, a->logits + token * a->experts, indices, weights);
        else for (long j = 0; j < a->top_k; j++) indices[j] = -1, weights[j] = 0;
    }
}

static void bind_route(Route *a, Binder *binder) {
    POSITIVE(tokens); POSITIVE(experts); POSITIVE(top_k); INT(normalize);
    REQUIRE(a->top_k <= a->experts);
    IN(logits, a->tokens * a->experts);
    a->tasks = tasks_for(16 * (int64_t)a->tokens * a->experts);
}

BIND(route, Route) {
    bind_route(a, binder);
    OPTIONAL_IN(positions, a->tokens); OUT(indices, a->tokens * a->top_k); OUT(weights, a->tokens * a->top_k);
}
RUN(route, Route) { parallel(a->tasks, route_part, a); }

static void route_gradient_part(const void *arguments, long task, int worker) {
    const Route *a = arguments;
    const Range part = share(a->tokens, 1, task, a->tasks);
    for (long token = part.begin; token < part.end; token++) {
        const int32_t *indices = a->indices + token * a->top_k;
        const float *weights = a->weights + token * a->top_k, *dweights = a->dweights + token * a->top_k;
        float *dlogits = a->dlogits + token * a->experts, total = 0;
        for (long j = 0; j < a->top_k; j++) total += weights[j] * dweights[j];
        if (a->normalize) {
            memset(dlogits, 0, a->experts * sizeof(float));
        } else {
            softmax_row(a->experts, a->logits + token * a->experts, dlogits);
            EACH_VECTOR(i, left, a->experts) store_part(dlogits + i, load_part(dlogits + i, left) * -total, left);
        }
        for (long j = 0; j < a->top_k; j++)
            if (indices[j] >= 0 && indices[j] < a->experts)
                dlogits[indices[j]] += weights[j] * (a->normalize ? dweights[j] - total : dweights[j]);
    }
}

BIND(route_gradient, Route) {
    bind_route(a, binder);
    const long assignments = a->tokens * a->top_k;
    IN(indices, assignments); IN(weights, assignments); IN(dweights, assignments); OUT(dlogits, a->tokens * a->experts);
}
RUN(route_gradient, Route) { parallel(a->tasks, route_gradient_part, a); }

typedef struct {
    long rows, width, tasks;
    Activation function;
    const float *gate_up, *weights, *dy;
    float *y, *dgate_up, *dweights;
} ExpertActivation;

static void activate_rows(const void *arguments, long task, int worker) {
    const ExpertActivation *a = arguments;
    const Range part = share(a->rows, 1, task, a->tasks);
    for (long row = part.begin; row < part.end; row++) {
        const float *gate = a->gate_up + 2 * row * a->width, *up = gate + a->width, weight = a->weights[row];
        float *y = a->y + row * a->width;
        activate(a->function, a->width, gate, y);
        EACH_VECTOR(i, left, a->width) store_part(y + i, load_part(y + i, left) * load_part(up + i, left) * weight, left);
    }
}

static void bind_expert_activation(ExpertActivation *a, Binder *binder) {
    POSITIVE(rows); POSITIVE(width); INT(function);
    REQUIRE(a->function < ACTIVATION_COUNT);
    IN(gate_up, 2 * a->rows * a->width); IN(weights, a->rows);
    a->tasks = tasks_for(2 * (int64_t)a->rows * a->width);
}

BIND(expert_activation, ExpertActivation) {
    bind_expert_activation(a, binder);
    OUT(y, a->rows * a->width);
}
RUN(expert_activation, ExpertActivation) { parallel(a->tasks, activate_rows, a); }

/* `dgate_up` may be `gate_up`, so a block's activations and their gradients pass through the stack. */
static void differentiate_rows(const void *arguments, long task, int worker) {
    enum { BLOCK = IF_PORTABLE(16, 256) };
    const ExpertActivation *a = arguments;
    const Range part = share(a->rows, 1, task, a->tasks);
    for (long row = part.begin; row < part.end; row++) {
        const float weight = a->weights[row];
        vec sums = {0};
        for (long start = 0; start < a->width; start += BLOCK) {
            const long count = min(BLOCK, a->width - start), offset = 2 * row * a->width + start;
            const float *gate = a->gate_up + offset, *up = gate + a->width, *dy = a->dy + row * a->width + start;
            float *dgate = a->dgate_up + offset, *dup = dgate + a->width, activated[BLOCK], dactivated[BLOCK];
            activate(a->function, count, gate, activated);
            EACH_VECTOR(i, left, count) {
                const vec dys = load_part(dy + i, left), values = load_part(activated + i, left);
                const vec products = dys * load_part(up + i, left);
                sums += products * values;
                store_part(dactivated + i, products * weight, left);
                store_part(dup + i, dys * weight * values, left);
            }
            activate_gradient(a->function, count, dactivated, a->function <= ACTIVATION_TANH ? activated : gate, dgate);
        }
        a->dweights[row] = sum_lanes(sums);
    }
}

BIND(expert_activation_gradient, ExpertActivation) {
    bind_expert_activation(a, binder);
    IN(dy, a->rows * a->width); OUT(dgate_up, 2 * a->rows * a->width); OUT(dweights, a->rows);
}
RUN(expert_activation_gradient, ExpertActivation) { parallel(a->tasks, differentiate_rows, a); }
