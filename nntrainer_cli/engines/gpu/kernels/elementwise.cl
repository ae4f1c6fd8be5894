#include "activation.h"
#include "dropout.h"

/* y = FORMULA, an expression in the elements a and b of x and other, and in the numbers p and q. */
INLINE float formula(float a, float b, float p, float q) {
#ifdef FORMULA
    return FORMULA;
#else
    return a;
#endif
}

ROUTINE(map) {
    int at = 4 * ITEM, left = count - at;
    if (left <= 0) return;
    float4 a = load_vec4(x + at, left, left >= 4), b = other ? load_vec4(other + at, left, left >= 4) : 0;
    float4 results = {formula(a.x, b.x, p, q), formula(a.y, b.y, p, q), formula(a.z, b.z, p, q), formula(a.w, b.w, p, q)};
    store_vec4(y + at, left, left >= 4, results);
}

/* The same over five axes, the last first, along each of which an operand has a stride of its own. Only the first
 * `axes` of them are longer than 1. An operand that is absent is 0, and p is the element of `third`. */
#define STEP_ALONG(axis)                                                                      \
    if (axis < axes) {                                                                        \
        int digit = axis + 1 < axes ? take_digit(&rest, size##axis) : rest;                   \
        at += digit * make_int4(x_stride##axis, other_stride##axis, third_stride##axis, y_stride##axis); \
    }

ROUTINE(map_strided) {
    if (ITEM >= count) return;
    int rest = ITEM;
    int4 at = {x_start, 0, 0, y_start};
    STEP_ALONG(0) STEP_ALONG(1) STEP_ALONG(2) STEP_ALONG(3) STEP_ALONG(4)
#ifdef COPIES_INDICES /* `formula` is in float32, which rounds integers above 2^24 */
    y[at.w] = x[at.x];
#else
    y[at.w] = formula(x ? x[at.x] : 0, other ? other[at.y] : 0, third ? third[at.z] : 0, 0);
#endif
}

ROUTINE(clip) {
    if (ITEM >= count) return;
    float value = x[ITEM];
    within[ITEM] = low <= value && value <= high;
    value = value < low ? low : value;
    y[ITEM] = value > high ? high : value;
}

ROUTINE(dropout) {
    int at = 4 * ITEM, left = count - at;
    if (left <= 0) return;
    Dropout dropout = GIVEN_DROPOUT;
    float4 factors = {dropout_factor(dropout, at), dropout_factor(dropout, at + 1), dropout_factor(dropout, at + 2),
                      dropout_factor(dropout, at + 3)};
    store_vec4(y + at, left, left >= 4, factors * load_vec4(x + at, left, left >= 4));
}

/* The angle is worked out in turns and as a wide number: a float would lose it after a few hundred steps. The
 * `ratio` is that of each frequency to the one before. */
ROUTINE(add_sinusoids) {
    if (ITEM >= steps * width) return;
    Wide frequency = wide_product(GIVEN_WIDE(turn), wide_power(GIVEN_WIDE(ratio), ITEM % width / 2));
    Wide turns = wide_product(wide_scaled(ITEM / width, 0), frequency);
    long fraction = turns.exponent > -62 ? turns.digits & ((1L << -turns.exponent) - 1) : turns.digits;
    float half_turns = to_float(wide_scaled(fraction, turns.exponent + 1));
    float term = ITEM % width % 2 ? cospi(half_turns) : sinpi(half_turns);
    for (int at = ITEM; at < count; at += steps * width) y[at] = x[at] + term;
}

/* Without `masks`, an element's mask is its dropout factor. */
ROUTINE(zoneout) {
    if (ITEM >= count) return;
    float mask = masks ? masks[row * width + ITEM % width] : dropout_factor(GIVEN_DROPOUT, ITEM);
    y[ITEM] = (current ? mask * current[ITEM] : 0) + (previous ? (1 - mask) * previous[ITEM] : 0);
}
