/* The epilogue of the int8 panel routines: requantization and the residual sum, on four vectors of sums at a time.
 * Those make one vector of codes, which has 1, 2 or 4 pixels. */
#ifndef PORTABLE

#include "int8_panel.h"

void load_last_pixels(bvec *codes, const int8_t *p, long stride, long vector_count, long pixel_count, long channel_count) {
    *codes = (bvec){0};
    for (long i = 0; i < pixel_count && i * vector_count < 4; i++)
        copy_few_bytes((int8_t *)codes + i * vector_count * LANES, p + i * stride, channel_count, VECTOR_BYTES);
}

/* Where codes go: `channel_count` of each of `pixel_count` pixels, `stride` bytes apart. */
typedef struct { int8_t *y; long stride, pixel_count, channel_count; } Destination;

/* Stores the destination's first 4 / vector_count pixels, or as many as it has. */
INLINE void store_pixels(Destination to, bvec codes, const int vector_count) {
    const int width = vector_count * LANES, group = 4 / vector_count;
    if (__builtin_expect(to.channel_count == width && to.pixel_count >= group, true)) {
        if (vector_count == 4 || to.stride == width) return store_bytes(to.y, codes);
        UNROLL for (int i = 0; i < group; i++) memcpy(to.y + i * to.stride, (const int8_t *)&codes + i * width, width);
        return;
    }
    int8_t bytes[VECTOR_BYTES];
    store_bytes(bytes, codes);
    UNROLL for (int i = 0; i < group; i++)
        if (i < to.pixel_count) copy_few_bytes(to.y + i * to.stride, bytes + i * width, to.channel_count, width);
}

INLINE void requantize_pixels(const PanelConvolution *a, const Scaling *given_scalings, const int32_t *sums, Destination to,
                              const int vector_count, const ScalingMode mode) {
    const int group = 4 / vector_count;
    const int32_t zero_point = a->zero_point, low = a->low, high = a->high;
    Scaling scalings[4]; /* copies, which no store of a code can alias */
    UNROLL for (int j = 0; j < vector_count; j++) scalings[j] = given_scalings[j];
    for (; to.pixel_count > 0; to.pixel_count -= group, sums += 4 * LANES, to.y += group * to.stride) {
        ivec steps[4];
        UNROLL for (int j = 0; j < 4; j++) steps[j] = rescale_sums(&scalings[j % vector_count], sums + j * LANES, mode);
        store_pixels(to, pack_codes(steps, zero_point, low, high), vector_count);
    }
}

INLINE void add_residual(const PanelConvolution *a, const int8_t *codes, const int8_t *residual, Destination to,
                         const int vector_count) {
    const int group = 4 / vector_count;
    const SumEstimate estimate = a->estimate;
    const Requantization output = a->sum.y;
    const int8_t *end = a->residual + y_size(&a->geometry);
    long loadable = count_loadable_pixels(residual, end, to.stride, vector_count, to.pixel_count);
    for (; to.pixel_count > 0; to.pixel_count -= group, loadable -= group) {
        bvec others;
        if (loadable > 0) others = load_pixels(residual, to.stride, vector_count);
        else load_last_pixels(&others, residual, to.stride, vector_count, to.pixel_count, to.channel_count);
        store_pixels(to, add_code_vectors(&a->sum, estimate, output, codes, (const int8_t *)&others), vector_count);
        codes += VECTOR_BYTES, residual += group * to.stride, to.y += group * to.stride;
    }
}

void finish_sums(const PanelConvolution *a, const Panel *panel, const Scaling *scalings, ScalingMode mode,
                 const int32_t *sums, long first_pixel, long pixel_count) {
    const long stride = a->geometry.filters, start = first_pixel * stride + panel->first_channel;
    const long count = panel->vector_count, width = count * LANES;
    const Destination result = {a->y + start, stride, pixel_count, panel->channel_count};
    /* y may be the residual's own memory, so the convolution's codes then go elsewhere. */
    _Alignas(VECTOR_BYTES) int8_t codes[BLOCK_VECTORS * LANES];
    const long group = 4 >> (count >> 1);
    const Destination to = a->residual ? (Destination){codes, width, (pixel_count + group - 1) & -group, width} : result;
#define REQUANTIZE(mode) WITH_CONSTANT_COUNT(count, requantize_pixels(a, scalings, sums, to, COUNT, mode))
    if (mode == POSITIVE_SCALING) REQUANTIZE(POSITIVE_SCALING);
    else if (mode == FAST_SCALING) REQUANTIZE(FAST_SCALING);
    else REQUANTIZE(ANY_SCALING);
    if (a->residual) WITH_CONSTANT_COUNT(count, add_residual(a, codes, a->residual + start, result, COUNT));
}

#endif
