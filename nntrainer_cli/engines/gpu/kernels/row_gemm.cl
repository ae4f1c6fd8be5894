#include "encoding.h"
#include "epilogue.h"

/* One row a times each of the `rows` of b, as when a token is generated: a tile would be all but empty. */
ROUTINE(dots) {
    LOCAL_ARRAY float shared[THREADS];
    int row = min(SUBGROUP_ROW, rows - 1);
    float sum = 0;
#pragma unroll 4
    EACH_COLUMN(i, width) sum += round_operand(a[i]) * round_operand(DECODED(STORAGE)((__global uchar *)b, width, row * width + i));
    sum = subgroup_sum(sum, subgroup_size, shared);
    if (SUBGROUP_ROW < rows && IS_SUBGROUP_LEADER) apply_epilogue(GIVEN_EPILOGUE, row, row, 1, sum);
}
