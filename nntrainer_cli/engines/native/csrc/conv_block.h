/* The matmul at the heart of the convolutions, on one thread and on operands that are already in cache. */
#pragma once

#include "conv.h"

/* A register tile is up to PANEL columns wide. Callers work on slabs of SLAB columns: whole panels everywhere. */
enum { PANEL_VECTORS = PANEL / LANES, SLAB = 64, TILE_ROWS = 6 };

/* Memory that will be read next, to be fetched during a matmul: `rows` runs of `count` floats. */
typedef struct {
    const float *first;
    long rows, count, stride;
} Prefetch;

INLINE Prefetch some_rows(Prefetch all, long part, long parts) {
    Range rows = share(all.rows, 1, part, parts);
    if (!length(rows)) return (Prefetch){0};
    return (Prefetch){all.first + rows.begin * all.stride, length(rows), all.count, all.stride};
}

/* Fetches of every run the share that steps `done` to `done + steps` have in a total. */
INLINE void fetch_share(Prefetch prefetch, long done, long steps, long total) {
    const int64_t count = prefetch.count;
    long begin = count * done / total / 16 * 16, end = min(count, count * (done + steps) / total);
    for (long row = 0; row < prefetch.rows; row++)
        for (long i = begin; i < end; i += 16) __builtin_prefetch(prefetch.first + row * prefetch.stride + i, 0, 2);
}

/* c[i * c_row + j] (+)= sum over k of a[i * a_row + k * a_depth] * b[packed_at(k, j, b_depth)].
 * Rows of b are read in whole vectors. With tables, the element of a is a[a_rows[i] + a_depths[k]]. */
typedef struct {
    long rows, columns, depth;
    const float *a;
    long a_row, a_depth;
    const float *b;
    long b_depth;
    float *c;
    long c_row;
    bool accumulate;
    Prefetch prefetch, extra_prefetch;
    const long *a_rows, *a_depths;
} Block;

/* b lies in panels, each of `depth` rows of PANEL columns. */
INLINE long packed_at(unsigned long k, unsigned long column, long depth) {
    return (column / PANEL * depth + k) * PANEL + column % PANEL;
}

void multiply_block(const Block *block);

/* The same with row k of b at b + offsets[k], for `columns` in whole slabs. It does not accumulate. */
void multiply_shifted(const Block *block, const long *offsets);

/* Lays out from[k * stride + j], or if `transposed` from[j * stride + k], as the b of a block. */
void pack_panels(float *b, long depth, long columns, const float *from, long stride, bool transposed);
