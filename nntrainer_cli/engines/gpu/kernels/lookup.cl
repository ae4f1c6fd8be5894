/* Adding rows up by their index: an embedding's gradient, and the sums of classes. */
#include "classes.h"

/* Adds the rows of x, or ones, in their order to the rows of a zero table, which are numbered from `first`. Each
 * thread has one column of every `owners`-th row of the table to itself, so none needs an atomic. */
ROUTINE(add_rows) {
    int owner = ITEM, column = take_digit(&owner, width), held = owner;
    if (owner >= min(owners, rows)) return;
    for (int row = owner; row < rows; row += owners) table[row * width + column] = 0;
    float sum = 0;
    for (int i = 0; i < count; i++) {
        int row = indices[i] - first;
        if ((row & (owners - 1)) != owner || (uint)row >= rows) continue;
        if (row != held) {
            table[held * width + column] = sum;
            held = row, sum = table[row * width + column];
        }
        sum += x ? x[i * width + column] : 1;
    }
    table[held * width + column] = sum;
}

ROUTINE(classes) {
    LOCAL_ARRAY ulong shared[THREADS];
    int row = SUBGROUP_ROW, found = subgroup_argmax(x + min(row, rows - 1) * width, width, subgroup_size, shared);
    if (row < rows && IS_SUBGROUP_LEADER) classes[row] = found;
}

ROUTINE(update_centroids) {
    if (ITEM >= count || *stopped) return;
    float before = seen[ITEM / width], added = counts[ITEM / width];
    if (added) centroids[ITEM] = (centroids[ITEM] * before + sums[ITEM]) / (before + added);
}

/* A thread's element of y [outer, count, inner], whose four axes have `size0` to `size3`: its coordinates, and the
 * offset of its index. The indices have a stride of 0 along the axes that they repeat on, and here along the gathered one. */
#define OWN_ELEMENT                                                                          \
    if (ITEM >= size0 * size1 * size2 * size3) return;                                       \
    int rest = ITEM, offset = take_digit(&rest, size3) * stride3;                            \
    offset += take_digit(&rest, size2) * stride2;                                            \
    offset += take_digit(&rest, size1) * stride1;                                            \
    offset += rest * stride0;                                                                \
    int outer = ITEM, minor = take_digit(&outer, inner), position = take_digit(&outer, y_count)

ROUTINE(gather) {
    OWN_ELEMENT;
    int index = indices[offset + position * axis_stride];
    y[ITEM] = (uint)index < x_count ? x[(outer * x_count + index) * inner + minor] : 0;
}

ROUTINE(gather_gradient) {
    OWN_ELEMENT;
    float sum = 0;
    for (int i = 0; i < x_count; i++)
        if (indices[offset + i * axis_stride] == position) sum += x[(outer * x_count + i) * inner + minor];
    y[ITEM] = sum;
}
