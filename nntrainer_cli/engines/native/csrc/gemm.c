/* The matmul on one thread. A block of b is packed and stays in the second-level cache while the rows of a pass
 * over it, TILE_ROWS at a time, so that a and c are each walked once and in order. */
#include "gemm.h"

#include "permute.h"
#include "gemm_row.h"
#include "gemm_tile.h"

#ifndef PORTABLE
enum {
    BLOCK_DEPTH = 256,
    BLOCK_FLOATS = 64 * 1024, /* of packed b */
    STRIP_ROWS = 48, /* of a transposed a that are copied together: whole tiles and whole cache lines */
    STAGE_FLOATS = LANES * BLOCK_DEPTH, /* of an encoded b, on their way to a panel */
    STREAM_DEPTH = LANES == 16 ? 64 : 32, /* the rows of a block of b that is read where it lies */
    STREAM_COLUMNS = 1024, /* and its columns; a narrower block is deeper */
};

INLINE void pack_row(long k, long n, long i, const float *row, float *packed) {
    const long whole = n / PANEL * PANEL, width = panel_width(n - whole);
    for (long j = 0; j < whole; j += PANEL)
        UNROLL for (int v = 0; v < PANEL; v += LANES) store(packed + j * k + i * PANEL + v, load(row + j + v));
    EACH_VECTOR(j, left, n - whole) store(packed + whole * k + i * width + j, load_part(row + whole + j, left));
}

void pack_b(long k, long n, Matrix b, float *packed) {
    if (b.column == 1) {
        for (long i = 0; i < k && n; i++) pack_row(k, n, i, b.data + i * b.row, packed);
        return;
    }
    const long whole = n / PANEL * PANEL, width = panel_width(n - whole);
    if (n % LANES)
        for (long i = 1; i <= k; i++) store(packed + whole * k + i * width - LANES, splat(0));
    for (long j = 0; j < n; j += PANEL)
        transpose(min(PANEL, n - j), k, b.data + j * b.column, b.column, packed + j * k, panel_width(n - j));
}

/* Also asks for the same values of a later stored row: short runs, which the processor would not foresee. */
INLINE void expand_run(const Gemm *p, long start, long count, float *values) {
    enum { PREFETCH_RUNS = 4 };
    const int64_t size = p->encoded->bytes_per_256, later = start + PREFETCH_RUNS * (int64_t)max(p->b.row, p->b.column);
    for (int64_t byte = later * size / 256; byte < (later + count) * size / 256; byte += 4 * LINE)
        __builtin_prefetch((const void *)((uintptr_t)p->encoded->bytes + (uintptr_t)byte));
    p->encoded->expand(p->encoded, start, count, values);
}

/* As pack_b. Unless the encoding packs them itself, the values pass through `stage`, in the first-level cache. */
static void pack_encoded(const Gemm *p, Block block, float *stage, float *packed) {
    const long k = block.k.end - block.k.begin, n = block.n.end - block.n.begin;
    const long start = p->b_start + block.k.begin * p->b.row + block.n.begin * p->b.column;
    if (p->encoded->pack && p->encoded->pack(p->encoded, start, p->b, k, n, packed)) return;
    if (p->b.column != 1) {
        for (long j = 0; j < n; j += LANES) {
            const long panel = j / PANEL * PANEL;
            for (long i = 0; i < LANES; i++) {
                if (j + i < n) expand_run(p, start + (j + i) * p->b.column, k, stage + i * k);
                else memset(stage + i * k, 0, k * sizeof(float));
            }
            transpose(LANES, k, stage, k, packed + panel * k + j - panel, panel_width(n - panel));
        }
        return;
    }
    for (long i = 0; i < k; i++)
        for (long j = 0; j < n; j += STAGE_FLOATS) {
            expand_run(p, start + i * p->b.row + j, min(STAGE_FLOATS, n - j), stage);
            pack_row(k, min(STAGE_FLOATS, n - j), i, stage, packed + j * k);
        }
}

static void pack_strip(long rows, long depth, Matrix a, float *strip) {
    for (long l = 0; l < depth; l++) {
        const float *source = from(a, 0, l).data;
        float *target = strip + l * BUNDLE;
        long i = 0;
        for (; i + BUNDLE <= rows; i += BUNDLE) memcpy(target + i * depth, source + i, 4 * BUNDLE);
        if (i < rows) copy_floats(target + i * depth, source + i, rows - i);
    }
}

/* The tiles of a transposed a take a few bytes from each of many lines, which often share a cache set. */
static bool copies_a(const Gemm *p) { return p->a.column != 1 && p->a.column > STRIP_ROWS; }

static long packed_block_size(const Gemm *p) {
    /* A single row keeps its sums there, or packs one panel. */
    long maximum = p->m == 1 && streams_b(p) ? max(ROW_COLUMNS, PANEL * BLOCK_DEPTH) : BLOCK_FLOATS;
    return p->packed_b ? 0 : round_up(min(maximum, packed_b_size(p->k, p->n)), LINE);
}

long gemm_scratch(const Gemm *p) {
    long strip = copies_a(p) ? STRIP_ROWS * min(p->k, BLOCK_DEPTH) : 0;
    long row = min(round_up(p->m, LINE), ROW_COLUMNS);
    long transposed_copy = p->a.row == 1 ? max(row, PANEL * min(p->k, BLOCK_DEPTH)) : 0; /* see multiply_column */
    return max(packed_block_size(p) + max(strip, p->encoded ? STAGE_FLOATS : 0), transposed_copy);
}

static PrefetchQueue queue_block(const Gemm *p, Block block, long tiles, long depth) {
    if (block.n.begin == block.n.end || p->packed_b) return (PrefetchQueue){0};
    if (in_panels(p))
        return queue_runs((uintptr_t)b_from(p, block.k.begin, block.n.begin).data, ceil_div(length(block.n), PANEL),
                         4 * PANEL * length(block.k), 4 * PANEL * p->panel_rows, min(tiles, MAX_FETCHING_TILES), depth);
    const bool by_rows = p->b.column == 1;
    const Range across = by_rows ? block.k : block.n, along = by_rows ? block.n : block.k;
    const int64_t stride = max(p->b.row, p->b.column);
    return queue_values(p->b.data, p->encoded, p->b_start + across.begin * stride + along.begin, across.end - across.begin,
                       along.end - along.begin, stride, min(tiles, MAX_FETCHING_TILES), depth);
}

/* Adds one block's share to c, and meanwhile fetches the rows of a and the block of b that come next. */
static void multiply_block(const Gemm *p, Block block, PrefetchQueue next_b, float *scratch) {
    const long depth = block.k.end - block.k.begin, columns = block.n.end - block.n.begin;
    const long streamed = !streams_b(p) ? 0 : columns % LANES ? columns / PANEL * PANEL : columns;
    const long panels = ceil_div(columns, PANEL);
    const bool first = block.k.begin == 0, last = block.k.end == p->k, copied = copies_a(p);
    const bool in_registers = p->activation <= ACTIVATION_RELU6;
    const float *residual = first ? p->residual : p->c, *gate = last && in_registers ? p->gate : NULL;
    const Matrix a = from(p->a, 0, block.k.begin);
    const Pass pass = {
        .depth = depth, .a_row = a.row, .a_column = copied ? BUNDLE : a.column, .c_row = p->c_row,
        .c_prefetch_offset = residual == p->c && p->k <= BLOCK_DEPTH / 2 ? TILE_ROWS * p->c_row : 0,
        .scale = p->scaled ? p->scale : 1, .residual_change = first ? residual_change(p) : 0,
        .activation = last && in_registers ? p->activation : ACTIVATION_NONE,
    };
    float *strip = scratch + packed_block_size(p);
    PrefetchQueue next_a = {0};
    /* The next rows of a, counted from where they begin. Working this out takes as long as a shallow tile does. */
    const bool fetches_a = a.column == 1 && p->m > FEW_ROWS;
    const PrefetchQueue rows_of_a = fetches_a ? queue_prefetch(0, TILE_ROWS, 4 * depth, 4 * a.row, panels, depth) : next_a;
    if (p->encoded) pack_encoded(p, block, strip, scratch);
    else if (!p->packed_b) pack_b(depth, columns - streamed, from(p->b, block.k.begin, block.n.begin + streamed), scratch);

    for (long row = 0, rows; row < p->m; row += rows) {
        long left = p->m - row, in_strip = row % STRIP_ROWS;
        /* The last rows are cut evenly, because a tile of one or two is slow. */
        rows = left > TILE_ROWS && left < TILE_ROWS + 3 && !copied ? left - 4 : min(left, TILE_ROWS);
        if (copied && in_strip == 0) {
            pack_strip(min(left, STRIP_ROWS), depth, from(a, row, 0), strip);
            uintptr_t start = left > STRIP_ROWS ? address_of(a, row + STRIP_ROWS, 0) : address_of(a, 0, depth);
            next_a = queue_prefetch(start, depth, 4 * STRIP_ROWS, 4 * a.column, panels, depth);
        } else if (fetches_a) {
            next_a = rows_of_a, next_a.next.address = address_of(a, row + rows, 0);
        }
        Tile tile = {.a = copied ? strip + in_strip / BUNDLE * BUNDLE * depth + in_strip % BUNDLE : from(a, row, 0).data};
        for (long j = 0; j < columns; j += PANEL) {
            long column = block.n.begin + j, at = row * p->c_row + column, width = panel_width(columns - j);
            tile.columns = min(PANEL, columns - j);
            tile.b_row = j < streamed ? p->b.row : width;
            tile.b = p->packed_b    ? p->packed_b + column * p->k + block.k.begin * width
                     : j < streamed ? b_from(p, block.k.begin, column).data
                                    : scratch + (j - streamed) * depth;
            tile.c = p->c + at;
            tile.residual = residual ? residual + at : NULL;
            tile.gate = gate ? gate + at : NULL;
            tile.scales = p->scales ? p->scales + column : NULL;
            tile.bias = last && p->bias ? p->bias + column : NULL;
            tile.prefetch = copied ? take(&next_a, &next_b, tile.a) : take(&next_b, &next_a, tile.a);
            TILES[rows - 1][width / LANES - 1](&pass, &tile);
        }
        if (last && !in_registers) finish_rows(p, row, rows, block.n);
    }
}

/* A single column would fill one lane, so it is computed as the row of the transposed matmul. */
static void multiply_column(const Gemm *p, float *scratch) {
    Gemm transposed_copy = *p;
    transposed_copy.m = 1, transposed_copy.n = transposed_copy.c_row = p->m;
    transposed_copy.a = (Matrix){p->b.data, p->b.column, p->b.row};
    transposed_copy.b = by_rows(p->a.data, p->a.column);
    gemm(&transposed_copy, scratch);
}

long block_depth_of(const Gemm *p) {
    if (p->block_depth) return p->block_depth;
    /* With few rows a block is soon used up, and a shallow one leaves room in the cache for the next. */
    long deepest = !p->packed_b && p->m <= FEW_ROWS ? BLOCK_DEPTH / 2 : BLOCK_DEPTH;
    if (streams_b(p)) deepest = min(BLOCK_DEPTH, STREAM_DEPTH * STREAM_COLUMNS / min(p->n, STREAM_COLUMNS) / LINE * LINE);
    const long depth = even_piece(p->k, deepest, 1);
    return depth > LINE ? round_up(depth, p->encoded ? 2 * LINE : LINE) : depth;
}

/* The others have its size, or are what is left. */
static Block first_block(const Gemm *p) {
    const long depth = block_depth_of(p);
    long widest = streams_b(p) && !in_panels(p) ? STREAM_COLUMNS : BLOCK_FLOATS / depth / PANEL * PANEL;
    /* Panels are read in order, one after another, if the rows of a can stay in the cache meanwhile. */
    if (in_panels(p) && p->m <= 2 * FEW_ROWS) widest = max(PANEL, 4 * LINE);
    const long width = even_piece(p->n, widest, PANEL);
    return (Block){{0, min(depth, p->k)}, {0, min(width, p->n)}};
}

void gemm(const Gemm *p, float *scratch) {
    if (p->m == 0 || p->n == 0) return;
    if (takes_dots(p)) return multiply_by_dots(p);
    if (!p->packed_b && !p->encoded) {
        if (p->n == 1 && p->m > 1 && p->a.row == 1 && p->b.row == 1 && p->c_row == 1 && !p->bias && !p->scales)
            return multiply_column(p, scratch);
        if (p->m == 1 && p->b.column == 1 && !p->was_by_columns) return multiply_row(p, scratch);
    }
    Block block = first_block(p);
    const long depth = block.k.end, width = block.n.end;
    if (p->m == 1 && p->packed_b && p->a.column == 1) block.n = (Range){multiply_row_by_packed(p), p->n};
    while (block.n.begin < block.n.end) {
        const Block next = block_after(block, (Block){{0, p->k}, {0, p->n}}, depth, width);
        const bool beyond = next.n.begin == next.n.end && p->next && p->next->n;
        const long tiles = ceil_div(p->m, TILE_ROWS) * ceil_div(block.n.end - block.n.begin, PANEL);
        const PrefetchQueue next_b = queue_block(beyond ? p->next : p, beyond ? first_block(p->next) : next, tiles,
                                         block.k.end - block.k.begin);
        multiply_block(p, block, next_b, scratch);
        block = next;
    }
}
#endif
