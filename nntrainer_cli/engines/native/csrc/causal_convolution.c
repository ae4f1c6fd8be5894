/* A short depthwise convolution over earlier tokens, as in ops/causal_convolution.py. A task takes a block of columns. */
#include "token_stream.h"

enum { BLOCK_COLUMNS = IF_PORTABLE(4, 256) };

typedef struct {
    TokenStream stream;
    long width, taps;
    const float *x, *weight, *bias, *dy;
    float *y, *states, *dx, *dweight, *dbias;
    float *filters; /* of each worker: its block of the weight, or of that one's gradient, with a row for each lag */
} CausalConvolution;

INLINE long count_blocks(const CausalConvolution *a) { return ceil_div(a->width, BLOCK_COLUMNS); }
INLINE Range get_columns(const CausalConvolution *a, long task) {
    return (Range){task * BLOCK_COLUMNS, min(a->width, (task + 1) * BLOCK_COLUMNS)};
}
INLINE float *get_filters(const CausalConvolution *a, int worker) { return a->filters + worker * a->taps * BLOCK_COLUMNS; }
INLINE long get_weight_index(const CausalConvolution *a, long column, long lag) { return (column + 1) * a->taps - 1 - lag; }

/* The tokens that `row` reads, its own included; 0 for padding. */
INLINE long count_lags(const CausalConvolution *a, long row) {
    const long count = max(0, min(a->taps - 1, get_position(&a->stream, row)) + 1);
    return a->states ? count : min(count, row + 1);
}

static const float *transpose_filters(const CausalConvolution *a, Range columns, int worker) {
    float *filters = get_filters(a, worker);
    for (long lag = 0; lag < a->taps; lag++)
        for (long i = 0; i < length(columns); i++)
            filters[lag * BLOCK_COLUMNS + i] = a->weight[get_weight_index(a, columns.begin + i, lag)];
    return filters;
}

/* sums += x * y, element by element. */
INLINE void accumulate_products(long count, const float *x, const float *y, float *sums) {
    EACH_VECTOR(i, left, count)
        store_part(sums + i, plus_product(load_part(sums + i, left), load_part(x + i, left), load_part(y + i, left)), left);
}

/* The row of the ring buffer for the token `lag` positions before that of `row`. */
INLINE float *get_history(const CausalConvolution *a, long row, long lag) {
    const long size = a->taps - 1;
    return a->states + (get_slot(&a->stream, row) * size + (get_position(&a->stream, row) - lag) % size) * a->width;
}

static void convolve_block(const void *arguments, long task, int worker) {
    const CausalConvolution *a = arguments;
    const Range columns = get_columns(a, task);
    const float *filters = transpose_filters(a, columns, worker);
    const size_t bytes = length(columns) * sizeof(float);
    for (long row = 0; row < a->stream.rows; row++) {
        const long lags = count_lags(a, row), start = row * a->width + columns.begin;
        if (a->bias && lags) memcpy(a->y + start, a->bias + columns.begin, bytes);
        else memset(a->y + start, 0, bytes);
        for (long lag = 0; lag < lags; lag++) {
            const float *x = a->states && lag ? get_history(a, row, lag) : a->x + (row - lag) * a->width;
            accumulate_products(length(columns), filters + lag * BLOCK_COLUMNS, x + columns.begin, a->y + start);
        }
        if (a->states && lags) memcpy(get_history(a, row, 0) + columns.begin, a->x + start, bytes);
    }
}

static void backpropagate_block(const void *arguments, long task, int worker) {
    const CausalConvolution *a = arguments;
    const Range columns = get_columns(a, task);
    const float *filters = transpose_filters(a, columns, worker);
    for (long row = 0; row < a->stream.rows; row++) {
        const long lags = count_lags(a, row), start = row * a->width + columns.begin;
        memset(a->dx + start, 0, length(columns) * sizeof(float));
        for (long lag = 0; lag < lags; lag++)
            accumulate_products(length(columns), filters + lag * BLOCK_COLUMNS, a->dy + start, a->dx + start - lag * a->width);
    }
}

static void sum_weight_gradient_block(const void *arguments, long task, int worker) {
    const CausalConvolution *a = arguments;
    const Range columns = get_columns(a, task);
    float *sums = get_filters(a, worker), *dbias = a->dbias ? a->dbias + columns.begin : NULL;
    memset(sums, 0, a->taps * BLOCK_COLUMNS * sizeof(float));
    if (dbias) memset(dbias, 0, length(columns) * sizeof(float));
    for (long row = 0; row < a->stream.rows; row++) {
        const long lags = count_lags(a, row), start = row * a->width + columns.begin;
        for (long lag = 0; lag < lags; lag++)
            accumulate_products(length(columns), a->dy + start, a->x + start - lag * a->width, sums + lag * BLOCK_COLUMNS);
        if (dbias && lags)
            EACH_VECTOR(i, left, length(columns))
                store_part(dbias + i, load_part(dbias + i, left) + load_part(a->dy + start + i, left), left);
    }
    for (long lag = 0; lag < a->taps; lag++)
        for (long i = 0; i < length(columns); i++)
            a->dweight[get_weight_index(a, columns.begin + i, lag)] = sums[lag * BLOCK_COLUMNS + i];
}

static void bind_convolution(CausalConvolution *a, Binder *binder) {
    POSITIVE(width); POSITIVE(taps);
    bind_stream(&a->stream, binder);
    SCRATCH(filters, THREADS * a->taps * BLOCK_COLUMNS);
}

BIND(causal_convolution, CausalConvolution) {
    bind_convolution(a, binder);
    IN(x, a->stream.rows * a->width); IN(weight, a->width * a->taps); OPTIONAL_IN(bias, a->width);
    OUT(y, a->stream.rows * a->width);
    if (a->stream.slot_count) OUT(states, a->stream.slot_count * (a->taps - 1) * a->width);
    REQUIRE(a->taps > 1 || !a->stream.slot_count);
}
RUN(causal_convolution, CausalConvolution) { parallel(count_blocks(a), convolve_block, a); }

BIND(causal_convolution_gradient, CausalConvolution) {
    bind_convolution(a, binder);
    IN(dy, a->stream.rows * a->width); IN(weight, a->width * a->taps); OUT(dx, a->stream.rows * a->width);
}
RUN(causal_convolution_gradient, CausalConvolution) { parallel(count_blocks(a), backpropagate_block, a); }

BIND(causal_convolution_weight_gradient, CausalConvolution) {
    bind_convolution(a, binder);
    IN(dy, a->stream.rows * a->width); IN(x, a->stream.rows * a->width);
    OUT(dweight, a->width * a->taps); OPTIONAL_OUT(dbias, a->width);
}
RUN(causal_convolution_weight_gradient, CausalConvolution) { parallel(count_blocks(a), sum_weight_gradient_block, a); }
