/* The activation functions and their derivatives, under the names of ops/activation.py. A derivative takes what the
 * forward pass saved: the output `y` where that is enough, else the input `x`. */

#define OF_OUTPUT(name, value, derivative)             \
    INLINE float name##_value(float x) { return value; }           \
    INLINE float name##_derivative(float y) { return derivative; } \
    INLINE float name##_derivative_at_input(float x) { return name##_derivative(name##_value(x)); }
#define OF_INPUT(name, value, derivative)              \
    INLINE float name##_value(float x) { return value; }           \
    INLINE float name##_derivative(float x) { return derivative; } \
    INLINE float name##_derivative_at_input(float x) { return name##_derivative(x); }

INLINE float limited(float x, float high) { return x < 0 ? 0 : x > high ? high : x; }
INLINE float logistic(float x) { return 1 / (1 + exp(-x)); }
INLINE float normal_cdf(float x) { return 0.5f * erfc(-M_SQRT1_2_F * x); }
INLINE float tanh_gelu_gate(float x) { return logistic(1.59576912f * (x + 0.044715f * x * x * x)); }

/* The derivative of x * sigmoid(u), given the sigmoid and du/dx. */
INLINE float gated_derivative(float x, float gate, float inner_derivative) { return gate + x * gate * (1 - gate) * inner_derivative; }

OF_OUTPUT(none, x, 1)
OF_OUTPUT(relu, rectified(x), y > 0)
OF_OUTPUT(relu6, limited(x, 6), y > 0 && y < 6)
OF_OUTPUT(leaky_relu, x < 0 ? 0.01f * x : x, y >= 0 ? 1 : 0.01f)
OF_OUTPUT(sigmoid, logistic(x), y * (1 - y))
OF_OUTPUT(hard_sigmoid, limited(x / 6 + 0.5f, 1), y > 0 && y < 1 ? 1 / 6.0f : 0)
OF_OUTPUT(tanh, tanh(x), 1 - y * y)
OF_INPUT(swish, x * logistic(x), gated_derivative(x, logistic(x), 1))
OF_INPUT(hard_swish, x * hard_sigmoid_value(x), x <= -3 ? 0 : x < 3 ? x / 3 + 0.5f : 1)
OF_INPUT(gelu, x * normal_cdf(x), normal_cdf(x) + 0.39894228f * x * exp(-0.5f * x * x))
OF_INPUT(tanh_gelu, x * tanh_gelu_gate(x), gated_derivative(x, tanh_gelu_gate(x), 1.59576912f * (1 + 0.134145f * x * x)))
OF_INPUT(sigmoid_gelu, x * logistic(1.702f * x), gated_derivative(x, logistic(1.702f * x), 1.702f))
OF_INPUT(softplus, rectified(x) + log1p(exp(-fabs(x))), logistic(x))
OF_INPUT(elu, x > 0 ? x : expm1(x), x > 0 ? 1 : exp(x))
OF_INPUT(selu, 1.05070098f * (x > 0 ? x : 1.67326324f * expm1(x)), 1.05070098f * (x > 0 ? 1 : 1.67326324f * exp(x)))
OF_INPUT(mish, x * tanh(softplus_value(x)),
         tanh(softplus_value(x)) + 4 * x * logistic(2 * softplus_value(x)) * logistic(-2 * softplus_value(x)) * logistic(x))
