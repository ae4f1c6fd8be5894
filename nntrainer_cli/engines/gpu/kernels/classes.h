/* The position of the first largest value of a row, where a NaN counts as the largest, as it does in NumPy. */

/* A key that is larger for a larger value and, among equal ones, for an earlier position. */
INLINE ulong ranked(float value, int position) {
    uint bits = value == 0 ? 0 : as_uint(value);
    uint order = isnan(value) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
    return upsample(order, ~(uint)position);
}

SUBGROUP_REDUCTION(subgroup_best, ulong, max(a, b))

INLINE int subgroup_argmax(const __global float *row, int columns, int subgroup_size, __local ulong *shared) {
    ulong best = 0;
    for (int i = THREAD % subgroup_size; i < columns; i += subgroup_size) best = max(best, ranked(row[i], i));
    return ~(uint)subgroup_best(best, subgroup_size, shared);
}
