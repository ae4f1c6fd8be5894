/* Tiles of sums in scalar registers. Loads and address arithmetic take most of the instructions, so each tile shares
 * its operands among as many sums as the shape allows. */
#include "scalar_gemm.h"

enum { SIDE = 4, WIDE = 8 }; /* the side of a square tile, and the width of one that reads adjacent columns of b */
enum { BLOCK_COLUMNS = 32 }; /* of the sums that wait on the stack for their epilogue */

/* Hides an address from the compiler, which would else split it into a base and an offset, and spill both. */
#define ADVANCE(address, bytes) ({ address += (bytes); __asm__("" : "+r"(address)); })

/* Sums some columns of `rows` rows into a block. A strided tile at the edge repeats the last row or column of its
 * operands. A contiguous one starts earlier instead, which may be before the block. */
INLINE void sum_tiles(const int rows, const int columns, const bool is_contiguous, const bool is_depthwise,
                      const ScalarGemm *p, long row, Range block, float *results) {
    const SumLoop inner = p->loops[0], middle = p->loops[1], outer = p->loops[2];
    const long a_step = 4 * inner.a_step, a_middle = 4 * middle.a_step - inner.count * a_step;
    const long b_step = 4 * inner.b_step, b_middle = 4 * middle.b_step - inner.count * b_step;
    const long a_outer = 4 * (outer.a_step - middle.count * middle.a_step);
    const long b_outer = 4 * (outer.b_step - middle.count * middle.b_step);
    const int b_count = is_contiguous ? 1 : columns;
    for (long start = block.begin; start < block.end; start += columns) {
        const long column = is_contiguous ? min(start, p->n - columns) : start;
        float sums[SIDE][WIDE];
        /* They are integers, because the step after the last term may lead past either end of an operand. */
        uintptr_t a[SIDE], b[SIDE];
        a[0] = (uintptr_t)(p->a + row * p->a_row + (is_depthwise ? column : 0));
        b[0] = (uintptr_t)(p->b + column * (is_contiguous ? 1 : p->b_column));
        UNROLL_ALWAYS for (int i = 1; i < rows; i++) a[i] = a[i - 1] + (is_contiguous || row + i < p->m ? 4 * p->a_row : 0);
        UNROLL_ALWAYS for (int j = 1; j < b_count; j++) b[j] = b[j - 1] + (column + j < p->n ? 4 * p->b_column : 0);
        UNROLL_ALWAYS for (int i = 0; i < rows; i++)
            UNROLL_ALWAYS for (int j = 0; j < columns; j++) sums[i][j] = 0;
        for (long outer_left = outer.count, middle_left = middle.count;;) {
            long inner_left = inner.count;
            do {
                UNROLL_ALWAYS for (int j = 0; j < columns; j++) {
                    const float factor = is_contiguous ? ((const float *)b[0])[j] : *(const float *)b[j];
                    UNROLL_ALWAYS for (int i = 0; i < rows; i++)
                        sums[i][j] += ((const float *)a[i])[is_depthwise ? j : 0] * factor;
                }
                UNROLL_ALWAYS for (int i = 0; i < rows; i++) ADVANCE(a[i], a_step);
                UNROLL_ALWAYS for (int j = 0; j < b_count; j++) ADVANCE(b[j], b_step);
            } while (--inner_left);
            long a_skip = a_middle, b_skip = b_middle;
            if (!--middle_left) {
                if (!--outer_left) break;
                middle_left = middle.count, a_skip += a_outer, b_skip += b_outer;
            }
            UNROLL_ALWAYS for (int i = 0; i < rows; i++) ADVANCE(a[i], a_skip);
            UNROLL_ALWAYS for (int j = 0; j < b_count; j++) ADVANCE(b[j], b_skip);
        }
        float *tile = results + (column - block.begin);
        UNROLL_ALWAYS for (int i = 0; i < rows; i++)
            UNROLL_ALWAYS for (int j = 0; j < columns; j++) tile[i * BLOCK_COLUMNS + j] = sums[i][j];
    }
}

typedef void SumTiles(const ScalarGemm *p, long row, Range block, float *results);
#define DEFINE_TILES(name, ...)                                                    \
    static void name(const ScalarGemm *p, long row, Range block, float *results) { \
        sum_tiles(__VA_ARGS__, p, row, block, results);                            \
    }
DEFINE_TILES(sum_strided_square, SIDE, SIDE, false, false)
DEFINE_TILES(sum_strided_row, 1, SIDE, false, false)
DEFINE_TILES(sum_contiguous_pair, 2, WIDE, true, false)
DEFINE_TILES(sum_contiguous_row, 1, WIDE, true, false)
DEFINE_TILES(sum_depthwise_row, 1, WIDE, true, true)
DEFINE_TILES(sum_depthwise_element, 1, 1, true, true)

/* `i` runs over the `count` sums, of which there is at least one. */
#define EACH_SUM(...) \
    do { long i = 0; do { __VA_ARGS__; } while (++i < count); } while (0)

/* Applies the epilogue to `count` sums of one row. Each part is a loop of its own, and costs nothing if it is absent. */
NOINLINE void store_row(const ScalarGemm *p, float *sums, long row, long column, long count) {
    const long at = p->c_start + row * p->c_row + column;
    const float scale = p->scale, change = p->residual_change, maximum = p->maximum;
    if (scale != 1) EACH_SUM(sums[i] *= scale);
    if (p->scales) EACH_SUM(sums[i] *= p->scales[column + i]);
    if (p->residual) EACH_SUM(sums[i] = (change ? sums[i] + change * p->residual[at + i] : sums[i]) + p->residual[at + i]);
    if (p->gate) {
        EACH_SUM({
            const float gate = p->gate[at + i], sum = p->bias ? sums[i] + p->bias[column + i] : sums[i];
            p->c[at + i] = gate > 0 && (!maximum || gate < maximum) && !(p->relu && sum < 0) ? sum : 0;
        });
        return;
    }
    static const float zeros[BLOCK_COLUMNS];
    const float *bias = p->bias ? p->bias + column : zeros, *end = sums + count;
    float *c = p->c + at;
    if (!p->relu) {
        do *c++ = *sums++ + *bias++;
        while (sums != end);
        return;
    }
    const float limit = maximum ? maximum : INFINITY;
    do {
        const float sum = *sums++ + *bias++;
        *c++ = sum < 0 ? 0 : sum > limit ? limit : sum;
    } while (sums != end);
}

void scalar_gemm(const ScalarGemm *p) {
    float block[WIDE + SIDE * BLOCK_COLUMNS], *const sums = block + WIDE;
    const bool is_empty = !p->loops[0].count || !p->loops[1].count || !p->loops[2].count;
    const bool is_wide = p->b_column == 1 && p->n >= WIDE;
    for (long row = 0, rows; row < p->m; row += rows) {
        rows = p->is_depthwise ? 1 : min(is_wide ? 2 : SIDE, p->m - row);
        SumTiles *const sum = p->is_depthwise ? (is_wide ? sum_depthwise_row : sum_depthwise_element)
                              : is_wide       ? (rows > 1 ? sum_contiguous_pair : sum_contiguous_row)
                                              : (rows > 1 ? sum_strided_square : sum_strided_row);
        for (long column = 0; column < p->n; column += BLOCK_COLUMNS) {
            const Range columns = {column, min(column + BLOCK_COLUMNS, p->n)};
            if (is_empty) memset(block, 0, sizeof block);
            else sum(p, row, columns, sums);
            for (long i = 0; i < rows; i++) store_row(p, sums + i * BLOCK_COLUMNS, row + i, column, length(columns));
        }
    }
}
