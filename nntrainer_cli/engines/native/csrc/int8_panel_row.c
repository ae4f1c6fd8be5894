/* An int8 dense layer on a single row. It reads each weight once, so the set-up of bands and panels would take as long
 * as the products. A step is four vectors of filters, from their weights to their codes. */
#ifndef PORTABLE

#include "int8_panel.h"

/* Even and odd quads have partial sums of their own, to hide the instructions' latency. */
INLINE void sum_row(ivec sums[4], const int8_t *inputs, const int8_t *const weights[4], long quad_count, const bool dot) {
    const int step_count = get_step_count(dot);
    ivec odd_sums[4] = {0};
    for (long quad = 0; quad < quad_count;)
        UNROLL for (int i = 0; i < 2; i++, quad++) {
            if (i && quad == quad_count) break;
            UNROLL for (int step = 0; step < step_count; step++) {
                const bvec row = broadcast_inputs(inputs + quad * QUAD * get_input_bytes(dot), step, dot);
                UNROLL for (int j = 0; j < 4; j++) {
                    const bvec selected = select_weights(load_bytes(weights[j] + quad * VECTOR_BYTES), step, dot);
                    accumulate(i ? &odd_sums[j] : &sums[j], row, selected, dot, true);
                }
            }
        }
    UNROLL for (int j = 0; j < 4; j++) sums[j] = (ivec)((uvec)sums[j] + (uvec)odd_sums[j]);
}

#ifdef X86
/* Without VNNI, widening each weight for a single row would take half of the time. So the inputs are split into their
 * low and high 4 bits, for vpmaddubsw. The 16-bit sums of NIBBLE_QUADS quads are then at most 16 * 15 * 128 in size. */
enum { NIBBLE_QUADS = 8 };

INLINE void stage_nibbles(int8_t *low, int8_t *high, const int8_t *x, long count) {
    stage_run(low, x, count, x + count, true);
    for (long i = 0; i < count; i += VECTOR_BYTES) {
        const uvec bytes = (uvec)load_bytes(low + i);
        store_bytes(low + i, (bvec)bytes & 15);
        store_bytes(high + i, (bvec)(bytes >> 4) & 15);
    }
}

INLINE void sum_nibbles(ivec sums[4], int8_t *const nibbles[2], const int8_t *const weights[4], long quad_count) {
    for (long quad = 0; quad < quad_count;) {
        X86Vector partial[2][4] = {0};
        for (const long end = min(quad_count, quad + NIBBLE_QUADS); quad < end; quad++)
            UNROLL for (int i = 0; i < 2; i++) {
                const ivec row = splat_int(load_word(nibbles[i] + quad * QUAD));
                UNROLL for (int j = 0; j < 4; j++) {
                    const X86Vector products = X86_BINARY(maddubs_epi16, row, load_bytes(weights[j] + quad * VECTOR_BYTES));
                    __asm__("vpaddw %1, %0, %0" : "+v"(partial[i][j]) : "v"(products)); /* keeps it in its register */
                }
            }
        UNROLL for (int i = 0; i < 2; i++)
            UNROLL for (int j = 0; j < 4; j++)
                sums[j] = (ivec)X86_BINARY(add_epi32, sums[j], X86(madd_epi16)(partial[i][j], X86(set1_epi16)(i ? 16 : 1)));
    }
}
#endif

INLINE void multiply_vectors(const PanelConvolution *a, int8_t *inputs, Range vectors, const bool dot) {
    const long input_count = a->geometry.channels, row_length = a->vector_count * LANES;
#ifdef X86
    int8_t *const nibbles[2] = {inputs, inputs + round_up(input_count, VECTOR_BYTES)};
    if (!dot) stage_nibbles(nibbles[0], nibbles[1], a->x, input_count);
    else
#endif
        stage_run(inputs, a->x, input_count, a->x + input_count, dot);
    for (long first = vectors.begin; first < vectors.end; first += 4) {
        const int8_t *weights[4];
        const int32_t *parameters[4];
        ivec sums[4];
        UNROLL for (int j = 0; j < 4; j++) {
            const long vector = min(first + j, vectors.end - 1); /* the last one fills an incomplete step */
            weights[j] = a->weights + vector * a->quad_count * VECTOR_BYTES;
            parameters[j] = a->parameters + vector * LANES;
            sums[j] = load_ints(parameters[j]) ^ SUM_OFFSET;
        }
#ifdef X86
        if (!dot) sum_nibbles(sums, nibbles, weights, a->quad_count);
        else
#endif
            sum_row(sums, inputs, weights, a->quad_count, dot);
        ivec steps[4];
        UNROLL for (int j = 0; j < 4; j++) {
            Scaling scaling;
            prepare_scaling(&scaling, load_ints(parameters[j] + row_length), load_ints(parameters[j] + 2 * row_length));
            steps[j] = rescale_sums(&scaling, (const int32_t *)&sums[j], ANY_SCALING);
        }
        const bvec codes = pack_codes(steps, a->zero_point, a->low, a->high);
        const long count = min(VECTOR_BYTES, a->geometry.filters - first * LANES);
        copy_few_bytes(a->y + first * LANES, (const int8_t *)&codes, count, VECTOR_BYTES);
    }
}

static void multiply_slice(const void *arguments, long task, int worker) {
    const PanelConvolution *a = arguments;
    int8_t *inputs = (int8_t *)get_thread_scratch(&a->scratch, task, worker);
    const Range vectors = share(a->vector_count, 4, task, a->slice_count);
    if (a->dot) multiply_vectors(a, inputs, vectors, true);
    else multiply_vectors(a, inputs, vectors, false);
}

BIND(int8_panel_row, PanelConvolution) {
    const Geometry *g = &a->geometry;
    bind_geometry(&a->geometry, binder);
    a->quad_count = ceil_div(g->channels, QUAD);
    a->vector_count = ceil_div(g->filters, LANES);
    bind_panel_convolution(a, binder);
    REQUIRE(x_size(g) == g->channels && y_size(g) == g->filters);
    REQUIRE(depth_of(g) == g->channels && !g->top && !g->left && !a->residual);
    a->slice_count = min(count_panel_tasks(a, THREADS), ceil_div(a->vector_count, 4));
    bind_thread_scratch(&a->scratch, binder, a->slice_count, round_up(g->channels, VECTOR_BYTES) * MAX_INPUT_BYTES / 4);
}
RUN(int8_panel_row, PanelConvolution) { parallel(a->slice_count, multiply_slice, a); }

#endif
