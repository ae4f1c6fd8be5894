/* The activation functions and their derivatives, as in ops/activation.py. */
#pragma once

#include "kernel.h"

/* lowerings/activation.py lists the names in this order. */
#define EACH_ACTIVATION(X)                                                                          \
    X(NONE) X(RELU) X(RELU6) X(LEAKY_RELU) X(SIGMOID) X(HARD_SIGMOID) X(TANH) X(SWISH) X(HARD_SWISH) \
    X(GELU) X(TANH_GELU) X(SIGMOID_GELU) X(SOFTPLUS) X(ELU) X(SELU) X(MISH)
#define ACTIVATION_NAME(name) ACTIVATION_##name,
typedef enum { EACH_ACTIVATION(ACTIVATION_NAME) ACTIVATION_COUNT } Activation;

/* y = function(x), and dx = dy * derivative(saved), on one thread and perhaps in place. `saved` is the output for the
 * functions up to TANH and the input for the rest. */
void activate(Activation function, long count, const float *x, float *y);
void activate_gradient(Activation function, long count, const float *dy, const float *saved, float *dx);

/* The softmax of one row, perhaps in place. Returns the logarithm of the sum of exp(x). */
float softmax_row(long width, const float *x, float *y);
/* The gradient of that row's x, from its y. It too may be in place. */
void softmax_gradient_row(long width, const float *dy, const float *y, float *dx);

/* The largest of a row. May pass over a NaN. */
INLINE float largest(long width, const float *x) {
    vec lowest = splat(-INFINITY), peaks = lowest;
    EACH_VECTOR(i, left, width) peaks = vmax(choose(first_lanes(left), load_part(x + i, left), lowest), peaks);
    return max_lanes(peaks);
}

/* The second term makes up for what rounding 1 + small loses. */
INLINE vec vsoftplus(vec x) {
    vec small = vexp(-vabs(x)), sum = 1 + small;
    return vrelu(x) + (vlog(sum) + (small - (sum - 1)) / sum);
}
