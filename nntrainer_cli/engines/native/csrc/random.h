/* The counter-based random numbers of ops/random.py, bit for bit. */
#pragma once

#include "kernel.h"

INLINE uint64_t absorb(uint64_t key, uint64_t part) {
    key = (key ^ part) + 0x9E3779B97F4A7C15u;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9u;
    key = (key ^ key >> 27) * 0x94D049BB133111EBu;
    return key ^ key >> 31;
}

/* Noise.key. Positions in the stream count from the first sample of the whole batch. */
INLINE uint64_t noise_key(const double *step, uint64_t stream) {
    return absorb(absorb(absorb(0, (int64_t)step[STEP_SEED]), (int64_t)step[STEP_ITERATION]), stream);
}

INLINE uvec mix_bits(uvec bits) {
    bits = (bits ^ bits >> 16) * 0x7FEB352Du;
    return (bits ^ bits >> 15) * 0x846CA68Bu;
}

/* Numbers `position` to `position + LANES` of a key's stream, in [0, 1). */
INLINE vec uniform(uint64_t key, uint64_t position) {
    uvec bits = mix_bits(mix_bits((uvec)lane_numbers() + (uint32_t)(position + key)) + (uint32_t)(key >> 32));
    return to_float((ivec)((bits ^ bits >> 16) >> 8)) * 0x1p-24f;
}
