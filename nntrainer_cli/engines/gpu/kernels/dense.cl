#include "gemm.h"

/* y = factor * a @ b, for each of outer x `inner` matmuls. A matrix has rows `_row` apart, and the next one starts
 * `_inner` or `_outer` further on. */
ROUTINE(gemm) {
    LOCAL_ARRAY float space[GEMM_SPACE];
    Tile tile = tile_of_group(m, n, splits);
    int outer = tile.matmul_index, minor = take_digit(&outer, inner);
    Axis a_lines = flat_axis(m, outer * a_outer + minor * a_inner, TRANSPOSE_A ? 1 : a_row);
    Axis b_lines = flat_axis(n, outer * b_outer + minor * b_inner, TRANSPOSE_B ? b_row : 1);
    Operand left = matrix(a, a_lines, flat_axis(k, 0, TRANSPOSE_A ? a_row : 1), !TRANSPOSE_A, WHOLE_A);
    Operand right = matrix((__global float *)b, b_lines, flat_axis(k, 0, TRANSPOSE_B ? 1 : b_row), TRANSPOSE_B, WHOLE_B);
#ifdef STORAGE
    right.packed_width = b_row;
#endif
    Axis rows = flat_axis(m, outer * y_outer + minor * y_inner, y_row);
    multiply(tile, left, right, factor, GIVEN_EPILOGUE, rows, 0, splits, y_size, space);
}
