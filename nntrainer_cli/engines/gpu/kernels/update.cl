#include "rule.h"

ROUTINE(update) {
    int at = 4 * ITEM, left = count - at;
    if (left <= 0) return;
    float4 g = load_vec4(gradient + at, left, left >= 4);
    apply_rule(GIVEN_RULE, weight, at, left, left >= 4, factor ? g * float_of(*(__global ulong *)factor) : g);
}

/* Without a step it always adds. */
ROUTINE(accumulate) {
    if (ITEM < count && !*stopped) total[ITEM] = step && step[STEP_FIRST_PART] != 0 ? x[ITEM] : total[ITEM] + x[ITEM];
}
