#include "encoding.h"
#include "wide.h"

ROUTINE(cast_to_half) {
    if (ITEM < count) vstore_half_rte(x[ITEM], ITEM, halves);
}

ROUTINE(cast_from_half) {
    if (ITEM < count) y[ITEM] = vload_half(ITEM, halves) * (factor ? float_of(*(__global ulong *)factor) : 1);
}

ROUTINE(round_to_half) {
    if (ITEM >= count) return;
    ushort bits;
    vstore_half_rte(x[ITEM], 0, (half *)&bits);
    y[ITEM] = vload_half(0, (half *)&bits);
}

/* The rows of a matrix in STORAGE that `indices` name, or all of them. It has `height` rows, numbered from `first`;
 * for any other index the row is that of `others`, or zeros. */
ROUTINE(expand) {
    if (ITEM >= count) return;
    int row = indices ? ((__global int *)indices)[ITEM / width] - first : ITEM / width;
    if ((uint)row < height)
        y[ITEM] = DECODED(STORAGE)((__global uchar *)table, width, row * width + ITEM % width);
    else
        y[ITEM] = others ? others[ITEM] : 0;
}
