/* The kernels of ops/experts.py. */
#include "activation.h"
#include "encoding.h"

/* Whether `x` is selected before a logit of a lower index. A NaN is, so that it reaches the loss. */
INLINE bool outranks(float x, float earlier) { return x > earlier || (isnan(x) && !isnan(earlier)); }

INLINE float sum_exponentials(const __global float *x, int count, float peak) {
    float total = 0;
    for (int i = 0; i < count; i++) total += exp(x[i] - peak);
    return total;
}

/* A thread for each token. */
ROUTINE(route) {
    if (ITEM >= tokens) return;
    const __global float *row = logits + ITEM * experts;
    __global int *selected = indices + ITEM * top_k;
    __global float *row_weights = weights + ITEM * top_k;
    if (positions && positions[ITEM] < 0) {
        for (int j = 0; j < top_k; j++) selected[j] = -1, row_weights[j] = 0;
        return;
    }
    for (int expert = 0; expert < experts; expert++) {
        int slot = min(expert, top_k);
        for (; slot > 0 && outranks(row[expert], row[selected[slot - 1]]); slot--)
            if (slot < top_k) selected[slot] = selected[slot - 1];
        if (slot < top_k) selected[slot] = expert;
    }
    for (int j = 0; j < top_k; j++) row_weights[j] = row[selected[j]];
    float peak = row_weights[0];
    float total = normalizes ? sum_exponentials(row_weights, top_k, peak) : sum_exponentials(row, experts, peak);
    for (int j = 0; j < top_k; j++) row_weights[j] = exp(row_weights[j] - peak) / total;
}

ROUTINE(route_gradient) {
    if (ITEM >= tokens) return;
    const __global float *row = logits + ITEM * experts;
    __global float *drow = dlogits + ITEM * experts;
    int first = ITEM * top_k;
    float total = 0, peak = row[max(indices[first], 0)];
    for (int j = first; j < first + top_k; j++) total += weights[j] * dweights[j];
    float factor = normalizes || indices[first] < 0 ? 0 : -total / sum_exponentials(row, experts, peak);
    for (int i = 0; i < experts; i++) drow[i] = factor != 0 ? factor * exp(row[i] - peak) : 0;
    for (int j = first; j < first + top_k; j++)
        if (indices[j] >= 0) drow[indices[j]] += weights[j] * (normalizes ? dweights[j] - total : dweights[j]);
}

ROUTINE(activate) {
    int row = ITEM, column = take_digit(&row, width);
    if (row >= rows) return;
    int gate = 2 * row * width + column;
    y[ITEM] = FUNCTION(gate_up[gate]) * gate_up[gate + width] * weights[row];
}

ROUTINE(activation_gradient) {
    LOCAL_ARRAY float shared[THREADS];
    int row = SUBGROUP_ROW;
    float total = 0;
    EACH_COLUMN(i, row < rows ? width : 0) {
        int index = 2 * row * width + i;
        float gate = gate_up[index], up = gate_up[index + width], activated = FUNCTION(gate), d = dy[row * width + i];
        total += d * up * activated;
        dgate_up[index] = d * weights[row] * up * DERIVATIVE(gate);
        dgate_up[index + width] = d * weights[row] * activated;
    }
    total = subgroup_sum(total, subgroup_size, shared);
    if (row < rows && IS_SUBGROUP_LEADER) dweights[row] = total;
}

/* A group lists the assignments of one expert, in order, in a row of `lists` [count, tokens]. */
ROUTINE(list_assignments) {
    LOCAL_ARRAY int thread_counts[THREADS];
    int span = divide_up(tokens * top_k, THREADS), begin = THREAD * span, end = min(begin + span, tokens * top_k);
    int own_count = 0, length = 0;
    for (int i = begin; i < end; i++) own_count += indices[i] == first + GROUP;
    thread_counts[THREAD] = own_count;
    LOCAL_BARRIER();
    for (int thread = 0; thread < THREAD; thread++) length += thread_counts[thread];
    for (int i = begin; i < end; i++)
        if (indices[i] == first + GROUP) lists[GROUP * tokens + length++] = i;
    if (THREAD == THREADS - 1) lengths[GROUP] = length;
}

/* A group multiplies up to TILE_ROWS assignments of one expert, with a thread for each column of `products`. The
 * assignments of a token share a row of x if `x_divisor` is top_k. */
ROUTINE(multiply_assignments) {
    LOCAL_ARRAY float tile[TILE_DEPTH * TILE_ROWS];
    int expert = GROUP, column = take_digit(&expert, divide_up(n, THREADS)) * THREADS + THREAD;
    int first_row = take_digit(&expert, divide_up(tokens, TILE_ROWS)) * TILE_ROWS;
    int row_count = min(lengths[expert] - first_row, TILE_ROWS), depth = row_count > 0 ? k : 0, start = 0;
    const __global int *assignments = lists + expert * tokens + first_row;
    float sums[TILE_ROWS];
    UNROLL for (int row = 0; row < TILE_ROWS; row++) sums[row] = 0;
    do {
        LOCAL_BARRIER();
        for (int i = THREAD; i < TILE_DEPTH * TILE_ROWS; i += THREADS) {
            int row = i / TILE_DEPTH, level = i % TILE_DEPTH;
            bool is_inside = row < row_count && start + level < k;
            tile[level * TILE_ROWS + row] = is_inside ? round_operand(x[assignments[row] / x_divisor * k + start + level]) : 0;
        }
        LOCAL_BARRIER();
        for (int level = 0; level < min(TILE_DEPTH, depth - start) && column < n; level++) {
            int index = expert * n * k + (TRANSPOSED ? column * k + start + level : (start + level) * n + column);
            float value = round_operand(DECODED(STORAGE)((const __global uchar *)matrices, 0, index));
            UNROLL for (int row = 0; row < TILE_ROWS; row++) sums[row] += tile[level * TILE_ROWS + row] * value;
        }
    } while ((start += TILE_DEPTH) < depth);
    UNROLL for (int row = 0; row < TILE_ROWS; row++)
        if (row < row_count && column < n) products[assignments[row] * n + column] = sums[row];
}

/* y = before + the `products` of a row's `term_count` assignments, as far as their experts are among these. */
ROUTINE(add_products) {
    int row = ITEM, column = take_digit(&row, width);
    if (row >= rows) return;
    float sum = before ? before[ITEM] : 0;
    for (int i = row * term_count; i < (row + 1) * term_count; i++)
        if ((uint)(indices[i] - first) < count) sum += products[i * width + column];
    y[ITEM] = sum;
}

ROUTINE(matrix_gradient) {
    int expert = ITEM, column = take_digit(&expert, width), row = take_digit(&expert, height);
    if (expert >= count) return;
    float sum = 0;
    for (int i = 0; i < lengths[expert]; i++) {
        int assignment = lists[expert * tokens + i];
        sum += left[assignment / left_divisor * height + row] * right[assignment / right_divisor * width + column];
    }
    dmatrices[ITEM] = sum;
}
