/* Float64 in software, since the GPUs of phones and most laptops have none. It serves the few values that a plan
 * keeps so wide: the step, the losses and a batch's moments. In memory they are the bits of a double. */

/* digits * 2^exponent, where 2^61 <= |digits| < 2^62. For an infinity or a NaN, `digits` has the bits of that float. */
typedef struct {
    long digits;
    int exponent;
} Wide;

enum { NOT_FINITE = 1 << 20, OF_ZERO = -(1 << 20) };

INLINE Wide wide_scaled(long digits, int exponent) {
    int shift = (int)clz(abs(digits)) - 2;
    long size = shift >= 0 ? abs(digits) << shift : abs(digits) >> 1;
    Wide w = {digits < 0 ? -size : size, digits ? exponent - shift : OF_ZERO};
    return w;
}

INLINE bool is_finite(Wide w) { return w.exponent != NOT_FINITE; }

INLINE Wide to_wide(float x) {
    int bits = as_int(x), exponent = bits >> 23 & 0xFF;
    long digits = (bits & 0x7FFFFF) | (exponent ? 0x800000 : 0);
    Wide special = {bits, NOT_FINITE};
    return exponent == 0xFF ? special : wide_scaled(bits < 0 ? -digits : digits, max(exponent, 1) - 150);
}

/* w * 2^shift */
INLINE float to_float_scaled(Wide w, int shift) {
    if (!is_finite(w)) return as_float((int)w.digits);
    return ldexp(convert_float(w.digits) * 0x1p-62f, clamp(w.exponent + 62 + shift, -200, 200));
}

INLINE float to_float(Wide w) { return to_float_scaled(w, 0); }

/* A float that stands in for it beside an infinity or a NaN. */
INLINE float stand_in(Wide w) { return is_finite(w) ? sign((float)w.digits) : to_float(w); }

INLINE Wide wide_sum(Wide a, Wide b) {
    if (!is_finite(a) || !is_finite(b)) return to_wide(stand_in(a) + stand_in(b));
    Wide large = a.exponent >= b.exponent ? a : b, small = a.exponent >= b.exponent ? b : a;
    int gap = large.exponent - small.exponent;
    return gap > 62 ? large : wide_scaled(large.digits + (small.digits >> gap), large.exponent);
}

INLINE Wide wide_product(Wide a, Wide b) {
    if (!is_finite(a) || !is_finite(b)) return to_wide(stand_in(a) * stand_in(b));
    long size = mul_hi(abs(a.digits) << 1, abs(b.digits) << 1);
    return wide_scaled((a.digits < 0) != (b.digits < 0) ? -size : size, a.exponent + b.exponent + 62);
}

/* A number that the host gives as the sum of two floats. */
#define GIVEN_WIDE(name) wide_sum(to_wide(name), to_wide(name##_rest))

INLINE Wide wide_power(Wide base, int exponent) {
    Wide result = to_wide(1);
    for (; exponent; exponent /= 2, base = wide_product(base, base))
        if (exponent % 2) result = wide_product(result, base);
    return result;
}

INLINE Wide from_bits(ulong bits) {
    int exponent = bits >> 52 & 0x7FF;
    long fraction = bits & 0xFFFFFFFFFFFFFL, digits = exponent ? fraction | 1L << 52 : 0;
    if (exponent == 0x7FF) return to_wide(fraction ? NAN : bits >> 63 ? -INFINITY : INFINITY);
    return wide_scaled(bits >> 63 ? -digits : digits, exponent - 1075);
}

INLINE ulong to_bits(Wide w) {
    ulong infinity = 0x7FFUL << 52, negative = (ulong)(w.digits < 0) << 63;
    if (!is_finite(w)) return isnan(to_float(w)) ? infinity | 1UL << 51 : negative | infinity;
    int exponent = w.exponent + 61 + 1023;
    if (exponent <= 0 || exponent >= 0x7FF) return exponent <= 0 ? 0 : negative | infinity;
    return negative | (((ulong)(exponent - 1) << 52) + ((abs(w.digits) + 256) >> 9));
}

INLINE float float_of(ulong bits) { return to_float(from_bits(bits)); }
INLINE ulong bits_of(float x) { return to_bits(to_wide(x)); }

/* Of a double that holds a whole number from 0 to 2^53. */
INLINE ulong integer_of(ulong bits) {
    Wide w = from_bits(bits);
    return w.digits ? w.digits >> -w.exponent : 0;
}
