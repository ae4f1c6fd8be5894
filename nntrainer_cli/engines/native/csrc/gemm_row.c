/* Matmuls whose result is a row or two. They use each value of b once or twice, so reading it takes the time. */
#include "gemm_row.h"

#include "prefetch.h"

#ifndef PORTABLE
enum { ROW_DEPTH = 6 }; /* rows of b that are read side by side for a single row of a */

static void take_dots(const Gemm *p) {
    enum { DOTS = 4 };
    const bool tall = p->m > p->n;
    const long many = max(p->m, p->n), stride = tall ? p->a.row : p->b.column;
    for (long start = 0; start < many; start += DOTS) {
        for (long few = 0; few < min(p->m, p->n); few++) {
            const float *x = tall ? from(p->b, 0, few).data : from(p->a, few, 0).data, *others[DOTS];
            UNROLL for (int d = 0; d < DOTS; d++)
                others[d] = (tall ? p->a.data : p->b.data) + min(start + d, many - 1) * stride;
            vec sums[DOTS] = {0};
            long l = 0;
            for (; l + LANES <= p->k; l += LANES)
                UNROLL for (int d = 0; d < DOTS; d++) sums[d] = plus_product(sums[d], load(x + l), load(others[d] + l));
            if (l < p->k)
                UNROLL for (int d = 0; d < DOTS; d++)
                    sums[d] = plus_product(sums[d], load_part(x + l, p->k - l), load_part(others[d] + l, p->k - l));
            UNROLL for (int d = 0; d < DOTS; d++) {
                if (start + d >= many) break;
                long j = tall ? few : start + d, at = (tall ? start + d : few) * p->c_row + j;
                store_sums(p, splat(sum_lanes(sums[d])), at, j, 1);
            }
        }
    }
}

/* Adds to one lane's sums its next `rounds` terms, which are LANES rows of a panel apart. */
INLINE void accumulate_lane(const int rounds, const float *x, const float *b, vec *sums) {
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        vec sum = sums[v];
        UNROLL for (int r = 0; r < rounds; r++)
            sum = plus_product(sum, splat(x[r * LANES]), load(b + r * LANES * PANEL + v * LANES));
        sums[v] = sum;
    }
}

/* The same sums in the same order, for a b in panels. Each lane of a dot product has a row of sums here. */
static void take_dots_in_panels(const Gemm *p) {
    enum { ROUNDS = 4, STRETCH = ROUNDS * LANES };
    for (long column = 0; column < p->n; column += PANEL) {
        const float *b = b_from(p, 0, column).data;
        vec sums[2][LANES][TILE_VECTORS];
        memset(sums, 0, p->m * sizeof *sums);
        for (long l = 0; l < p->k; l += STRETCH) {
            for (long row = 0; row < p->m; row++) {
                const float *x = from(p->a, row, l).data;
                if (l + STRETCH <= p->k)
                    for (int i = 0; i < LANES; i++) accumulate_lane(ROUNDS, x + i, b + (l + i) * PANEL, sums[row][i]);
                else
                    for (int i = 0; i < p->k - l; i++) accumulate_lane(1, x + i, b + (l + i) * PANEL, sums[row][i % LANES]);
            }
        }
        for (long row = 0; row < p->m; row++) {
            for (long v = 0, j = column; v < TILE_VECTORS; v++, j += LANES) {
                for (int half = LANES / 2; half > 0; half /= 2) /* as in sum_lanes */
                    for (int i = 0; i < half; i++) sums[row][i][v] += sums[row][i + half][v];
                store_sums(p, sums[row][0][v], row * p->c_row + j, j, LANES);
            }
        }
    }
}

void multiply_by_dots(const Gemm *p) {
    if (in_panels(p)) take_dots_in_panels(p);
    else take_dots(p);
    if (p->activation || p->gate) finish_rows(p, 0, p->m, (Range){0, p->n});
}

/* Adds the share of `depth` rows of b to `count` sums. They lie `apart` rows from each other. */
INLINE void add_rows(const int depth, Matrix a, Matrix b, long first, long apart, long count, float *sums) {
    const long prefetch_bytes = b.row == PANEL ? 256 : 512;
    const float *row = from(b, first, 0).data;
    const long b_step = apart * b.row;
    vec factors[ROW_DEPTH];
    UNROLL for (int i = 0; i < depth; i++) factors[i] = splat(*from(a, 0, first + i * apart).data);
    EACH_VECTOR(j, left, count) {
        vec halves[2] = {load(sums + j)};
        UNROLL for (int i = 0; i < depth; i++) {
            if (j % LINE == 0) prefetch_line((uintptr_t)(row + i * b_step + j) + prefetch_bytes);
            halves[i % 2] = plus_product(halves[i % 2], factors[i], load_part(row + i * b_step + j, left));
        }
        store(sums + j, halves[0] + halves[1]);
    }
}

/* A single row runs at the pace of memory, which is best when a few distant stretches are each read in order.
 * So b is cut into ROW_DEPTH bands of rows that are read side by side, while the sums stay in the cache. */
INLINE void multiply_bands(const Gemm *p, Matrix b, long column, long count, float *sums) {
    const Matrix a = p->a;
    const long depth = p->k, band = depth / ROW_DEPTH;
    EACH_VECTOR(j, left, count) store(sums + j, splat(0));
    for (long row = 0; row < band; row++) add_rows(ROW_DEPTH, a, b, row, band, count, sums);
    for (long row = ROW_DEPTH * band; row < depth; row++) add_rows(1, a, b, row, 0, count, sums);
    EACH_VECTOR(j, left, count) store_sums(p, load(sums + j), column + j, column + j, left);
}

void multiply_row(const Gemm *p, float *scratch) {
    enum { PREFETCH_K = 1024 }; /* of a, which other cores have often just written */
    for (long l = 0; l < min(p->k, PREFETCH_K); l += LINE) __builtin_prefetch(from(p->a, 0, l).data);
    long j = 0;
    for (; in_panels(p) && j + PANEL <= p->n; j += PANEL) {
        float sums[PANEL]; /* in registers */
        multiply_bands(p, b_from(p, 0, j), j, PANEL, sums);
    }
    if (LANES > 1 && p->n > 0 && p->n <= LANES) { /* both bounds, so that the compiler sees exactly one vector */
        float sums[LANES];
        multiply_bands(p, p->b, 0, p->n, sums);
        j = p->n;
    }
    for (; j < p->n; j += ROW_COLUMNS) multiply_bands(p, b_from(p, 0, j), j, min(ROW_COLUMNS, p->n - j), scratch);
    finish_rows(p, 0, 1, (Range){0, p->n});
}

/* A tile of one row has so few sums that each step would wait for the one before. Here several steps have sums of
 * their own. */
long multiply_row_by_packed(const Gemm *p) {
    enum { STEPS = TILE_VECTORS > 2 ? 2 : 4 };
    const long whole = p->n / PANEL * PANEL;
    for (long done = 0; done < whole; done += PANEL) {
        const long column = p->last_panel_first ? whole - PANEL - done : done;
        const float *b = p->packed_b + column * p->k;
        vec sums[STEPS][TILE_VECTORS] = {0};
        long l = 0;
        for (; l + STEPS <= p->k; l += STEPS)
            UNROLL for (int step = 0; step < STEPS; step++, b += PANEL)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[step][v] += p->a.data[l + step] * load(b + v * LANES);
        for (; l < p->k; l++, b += PANEL)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[0][v] += p->a.data[l] * load(b + v * LANES);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            UNROLL for (int step = 1; step < STEPS; step++) sums[0][v] += sums[step][v];
            store_sums(p, sums[0][v], column + v * LANES, column + v * LANES, LANES);
        }
    }
    finish_rows(p, 0, 1, (Range){0, whole});
    return whole;
}
#endif
