/* Losses and other sums over a tensor, as in ops/loss.py. Each task sums its part in float64. The parts are then
 * added in the order of the tasks, so the result does not depend on timing. */
#include "activation.h"
#include "indices.h"

typedef enum { MSE, MAE, CROSS_SIGMOID, CROSS_SOFTMAX, KLD, FORMULA_COUNT } Formula;
typedef enum { EMPTY_FIRST_CLASS, EMPTY_IGNORED, EMPTY_ONLY } EmptyRows;

static const float TINY = 1e-20f;

/* x and label are rows of `width`, of which the last may be shorter. The label may instead be a class id for
 * each row. That stands for a smoothed one-hot row: `spread` everywhere, and `spread + kept` at the class. */
typedef struct {
    long count, width, tasks;
    Formula formula;
    EmptyRows empty_rows;
    const float *x, *label, *row_weights;
    const int32_t *classes;
    float kept, spread;
    const double *dtotal;
    double *total, *partials;
    float *dx;
} Loss;

/* softmax(x) = exp(x - peak) * inverse_sum. */
typedef struct { float peak, inverse_sum, label_sum; } SoftmaxRow;

/* Columns i to i + LANES of the label of the row that starts at element `at`, as load_part would give them. */
INLINE vec labels_of(const Loss *a, long at, long i, long left) {
    if (a->label) return load_part(a->label + at + i, left);
    ivec is_class = lane_numbers() + (int32_t)i == a->classes[at / a->width];
    return keep(first_lanes(left), choose(is_class, splat(a->kept + a->spread), splat(a->spread)));
}

static SoftmaxRow measure_row(const Loss *a, long at, long width) {
    const float *x = a->x + at;
    float peak = largest(width, x);
    vec sums = {0}, labels = {0};
    EACH_VECTOR(i, left, width) {
        sums += keep(first_lanes(left), vexp(load_part(x + i, left) - peak));
        labels += labels_of(a, at, i, left);
    }
    return (SoftmaxRow){peak, 1 / sum_lanes(sums), sum_lanes(labels)};
}

INLINE vec terms(Formula formula, vec x, vec y, SoftmaxRow row) {
    switch (formula) {
    case MSE: return (x - y) * (x - y);
    case MAE: return vabs(x - y);
    case CROSS_SIGMOID: return vsoftplus(x) - x * y;
    case CROSS_SOFTMAX: return -y * vlog(vexp(x - row.peak) * row.inverse_sum + TINY);
    default: return y * (vlog(y + TINY) - vlog(x + TINY));
    }
}

INLINE vec derivative(Formula formula, vec x, vec y, SoftmaxRow row) {
    switch (formula) {
    case MSE: return 2 * (x - y);
    case MAE: return choose(x > y, splat(1), choose(x < y, splat(-1), x - y));
    case CROSS_SIGMOID: return vsigmoid(x) - y;
    case CROSS_SOFTMAX: return vexp(x - row.peak) * row.inverse_sum * row.label_sum - y;
    default: return -y / (x + TINY);
    }
}

typedef double wide_vec __attribute__((vector_size(8 * LANES)));

INLINE double sum_wide(const wide_vec *sums) {
    double total = 0;
    for (int lane = 0; lane < LANES; lane++) total += (*sums)[lane];
    return total;
}

static void add_partials(const Loss *a) {
    double total = 0;
    for (long task = 0; task < a->tasks; task++) total += a->partials[task];
    *a->total = total;
}

/* The sum of the terms or, where there is a dx, their derivative. */
static void loss_part(const void *arguments, long task, int worker) {
    const Loss *a = arguments;
    Range part = share(a->count, a->width, task, a->tasks);
    wide_vec sums = {0};
    for (long at = part.begin; at < part.end; at += a->width) {
        const float *x = a->x + at;
        long width = min(a->width, part.end - at);
        SoftmaxRow row = a->formula == CROSS_SOFTMAX ? measure_row(a, at, width) : (SoftmaxRow){0};
        float factor = (a->dx ? *a->dtotal : 1) * (a->row_weights ? a->row_weights[at / a->width] : 1);
        EACH_VECTOR(i, left, width) {
            vec xs = load_part(x + i, left), labels = labels_of(a, at, i, left);
            if (a->dx) {
                store_part(a->dx + at + i, factor * derivative(a->formula, xs, labels, row), left);
            } else {
                vec weighted = keep(first_lanes(left), factor * terms(a->formula, xs, labels, row));
                sums += __builtin_convertvector(weighted, wide_vec);
            }
        }
    }
    if (!a->dx) a->partials[task] = sum_wide(&sums);
}

static void bind_rows(Loss *a, Binder *binder) {
    INT(count); POSITIVE(width); IN(x, a->count);
    OPTIONAL_IN(label, a->count); OPTIONAL_IN(classes, ceil_div(a->count, a->width));
    REQUIRE(!a->label != !a->classes);
    a->tasks = tasks_for(4 * a->count);
}

static void bind_formula(Loss *a, Binder *binder) {
    bind_rows(a, binder);
    INT(formula); REAL(kept); REAL(spread); OPTIONAL_IN(row_weights, ceil_div(a->count, a->width));
    REQUIRE(a->formula < FORMULA_COUNT);
}

BIND(loss, Loss) { bind_formula(a, binder); OUT(total, 1); SCRATCH(partials, a->tasks); }
RUN(loss, Loss) { parallel(a->tasks, loss_part, a); add_partials(a); }

BIND(loss_gradient, Loss) { bind_formula(a, binder); IN(dtotal, 1); OUT(dx, a->count); }
RUN(loss_gradient, Loss) { parallel(a->tasks, loss_part, a); }

typedef struct {
    long count;
    const double *step, *dtotal;
    float *dx;
} ConstantLossGradient;

BIND(constant_loss_gradient, ConstantLossGradient) { INT(count); IN(step, STEP_SIZE); IN(dtotal, 1); OUT(dx, a->count); }
RUN(constant_loss_gradient, ConstantLossGradient) {
    const vec derivative = splat((float)(*a->dtotal * a->step[STEP_SAMPLES]));
    EACH_VECTOR(i, left, a->count) store_part(a->dx + i, derivative, left);
}

/* The weight of each row's class. A label of one unit is the share of class 1 among two. */
typedef struct {
    long rows, width, limit;
    const float *label, *class_weights;
    const int32_t *classes;
    float *row_weights;
} RowWeights;

BIND(row_weights, RowWeights) {
    POSITIVE(rows); POSITIVE(width); POSITIVE(limit);
    OPTIONAL_IN(label, a->rows * a->width); OPTIONAL_IN(classes, a->rows);
    IN(class_weights, a->limit); OUT(row_weights, a->rows);
    REQUIRE(a->classes ? !a->label : a->label && a->limit == max(2, a->width));
}
RUN(row_weights, RowWeights) {
    if (a->classes && !accept_indices(a->classes, a->rows, a->limit)) return;
    const float *weights = a->class_weights;
    for (long row = 0; row < a->rows; row++) {
        float sum = 0;
        if (a->classes) sum = weights[a->classes[row]];
        else if (a->width == 1) sum = (1 - a->label[row]) * weights[0] + a->label[row] * weights[1];
        else for (long k = 0; k < a->width; k++) sum += a->label[row * a->width + k] * weights[k];
        a->row_weights[row] = sum;
    }
}

/* The first largest entry, where a NaN counts as the largest; for a single unit, whether it reaches 0.5. */
static long predicted_class(long width, const float *row) {
    if (width == 1) return row[0] >= 0.5f;
    float peak = largest(width, row);
    long best = 0;
    for (long i = width; i-- > 0;) best = row[i] == peak ? i : best;
    for (long i = 0; i < width; i++)
        if (isnan(row[i])) return i;
    return best;
}

static void count_correct_part(const void *arguments, long task, int worker) {
    const Loss *a = arguments;
    Range part = share(a->count, a->width, task, a->tasks);
    long correct = 0;
    for (long at = part.begin; at < part.end; at += a->width) {
        long expected = a->label ? predicted_class(a->width, a->label + at) : a->classes[at / a->width];
        if (a->empty_rows && a->label[at + expected] == 0) correct += a->empty_rows == EMPTY_ONLY;
        else if (a->empty_rows != EMPTY_ONLY) correct += predicted_class(a->width, a->x + at) == expected;
    }
    a->partials[task] = correct;
}

BIND(count_correct, Loss) {
    bind_rows(a, binder); INT(empty_rows); OUT(total, 1); SCRATCH(partials, a->tasks);
    REQUIRE(a->count % a->width == 0 && (!a->empty_rows || (a->label && a->width > 1)));
}
RUN(count_correct, Loss) { parallel(a->tasks, count_correct_part, a); add_partials(a); }

static void sum_of_squares_part(const void *arguments, long task, int worker) {
    const Loss *a = arguments;
    Range part = share(a->count, LINE, task, a->tasks);
    wide_vec sums = {0};
    EACH_VECTOR(i, left, part.end - part.begin) {
        wide_vec x = __builtin_convertvector(load_part(a->x + part.begin + i, left), wide_vec);
        sums += x * x;
    }
    a->partials[task] = sum_wide(&sums);
}

BIND(sum_of_squares, Loss) {
    INT(count); IN(x, a->count); OUT(total, 1);
    a->tasks = tasks_for(a->count);
    SCRATCH(partials, a->tasks);
}
RUN(sum_of_squares, Loss) { parallel(a->tasks, sum_of_squares_part, a); add_partials(a); }
