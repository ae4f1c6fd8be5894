/* Activation functions and softmax. */
#include "activation.h"

static const float SELU_SCALE = 1.05070098f, SELU_ALPHA = 1.67326324f;
static const float TANH_GELU_LINEAR = 1.59576912f, TANH_GELU_CUBIC = 1.59576912f * 0.044715f; /* 2 sqrt(2/pi) */

INLINE vec clip(vec x, float low, float high) { return vmin(splat(high), vmax(splat(low), x)); }
INLINE vec hard_sigmoid(vec x) { return clip(x / 6 + 0.5f, 0, 1); }
INLINE vec elu(vec x, float alpha) { return vrelu(x) + alpha * vexpm1(vmin(splat(0), x)); }
INLINE vec tanh_gelu_gate(vec x) { return vsigmoid(x * (TANH_GELU_LINEAR + TANH_GELU_CUBIC * x * x)); }
/* The derivative of x * sigmoid(u), given the sigmoid and du/dx. */
INLINE vec gated_derivative(vec x, vec gate, vec inner_derivative) { return gate + x * gate * (1 - gate) * inner_derivative; }

/* erfc(z) exp(z^2) is smooth in t = 2 / (2 + z): this interpolates it at Chebyshev points, for z up to 6. */
INLINE vec normal_cdf(vec x) {
    static const float terms[] = {
        -0.0318242887f, -0.0420038259f, 0.0966659484f, 0.0461446582f, -0.224581718f,
        -0.0843676193f, 0.625653363f, 1.20467458f, 1.12583356f, 0.378537421f,
    };
    vec t = 2 / (2 + vmin(splat(6), vabs(x) * 0.707106781f)) - 0.625f, series = splat(terms[0]);
    UNROLL for (size_t i = 1; i < sizeof terms / sizeof *terms; i++) series = series * t + terms[i];
    vec tail = 0.5f * vexp(-0.5f * x * x) * series;
    return choose(x < 0, tail, 1 - tail);
}

INLINE vec value(Activation function, vec x) {
    switch (function) {
    case ACTIVATION_RELU: return vrelu(x);
    case ACTIVATION_RELU6: return clip(x, 0, 6);
    case ACTIVATION_LEAKY_RELU: return vmax(0.01f * x, x);
    case ACTIVATION_SIGMOID: return vsigmoid(x);
    case ACTIVATION_HARD_SIGMOID: return hard_sigmoid(x);
    case ACTIVATION_TANH: return vtanh(x);
    case ACTIVATION_SWISH: return x * vsigmoid(x);
    case ACTIVATION_HARD_SWISH: return x * hard_sigmoid(x);
    case ACTIVATION_GELU: return x * normal_cdf(x);
    case ACTIVATION_TANH_GELU: return x * tanh_gelu_gate(x);
    case ACTIVATION_SIGMOID_GELU: return x * vsigmoid(1.702f * x);
    case ACTIVATION_SOFTPLUS: return vsoftplus(x);
    case ACTIVATION_ELU: return elu(x, 1);
    case ACTIVATION_SELU: return SELU_SCALE * elu(x, SELU_ALPHA);
    case ACTIVATION_MISH: return x * vtanh(vsoftplus(x));
    default: return x;
    }
}

INLINE vec derivative(Activation function, vec s) {
    vec one = splat(1);
    switch (function) {
    case ACTIVATION_RELU: return keep(s > 0, one);
    case ACTIVATION_RELU6: return keep((s > 0) & (s < 6), one);
    case ACTIVATION_LEAKY_RELU: return choose(s >= 0, one, splat(0.01f));
    case ACTIVATION_SIGMOID: return s * (1 - s);
    case ACTIVATION_HARD_SIGMOID: return keep((s > 0) & (s < 1), one / 6);
    case ACTIVATION_TANH: return 1 - s * s;
    case ACTIVATION_SWISH: return gated_derivative(s, vsigmoid(s), one);
    case ACTIVATION_HARD_SWISH: return keep(~(s <= -3), choose(s < 3, s / 3 + 0.5f, one));
    case ACTIVATION_GELU: return normal_cdf(s) + s * vexp(-0.5f * s * s) * 0.39894228f;
    case ACTIVATION_TANH_GELU:
        return gated_derivative(s, tanh_gelu_gate(s), TANH_GELU_LINEAR + 3 * TANH_GELU_CUBIC * s * s);
    case ACTIVATION_SIGMOID_GELU: return gated_derivative(s, vsigmoid(1.702f * s), splat(1.702f));
    case ACTIVATION_SOFTPLUS: return vsigmoid(s);
    case ACTIVATION_ELU: return vexp(vmin(splat(0), s));
    case ACTIVATION_SELU: return SELU_SCALE * choose(s > 0, one, SELU_ALPHA * vexp(vmin(splat(0), s)));
    case ACTIVATION_MISH: {
        vec t = vtanh(vsoftplus(s));
        return t + s * (1 - t * t) * vsigmoid(s);
    }
    default: return one;
    }
}

/* A loop for each function, so that the choice is made once. */
void activate(Activation function, long count, const float *x, float *y) {
#define VALUE_LOOP(name)                                                                           \
    if (function == ACTIVATION_##name)                                                             \
        EACH_VECTOR(i, left, count) store_part(y + i, value(ACTIVATION_##name, load_part(x + i, left)), left);
    EACH_ACTIVATION(VALUE_LOOP)
}

void activate_gradient(Activation function, long count, const float *dy, const float *saved, float *dx) {
#define DERIVATIVE_LOOP(name)          \
    if (function == ACTIVATION_##name) \
        EACH_VECTOR(i, left, count)    \
            store_part(dx + i, load_part(dy + i, left) * derivative(ACTIVATION_##name, load_part(saved + i, left)), left);
    EACH_ACTIVATION(DERIVATIVE_LOOP)
}

typedef struct {
    long count, tasks;
    Activation function;
    const float *x, *dy; /* with dy, x is what was saved and y the derivative */
    float *y;
} Activate;

static void activate_part(const void *arguments, long task, int worker) {
    const Activate *a = arguments;
    Range part = share(a->count, LINE, task, a->tasks);
    long at = part.begin, count = part.end - at;
    if (a->dy) activate_gradient(a->function, count, a->dy + at, a->x + at, a->y + at);
    else activate(a->function, count, a->x + at, a->y + at);
}

BIND(activation, Activate) {
    INT(count); INT(function); IN(x, a->count); OPTIONAL_IN(dy, a->count); OUT(y, a->count);
    REQUIRE(a->function < ACTIVATION_COUNT);
    a->tasks = tasks_for(a->count);
}
RUN(activation, Activate) { parallel(a->tasks, activate_part, a); }

float softmax_row(long width, const float *x, float *y) {
    float peak = largest(width, x);
    vec sums = {0};
    EACH_VECTOR(i, left, width) {
        vec exponentials = keep(first_lanes(left), vexp(load_part(x + i, left) - peak));
        sums += exponentials;
        store_part(y + i, exponentials, left);
    }
    float sum = sum_lanes(sums), inverse = 1 / sum;
    EACH_VECTOR(i, left, width) store_part(y + i, load_part(y + i, left) * inverse, left);
    return peak + vlog(splat(sum))[0];
}

void softmax_gradient_row(long width, const float *dy, const float *y, float *dx) {
    vec sums = {0};
    EACH_VECTOR(i, left, width) sums += load_part(dy + i, left) * load_part(y + i, left);
    float sum = sum_lanes(sums);
    EACH_VECTOR(i, left, width) store_part(dx + i, load_part(y + i, left) * (load_part(dy + i, left) - sum), left);
}

typedef struct {
    long rows, width, tasks;
    const float *x, *dy; /* with dy, x is the softmax and y the derivative */
    float *y;
} Softmax;

static void softmax_part(const void *arguments, long task, int worker) {
    const Softmax *a = arguments;
    Range rows = share(a->rows, 1, task, a->tasks);
    for (long at = rows.begin * a->width; at < rows.end * a->width; at += a->width) {
        if (a->dy) softmax_gradient_row(a->width, a->dy + at, a->x + at, a->y + at);
        else softmax_row(a->width, a->x + at, a->y + at);
    }
}

BIND(softmax, Softmax) {
    INT(rows); POSITIVE(width);
    long count = a->rows * a->width;
    IN(x, count); OPTIONAL_IN(dy, count); OUT(y, count);
    a->tasks = tasks_for(4 * count);
}
RUN(softmax, Softmax) { parallel(a->tasks, softmax_part, a); }
