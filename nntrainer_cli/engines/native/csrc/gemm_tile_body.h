/* The code of the tiles, for any kind of operand. The file that includes it has defined
 *
 *     multiply_accumulate(&sum, a, b, unrolled)   which adds the products of the lanes of a and b
 *     TILE_FUNCTION                     which goes before each tile's function
 *
 * and then fills a table of `Tiles` with {EACH_TILE(LIST_TILE)}. */
#include "gemm_tile.h"

enum { UNROLLED_STEPS = LANES == 16 ? 4 : 8 }; /* steps along k that are unrolled */
enum { PREFETCH_ROWS = 6 };           /* of b, which a tile that reads several cache lines at each step asks for */

#define EACH_SUM UNROLL for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < vectors; v++)

/* Hides a value from the compiler, which would else work out all of a tile's addresses early and spill them. */
#define OPAQUE(value) __asm__("" : "+r"(value))

/* Runs a statement for each sum, with `at` pointing to its place in a matrix that is laid out like c. */
#define WITH(matrix, statement)                                         \
    do {                                                                \
        float *line = (float *)(matrix);                                \
        UNROLL for (int i = 0; i < rows; i++, line += c_row) {          \
            OPAQUE(line);                                               \
            UNROLL for (int v = 0; v < vectors; v++) {                  \
                float *at = line + v * LANES;                           \
                statement;                                              \
            }                                                           \
        }                                                               \
    } while (0)

/* A tile's place along k. */
typedef struct { const float *a, *b; long steps_left; Prefetch prefetch; } Walk;

/* Takes as many whole groups of steps as there are, with one prefetch in `every` steps.
 * Constant offsets leave little but loads and sums, which counts where two threads share a core's decoder. */
INLINE void add_groups(vec sums[][TILE_VECTORS], Walk *w, long a_row, const int rows, const int a_column,
                       const long b_row, const int every) {
    const float *lines[TILE_ROWS];
    UNROLL for (int i = 0; i < rows; i++) lines[i] = w->a + i * a_row;
    for (; w->steps_left >= UNROLLED_STEPS; w->steps_left -= UNROLLED_STEPS) {
        UNROLL for (int l = 0; l < UNROLLED_STEPS; l++) {
            vec row[TILE_VECTORS];
            if (l == 0 || !__builtin_constant_p(b_row)) OPAQUE(w->b);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) row[v] = load(w->b + v * LANES);
            if (LANES == 16)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    __builtin_prefetch((const void *)((uintptr_t)w->b + 4 * (PREFETCH_ROWS * b_row + v * LANES)));
            w->b += b_row;
            if (l % every == 0) {
                prefetch_line(w->prefetch.address);
                w->prefetch.address += every * w->prefetch.step;
                OPAQUE(w->prefetch.address);
            }
            UNROLL for (int i = 0; i < rows; i++) {
                const vec factor = splat(lines[i][l * a_column]);
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) multiply_accumulate(&sums[i][v], factor, row[v], true);
            }
        }
        UNROLL for (int i = 0; i < rows; i++) {
            lines[i] += UNROLLED_STEPS * a_column;
            OPAQUE(lines[i]);
        }
    }
    w->a = lines[0];
}

INLINE void multiply_tile(const Pass *pass, const Tile *tile, const int rows, const int vectors) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    const long a_row = pass->a_row, a_column = pass->a_column, b_row = tile->b_row, c_row = pass->c_row;
    Walk w = {tile->a, tile->b, pass->depth, tile->prefetch};
    EACH_SUM sums[i][v] = splat(0);
    WITH((uintptr_t)tile->c + 4 * pass->c_prefetch_offset, if (v * LANES % LINE == 0) prefetch_line((uintptr_t)at));
    const float *operand = tile->gate ? tile->gate : tile->residual;
    if (operand && operand != tile->c) WITH(operand, if (v * LANES % LINE == 0) prefetch_line((uintptr_t)at));
    if (UNROLL_SUMS && rows >= 4 && vectors == TILE_VECTORS && w.prefetch.lines == 1) {
        const bool slow_fetch = LANES < 16 && w.prefetch.step <= 16; /* bytes: four steps stay within a cache line */
        if (b_row != PANEL) {
            if (a_column == 1) add_groups(sums, &w, a_row, rows, 1, b_row, 1);
        } else if (a_column == 1) {
            if (slow_fetch) add_groups(sums, &w, a_row, rows, 1, PANEL, 4);
            else add_groups(sums, &w, a_row, rows, 1, PANEL, 1);
        } else if (a_column == BUNDLE) {
            if (slow_fetch) add_groups(sums, &w, 1, rows, BUNDLE, PANEL, 4);
            else add_groups(sums, &w, 1, rows, BUNDLE, PANEL, 1);
        }
    }
    if (LANES == 1) {
        SUM_SCALAR_PRODUCTS(sums, rows, vectors, pass->depth, w.a[i * a_row + k * a_column], w.b[k * b_row + j]);
        w.steps_left = 0;
    }
    for (; w.steps_left > 0; w.steps_left--, w.a += a_column, w.b += b_row, w.prefetch.address += w.prefetch.step) {
        vec row[TILE_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) row[v] = load(w.b + v * LANES);
        prefetch_line(w.prefetch.address);
        for (long line = 1; line < w.prefetch.lines; line++) prefetch_line(w.prefetch.address + 4 * LINE * line);
        EACH_SUM multiply_accumulate(&sums[i][v], splat(w.a[i * a_row]), row[v], false);
    }

    const long last = tile->columns - (vectors - 1) * LANES;
    const float *bias = tile->bias, *residual = tile->residual, *gate = tile->gate;
    const float scale = pass->scale, change = pass->residual_change;
#define READ(at) (v < vectors - 1 ? load(at) : load_part(at, last))
    if (scale != 1) EACH_SUM sums[i][v] *= scale;
    if (tile->scales) EACH_SUM sums[i][v] *= READ(tile->scales + v * LANES);
    if (residual && change) WITH(residual, sums[i][v] += change * READ(at));
    if (residual) WITH(residual, sums[i][v] += READ(at));
    if (bias) EACH_SUM sums[i][v] += READ(bias + v * LANES);
    if (pass->activation) EACH_SUM sums[i][v] = vrelu(sums[i][v]);
    if (pass->activation == ACTIVATION_RELU6) EACH_SUM sums[i][v] = vmin(splat(6), sums[i][v]);
    if (gate) WITH(gate, sums[i][v] = keep(READ(at) > 0, sums[i][v]));
    WITH(tile->c, v < vectors - 1 ? store(at, sums[i][v]) : store_part(at, sums[i][v], last));
}

#if REGISTERS == 32
#define EACH_WIDTH(X, rows) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#else
#define EACH_WIDTH(X, rows) X(rows, 1) X(rows, 2)
#endif
#define EACH_TILE(X) \
    EACH_WIDTH(X, 1) EACH_WIDTH(X, 2) EACH_WIDTH(X, 3) EACH_WIDTH(X, 4) EACH_WIDTH(X, 5) EACH_WIDTH(X, 6)
#define DEFINE_TILE(rows, vectors)                                                   \
    TILE_FUNCTION void tile_##rows##x##vectors(const Pass *pass, const Tile *tile) { \
        multiply_tile(pass, tile, rows, vectors);                                    \
    }
#define LIST_TILE(rows, vectors) [rows - 1][vectors - 1] = tile_##rows##x##vectors,

EACH_TILE(DEFINE_TILE)
