/* The kernels of ops/preprocess.py that change whole images or batches. */
#include "dropout.h"

/* A thread's element of a batch of images, and the two random numbers of its image. */
#define OWN_PIXEL                                                                        \
    if (ITEM >= count) return;                                                           \
    int plane = ITEM, column = take_digit(&plane, width), row = take_digit(&plane, height); \
    const __global float *source = x + plane * height * width;                           \
    Dropout noise = GIVEN_DROPOUT;                                                       \
    float down = draw_uniform(noise, plane / channels * 2), across = draw_uniform(noise, plane / channels * 2 + 1)

ROUTINE(flip) {
    OWN_PIXEL;
    y[ITEM] = source[(vertical && down < 0.5f ? height - 1 - row : row) * width + (horizontal && across < 0.5f ? width - 1 - column : column)];
}

/* (2 * draw - 1) * range, to the nearest integer with ties to even. A float could round to another pixel. */
INLINE int get_shift(float draw, Wide range) {
    Wide raised = wide_sum(wide_product(to_wide(fabs(2 * draw - 1)), range), to_wide(0.5f));
    long size = raised.digits >> -raised.exponent;
    if (size << -raised.exponent == raised.digits) size &= ~1L;
    return draw < 0.5f ? -size : size;
}

INLINE int wrap(int index, int period) { return (index % period + period) % period; }

/* The indices that an element adds up, in order, along an axis that is shifted and reflected; `size` or more for none. */
INLINE int2 get_sources(int index, int shift, int size, bool backward) {
    int a = wrap(backward ? index + shift : index - shift, 2 * size), b = wrap(backward ? shift - 1 - index : -1 - a, 2 * size);
    return make_int2(min(a, b), max(a, b));
}

ROUTINE(shift) {
    OWN_PIXEL;
    int2 rows = get_sources(row, get_shift(down, GIVEN_WIDE(range_y)), height, backward);
    int2 columns = get_sources(column, get_shift(across, GIVEN_WIDE(range_x)), width, backward);
    float sum = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        int r = i / 2 ? rows.y : rows.x, c = i % 2 ? columns.y : columns.x;
        if (r < height && c < width) sum += source[r * width + c];
    }
    y[ITEM] = sum;
}

/* One group. */
ROUTINE(min_max_scale) {
    LOCAL_ARRAY float shared[THREADS];
    float low = INFINITY, high = -INFINITY, nan_count = 0;
    for (int i = THREAD; i < count; i += THREADS) low = fmin(low, x[i]), high = fmax(high, x[i]), nan_count += isnan(x[i]);
    low = -subgroup_peak(-low, THREADS, shared), high = subgroup_peak(high, THREADS, shared);
    if (subgroup_sum(nan_count, THREADS, shared) > 0) low = NAN;
    for (int i = THREAD; i < count; i += THREADS) y[i] = high != low ? (x[i] - low) / (high - low) : x[i] - low;
}
