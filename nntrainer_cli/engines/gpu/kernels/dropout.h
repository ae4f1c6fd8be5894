/* Dropout, with the random numbers of ops/random.py. */
#include "wide.h"

typedef struct {
    bool drops;
    ulong key;
    uint first;
    float rate, scale;
} Dropout;

INLINE ulong absorb(ulong key, ulong part) {
    key = (key ^ part) + 0x9E3779B97F4A7C15UL;
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9UL;
    key = (key ^ key >> 27) * 0x94D049BB133111EBUL;
    return key ^ key >> 31;
}

INLINE uint stir(uint bits) {
    bits = (bits ^ bits >> 16) * 0x7FEB352Du;
    return (bits ^ bits >> 15) * 0x846CA68Bu;
}

/* Without a step it drops nothing. */
INLINE Dropout dropout_of(const __global ulong *step, uint stream, uint sample_size, float rate, float scale) {
    Dropout dropout = {step != 0, 0, 0, rate, scale};
    if (step) {
        dropout.key = absorb(absorb(absorb(0, integer_of(step[STEP_SEED])), integer_of(step[STEP_ITERATION])), stream);
        dropout.first = (uint)integer_of(step[STEP_FIRST_SAMPLE]) * sample_size;
    }
    return dropout;
}
#define GIVEN_DROPOUT dropout_of((const __global ulong *)step, stream, sample_size, rate, kept_scale)

/* The random number of element `position`, in [0, 1). */
INLINE float draw_uniform(Dropout dropout, uint position) {
    uint bits = stir(stir(dropout.first + position + (uint)dropout.key) + (uint)(dropout.key >> 32));
    return ((bits ^ bits >> 16) >> 8) * 0x1p-24f;
}

/* What element `position` is multiplied by. */
INLINE float dropout_factor(Dropout dropout, uint position) {
    if (!dropout.drops) return 1;
    return draw_uniform(dropout, position) >= dropout.rate ? dropout.scale : 0;
}
