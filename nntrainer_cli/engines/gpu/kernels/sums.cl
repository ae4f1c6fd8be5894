/* Sums over the axes `outer` and `inner` of tensors [planes, outer, channels, inner].
 *
 * A group takes `lanes` neighbouring channels and one of `splits` of the terms. With several splits it writes to
 * `parts`, and a second launch, which has `from_parts`, adds those up. KIND names a pair of functions here: the two
 * terms of an element, and what becomes of a channel's two sums. */
#include "moments.h"

typedef struct {
    const __global float *x, *dy;
    const __global void *moments;
    __global float *first, *second;
    __global ulong *wide;
    int channels, inner, count;
    float number;
} Sums;

INLINE float base_none(Sums s, int channel) { return 0; }

/* first = number * the sum of x */
#define base_plain base_none
INLINE float2 terms_plain(Sums s, int at, int row, float base) { return make_float2(s.x[at], 0); }
INLINE void end_plain(Sums s, int channel, float base, float2 sums) { s.first[channel] = s.number * sums.x; }

/* `Moments`. The terms are taken about a value near the mean, so that a large mean does not swallow the variance. */
INLINE float base_moments(Sums s, int channel) {
    float sum = 0;
    UNROLL for (int eighth = 0; eighth < 8; eighth++) {
        int row = (long)s.count * (2 * eighth + 1) / 16, minor = take_digit(&row, s.inner);
        sum += s.x[(row * s.channels + channel) * s.inner + minor];
    }
    return sum / 8;
}
INLINE float2 terms_moments(Sums s, int at, int row, float base) { return make_float2(s.x[at] - base, (s.x[at] - base) * (s.x[at] - base)); }
INLINE void end_moments(Sums s, int channel, float base, float2 sums) {
    Wide count = wide_scaled(s.count, 0), total = wide_sum(wide_product(count, to_wide(base)), to_wide(sums.x));
    Wide squares = wide_sum(to_wide(sums.y), wide_product(to_wide(base), wide_sum(total, to_wide(sums.x))));
    s.wide[channel] = to_bits(count);
    s.wide[s.channels + channel] = to_bits(total);
    s.wide[2 * s.channels + channel] = to_bits(squares);
}

/* `NormalizeSums`, with epsilon as the number. */
INLINE float base_batch_norm(Sums s, int channel) { return mean_of(s.moments, s.channels, channel); }
INLINE float2 terms_batch_norm(Sums s, int at, int row, float base) { return make_float2(s.dy[at] * (s.x[at] - base), s.dy[at]); }
INLINE void end_batch_norm(Sums s, int channel, float base, float2 sums) {
    sums.x *= rsqrt(variance_of(s.moments, s.channels, channel) + s.number);
    s.first[channel] = sums.x, s.second[channel] = sums.y;
    s.wide[channel] = bits_of(sums.x), s.wide[s.channels + channel] = bits_of(sums.y);
}

/* dgamma and dbeta of `LayerNormGradient`. */
#define base_layer_norm base_none
INLINE float2 terms_layer_norm(Sums s, int at, int row, float base) {
    float2 moments = ((const __global float2 *)s.moments)[row];
    return make_float2(s.dy[at] * (s.x[at] - moments.x) * moments.y, s.dy[at]);
}
INLINE void end_layer_norm(Sums s, int channel, float base, float2 sums) {
    if (s.first) s.first[channel] = sums.x;
    if (s.second) s.second[channel] = sums.y;
}

ROUTINE(sums) {
    LOCAL_ARRAY float2 shared[THREADS];
    Sums s = {x, dy, moments, first, second, (__global ulong *)wide, channels, inner, outer * inner, number};
    int plane = GROUP, channel = take_digit(&plane, divide_up(channels, lanes)) * lanes + THREAD % lanes;
    int split = from_parts ? 0 : take_digit(&plane, splits), member = THREAD / lanes, members = THREADS / lanes;
    __global float2 *own_parts = (__global float2 *)parts + plane * splits * channels + channel;
    float base = channel < channels ? JOIN(base_, KIND)(s, channel) : 0;
    float2 sums = 0;
    if (channel < channels && from_parts) {
        for (int part = member; part < splits; part += members) sums += own_parts[part * channels];
    } else if (channel < channels) {
        /* Short runs are added up first: their loads overlap, and the rounding error grows more slowly. */
        for (int start = split * members * 8 + member; start < s.count; start += splits * members * 8) {
            float2 run = 0;
            UNROLL for (int i = 0; i < 8; i++) {
                int term = min(start + i * members, s.count - 1), row = term, minor = inner == 1 ? 0 : take_digit(&row, inner);
                float2 terms = JOIN(terms_, KIND)(s, ((plane * outer + row) * channels + channel) * inner + minor, row, base);
                run += start + i * members < s.count ? terms : 0;
            }
            sums += run;
        }
    }
    shared[THREAD] = sums;
    LOCAL_BARRIER();
    int gap = THREADS / 2;
    do {
        if (THREAD < gap && gap >= lanes) shared[THREAD] += shared[THREAD + gap];
        LOCAL_BARRIER();
    } while ((gap /= 2) >= lanes);
    if (member || channel >= channels) return;
    if (splits > 1 && !from_parts)
        own_parts[split * channels] = shared[THREAD];
    else
        JOIN(end_, KIND)(s, plane * channels + channel, base, shared[THREAD]);
}
