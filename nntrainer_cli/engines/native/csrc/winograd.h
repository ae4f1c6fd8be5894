/* The transforms of Winograd's convolution F(n x n, 3 x 3), for tiles of n = 2 or 4 outputs a side.
 *
 *     y = A' [(G w G') * (B' x B)] A        dw = G' [(B' x B) * (A dy A')] G
 *
 * Summed over channels or tiles, each of the (n + 2)^2 element-wise products is a matmul. Between the
 * transforms an operand is therefore a stack of matrices, here called planes.
 */
#pragma once

#include "conv_block.h"

/* An image cut into tiles, numbered by sample, row and column. Tile (i, j) starts at pixel (n i - top, n j - left). */
typedef struct {
    long side, down, across; /* n, and the tiles of a sample */
    long height, width, channels, top, left;
} Tiling;

typedef struct {
    float *first;
    long plane; /* the distance between planes */
} Planes;

INLINE long planes_of(long side) { return (side + 2) * (side + 2); }

/* The distance between planes of so many floats. An odd number of cache lines spreads them over the sets. */
INLINE long plane_stride(long size) { return round_up(size, 32) + 16; }

/* B' x B, with a row of `stride` floats for each tile. `zeros` holds a pixel. */
void transform_images(const Tiling *t, Range tiles, const float *x, const float *zeros, Planes to, long stride);

/* A dy A' for a slab of channels, packed with a row for each tile. */
void transform_derivatives(const Tiling *t, Range tiles, Range slab, const float *dy, const float *zeros, Planes to);

/* The epilogue of A' m A, from a row of SLAB floats for each tile. */
void restore_images(const Tiling *t, Range tiles, Range slab, Planes from, const Epilogue *epilogue);

/* G w G' for some source channels and a slab of result channels, packed in panels of `depth` rows. The
 * transposed convolution takes the filter turned by half a circle, with channels and filters exchanged. */
void transform_filters(long side, const Convolution *c, Range sources, Range slab, Planes to, long depth);

/* dw (+)= G' m G, from a row of SLAB floats for each channel. */
void restore_filters(long side, const Geometry *g, Range channels, Range slab, Planes from, float *dw, bool accumulate);
