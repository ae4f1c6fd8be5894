/* The part of the matmul that is held in registers. */
#pragma once

#include "prefetch.h"

/* The rows of a transposed a that are copied side by side. Those of one tile take the least of the first-level
 * cache, which counts where panels are narrow and a tile of a meets many. More are quicker to copy. */
enum { BUNDLE = LANES == 16 ? 4 * TILE_ROWS : TILE_ROWS };

/* What the tiles of one block of k have in common. */
typedef struct {
    long depth, a_row, a_column, c_row;
    long c_prefetch_offset; /* where a tile is too short to hide the wait for its own part of c, it asks for a later one */
    float scale, residual_change;
    Activation activation; /* none, relu or relu6 */
} Pass;

typedef struct {
    const float *a, *b, *scales, *bias, *residual, *gate;
    float *c;
    long b_row, columns;
    Prefetch prefetch;
} Tile;

/* By rows and vectors of columns, each less one. */
typedef void (*Tiles[TILE_ROWS][TILE_VECTORS])(const Pass *, const Tile *);
extern const Tiles TILES;

/* Of the panel of packed b that starts with so many columns left. */
INLINE long panel_width(long columns) { return min(PANEL, round_up(columns, LANES)); }

/* A block of b: its rows, which are terms of the sums, and its columns. */
typedef struct { Range k, n; } Block;

/* Blocks of `depth` by `width` go down the rows of `whole`, and then to its next columns. After the last there are none. */
INLINE Block block_after(Block block, Block whole, long depth, long width) {
    if (block.k.end < whole.k.end) return (Block){{block.k.end, min(whole.k.end, block.k.end + depth)}, block.n};
    return (Block){{whole.k.begin, min(whole.k.end, whole.k.begin + depth)}, {block.n.end, min(whole.n.end, block.n.end + width)}};
}
