/* The KV cache and attention over it, as in ops/causal_attention.py. The cache holds float32 or float16.
 *
 * Keys are taken in segments at fixed positions. Each gives a query a partial softmax, and these are merged in order, so
 * a query's bits do not depend on the other rows or on the thread count. All query heads of a group share one read. */
#include "transposed_load.h"

typedef struct {
    long rows, slot_count, length, width;
    bool is_half;
    const int32_t *positions, *slots;
    float *keys, *values;
    half *half_keys, *half_values;
} Cache;

static void bind_cache(Cache *a, Binder *binder, int flags) {
    POSITIVE(rows); POSITIVE(slot_count); POSITIVE(length); POSITIVE(width); INT(is_half);
    IN(positions, a->rows); IN(slots, a->rows);
    const long count = a->slot_count * a->length * a->width;
    if (a->is_half) {
        ARRAY(half_keys, "keys", count, flags); ARRAY(half_values, "values", count, flags);
    } else {
        ARRAY(keys, "keys", count, flags); ARRAY(values, "values", count, flags);
    }
}

INLINE bool is_filler(const Cache *a, long row) {
    return a->slots[row] < 0 || a->slots[row] >= a->slot_count || a->positions[row] < 0;
}

typedef struct { Cache cache; const float *k, *v; } KvCacheUpdate;

BIND(kv_cache_update, KvCacheUpdate) {
    bind_cache(&a->cache, binder, WRITTEN);
    IN(k, a->cache.rows * a->cache.width); IN(v, a->cache.rows * a->cache.width);
}
RUN(kv_cache_update, KvCacheUpdate) {
    const Cache *cache = &a->cache;
    for (long row = 0; row < cache->rows; row++) {
        if (is_filler(cache, row) || cache->positions[row] >= cache->length) continue;
        const long start = (cache->slots[row] * cache->length + cache->positions[row]) * cache->width;
        EACH_VECTOR(i, left, cache->width) {
            const vec k = load_part(a->k + row * cache->width + i, left), v = load_part(a->v + row * cache->width + i, left);
            if (cache->is_half) {
                store_halves(cache->half_keys + start + i, cast_to_half(k), left);
                store_halves(cache->half_values + start + i, cast_to_half(v), left);
            } else {
                store_part(cache->keys + start + i, k, left);
                store_part(cache->values + start + i, v, left);
            }
        }
    }
}

/* The keys of a segment; the queries whose scores are in registers at once; the bounds on the queries of a tile. */
enum { SEGMENT = IF_PORTABLE(8, 128), QUERY_BLOCK = 6, MIN_TILE_QUERIES = 48, MAX_TILE_QUERIES = IF_PORTABLE(6, 192) };
enum { PANEL_VECTORS = PANEL / LANES };

/* Adjacent rows of one slot. Its queries are numbered by row, and then by the head within the group. */
typedef struct { int32_t first_row, row_count, first_segment, segment_count; } Tile;

typedef struct {
    Cache cache;
    long heads, key_heads, window;
    float score_scale, softcap;
    const float *q;
    float *y;
    long depth, padded_depth, group_size, tile_rows, tile_capacity, worker_floats;
    /* Whether each segment is a task, which is so for a row of each slot. `partials` is then [row, head, segment]. */
    bool splits_keys;
    Tile *tiles;
    float *partials, *scratch;
} Attention;

/* A partial softmax: the largest score, the sum of exp(score - peak), and the values' sum with those weights. */
typedef struct { float peak, total, padding[IF_PORTABLE(2, LINE - 2)], sums[]; } Partial;

INLINE long get_partial_floats(const Attention *a) { return sizeof(Partial) / sizeof(float) + a->padded_depth; }
INLINE Partial *get_partial(const Attention *a, float *partials, long index) { return (Partial *)(partials + index * get_partial_floats(a)); }
INLINE Partial *get_shared_partial(const Attention *a, long row, long head, long segment) {
    return get_partial(a, a->partials, (row * a->heads + head) * ceil_div(a->cache.length, SEGMENT) + segment);
}

/* `keys` is [panel, depth, PANEL], `values` is [SEGMENT, padded_depth], and `merged` has a Partial for each query. */
typedef struct { float *keys, *values, *weights, *partials, *merged, *queries; } Workspace;

static Workspace get_workspace(const Attention *a, int worker) {
    Workspace w = {.keys = a->scratch + worker * a->worker_floats};
    w.values = w.keys + SEGMENT * a->depth;
    w.weights = w.values + SEGMENT * a->padded_depth;
    w.partials = w.weights + QUERY_BLOCK * SEGMENT;
    w.merged = w.partials + QUERY_BLOCK * get_partial_floats(a);
    w.queries = w.merged + a->tile_capacity * get_partial_floats(a);
    return w;
}

static Range get_visible_keys(const Attention *a, long row) {
    if (is_filler(&a->cache, row)) return (Range){0, 0};
    const long end = min((long)a->cache.positions[row], a->cache.length - 1) + 1;
    return (Range){a->window ? max(end - a->window, 0) : 0, end};
}

/* The keys of `segment` that any of these rows sees, counted from its start. It is empty if there are none. */
static Range get_segment_keys(const Attention *a, Range rows, long segment) {
    Range keys = {SEGMENT, 0};
    for (long row = rows.begin; row < rows.end; row++) {
        const Range visible = get_visible_keys(a, row);
        const long begin = max(visible.begin - segment * SEGMENT, 0), end = min(visible.end - segment * SEGMENT, SEGMENT);
        if (begin < end) keys = (Range){min(keys.begin, begin), max(keys.end, end)};
    }
    return keys;
}

INLINE long get_element_bytes(bool is_half) { return is_half ? sizeof(half) : sizeof(float); }

/* One head's part of a segment of the cache, and the memory to prefetch while its rows are read. */
typedef struct { const uint8_t *bytes; long stride; uintptr_t prefetch; long prefetch_stride, head_bytes; } Rows;

/* The tasks of a split go through a segment's heads in turn, so each prefetches a contiguous part of the next segment. */
static Rows locate_rows(const Attention *a, const void *cache, long slot, long segment, long key_head) {
    const long size = get_element_bytes(a->cache.is_half), stride = a->cache.width * size, head_bytes = a->depth * size;
    const uint8_t *start = (const uint8_t *)cache + (slot * a->cache.length + segment * SEGMENT) * stride;
    const uintptr_t next = (uintptr_t)start + SEGMENT * stride + key_head * head_bytes * (a->splits_keys ? SEGMENT : 1);
    return (Rows){start + key_head * head_bytes, stride, next, a->splits_keys ? head_bytes : stride, head_bytes};
}

/* Consecutive steps go to distant rows, because memory is quickest when several stretches are each read in order. */
INLINE void prefetch_row(const Rows *rows, unsigned long step) {
    enum { STREAM_COUNT = 4 };
    const long row = step % STREAM_COUNT * (SEGMENT / STREAM_COUNT) + step / STREAM_COUNT;
    for (long at = 0; at < rows->head_bytes; at += 4 * LINE)
        __builtin_prefetch((const void *)(rows->prefetch + row * rows->prefetch_stride + at), 0, 2);
}

INLINE vec load_cached(const uint8_t *row, long column, long count, const bool is_half) {
    return is_half ? load_halves(row + column * sizeof(half), count) : load_part((const float *)row + column, count);
}

/* Loads the PIECE_BYTES bytes from column `d` on of the LANES keys from `first` on, as a vector for each column. */
INLINE void load_key_columns(const Rows *rows, long first, long d, vec *columns, const bool is_half) {
    const int count = PIECE_BYTES / get_element_bytes(is_half);
    uvec words[PIECE_WORDS];
    load_transposed(rows->bytes + first * rows->stride + d * get_element_bytes(is_half), rows->stride, words);
    UNROLL for (int i = 0; i < count; i++) columns[i] = is_half ? extract_halves(words[i / 2], i % 2) : (vec)words[i];
}

/* Transposes the keys of whole panels. The cache has `available` rows, and the others become zeros. */
INLINE void stage_keys(const Attention *a, Rows rows, Range keys, long available, float *staged, const bool is_half) {
    const long depth = a->depth, piece_size = PIECE_BYTES / get_element_bytes(is_half);
    for (long key = keys.begin / PANEL * PANEL; key < round_up(keys.end, PANEL); key += LANES) {
        float *target = staged + key / PANEL * PANEL * depth + key % PANEL;
        long d = 0;
        for (long lane = 0; lane < LANES; lane++) prefetch_row(&rows, key + lane);
        for (; key + LANES <= available && d + piece_size <= depth; d += piece_size) {
            vec columns[2 * PIECE_WORDS];
            load_key_columns(&rows, key, d, columns, is_half);
            UNROLL for (int i = 0; i < piece_size; i++) store(target + (d + i) * PANEL, columns[i]);
        }
        for (; d < depth; d++) {
            store(target + d * PANEL, splat(0));
            for (long lane = 0; lane < min(LANES, min(available, keys.end) - key); lane++)
                target[d * PANEL + lane] = load_cached(rows.bytes + (key + lane) * rows.stride, d, 1, is_half)[0];
        }
    }
}

/* The scores of a few queries, with the sums of multiply_block, from keys that are transposed in registers. */
INLINE void score_directly(const float *queries, long depth, Rows rows, Range keys, float *scores, const int count, const bool is_half) {
    const long piece_size = PIECE_BYTES / get_element_bytes(is_half);
    for (long key = keys.begin / LANES * LANES; key < keys.end; key += LANES) {
        vec sums[QUERY_BLOCK] = {0};
        for (long d = 0, lane = 0; d < depth; d += piece_size) {
            vec columns[2 * PIECE_WORDS];
            load_key_columns(&rows, key, d, columns, is_half);
            UNROLL for (int j = 0; j < piece_size; j++)
                UNROLL for (int i = 0; i < count; i++) sums[i] = plus_product(sums[i], splat(queries[i * depth + d + j]), columns[j]);
            for (; lane * depth < (d + piece_size) * LANES; lane++) prefetch_row(&rows, key + lane);
        }
        UNROLL for (int i = 0; i < count; i++) store(scores + i * SEGMENT + key, sums[i]);
    }
}

/* The cases of a switch that make a number of queries, up to QUERY_BLOCK, a constant. */
#define QUERY_COUNT_CASES(CASE) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)

NOINLINE void score_block(const Attention *a, const Workspace *w, const Rows *rows, Range keys, long query_count) {
#define SCORE_CASE(count)                                                                            \
    case count:                                                                                      \
        if (a->cache.is_half) score_directly(w->queries, a->depth, *rows, keys, w->weights, count, true); \
        else score_directly(w->queries, a->depth, *rows, keys, w->weights, count, false);            \
        break;
    switch (query_count) { QUERY_COUNT_CASES(SCORE_CASE) }
}

/* Returns the rows as padded float32. */
static Rows stage_values(const Attention *a, Rows rows, Range keys, float *staged) {
    for (long key = keys.begin; key < keys.end; key++) {
        prefetch_row(&rows, key);
        for (long d = 0; d < a->padded_depth; d += LANES) {
            const vec values = d < a->depth ? load_cached(rows.bytes + key * rows.stride, d, a->depth - d, a->cache.is_half) : splat(0);
            store(staged + key * a->padded_depth + d, values);
        }
    }
    return (Rows){(const uint8_t *)staged, a->padded_depth * sizeof(float)};
}

/* y[i, :PANEL] = the sum over k in `steps` of x[i, k] * right[k, :PANEL], in order. */
INLINE void multiply_block(const float *x, long x_stride, const Rows *right, Range steps, float *y, long y_stride,
                           const int row_count, const bool is_half, const bool prefetches) {
    vec sums[QUERY_BLOCK][PANEL_VECTORS] = {0};
    const Rows rows = *right;
    for (long k = steps.begin; k < steps.end; k++) {
        vec factors[PANEL_VECTORS];
        if (prefetches) prefetch_row(&rows, k);
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) factors[v] = load_cached(rows.bytes + k * rows.stride, v * LANES, LANES, is_half);
        UNROLL for (int i = 0; i < row_count; i++)
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) add_product(&sums[i][v], splat(x[i * x_stride + k]), factors[v]);
    }
    UNROLL for (int i = 0; i < row_count; i++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) store(y + i * y_stride + v * LANES, sums[i][v]);
}

NOINLINE void multiply_panel(const float *x, long x_stride, const Rows *right, Range steps, float *y, long y_stride,
                             long row_count, bool is_half) {
#define ROW_COUNT_CASE(count)                                                                              \
    case count:                                                                                            \
        if (is_half) multiply_block(x, x_stride, right, steps, y, y_stride, count, true, true);            \
        else if (right->head_bytes) multiply_block(x, x_stride, right, steps, y, y_stride, count, false, true); \
        else multiply_block(x, x_stride, right, steps, y, y_stride, count, false, false);                  \
        break;
    switch (row_count) { QUERY_COUNT_CASES(ROW_COUNT_CASE) }
}

/* Replaces the scores of the vectors that cover `keys` by their weights, which are 0 outside `visible`. */
NOINLINE void compute_weights(float *scores, Range keys, Range visible, float softcap, Partial *partial) {
    const long begin = keys.begin / LANES * LANES, end = keys.end;
    vec peaks = splat(-INFINITY), totals = {0};
    for (long key = begin; key < end; key += LANES) {
        vec x = softcap ? vsoftcap(load(scores + key), softcap) : load(scores + key);
        if (key < visible.begin || key + LANES > visible.end)
            x = choose(first_lanes(visible.end - key) & ~first_lanes(visible.begin - key), x, splat(-INFINITY));
        store(scores + key, x);
        peaks = vmax(peaks, x);
    }
    const float peak = visible.begin < visible.end ? max_lanes(peaks) : 0;
    for (long key = begin; key < end; key += LANES) {
        const vec weights = vexp(load(scores + key) - peak);
        store(scores + key, weights);
        totals += weights;
    }
    partial->peak = peak, partial->total = sum_lanes(totals);
}

static void clear_partial(const Attention *a, Partial *partial) {
    memset(partial, 0, get_partial_floats(a) * sizeof(float));
    partial->peak = -INFINITY;
}

NOINLINE void merge_partial(const Attention *a, Partial *merged, const Partial *added) {
    if (added->total == 0) return;
    const bool is_higher = added->peak > merged->peak;
    const vec decay = vexp(splat(-fabsf(added->peak - merged->peak)));
    const vec old_factor = is_higher ? decay : splat(1), new_factor = is_higher ? splat(1) : decay;
    for (long d = 0; d < a->padded_depth; d += LANES)
        store(merged->sums + d, load(merged->sums + d) * old_factor + load(added->sums + d) * new_factor);
    merged->total = merged->total * old_factor[0] + added->total * new_factor[0];
    if (is_higher) merged->peak = added->peak;
}

static void store_output(const Attention *a, const Partial *merged, long row, long head) {
    const float factor = merged->total == 0 ? 0 : 1 / merged->total;
    EACH_VECTOR(d, left, a->depth) store_part(a->y + (row * a->heads + head) * a->depth + d, load(merged->sums + d) * factor, left);
}

INLINE Range get_rows(Tile tile) { return (Range){tile.first_row, tile.first_row + tile.row_count}; }

static void stage_queries(const Attention *a, Tile tile, long key_head, float *staged) {
    const long width = a->group_size * a->depth;
    for (long i = 0; i < tile.row_count; i++) {
        const float *q = a->q + ((tile.first_row + i) * a->key_heads + key_head) * width;
        EACH_VECTOR(j, left, width) store_part(staged + i * width + j, load_part(q + j, left) * a->score_scale, left);
    }
}

/* Computes the partials of `count` queries of a tile, from number `first` on, into w->partials. With `is_scored`,
 * w->weights has their scores already. */
static void attend_block(const Attention *a, const Workspace *w, Tile tile, long segment, long first, long count,
                         bool is_scored, Rows values, bool is_half) {
    const Range rows = {tile.first_row + first / a->group_size, tile.first_row + ceil_div(first + count, a->group_size)};
    const Range keys = get_segment_keys(a, rows, segment);
    for (long key = keys.begin / PANEL * PANEL; key < keys.end && !is_scored; key += PANEL) {
        const Rows panel = {(const uint8_t *)(w->keys + key * a->depth), PANEL * sizeof(float)};
        multiply_panel(w->queries + first * a->depth, a->depth, &panel, (Range){0, a->depth}, w->weights + key, SEGMENT, count, false);
    }
    for (long i = 0, row = rows.begin, head = first % a->group_size; i < count; i++) {
        const Range visible = get_segment_keys(a, (Range){row, row + 1}, segment);
        compute_weights(w->weights + i * SEGMENT, keys, visible, a->softcap, get_partial(a, w->partials, i));
        if (++head == a->group_size) head = 0, row++;
    }
    for (long d = 0; d < a->padded_depth; d += PANEL) {
        float *sums = get_partial(a, w->partials, 0)->sums + d;
        multiply_panel(w->weights, SEGMENT, &values, keys, sums, get_partial_floats(a), count, is_half);
        values.bytes += PANEL * get_element_bytes(is_half), values.head_bytes = 0;
    }
}

static void attend_segment(const Attention *a, const Workspace *w, Tile tile, long key_head, long segment) {
    const Cache *cache = &a->cache;
    const long slot = cache->slots[tile.first_row], query_count = tile.row_count * a->group_size;
    const long available = cache->length - segment * SEGMENT;
    const Range keys = get_segment_keys(a, get_rows(tile), segment);
    const Rows key_rows = locate_rows(a, cache->is_half ? (void *)cache->half_keys : cache->keys, slot, segment, key_head);
    const bool has_whole_pieces = key_rows.head_bytes % PIECE_BYTES == 0 && round_up(keys.end, LANES) <= available;
    const bool scores_directly = query_count <= QUERY_BLOCK && has_whole_pieces;
    if (scores_directly) score_block(a, w, &key_rows, keys, query_count);
    else if (cache->is_half) stage_keys(a, key_rows, keys, available, w->keys, true);
    else stage_keys(a, key_rows, keys, available, w->keys, false);
    Rows values = locate_rows(a, cache->is_half ? (void *)cache->half_values : cache->values, slot, segment, key_head);
    const bool stages_values = query_count > 2 * QUERY_BLOCK || a->depth != a->padded_depth;
    if (stages_values) values = stage_values(a, values, keys, w->values);
    for (long first = 0; first < query_count; first += QUERY_BLOCK) {
        const long count = min(QUERY_BLOCK, query_count - first);
        attend_block(a, w, tile, segment, first, count, scores_directly, values, cache->is_half && !stages_values);
        values.head_bytes = 0;
        for (long i = 0; i < count; i++) {
            const Partial *partial = get_partial(a, w->partials, i);
            if (!a->splits_keys) {
                merge_partial(a, get_partial(a, w->merged, first + i), partial);
                continue;
            }
            const long row = tile.first_row + (first + i) / a->group_size, head = key_head * a->group_size + (first + i) % a->group_size;
            memcpy(get_shared_partial(a, row, head, segment), partial, get_partial_floats(a) * sizeof(float));
        }
    }
}

/* Tasks go by head first, so that each thread gets early and late tiles. */
typedef struct { const Attention *attention; long tile_count; } Tiles;

static void attend_tile(const void *arguments, long task, int worker) {
    const Tiles *tiles = arguments;
    const Attention *a = tiles->attention;
    const Tile tile = a->tiles[task % tiles->tile_count];
    const long key_head = task / tiles->tile_count, query_count = tile.row_count * a->group_size;
    const Workspace w = get_workspace(a, worker);
    stage_queries(a, tile, key_head, w.queries);
    for (long i = 0; i < query_count; i++) clear_partial(a, get_partial(a, w.merged, i));
    for (long i = 0; i < tile.segment_count; i++) attend_segment(a, &w, tile, key_head, tile.first_segment + i);
    for (long i = 0; i < query_count; i++)
        store_output(a, get_partial(a, w.merged, i), tile.first_row + i / a->group_size, key_head * a->group_size + i % a->group_size);
}

static void attend_split(const void *arguments, long task, int worker) {
    const Attention *a = arguments;
    const Tile *tile = a->tiles;
    long index = task / a->key_heads;
    for (; index >= tile->segment_count; tile++) index -= tile->segment_count;
    const Workspace w = get_workspace(a, worker);
    stage_queries(a, *tile, task % a->key_heads, w.queries);
    attend_segment(a, &w, *tile, task % a->key_heads, tile->first_segment + index);
}

static void merge_row(const void *arguments, long row, int worker) {
    const Attention *a = arguments;
    const Range visible = get_visible_keys(a, row);
    Partial *merged = (Partial *)get_workspace(a, worker).merged;
    for (long head = 0; head < a->heads; head++) {
        clear_partial(a, merged);
        for (long segment = visible.begin / SEGMENT; segment * SEGMENT < visible.end; segment++)
            merge_partial(a, merged, get_shared_partial(a, row, head, segment));
        store_output(a, merged, row, head);
    }
}

static Tile find_tile(const Attention *a, long first_row) {
    const Cache *cache = &a->cache;
    Range keys = {cache->length, 0};
    long row = first_row;
    for (; row < min(first_row + a->tile_rows, cache->rows) && cache->slots[row] == cache->slots[first_row]; row++) {
        const Range visible = get_visible_keys(a, row);
        if (visible.end) keys = (Range){min(keys.begin, visible.begin), max(keys.end, visible.end)};
    }
    return (Tile){first_row, row - first_row, keys.begin / SEGMENT, max(0, ceil_div(keys.end, SEGMENT) - keys.begin / SEGMENT)};
}

BIND(cached_attention, Attention) {
    enum { TASKS_PER_THREAD = 4 };
    bind_cache(&a->cache, binder, 0);
    POSITIVE(heads); POSITIVE(key_heads); INT(window); REAL(score_scale); REAL(softcap);
    if (binder->error[0]) return;
    REQUIRE(a->heads % a->key_heads == 0 && a->cache.width % a->key_heads == 0);
    const long rows = a->cache.rows;
    a->depth = a->cache.width / a->key_heads;
    a->padded_depth = round_up(a->depth, PANEL);
    a->group_size = a->heads / a->key_heads;
    IN(q, rows * a->heads * a->depth); OUT(y, rows * a->heads * a->depth);
    a->splits_keys = rows <= a->cache.slot_count;
    const long max_rows = min(rows, ceil_div(MAX_TILE_QUERIES, a->group_size));
    const long balanced_rows = ceil_div(rows, ceil_div(TASKS_PER_THREAD * THREADS, a->key_heads));
    a->tile_rows = even_piece(rows, min(max_rows, max(balanced_rows, MIN_TILE_QUERIES / a->group_size)), 1);
    /* No size shrinks with more rows, so a shorter chunk fits the scratch of a longer one. */
    a->tile_capacity = max_rows * a->group_size;
    const long partial_floats = get_partial_floats(a), staged_floats = SEGMENT * (a->depth + a->padded_depth + QUERY_BLOCK);
    a->worker_floats = round_up(staged_floats + QUERY_BLOCK * partial_floats + a->tile_capacity * (partial_floats + a->depth), LINE);
    SCRATCH(tiles, rows); SCRATCH(scratch, THREADS * a->worker_floats);
    SCRATCH(partials, min(rows, a->cache.slot_count) * a->heads * ceil_div(a->cache.length, SEGMENT) * partial_floats);
}
RUN(cached_attention, Attention) {
    Tiles tiles = {a, 0};
    long segment_count = 0;
    for (long row = 0; row < a->cache.rows; tiles.tile_count++) {
        const Tile tile = a->tiles[tiles.tile_count] = find_tile(a, row);
        row += tile.row_count, segment_count += tile.segment_count;
    }
    if (!a->splits_keys) return parallel(tiles.tile_count * a->key_heads, attend_tile, &tiles);
    parallel(segment_count * a->key_heads, attend_split, a);
    parallel(a->cache.rows, merge_row, a);
}
