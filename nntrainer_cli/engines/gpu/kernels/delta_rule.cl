/* The kernels of ops/delta_rule.py, with the scans that the native engine's delta_rule.c derives.
 *
 * A scan has a thread for each row, head and column of the state. That of a sequence's first row holds the column in
 * private memory and goes through the whole sequence; the others end at once. */
#include "token_stream.h"

#define LENGTH_EPSILON 1e-6f
#define QK_WIDTH (2 * key_heads * KEY_DEPTH)
#define QKV_WIDTH (QK_WIDTH + value_heads * VALUE_DEPTH)
#define EACH_KEY(i) UNROLL for (int i = 0; i < KEY_DEPTH; i++)
#define EACH_VALUE(j) UNROLL for (int j = 0; j < VALUE_DEPTH; j++)
/* For token t and the thread's head: its scaled query (part 0) or key (part 1), and the index of its gates. */
#define SCALED(t, part) (scaled + (t) * QK_WIDTH + ((part) * key_heads + head / (value_heads / key_heads)) * KEY_DEPTH)
#define GATE(t) ((t) * value_heads + head)
#define VALUE_INDEX(t) ((t) * QKV_WIDTH + QK_WIDTH + head * VALUE_DEPTH + column)
#define NEXT_DECAY(t) ((t) + 1 < end ? exp(log_decay[GATE((t) + 1)]) : 0)

/* Declares `first`, `end`, `head` and `column`. A thread on padding runs `on_padding` instead of the scan. */
#define BEGIN_SCAN(depth, on_padding)                                                          \
    TokenStream stream = GIVEN_STREAM;                                                         \
    int first = ITEM, column = take_digit(&first, depth), head = take_digit(&first, value_heads); \
    if (first >= rows || continues_sequence(stream, first)) return;                            \
    if (get_position(stream, first) < 0) {                                                     \
        on_padding;                                                                            \
        return;                                                                                \
    }                                                                                          \
    int end = find_sequence_end(stream, first)

INLINE float compute_inverse_length(const __global float *x) {
    float sum = LENGTH_EPSILON;
    for (int i = 0; i < KEY_DEPTH; i++) sum += x[i] * x[i];
    return 1 / sqrt(sum);
}

INLINE float get_target_length(bool is_key) { return is_key ? 1 : 1 / sqrt((float)KEY_DEPTH); }

/* A thread takes one query or key. */
ROUTINE(scale_lengths) {
    int row = ITEM, vector = take_digit(&row, 2 * key_heads);
    if (row >= rows) return;
    const __global float *x = qkv + row * QKV_WIDTH + vector * KEY_DEPTH;
    float factor = get_target_length(vector >= key_heads) * compute_inverse_length(x);
    for (int i = 0; i < KEY_DEPTH; i++) scaled[ITEM * KEY_DEPTH + i] = x[i] * factor;
}

/* `y` gets the outputs or, with `gives_errors`, v - k @ S. */
ROUTINE(forward) {
    BEGIN_SCAN(VALUE_DEPTH, y[ITEM] = 0);
    int stored = (get_slot(stream, first) * value_heads + head) * KEY_DEPTH * VALUE_DEPTH + column;
    bool continues = states && get_position(stream, first) > 0;
    float state[KEY_DEPTH];
    EACH_KEY(i) state[i] = continues ? states[stored + i * VALUE_DEPTH] : 0;
    for (int t = first; t < end; t++) {
        const __global float *q = SCALED(t, 0), *k = SCALED(t, 1);
        float decay = exp(log_decay[GATE(t)]), retrieved = 0, output = 0;
        EACH_KEY(i) state[i] *= decay, retrieved += state[i] * k[i];
        float error = qkv[VALUE_INDEX(t)] - retrieved, update = beta[GATE(t)] * error;
        EACH_KEY(i) state[i] += k[i] * update, output += state[i] * q[i];
        y[GATE(t) * VALUE_DEPTH + column] = gives_errors ? error : output;
    }
    if (states && !*stopped) EACH_KEY(i) states[stored + i * VALUE_DEPTH] = state[i];
}

ROUTINE(backpropagate_values) {
    BEGIN_SCAN(VALUE_DEPTH, dupdates[ITEM] = dqkv[VALUE_INDEX(first)] = 0);
    float dstate[KEY_DEPTH];
    EACH_KEY(i) dstate[i] = 0;
    for (int t = end - 1; t >= first; t--) {
        const __global float *q = SCALED(t, 0), *k = SCALED(t, 1);
        float decay = NEXT_DECAY(t), doutput = dy[GATE(t) * VALUE_DEPTH + column], dupdate = 0;
        EACH_KEY(i) dstate[i] = decay * dstate[i] + q[i] * doutput, dupdate += dstate[i] * k[i];
        float dv = beta[GATE(t)] * dupdate;
        EACH_KEY(i) dstate[i] -= k[i] * dv;
        dupdates[GATE(t) * VALUE_DEPTH + column] = dupdate, dqkv[VALUE_INDEX(t)] = dv;
    }
}

/* Both scans over the transposed state. `dq`, `dk` and `dlog_decays` are [rows, value_heads, KEY_DEPTH], and the last is
 * still to be summed over its columns. Two rows with an anchor are at least ANCHOR_INTERVAL apart. */
ROUTINE(backpropagate_keys) {
#define ANCHOR(t, j) anchors[(GATE((t) / ANCHOR_INTERVAL) * VALUE_DEPTH + (j)) * KEY_DEPTH + column]
#define HAS_ANCHOR(t) ((t) > first && ((t) - first) % ANCHOR_INTERVAL == 0)
    BEGIN_SCAN(KEY_DEPTH, dq[ITEM] = dk[ITEM] = dlog_decays[ITEM] = 0);
    float state[VALUE_DEPTH];
    EACH_VALUE(j) state[j] = 0;
    for (int t = first; t < end; t++) {
        int index = GATE(t) * KEY_DEPTH + column, values = GATE(t) * VALUE_DEPTH;
        float q = SCALED(t, 0)[column], k = SCALED(t, 1)[column], decay = exp(log_decay[GATE(t)]), rate = beta[GATE(t)];
        float dq_read = 0, dk_read = 0, udy = 0;
        if (HAS_ANCHOR(t)) EACH_VALUE(j) ANCHOR(t, j) = decay * state[j];
        EACH_VALUE(j) {
            float decayed = decay * state[j], update = rate * errors[values + j];
            dq_read += decayed * dy[values + j], dk_read -= decayed * dupdates[values + j], udy += update * dy[values + j];
            state[j] = decayed + k * update;
        }
        dq[index] = dq_read + udy * k, dk[index] = rate * dk_read + udy * q;
        dlog_decays[index] = q * dq_read + k * rate * dk_read;
    }
    float running_sum = 0;
    EACH_VALUE(j) state[j] = 0;
    for (int t = end - 1; t >= first; t--) {
        int index = GATE(t) * KEY_DEPTH + column, values = GATE(t) * VALUE_DEPTH;
        float q = SCALED(t, 0)[column], k = SCALED(t, 1)[column], decay = NEXT_DECAY(t), rate = beta[GATE(t)], dk_write = 0;
        EACH_VALUE(j) {
            float decayed = decay * state[j];
            dk_write += decayed * errors[values + j];
            state[j] = decayed + q * dy[values + j] - k * rate * dupdates[values + j];
        }
        dk[index] += rate * dk_write;
        running_sum += dlog_decays[index] - k * rate * dk_write;
        if (t == first || HAS_ANCHOR(t)) running_sum = 0;
        if (HAS_ANCHOR(t)) EACH_VALUE(j) running_sum += state[j] * ANCHOR(t, j);
        dlog_decays[index] = running_sum;
    }
}

/* A thread takes one value head of one token. */
ROUTINE(sum_gate_gradients) {
    if (ITEM >= rows * value_heads) return;
    float decay_sum = 0, beta_sum = 0;
    for (int i = ITEM * KEY_DEPTH; i < (ITEM + 1) * KEY_DEPTH; i++) decay_sum += dlog_decays[i];
    for (int j = ITEM * VALUE_DEPTH; j < (ITEM + 1) * VALUE_DEPTH; j++) beta_sum += dupdates[j] * errors[j];
    dlog_decay[ITEM] = decay_sum, dbeta[ITEM] = beta_sum;
}

/* A thread takes one query or key, and sums its gradient over the value heads that read it. */
ROUTINE(backpropagate_lengths) {
    int row = ITEM, vector = take_digit(&row, 2 * key_heads), group = value_heads / key_heads;
    if (row >= rows) return;
    const __global float *x = qkv + row * QKV_WIDTH + vector * KEY_DEPTH;
    const __global float *terms = (vector < key_heads ? dq : dk) + (row * value_heads + vector % key_heads * group) * KEY_DEPTH;
    __global float *dx = dqkv + row * QKV_WIDTH + vector * KEY_DEPTH;
    float inverse = compute_inverse_length(x), projection = 0;
    for (int i = 0; i < KEY_DEPTH; i++) {
        float sum = 0;
        for (int member = 0; member < group; member++) sum += terms[member * KEY_DEPTH + i];
        dx[i] = sum, projection += sum * x[i];
    }
    float factor = get_target_length(vector >= key_heads) * inverse;
    for (int i = 0; i < KEY_DEPTH; i++) dx[i] = (dx[i] - inverse * inverse * projection * x[i]) * factor;
}
