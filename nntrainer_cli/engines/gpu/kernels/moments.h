/* A batch's moments, as in ops/batch_norm.py: [3, channels] doubles, the count, the sum and the sum of squares. */
#include "wide.h"

INLINE float mean_of(const __global void *moments, int channels, int channel) {
    const __global ulong *own = (const __global ulong *)moments + channel;
    return float_of(own[channels]) / float_of(own[0]);
}

INLINE float variance_of(const __global void *moments, int channels, int channel) {
    const __global ulong *own = (const __global ulong *)moments + channel;
    Wide count = from_bits(own[0]), total = from_bits(own[channels]);
    Wide spread = wide_sum(wide_product(count, from_bits(own[2 * channels])), wide_product(to_wide(-1), wide_product(total, total)));
    int shift = -(count.exponent + 61); /* brings the count between 1 and 2, so that its square cannot overflow */
    return rectified(to_float_scaled(spread, 2 * shift) / to_float_scaled(wide_product(count, count), 2 * shift));
}
