/* The arguments, the scratch and the tiles of the int8 panel routines. */
#ifndef PORTABLE

#include "int8_panel.h"

void bind_panel_convolution(PanelConvolution *a, Binder *binder) {
    const Geometry *g = &a->geometry;
    INTEGER_FROM(dot, "allows_dot_product", 0);
    a->dot &= has_dot_product();
    SIGNED(x_zero_point); SIGNED(zero_point); SIGNED(low); SIGNED(high);
    IN(x, x_size(g)); OPTIONAL_IN(residual, y_size(g)); OUT(y, y_size(g));
    IN(weights, a->vector_count * a->quad_count * VECTOR_BYTES); IN(parameters, 3 * a->vector_count * LANES);
    if (!a->residual) return;
    bind_sum(&a->sum, binder);
    a->estimate = prepare_sum_estimate(&a->sum);
}

long count_panel_tasks(const PanelConvolution *a, int threads) {
    /* In multiplications of a vector of quads. Reading a vector of weights takes as long as WEIGHT_COST of them. */
    enum { EPILOGUE_COST = 12, WEIGHT_COST = 4, MIN_SHARE_COST = 8000, MIN_TASK_COST = 50000, MAX_THREAD_TASKS = 4 };
    const int64_t pixel_count = y_pixels(&a->geometry);
    const int64_t cost = a->vector_count * (pixel_count * (a->quad_count + EPILOGUE_COST) + WEIGHT_COST * a->quad_count);
    if (threads == 1 || cost < threads * MIN_SHARE_COST) return max(1, threads == 1 ? 1 : cost / MIN_SHARE_COST);
    const int64_t thread_tasks = cost / threads / MIN_TASK_COST;
    return threads * (thread_tasks > MAX_THREAD_TASKS ? MAX_THREAD_TASKS : max(1, thread_tasks));
}

/* In int32, with room for what fill_offsets writes past its end. */
static long get_table_size(long count) { return round_up(count + LANES, LINE); }

void bind_band_scratch(PanelConvolution *a, Binder *binder, long input_count) {
    REQUIRE(input_count < INT32_MAX / MAX_INPUT_BYTES - 4 * VECTOR_BYTES);
    const long staged_bytes = (input_count + 4 * VECTOR_BYTES) * MAX_INPUT_BYTES; /* staging writes past the end too */
    const long size = get_table_size(a->max_band_pixels) + get_table_size(a->quad_count) + ceil_div(staged_bytes, 4);
    bind_thread_scratch(&a->scratch, binder, a->band_count * a->slice_count, size);
}

Band get_band(const PanelConvolution *a, long task, int worker) {
    Band band = {.pixel_offsets = (int32_t *)get_thread_scratch(&a->scratch, task, worker)};
    band.quad_offsets = band.pixel_offsets + get_table_size(a->max_band_pixels);
    band.inputs = (int8_t *)(band.quad_offsets + get_table_size(a->quad_count));
    return band;
}

enum { MAX_TILE_ROWS = 8 };

/* What the tiles of a panel read. They prefetch the weights that follow the panel's, a cache line for each quad. */
typedef struct {
    const int8_t *inputs, *weights;
    const int32_t *quad_offsets;
    long quad_count;
    uintptr_t prefetch, prefetch_end;
    ivec bias[4];
} Operands;

INLINE void sum_tile(Operands *operands, const int32_t *pixel_offsets, int32_t *sums, const int row_count,
                     const int vector_count, const bool is_depthwise, const bool dot) {
    const long quad_count = operands->quad_count, weight_stride = quad_count * VECTOR_BYTES;
    const int8_t *windows[MAX_TILE_ROWS], *weights = operands->weights;
    ivec tile[MAX_TILE_ROWS][4];
    UNROLL for (int i = 0; i < row_count; i++) {
        windows[i] = operands->inputs + pixel_offsets[i];
        __asm__("" : "+r"(windows[i])); /* or the compiler would add the base again for each quad */
        UNROLL for (int j = 0; j < vector_count; j++) tile[i][j] = operands->bias[j];
    }
    const int32_t *quad_offset = operands->quad_offsets, *end = quad_offset + quad_count;
    const bool prefetches = !is_depthwise && row_count > 1 && vector_count == MAX_PANEL_VECTORS;
    const long prefetch_distance = operands->prefetch < operands->prefetch_end ? operands->prefetch - (uintptr_t)weights : 0;
    operands->prefetch += weight_stride;
    do {
        const long offset = *quad_offset;
        if (prefetches) __builtin_prefetch((const void *)((uintptr_t)weights + prefetch_distance), 0, 2);
        UNROLL for (int step = 0; step < get_step_count(dot); step++) {
            bvec selected[4];
            UNROLL for (int j = 0; j < vector_count; j++)
                selected[j] = select_weights(load_bytes(weights + j * weight_stride), step, dot);
            UNROLL for (int i = 0; i < row_count; i++) {
                const int8_t *p = windows[i] + offset;
                bvec inputs = is_depthwise ? (bvec){0} : broadcast_inputs(p, step, dot);
                UNROLL for (int j = 0; j < vector_count; j++) {
                    if (is_depthwise) inputs = load_inputs(p + j * VECTOR_BYTES * get_input_bytes(dot), step, dot);
                    accumulate(&tile[i][j], inputs, selected[j], dot, !is_depthwise);
                }
            }
            __asm__("" : "+r"(weights)); /* there is no register to keep the weights in for the next step */
        }
        weights += VECTOR_BYTES;
    } while (++quad_offset < end);
    UNROLL for (int i = 0; i < row_count; i++)
        UNROLL for (int j = 0; j < vector_count; j++) store_ints(sums + (i * vector_count + j) * LANES, tile[i][j]);
}

INLINE void sum_pixels(Operands *operands, const int32_t *offsets, long pixel_count, int32_t *sums,
                       const int vector_count, const bool is_depthwise, const bool dot) {
    const int row_count = vector_count == MAX_PANEL_VECTORS ? 6 : MAX_TILE_ROWS;
    long i = 0;
#define SUM_TILE(rows) \
    (sum_tile(operands, offsets + i, sums + i * vector_count * LANES, rows, vector_count, is_depthwise, dot), i += rows)
    while (pixel_count - i >= row_count) SUM_TILE(row_count);
    if (pixel_count - i >= 4) SUM_TILE(4);
    if (pixel_count - i >= 2 && !is_depthwise) SUM_TILE(2);
    while (i < pixel_count) SUM_TILE(1);
}

INLINE void sum_block(Operands *operands, const int32_t *offsets, long pixel_count, int32_t *sums, long vector_count,
                      bool is_depthwise, const bool dot) {
    if (is_depthwise) WITH_CONSTANT_COUNT(vector_count, sum_pixels(operands, offsets, pixel_count, sums, COUNT, true, dot));
    else WITH_CONSTANT_COUNT(vector_count, sum_pixels(operands, offsets, pixel_count, sums, COUNT, false, dot));
}

typedef void BlockFunction(Operands *, const int32_t *, long, int32_t *, long, bool);

static void sum_block_in_pairs(Operands *operands, const int32_t *offsets, long pixel_count, int32_t *sums,
                               long vector_count, bool is_depthwise) {
    sum_block(operands, offsets, pixel_count, sums, vector_count, is_depthwise, false);
}

#ifdef HAS_DOT_PRODUCT
static void sum_block_in_quads(Operands *operands, const int32_t *offsets, long pixel_count, int32_t *sums,
                               long vector_count, bool is_depthwise) {
    sum_block(operands, offsets, pixel_count, sums, vector_count, is_depthwise, true);
}
#else
#define sum_block_in_quads NULL
#endif

void convolve_panel(const PanelConvolution *a, const Band *band, const Panel *panel) {
    BlockFunction *const sum = a->dot ? sum_block_in_quads : sum_block_in_pairs;
    const long vector_bytes = a->quad_count * VECTOR_BYTES, row_length = a->vector_count * LANES;
    Operands operands;
    operands.inputs = band->inputs;
    operands.weights = a->weights + panel->first_vector * vector_bytes;
    operands.quad_offsets = band->quad_offsets;
    operands.quad_count = a->quad_count;
    operands.prefetch = (uintptr_t)(operands.weights + panel->vector_count * vector_bytes);
    operands.prefetch_end = operands.prefetch + MAX_PANEL_VECTORS * vector_bytes;

    Scaling scalings[MAX_PANEL_VECTORS];
    ScalingMode mode = a->low >= a->zero_point ? POSITIVE_SCALING : FAST_SCALING;
    for (long j = 0; j < panel->vector_count; j++) {
        const int32_t *parameters = a->parameters + (panel->first_vector + j) * LANES;
        operands.bias[j] = load_ints(parameters) ^ SUM_OFFSET;
        if (!prepare_scaling(&scalings[j], load_ints(parameters + row_length), load_ints(parameters + 2 * row_length)))
            mode = ANY_SCALING;
    }

    _Alignas(VECTOR_BYTES) int32_t sums[BLOCK_VECTORS * LANES];
    const long block_pixels = BLOCK_VECTORS >> (panel->vector_count >> 1);
    for (long first = 0; first < band->pixel_count; first += block_pixels) {
        const long count = min(block_pixels, band->pixel_count - first);
        sum(&operands, band->pixel_offsets + first, count, sums, panel->vector_count, a->is_depthwise);
        /* The epilogue reads four vectors at a time. */
        for (long j = count * panel->vector_count; j % 4; j++) store_ints(sums + j * LANES, splat_int(0));
        finish_sums(a, panel, scalings, mode, sums, band->first_pixel + first, count);
    }
}

#endif
