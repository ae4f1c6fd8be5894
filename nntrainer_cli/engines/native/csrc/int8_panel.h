/* Int8 convolution on vectors, which int8_panel_conv.c and int8_panel_depthwise.c share.
 *
 * A task takes a band of output pixels. It stages their inputs in its scratch, padded and in the form that the
 * multiplication reads, with two tables of offsets: of each pixel's window, and of each quad within a window. For each
 * panel of 1, 2 or 4 vectors of filters, tiles then sum a block of pixels, and the epilogue turns the sums into codes.
 *
 * The weights are (vectors of filters, quads, LANES, QUAD), as engines/native/int8_panels.py packs them. */
#pragma once

#include "conv.h"
#include "int8_estimate.h"

enum {
    MAX_PANEL_VECTORS = PANEL / LANES,
    BLOCK_VECTORS = 96,  /* of sums: a whole number of tiles for every panel */
    MAX_INPUT_BYTES = 2, /* of a staged input on any processor, so that a plan holds for all */
};

/* The staged inputs of `pixel_count` output pixels, from `first_pixel` on. Offsets are in bytes. */
typedef struct {
    long first_pixel, pixel_count;
    int8_t *inputs;
    int32_t *pixel_offsets, *quad_offsets;
} Band;

/* `vector_count` vectors of the packed filters from `first_vector` on, which give `channel_count` channels. */
typedef struct { long first_vector, vector_count, first_channel, channel_count; } Panel;

typedef struct {
    Geometry geometry;
    const int8_t *x, *residual, *weights;
    const int32_t *parameters; /* the bias, multiplier and shift, each of `vector_count` vectors */
    int8_t *y;
    int32_t x_zero_point, zero_point, low, high;
    Int8Sum sum;
    SumEstimate estimate;
    bool dot, is_depthwise;
    long quad_count, vector_count;
    /* The loop has band_count * slice_count tasks, where a slice is a range of panels. */
    long band_count, slice_count;
    long max_band_pixels;
    ThreadScratch scratch;
} PanelConvolution;

/* Takes all but the geometry and the scratch. `quad_count` and `vector_count` must be set. */
void bind_panel_convolution(PanelConvolution *convolution, Binder *binder);
/* For bands of up to `max_band_pixels` pixels that stage `input_count` inputs. */
void bind_band_scratch(PanelConvolution *convolution, Binder *binder, long input_count);
/* The number of tasks that the work is worth. */
long count_panel_tasks(const PanelConvolution *convolution, int threads);
Band get_band(const PanelConvolution *convolution, long task, int worker);

/* Writes a panel's channels of a band's pixels. */
void convolve_panel(const PanelConvolution *convolution, const Band *band, const Panel *panel);

/* Writes the codes of `pixel_count` pixels from `first_pixel` on. `sums` is (pixels, the panel's vectors, LANES). */
void finish_sums(const PanelConvolution *convolution, const Panel *panel, const Scaling *scalings, ScalingMode mode,
                 const int32_t *sums, long first_pixel, long pixel_count);

/* As load_pixels, but it reads only `channel_count` codes of at most `pixel_count` pixels. */
void load_last_pixels(bvec *codes, const int8_t *p, long stride, long vector_count, long pixel_count, long channel_count);

/* The widest panel that starts at vector `first` of a group of `filter_count` filters, and ends at vector `end`. */
INLINE Panel select_panel(long first, long end, long filter_count) {
    const long vector_count = end - first >= MAX_PANEL_VECTORS ? MAX_PANEL_VECTORS : end - first >= 2 ? 2 : 1;
    return (Panel){first, vector_count, first * LANES, min(vector_count * LANES, filter_count - first * LANES)};
}

/* Runs a statement with the panel's `vector_count` as the constant COUNT, so that it is compiled for each. */
#define WITH_CONSTANT_COUNT(vector_count, ...)                             \
    do {                                                                   \
        if (MAX_PANEL_VECTORS == 4 && (vector_count) == 4) {               \
            enum { COUNT = 4 };                                            \
            __VA_ARGS__;                                                   \
        } else if ((vector_count) == 2) {                                  \
            enum { COUNT = 2 };                                            \
            __VA_ARGS__;                                                   \
        } else {                                                           \
            enum { COUNT = 1 };                                            \
            __VA_ARGS__;                                                   \
        }                                                                  \
    } while (0)

/* How many of `pixel_count` pixels at p can go through load_pixels without reading from `end` on. */
INLINE long count_loadable_pixels(const int8_t *p, const int8_t *end, long stride, int vector_count, long pixel_count) {
    const long group = 4 / vector_count, slack = end - p - vector_count * LANES;
    const long rounded = round_up(pixel_count, group);
    if ((rounded - 1) * stride <= slack) return rounded;
    return slack < 0 ? 0 : (slack / stride + 1) / group * group;
}

/* to[i] = first + i * step. It may write up to a vector past `count`. */
INLINE void fill_offsets(int32_t *to, long count, int32_t first, int32_t step) {
    uvec offsets = (uvec)lane_numbers() * step + first;
    for (long i = 0; i < count; i += LANES, offsets += (uint32_t)step * LANES) store_ints(to + i, (ivec)offsets);
}

/* Stages `count` codes. It may write up to a vector of inputs past `count`, and reads nothing from `end` on. */
INLINE void stage_run(int8_t *to, const int8_t *from, long count, const int8_t *end, const bool dot) {
    const long loadable = min(count, end - from - VECTOR_BYTES + 1);
    long i = 0;
    for (; i < loadable; i += VECTOR_BYTES) stage_codes(to + i * get_input_bytes(dot), from + i, dot);
    if (i >= count) return;
    bvec last;
    load_last_pixels(&last, from + i, 0, 4, 1, count - i);
    stage_codes(to + i * get_input_bytes(dot), (const int8_t *)&last, dot);
}

/* A vector of staged inputs that stand for padding. */
INLINE bvec stage_padding(const PanelConvolution *convolution) {
    int8_t codes[VECTOR_BYTES], staged[MAX_INPUT_BYTES * VECTOR_BYTES];
    store_bytes(codes, splat_byte(convolution->x_zero_point));
    stage_codes(staged, codes, convolution->dot);
    return load_bytes(staged);
}

/* It may write up to a vector past `byte_count`. */
INLINE void fill_bytes(int8_t *to, long byte_count, bvec value) {
    for (long i = 0; i < byte_count; i += VECTOR_BYTES) store_bytes(to + i, value);
}
