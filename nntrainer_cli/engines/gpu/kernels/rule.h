/* The optimizers of ops/update.py. */
#include "wide.h"

typedef struct {
    bool adam, stopped;
    __global float *first, *second;
    float decay, beta1, rest1, beta2, rest2, epsilon, size, shrink;
} Rule;

/* `rest` is 1 - beta, and it and the logarithm were worked out before beta was rounded to a float. */
INLINE Rule corrected(Rule rule, const __global ulong *step, float log_beta1, float log_beta2, bool torch_ref) {
    rule.size = float_of(step[STEP_LEARNING_RATE]);
    if (rule.adam) {
        float t = float_of(step[STEP_ITERATION]) + 1, correction = sqrt(-expm1(t * log_beta2));
        rule.shrink *= rule.size;
        rule.size *= correction / -expm1(t * log_beta1);
        if (torch_ref) rule.epsilon *= correction;
    }
    return rule;
}
#define GIVEN_RULE                                                                                                  \
    corrected(LITERAL(Rule){ADAM, *stopped, first, second, decay, beta1, rest1, beta2, rest2, epsilon, 0, decoupled_decay}, step, log_beta1, \
              log_beta2, torch_ref)

/* `count` and `whole` are as in load_vec4. */
INLINE void apply_rule(Rule rule, __global float *weight, int at, int count, bool whole, float4 gradient) {
    if (rule.stopped) return;
    float4 w = load_vec4(weight + at, count, whole), g = rule.decay != 0 ? gradient + rule.decay * w : gradient;
    if (rule.adam) {
        float4 m = rule.beta1 * load_vec4(rule.first + at, count, whole) + rule.rest1 * g;
        float4 v = rule.beta2 * load_vec4(rule.second + at, count, whole) + rule.rest2 * g * g;
        store_vec4(rule.first + at, count, whole, m);
        store_vec4(rule.second + at, count, whole, v);
        g = m / (sqrt(v) + rule.epsilon);
        w -= rule.shrink * w;
    } else if (rule.first) {
        g += rule.beta1 * load_vec4(rule.first + at, count, whole);
        store_vec4(rule.first + at, count, whole, g);
    }
    store_vec4(weight + at, count, whole, w - rule.size * g);
}
