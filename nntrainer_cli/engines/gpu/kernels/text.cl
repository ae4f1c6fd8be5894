/* The kernels of ops/causal_attention.py, rotary.py and vocabulary.py, but for attention itself and the matmuls. */
#include "wide.h"

/* A thread rotates one pair of columns in every head, or copies one column that does not rotate.
 * The `ratio` is that of each base frequency to the one before. */
ROUTINE(rotary_embedding) {
    int pairs = rotary_width / 2, row = ITEM, pair = take_digit(&row, depth - pairs);
    if (row >= rows) return;
    const __global int *row_positions = (const __global int *)positions;
    int position = positions ? row_positions[row] : row % steps;
    float gain = position > 0 ? 1 + growth * log(1.0f + position / growth_span) : 1;
    if (pair >= pairs) {
        for (int at = row * width + pairs + pair; at < (row + 1) * width; at += depth) y[at] = gain * x[at];
        return;
    }
    int probe = row - position + short_length - 1;
    bool is_long = short_length && (lengths     ? ((const __global int *)lengths)[row] > short_length
                                    : positions ? probe < rows && row_positions[probe] == short_length - 1
                                                : steps > short_length);
    float frequency = frequencies ? frequencies[is_long * pairs + pair] : to_float(wide_power(GIVEN_WIDE(ratio), pair));
    float angle = position * (inverse ? -frequency : frequency);
    float cosine = amplitude * gain * cos(angle), sine = amplitude * gain * sin(angle);
    for (int at = row * width + pair; at < (row + 1) * width; at += depth) {
        float a = x[at], b = x[at + pairs];
        y[at] = a * cosine - b * sine, y[at + pairs] = b * cosine + a * sine;
    }
}

ROUTINE(kv_cache_update) {
    if (ITEM >= count || *stopped || (uint)positions[ITEM / width] >= capacity) return;
    if ((uint)slots[ITEM / width] >= slot_count) return;
    int at = (slots[ITEM / width] * capacity + positions[ITEM / width]) * width + ITEM % width;
    keys[at] = k[ITEM], values[at] = v[ITEM];
}

ROUTINE(cap_logits) {
    if (ITEM < count) logits[ITEM] = softcap * tanh(logits[ITEM] / softcap);
}

/* `logits` are those of one slice, whose columns are the tokens from `first` on. */
ROUTINE(score) {
    LOCAL_ARRAY float shared[THREADS];
    int row = min(SUBGROUP_ROW, rows - 1), label = labels[row] - first;
    const __global float *own = logits + row * width;
    float peak = -INFINITY, total = 0, earlier = before ? before[2 * row] : -INFINITY;
    EACH_COLUMN(i, width) peak = fmax(peak, own[i]);
    peak = fmax(subgroup_peak(peak, subgroup_size, shared), earlier);
    EACH_COLUMN(i, width) total += exp(own[i] - peak);
    total = subgroup_sum(total, subgroup_size, shared) + exp(earlier - peak);
    if (SUBGROUP_ROW < rows && IS_SUBGROUP_LEADER) {
        float2 result = {peak + log(total), (before ? before[2 * row + 1] : 0) + ((uint)label < width ? own[label] : 0)};
        ((__global float2 *)after)[row] = labels[row] < 0 ? 0 : result;
    }
}

/* Puts their gradient in the place of the logits. */
ROUTINE(score_gradient) {
    int row = ITEM, column = take_digit(&row, width);
    if (row >= rows) return;
    bool skipped = labels[row] < 0;
    float of_label = labels[row] - first == column ? dafter[2 * row + 1] : 0;
    float ratio = softcap > 0 ? logits[ITEM] / softcap : 0;
    logits[ITEM] = skipped ? 0 : (dafter[2 * row] * exp(logits[ITEM] - after[2 * row]) + of_label) * (1 - ratio * ratio);
    if (dbefore && column == 0) {
        dbefore[2 * row] = skipped ? 0 : dafter[2 * row] * exp(before[2 * row] - after[2 * row]);
        dbefore[2 * row + 1] = skipped ? 0 : dafter[2 * row + 1];
    }
}

ROUTINE(token_loss) {
    LOCAL_ARRAY float shared[THREADS];
    float sum = subgroup_sum(ITEM < rows ? scores[2 * ITEM] - scores[2 * ITEM + 1] : 0, THREADS, shared);
    if (THREAD == 0) parts[GROUP] = bits_of(sum);
}

ROUTINE(token_loss_gradient) {
    if (ITEM < count) dscores[ITEM] = ITEM % 2 ? -float_of(*dtotal) : float_of(*dtotal);
}

/* As in ops/text_layout.py: the length of each text, and then a thread for each of its tokens, or of the fillers. */
ROUTINE(measure_texts) {
    if (ITEM >= samples) return;
    int count = width;
    while (count > 1 && texts[ITEM * width + count - 1] == padding) count--;
    counts[ITEM] = count;
}

ROUTINE(lay_out) {
    if (ITEM >= samples * width) return;
    int rows = samples * length, step = ITEM % width, total = 0, start = 0, count = 0;
    for (int sample = 0; sample < samples; sample++) {
        int own = min(counts[sample], rows - total - (samples - sample - 1));
        if (sample == ITEM / width) start = total, count = own;
        total += own;
    }
    places[ITEM] = step < count ? start + step : -1;
    shares[ITEM] = step < count ? 1.0f / count : 0;
    if (step < count) {
        tokens[start + step] = texts[ITEM];
        positions[start + step] = reach[start + step] = step, reach[rows + start + step] = count - 1 - step;
    }
    if (ITEM >= total && ITEM < rows) tokens[ITEM] = padding, positions[ITEM] = reach[ITEM] = -1, reach[rows + ITEM] = 0;
}

ROUTINE(mark_segments) {
    if (ITEM >= rows) return;
    int segment = 0;
    for (int distance = 1; distance <= positions[ITEM]; distance++) segment |= tokens[ITEM - distance] == separator;
    segments[ITEM] = segment;
    unescaped[ITEM] = tokens[ITEM] == escape ? separator : tokens[ITEM];
}

ROUTINE(hash_bigrams) {
    if (ITEM >= samples * width) return;
    int has_previous = ITEM > 0 && (positions ? positions[ITEM] > 0 : ITEM % width != 0);
    hashes[ITEM] = ((has_previous ? tokens[ITEM - 1] % modulus : 0) * factor + tokens[ITEM]) % buckets;
}
