/* Losses, and other sums over a whole tensor. Each group writes its part as a double, and `total` adds those up. */
#include "activation.h"
#include "classes.h"
#include "wide.h"

#define TINY 1e-20f

/* Of a row: its largest value, the sum of exp(x - peak), and the sum of its labels. Only a softmax has them. */
typedef struct {
    float peak, total, mass;
} Row;

INLINE float mse_term(float x, float y, Row row) { return (x - y) * (x - y); }
INLINE float mse_derivative(float x, float y, Row row) { return 2 * (x - y); }
INLINE float mae_term(float x, float y, Row row) { return fabs(x - y); }
INLINE float mae_derivative(float x, float y, Row row) { return isnan(x - y) ? NAN : sign(x - y); }
INLINE float cross_sigmoid_term(float x, float y, Row row) { return softplus_value(x) - x * y; }
INLINE float cross_sigmoid_derivative(float x, float y, Row row) { return logistic(x) - y; }
INLINE float cross_softmax_term(float x, float y, Row row) { return -y * log(exp(x - row.peak) / row.total + TINY); }
INLINE float cross_softmax_derivative(float x, float y, Row row) { return exp(x - row.peak) / row.total * row.mass - y; }
INLINE float kld_term(float x, float y, Row row) { return y * (log(y + TINY) - log(x + TINY)); }
INLINE float kld_derivative(float x, float y, Row row) { return -y / (x + TINY); }

/* A label is a value for each column or, if CLASSES, a class id for the row. The last row may be short. */
#define LABEL(i) (CLASSES ? ((i) == label[number] ? kept + spread : spread) : label[at + (i)])

/* With dx it writes the gradient, and else the parts of the loss. */
ROUTINE(loss) {
    LOCAL_ARRAY float shared[THREADS];
    int number = min(SUBGROUP_ROW, rows - 1), at = number * width, columns = SUBGROUP_ROW < rows ? min(width, count - at) : 0;
    float weight = row_weights ? row_weights[number] : 1;
    Row row = {-INFINITY, 0, 0};
    if (SOFTMAX) {
        EACH_COLUMN(i, columns) row.peak = fmax(row.peak, x[at + i]);
        row.peak = subgroup_peak(row.peak, subgroup_size, shared);
        EACH_COLUMN(i, columns) row.total += exp(x[at + i] - row.peak), row.mass += LABEL(i);
        row.total = subgroup_sum(row.total, subgroup_size, shared);
    }
#if GRADIENT
    if (SOFTMAX) row.mass = subgroup_sum(row.mass, subgroup_size, shared);
    weight *= float_of(*dtotal);
    EACH_COLUMN(i, columns) dx[at + i] = weight * JOIN(FORMULA, _derivative)(x[at + i], LABEL(i), row);
#else
    float sum = 0;
    EACH_COLUMN(i, columns) sum += weight * JOIN(FORMULA, _term)(x[at + i], LABEL(i), row);
    sum = subgroup_sum(sum, THREADS, shared);
    if (THREAD == 0) parts[GROUP] = bits_of(sum);
#endif
}

INLINE int predicted(const __global float *row, int width, int subgroup_size, __local ulong *shared) {
    int best = subgroup_argmax(row, width, subgroup_size, shared);
    return width == 1 ? *row >= 0.5f : best;
}

/* EMPTY_ROWS is an index into that tuple of ops/loss.py. */
ROUTINE(count_correct) {
    LOCAL_ARRAY ulong keys[THREADS];
    LOCAL_ARRAY float shared[THREADS];
    int row = min(SUBGROUP_ROW, rows - 1), guess = predicted(x + row * width, width, subgroup_size, keys);
#if CLASSES
    int truth = label[row];
#else
    int truth = predicted(label + row * width, width, subgroup_size, keys);
#endif
    bool is_empty = EMPTY_ROWS && label[row * width + truth] == 0;
    bool is_counted = EMPTY_ROWS == 2 ? is_empty : guess == truth && !is_empty;
    float correct = subgroup_sum(SUBGROUP_ROW < rows && IS_SUBGROUP_LEADER && is_counted, THREADS, shared);
    if (THREAD == 0) parts[GROUP] = bits_of(correct);
}

ROUTINE(row_weights) {
    if (ITEM >= rows) return;
#if CLASSES
    y[ITEM] = class_weights[label[ITEM]];
#else
    float sum = width == 1 ? (1 - label[ITEM]) * class_weights[0] : 0;
    for (int i = 0; i < width; i++) sum += label[ITEM * width + i] * class_weights[width == 1 ? 1 : i];
    y[ITEM] = sum;
#endif
}

/* A second sum, of values scaled down, stands in where the first overflows. */
ROUTINE(sum_of_squares) {
    LOCAL_ARRAY float shared[THREADS];
    float plain = 0, scaled = 0;
    for (int i = 0, at = GROUP * THREADS * EACH + THREAD; i < EACH && at < count; i++, at += THREADS) {
#if HALVES
        float value = vload_half(at, x);
#else
        float value = x[at];
#endif
        plain += value * value, scaled += (value * 0x1p-80f) * (value * 0x1p-80f);
    }
    plain = subgroup_sum(plain, THREADS, shared), scaled = subgroup_sum(scaled, THREADS, shared);
    if (THREAD == 0) parts[GROUP] = to_bits(isinf(plain) ? wide_product(to_wide(scaled), wide_scaled(1, 160)) : to_wide(plain));
}

SUBGROUP_REDUCTION(subgroup_wide_sum, ulong, to_bits(wide_sum(from_bits(a), from_bits(b))))

ROUTINE(total) {
    LOCAL_ARRAY ulong shared[THREADS];
    Wide sum = to_wide(0);
    for (int i = THREAD; i < count; i += THREADS) sum = wide_sum(sum, from_bits(parts[i]));
    ulong bits = subgroup_wide_sum(to_bits(sum), THREADS, shared);
    if (THREAD == 0) *total = bits;
}

ROUTINE(constant_gradient) {
    if (ITEM < count) dx[ITEM] = to_float(wide_product(from_bits(*dtotal), from_bits(step[STEP_SAMPLES])));
}
