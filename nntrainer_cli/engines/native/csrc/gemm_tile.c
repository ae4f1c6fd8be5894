/* The tiles for float32 operands. */
#include "gemm_tile.h"

INLINE void multiply_accumulate(vec *sum, vec a, vec b, const bool unrolled) {
    if (unrolled) add_product(sum, a, b);
    else *sum = plus_product(*sum, a, b);
}

#define TILE_FUNCTION static
#include "gemm_tile_body.h"

const Tiles TILES = {EACH_TILE(LIST_TILE)};
