/* Attention and its gradient, as in ops/attention.py.
 *
 * A task takes one head of one sample. It packs the head's keys and values straight from the projections, and then
 * works through the queries in tiles whose scores stay in the cache. Where there are too few heads for the threads,
 * their queries are dealt out as well. */
#include "inner_dropout.h"
#include "permute.h"
#include "gemm.h"

enum {
    TILE_SCORES = IF_PORTABLE(256, 8 * 1024), /* the aim; a tile has from MIN_QUERIES to MAX_QUERIES */
    MIN_QUERIES = IF_PORTABLE(TILE_ROWS, 48),
    MAX_QUERIES = IF_PORTABLE(12, 96),
};

/* Offsets into a worker's scratch: two tiles, k and v packed as the right side of a matmul, and room for those. */
typedef struct { long weights, dscores, k_transposed, k, v, products, size; } Layout;

typedef struct {
    long samples, heads, queries, keys, key_depth, value_depth, mask_heads, mask_queries;
    float score_scale;
    bool causal;
    InnerDropout dropout;
    const float *q, *k, *v, *mask;
    float *y;        /* forward only */
    const float *dy; /* backward only */
    float *dq, *dk, *dv;

    long tile_queries, tile_row, tiles, parts;
    Layout layout;
    float *scratch, *partials;
} Attention;

/* One head's columns of a tensor: the offset of the first row, the stride, and their number. */
typedef struct { long start, row, depth; } Columns;

typedef struct {
    long number; /* counted over all samples */
    Columns q, k, v, y;
} Head;

static Head head_at(const Attention *a, long number) {
    const long sample = number / a->heads, head = number % a->heads;
#define COLUMNS(steps, depth) {(sample * a->steps * a->heads + head) * a->depth, a->heads * a->depth, a->depth}
    return (Head){number, COLUMNS(queries, key_depth), COLUMNS(keys, key_depth), COLUMNS(keys, value_depth),
                  COLUMNS(queries, value_depth)};
}

INLINE long offset(Columns x, long row) { return x.start + row * x.row; }

INLINE void fetch(const float *row, long count) {
    for (long i = 0; i < count; i += LINE) __builtin_prefetch(row + i, 0, 2);
}

/* Prefetches a row of the head that this thread is likely to take next, while it works out exponentials. A head is
 * only a few cache lines of each row, and the processor's own prefetcher misses that pattern. */
INLINE void fetch_row(const Attention *a, const Head *next, long row) {
    if (row < a->queries) {
        fetch(a->q + offset(next->q, row), next->q.depth);
        fetch((a->dy ? a->dy : a->y) + offset(next->y, row), next->y.depth);
    }
    if (row < a->keys) {
        fetch(a->k + offset(next->k, row), next->k.depth);
        fetch(a->v + offset(next->v, row), next->v.depth);
    }
}

static Head head_after(const Attention *a, long number) {
    return head_at(a, min(number + 1, a->samples * a->heads - 1));
}

/* A run of queries, and the number of keys that the last of them sees. */
typedef struct { long first, count, keys; } Tile;

static Tile tile_at(const Attention *a, long number) {
    long first = number * a->tile_queries, end = min(first + a->tile_queries, a->queries);
    return (Tile){first, end - first, a->causal ? min(end, a->keys) : a->keys};
}

/* scores = scale * (the tile's rows of x) @ packed, which has a column for each key. */
static void score(const Attention *a, Tile tile, const float *x, Columns columns, const float *packed, float scale,
                  float *scores) {
    Gemm p = {
        .m = tile.count, .n = min(round_up(tile.keys, PANEL), round_up(a->keys, LANES)), .k = columns.depth,
        .a = by_rows(x + offset(columns, tile.first), columns.row), .packed_b = packed,
        .c = scores, .c_row = a->tile_row, .scaled = true, .scale = scale, .residual_scale = 1,
    };
    gemm(&p, scores); /* needs no scratch */
}

/* The tile's rows of y = scores @ packed, which has a row for each key. Only the keys in sight are read. */
static void mix(const Attention *a, Tile tile, float *scores, const float *packed, float *y, Columns columns) {
    const long width = IF_PORTABLE(columns.depth, PANEL);
    for (long j = 0; j < columns.depth; j += width) {
        Gemm p = {
            .m = tile.count, .n = min(width, columns.depth - j), .k = tile.keys,
            .a = by_rows(scores, a->tile_row), .packed_b = packed + j * a->keys, .packed_rows = a->keys,
            .c = y + offset(columns, tile.first) + j, .c_row = columns.row,
        };
        gemm(&p, scores); /* needs no scratch */
    }
}

/* Adds the mask to one query's scores, and makes them -inf from the first hidden key up to a whole vector. */
INLINE void mask_row(const Attention *a, long head, long query, long keys, float *row) {
    const long seen = a->causal ? min(query + 1, keys) : keys;
    if (a->mask) {
        long plane = head / a->heads * a->mask_heads + head % a->mask_heads;
        const float *mask = a->mask + (plane * a->mask_queries + query % a->mask_queries) * a->keys;
        EACH_VECTOR(i, left, seen) store(row + i, load(row + i) + load_part(mask + i, left));
    }
    for (long i = seen / LANES * LANES; i < keys; i += LANES)
        store(row + i, choose(first_lanes(seen - i), load(row + i), splat(-INFINITY)));
}

static void drop_tile(const Attention *a, long head, Tile tile, float *weights) {
    for (long r = 0; r < tile.count; r++)
        drop(&a->dropout, (head * a->queries + tile.first + r) * a->keys, tile.keys, weights + r * a->tile_row);
}

/* From scores to weights, in place. */
static void softmax_tile(const Attention *a, long head, Tile tile, float *scores) {
    const Head next = head_after(a, head);
    float shifts[MAX_QUERIES], factors[MAX_QUERIES];
    /* Three loops over the rows rather than one, so that a row need not wait for its own reductions. */
    for (long r = 0; r < tile.count; r++) {
        float *row = scores + r * a->tile_row;
        mask_row(a, head, tile.first + r, tile.keys, row);
        vec peaks = load(row);
        for (long i = LANES; i < tile.keys; i += LANES) peaks = vmax(peaks, load(row + i));
        float peak = max_lanes(peaks);
        shifts[r] = peak == -INFINITY ? 0 : peak;
    }
    for (long r = 0; r < tile.count; r++) {
        float *row = scores + r * a->tile_row, shift = shifts[r];
        fetch_row(a, &next, tile.first + r);
        vec sums = {0};
        for (long i = 0; i < tile.keys; i += LANES) {
            vec exponentials = vexp(load(row + i) - shift);
            store(row + i, exponentials);
            sums += exponentials;
        }
        float sum = sum_lanes(sums);
        factors[r] = sum == 0 ? 0 : 1 / sum;
    }
    for (long r = 0; r < tile.count; r++) {
        float *row = scores + r * a->tile_row, factor = factors[r];
        for (long i = 0; i < tile.keys; i += LANES) store(row + i, load(row + i) * factor);
    }
}

static void attend(const void *arguments, long task, int worker) {
    const Attention *a = arguments;
    const Head h = head_at(a, task / a->parts);
    float *own = a->scratch + worker * a->layout.size;
    float *weights = own + a->layout.weights, *k = own + a->layout.k_transposed, *v = own + a->layout.v;
    pack_b(h.k.depth, a->keys, by_columns(a->k + h.k.start, h.k.row), k);
    pack_b(a->keys, h.v.depth, by_rows(a->v + h.v.start, h.v.row), v);
    for (long number = task % a->parts; number < a->tiles; number += a->parts) {
        const Tile tile = tile_at(a, number);
        score(a, tile, a->q, h.q, k, a->score_scale, weights);
        softmax_tile(a, h.number, tile, weights);
        drop_tile(a, h.number, tile, weights);
        mix(a, tile, weights, v, a->y, h.y);
    }
}

/* From the gradient of the weights to that of q @ k.T, in place. */
static void softmax_gradient_tile(const Attention *a, Tile tile, const float *weights, float *dweights) {
    const float scale = a->score_scale;
    for (long r = 0; r < tile.count; r++) {
        const float *row = weights + r * a->tile_row;
        float *drow = dweights + r * a->tile_row;
        vec sums = {0};
        for (long i = 0; i < tile.keys; i += LANES) sums += load(row + i) * load(drow + i);
        const float mean = sum_lanes(sums);
        for (long i = 0; i < tile.keys; i += LANES) store(drow + i, (load(drow + i) - mean) * scale * load(row + i));
    }
}

/* A row for each key: where a task sums the gradient of k or v, and how many of the rows hold a sum yet. */
typedef struct { float *data; long row, filled; } KeySums;

static Gemm key_gemm(const Attention *a, Tile tile, const float *scores, const float *x, Columns columns) {
    return (Gemm){.m = tile.keys, .n = columns.depth, .k = tile.count, .a = by_columns(scores, a->tile_row),
                     .b = by_rows(x + offset(columns, tile.first), columns.row)};
}

static void fill_with_zeros(KeySums *sums, long keys, long depth) {
    for (; sums->filled < keys; sums->filled++) memset(sums->data + sums->filled * sums->row, 0, depth * sizeof(float));
}

static void add_to_keys(Gemm p, KeySums *sums, float *scratch) {
    if (sums->filled) {
        fill_with_zeros(sums, p.m, p.n);
        p.residual = sums->data;
    }
    p.c = sums->data, p.c_row = sums->row, sums->filled = p.m;
    gemm(&p, scratch);
}

/* The gradients may overwrite q, k and v: the last two are packed first, and a tile's queries are read first. */
static void attend_backward(const void *arguments, long task, int worker) {
    const Attention *a = arguments;
    const Head h = head_at(a, task / a->parts);
    const Layout *layout = &a->layout;
    float *own = a->scratch + worker * layout->size, *weights = own + layout->weights, *dscores = own + layout->dscores;
    pack_b(a->keys, h.k.depth, by_rows(a->k + h.k.start, h.k.row), own + layout->k);
    pack_b(h.k.depth, a->keys, by_columns(a->k + h.k.start, h.k.row), own + layout->k_transposed);
    pack_b(h.v.depth, a->keys, by_columns(a->v + h.v.start, h.v.row), own + layout->v);
    KeySums dk = {a->dk + h.k.start, h.k.row}, dv = {a->dv + h.v.start, h.v.row};
    if (a->parts > 1) {
        long both = h.k.depth + h.v.depth;
        dk = (KeySums){a->partials + task * a->keys * both, both}, dv = (KeySums){dk.data + h.k.depth, both};
    }
    for (long number = task % a->parts; number < a->tiles; number += a->parts) {
        const Tile tile = tile_at(a, number);
        score(a, tile, a->q, h.q, own + layout->k_transposed, a->score_scale, weights);
        softmax_tile(a, h.number, tile, weights);
        score(a, tile, a->dy, h.y, own + layout->v, 1, dscores);
        drop_tile(a, h.number, tile, dscores);
        softmax_gradient_tile(a, tile, weights, dscores);
        drop_tile(a, h.number, tile, weights);
        add_to_keys(key_gemm(a, tile, weights, a->dy, h.y), &dv, own + layout->products);
        add_to_keys(key_gemm(a, tile, dscores, a->q, h.q), &dk, own + layout->products);
        mix(a, tile, dscores, own + layout->k, a->dq, h.q);
    }
    fill_with_zeros(&dk, a->keys, h.k.depth);
    fill_with_zeros(&dv, a->keys, h.v.depth);
}

static void sum_parts(const Attention *a, const float *first, float *total, long depth) {
    const long stride = a->keys * (a->key_depth + a->value_depth);
    EACH_VECTOR(i, left, depth) {
        vec sum = {0};
        for (long part = 0; part < a->parts; part++) sum += load_part(first + part * stride + i, left);
        store_part(total + i, sum, left);
    }
}

static void join_parts(const void *arguments, long task, int worker) {
    const Attention *a = arguments;
    const Head h = head_at(a, task / a->parts);
    const Range keys = share(a->keys, 1, task % a->parts, a->parts);
    for (long key = keys.begin; key < keys.end; key++) {
        const float *first = a->partials + (h.number * a->parts * a->keys + key) * (h.k.depth + h.v.depth);
        sum_parts(a, first, a->dk + offset(h.k, key), h.k.depth);
        sum_parts(a, first + h.k.depth, a->dv + offset(h.v, key), h.v.depth);
    }
}

static long reserve(Layout *layout, long count) {
    long start = layout->size;
    layout->size += round_up(count, LINE);
    return start;
}

INLINE long elements(const Attention *a, long steps, long depth) { return a->samples * a->heads * steps * depth; }
INLINE long task_count(const Attention *a) { return a->samples * a->heads * a->parts; }

static void bind_attention(Attention *a, Binder *binder) {
    POSITIVE(samples); POSITIVE(heads); POSITIVE(queries); POSITIVE(keys); POSITIVE(key_depth); POSITIVE(value_depth);
    POSITIVE(mask_heads); POSITIVE(mask_queries); REAL(score_scale); INT(causal);
    bind_dropout(&a->dropout, binder);
    IN(q, elements(a, a->queries, a->key_depth)); IN(k, elements(a, a->keys, a->key_depth));
    IN(v, elements(a, a->keys, a->value_depth));
    OPTIONAL_IN(mask, a->samples * a->mask_heads * a->mask_queries * a->keys);
    REQUIRE(a->heads % a->mask_heads == 0);

    long maximum = a->causal ? MIN_QUERIES : max(MIN_QUERIES, min(TILE_SCORES / a->keys, MAX_QUERIES));
    a->tile_queries = min(a->queries, round_up(ceil_div(a->queries, ceil_div(a->queries, maximum)), TILE_ROWS));
    a->tiles = ceil_div(a->queries, a->tile_queries);
    a->tile_row = round_up(a->keys, LINE) | LINE; /* an odd number of lines spreads the rows over the cache sets */
    const long heads = a->samples * a->heads;
    a->parts = heads % THREADS == 0 ? 1 : min(a->tiles, ceil_div(2 * THREADS, heads));
    a->layout.weights = reserve(&a->layout, a->tile_queries * a->tile_row);
    a->layout.k_transposed = reserve(&a->layout, packed_b_size(a->key_depth, a->keys));
}

BIND(attention, Attention) {
    bind_attention(a, binder);
    OUT(y, elements(a, a->queries, a->value_depth));
    a->layout.v = reserve(&a->layout, packed_b_size(a->keys, a->value_depth));
    SCRATCH(scratch, THREADS * a->layout.size);
}
RUN(attention, Attention) { parallel(task_count(a), attend, a); }

BIND(attention_gradient, Attention) {
    bind_attention(a, binder);
    IN(dy, elements(a, a->queries, a->value_depth));
    OUT(dq, elements(a, a->queries, a->key_depth)); OUT(dk, elements(a, a->keys, a->key_depth));
    OUT(dv, elements(a, a->keys, a->value_depth));
    const long depth = max(a->key_depth, a->value_depth);
    const Columns widest = {0, a->heads * depth, depth};
    const Gemm largest = key_gemm(a, (Tile){0, a->tile_queries, a->keys}, a->dy, a->dy, widest);
    a->layout.dscores = reserve(&a->layout, a->tile_queries * a->tile_row);
    a->layout.k = reserve(&a->layout, packed_b_size(a->keys, a->key_depth));
    a->layout.v = reserve(&a->layout, packed_b_size(a->value_depth, a->keys));
    a->layout.products = reserve(&a->layout, gemm_scratch(&largest));
    SCRATCH(scratch, THREADS * a->layout.size);
    if (a->parts > 1) SCRATCH(partials, task_count(a) * a->keys * (a->key_depth + a->value_depth));
}
RUN(attention_gradient, Attention) {
    parallel(task_count(a), attend_backward, a);
    if (a->parts > 1) parallel(task_count(a), join_parts, a);
}
