#include "conv_block.h"

enum { TALL_ROWS = 8 };   /* of a tile that is narrower than a panel, to keep the multipliers busy */
enum { FLAT_ROWS = 3, FLAT_VECTORS = 4 }; /* a tile that is wide for the same reason */
enum { CACHED_DEPTH = 128 }; /* so many rows of a panel stay in the first-level cache */

/* How a tile finds the elements of a and the rows of b. */
typedef enum { STRIDED, TABLED_A, SHIFTED_B } Addressing;

/* A part of a block: up to PANEL columns, and a range of its depth. */
typedef struct {
    const Block *block;
    const float *b;
    const long *offsets;
    float *c;
    long columns, first, depth;
    bool accumulate;
    Prefetch prefetch[2];
    long pace[2]; /* the rows of each that a tile fetches */
} Panel;

INLINE void multiply_tile(const Addressing addressing, const int rows, const int vectors, const Panel *p, long top) {
    const Block *m = p->block;
    const long a_depth = m->a_depth, c_row = m->c_row, depth = p->depth, last = p->columns - (vectors - 1) * LANES;
    const bool accumulate = p->accumulate;
    const float *a[TALL_ROWS];
    float *c = p->c + top * c_row;
    vec sums[TALL_ROWS][PANEL_VECTORS];
    UNROLL for (int i = 0; i < rows; i++) {
        a[i] = m->a + (addressing == TABLED_A ? m->a_rows[top + i] : (top + i) * m->a_row);
        UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
        UNROLL for (int j = 0; j < vectors * LANES; j += 16) __builtin_prefetch(c + i * c_row + j, 1);
    }
    if (LANES == 1)
        SUM_SCALAR_PRODUCTS(sums, rows, vectors, depth,
                            a[i][addressing == TABLED_A ? m->a_depths[p->first + k] : (p->first + k) * a_depth],
                            p->b[(addressing == SHIFTED_B ? p->offsets[k] : k * PANEL) + j]);
    for (long k = 0; k < depth && LANES > 1; k++) {
        const float *b = p->b + (addressing == SHIFTED_B ? p->offsets[k] : k * PANEL);
        long at = addressing == TABLED_A ? m->a_depths[p->first + k] : (p->first + k) * a_depth;
        vec row[PANEL_VECTORS];
        UNROLL for (int j = 0; j < vectors; j++) row[j] = load_once(b + j * LANES);
        UNROLL for (int i = 0; i < rows; i++)
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += a[i][at] * row[j];
    }
    UNROLL for (int i = 0; i < rows; i++, c += c_row) {
        UNROLL for (int j = 0; j < vectors; j++) {
            long count = j < vectors - 1 ? LANES : last;
            if (accumulate) sums[i][j] += load_part(c + j * LANES, count);
            store_part(c + j * LANES, sums[i][j], count);
        }
    }
}

INLINE void fetch_rows(Prefetch *prefetch, long rows) {
    for (rows = min(rows, prefetch->rows); rows > 0; rows--, prefetch->rows--, prefetch->first += prefetch->stride)
        for (long i = 0; i < prefetch->count; i += 16) __builtin_prefetch(prefetch->first + i, 0, 2);
}

INLINE void multiply_panel(const Addressing addressing, const int vectors, Panel *p) {
    const int tall = vectors < PANEL_VECTORS ? TALL_ROWS : TILE_ROWS;
    for (long top = 0, left = p->block->rows, rows; left > 0; top += rows, left -= rows) {
        if (addressing != SHIFTED_B) fetch_rows(p->prefetch, p->pace[0]), fetch_rows(p->prefetch + 1, p->pace[1]);
        /* A full tile would leave one or two rows, which are slow alone. Two tiles of middle height are faster. */
        rows = left == tall || left > tall + 2 ? tall : min(left, 4);
        if (rows == tall) multiply_tile(addressing, tall, vectors, p, top);
        else if (rows == 4) multiply_tile(addressing, 4, vectors, p, top);
        else if (rows == 3) multiply_tile(addressing, 3, vectors, p, top);
        else if (rows == 2) multiply_tile(addressing, 2, vectors, p, top);
        else multiply_tile(addressing, 1, vectors, p, top);
    }
}

#define PANELS_OF(vectors)                                                              \
    NOINLINE void strided_##vectors(Panel *p) { multiply_panel(STRIDED, vectors, p); } \
    NOINLINE void tabled_##vectors(Panel *p) { multiply_panel(TABLED_A, vectors, p); }
PANELS_OF(1)
PANELS_OF(2)
#if REGISTERS == 32
PANELS_OF(3)
PANELS_OF(4)
#endif
static void (*const PANELS[PANEL_VECTORS][2])(Panel *) = {
    {strided_1, tabled_1}, {strided_2, tabled_2},
#if REGISTERS == 32
    {strided_3, tabled_3}, {strided_4, tabled_4},
#endif
};

void multiply_block(const Block *m) {
    long tall = m->columns > PANEL - LANES ? TILE_ROWS : TALL_ROWS;
    long tiles = ceil_div(m->rows, tall) * ceil_div(m->columns, PANEL) * ceil_div(m->depth, CACHED_DEPTH);
    long piece = even_piece(m->depth, CACHED_DEPTH, 1);
    Panel p = {m, .prefetch = {m->prefetch, m->extra_prefetch},
               .pace = {ceil_div(m->prefetch.rows, tiles), ceil_div(m->extra_prefetch.rows, tiles)}};
    for (long j = 0; j < m->columns; j += PANEL) {
        for (long k = 0; k < m->depth; k += piece) {
            p.b = m->b + packed_at(k, j, m->b_depth), p.c = m->c + j, p.accumulate = m->accumulate || k;
            p.columns = min(PANEL, m->columns - j), p.first = k, p.depth = min(piece, m->depth - k);
            PANELS[(p.columns - 1) / LANES][m->a_rows != NULL](&p);
        }
    }
}

/* All rows of a block that has few, in FLAT_VECTORS vectors of columns from `column` on. */
INLINE void multiply_flat(const int rows, const Block *m, const long *offsets, long column) {
    const float *a = m->a, *b = m->b + column;
    const long a_row = m->a_row, a_depth = m->a_depth, depth = m->depth;
    vec sums[FLAT_ROWS][FLAT_VECTORS] = {0};
    for (long k = 0; k < depth; k++, a += a_depth) {
        vec factors[FLAT_ROWS];
        UNROLL for (int i = 0; i < rows; i++) factors[i] = splat(a[i * a_row]);
        UNROLL for (int j = 0; j < FLAT_VECTORS; j++) {
            const vec term = load_once(b + offsets[k] + j * LANES);
            UNROLL for (int i = 0; i < rows; i++) sums[i][j] += factors[i] * term;
        }
    }
    float *c = m->c + column;
    const long c_row = m->c_row;
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < FLAT_VECTORS; j++) store(c + i * c_row + j * LANES, sums[i][j]);
}

void multiply_shifted(const Block *m, const long *offsets) {
    if (m->rows <= FLAT_ROWS) {
        for (long j = 0; j < m->columns; j += FLAT_VECTORS * LANES) {
            fetch_share(m->prefetch, j, FLAT_VECTORS * LANES, m->columns);
            if (m->rows == 3) multiply_flat(3, m, offsets, j);
            else if (m->rows == 2) multiply_flat(2, m, offsets, j);
            else multiply_flat(1, m, offsets, j);
        }
        return;
    }
    for (long j = 0; j < m->columns; j += PANEL) {
        fetch_share(m->prefetch, j, PANEL, m->columns);
        multiply_panel(SHIFTED_B, PANEL_VECTORS, &(Panel){m, m->b + j, offsets, m->c + j, PANEL, .depth = m->depth});
    }
}

void pack_panels(float *b, long depth, long columns, const float *from, long stride, bool transposed) {
    for (long j = 0; j < columns; j += PANEL, b += depth * PANEL) {
        long count = min(PANEL, columns - j);
        if (transposed) {
            if (count % LANES)
                for (long k = 0; k < depth; k++) store(b + k * PANEL + count / LANES * LANES, splat(0));
            transpose(count, depth, from + j * stride, stride, b, PANEL);
            continue;
        }
        for (long k = 0; k < depth; k++)
            UNROLL for (int i = 0; i < PANEL; i += LANES)
                if (i < count) store(b + k * PANEL + i, load_part(from + k * stride + j + i, count - i));
    }
}
