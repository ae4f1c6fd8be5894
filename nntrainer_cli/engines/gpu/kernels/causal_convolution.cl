/* The kernels of ops/causal_convolution.py. */
#include "token_stream.h"

#define TAP(lag) weight[(column + 1) * taps - 1 - (lag)]
#define HISTORY(position) states[(get_slot(stream, row) * (taps - 1) + (position) % (taps - 1)) * width + column]

ROUTINE(forward) {
    TokenStream stream = GIVEN_STREAM;
    int row = ITEM, column = take_digit(&row, width);
    if (row >= rows) return;
    int position = get_position(stream, row);
    float sum = bias && position >= 0 ? bias[column] : 0;
    bool is_in_stream = true;
    for (int lag = 0; lag < taps && lag <= position; lag++) {
        sum += TAP(lag) * (is_in_stream ? x[ITEM - lag * width] : states ? HISTORY(position - lag) : 0);
        is_in_stream = is_in_stream && continues_sequence(stream, row - lag);
    }
    y[ITEM] = sum;
}

/* Runs after `forward`, which reads what it overwrites. Only the last tokens of a sequence are stored. */
ROUTINE(update_history) {
    TokenStream stream = GIVEN_STREAM;
    int row = ITEM, column = take_digit(&row, width);
    if (row >= rows || *stopped || get_position(stream, row) < 0) return;
    int distance = 1;
    while (distance < taps && continues_sequence(stream, row + distance)) distance++;
    if (distance < taps) HISTORY(get_position(stream, row)) = x[ITEM];
}

ROUTINE(gradient) {
    TokenStream stream = GIVEN_STREAM;
    int row = ITEM, column = take_digit(&row, width);
    if (row >= rows) return;
    float sum = 0;
    for (int lag = 0; lag < taps && row + lag < rows; lag++)
        if (get_position(stream, row + lag) >= lag) sum += TAP(lag) * dy[ITEM + lag * width];
    dx[ITEM] = sum;
}

/* A thread sums one tap of one column. */
ROUTINE(weight_gradient) {
    TokenStream stream = GIVEN_STREAM;
    int lag = ITEM, column = take_digit(&lag, width);
    if (lag >= taps) return;
    float sum = 0, bias_sum = 0;
    for (int row = lag, index = lag * width + column; row < rows; row++, index += width)
        if (get_position(stream, row) >= lag) sum += dy[index] * x[index - lag * width], bias_sum += dy[index];
    dweight[(column + 1) * taps - 1 - lag] = sum;
    if (dbias && !lag) dbias[column] = bias_sum;
}
