/* Batch normalisation. Its sums over a batch are in sums.cl. */
#include "moments.h"

ROUTINE(stored_moments) {
    if (ITEM >= channels) return;
    Wide wide_mean = to_wide(mean[ITEM]);
    moments[ITEM] = bits_of(1);
    moments[channels + ITEM] = to_bits(wide_mean);
    moments[2 * channels + ITEM] = to_bits(wide_sum(to_wide(variance[ITEM]), wide_product(wide_mean, wide_mean)));
}

ROUTINE(update_moving) {
    if (ITEM >= channels || *stopped) return;
    mean[ITEM] = momentum * mean[ITEM] + rest * mean_of(moments, channels, ITEM);
    variance[ITEM] = momentum * variance[ITEM] + rest * variance_of(moments, channels, ITEM);
}

ROUTINE(fold) {
    if (ITEM >= channels) return;
    scale[ITEM] = gamma[ITEM] * rsqrt(variance[ITEM] + epsilon);
    shift[ITEM] = ((bias ? bias[ITEM] : 0) - mean[ITEM]) * scale[ITEM] + beta[ITEM];
}

/* Both directions are y = (x - mean) * slope + offset + other * gain. This gives those four for each channel. With
 * a beta, `other` is the residual; without, it is dy. */
ROUTINE(coefficients) {
    if (ITEM >= channels) return;
    float factor = rsqrt(variance_of(moments, channels, ITEM) + epsilon), gain = gamma[ITEM] * factor;
    float4 own = {mean_of(moments, channels, ITEM), 0, 0, gain};
    if (beta) own = make_float4(own.x, gain, beta[ITEM], 1);
    if (sums) {
        const __global ulong *both = (const __global ulong *)sums + ITEM;
        float scale = -gain / float_of(moments[ITEM]);
        own.y = scale * (float_of(both[0]) * factor), own.z = scale * float_of(both[channels]);
    }
    UNROLL for (int i = 0; i < 4; i++) coefficients[i * channels + ITEM] = i == 0 ? own.x : i == 1 ? own.y : i == 2 ? own.z : own.w;
}

/* If WHOLE, the channels are the last axis and a thread takes four of them; else it takes one element. */
ROUTINE(normalize) {
    int at = WHOLE ? 4 * ITEM : ITEM;
    if (at >= count) return;
    const __global float *own = coefficients + (uint)(WHOLE ? at : at / inner) % (uint)channels;
    float4 result = load_vec4(own + 2 * channels, 1, WHOLE);
    if (x) result += (load_vec4(x + at, 1, WHOLE) - load_vec4(own, 1, WHOLE)) * load_vec4(own + channels, 1, WHOLE);
    if (other) result += load_vec4(other + at, 1, WHOLE) * load_vec4(own + 3 * channels, 1, WHOLE);
    if (capped) result = select(result, (float4)6, result > 6);
    store_vec4(y + at, 1, WHOLE, relu ? EACH_OF_FOUR(rectified, result) : result);
}
