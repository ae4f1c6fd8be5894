/* Attention on a stream of tokens, as in ops/causal_attention.py. */
#include "gemm.h"

enum { TILE = 48 }; /* queries whose scores exist at once */

INLINE long position_of(const int32_t *positions, long steps, long row) { return positions ? positions[row] : row % steps; }

typedef struct {
    long rows, keys, heads, key_heads, depth, window, steps;
    bool both_ways;
    float score_scale, softcap;
    const int32_t *positions;
    const float *q, *k, *v, *dy;
    float *y, *dq, *dk, *dv;
    long score_row, gemm_scratch, worker_scratch;
    /* Each head sums its gradients of k and v on its own: [heads, 2, keys, depth]. */
    float *scratch, *partials;
} Attention;

static Range seen_by(const Attention *a, long row) {
    const long position = position_of(a->positions, a->steps, row);
    const long onward = 1 + (a->both_ways ? a->positions[a->rows + row] : 0);
    const long end = min(row + onward, a->keys);
    const long count = a->window ? min(position + onward, a->window) : position + onward;
    return position < 0 ? (Range){0, 0} : (Range){max(end - count, 0), end};
}

/* Some queries of one head, and the keys that any of them sees. */
typedef struct { long head, first, count; Range keys; } Tile;

static Tile tile_at(const Attention *a, long head, long first) {
    Tile tile = {head, first, min(TILE, a->rows - first), {a->keys, 0}};
    for (long r = 0; r < tile.count; r++) {
        const Range seen = seen_by(a, first + r);
        if (seen.end) tile.keys = (Range){min(tile.keys.begin, seen.begin), max(tile.keys.end, seen.end)};
    }
    return tile;
}

INLINE long key_count(Tile tile) { return tile.keys.end - tile.keys.begin; }
INLINE long query_start(const Attention *a, Tile t) { return (t.first * a->heads + t.head) * a->depth; }
INLINE long key_start(const Attention *a, Tile t) {
    return (t.keys.begin * a->key_heads + t.head / (a->heads / a->key_heads)) * a->depth;
}
/* While planning the tensors have no address. */
INLINE float *shifted(const float *x, long count) { return (float *)((uintptr_t)x + count * sizeof(float)); }

/* scores = x y.T, for x laid out like q and y like k. */
static Gemm scoring(const Attention *a, Tile t, const float *x, const float *y, float *scores) {
    return (Gemm){.m = t.count, .n = key_count(t), .k = a->depth, .c = scores, .c_row = a->score_row,
                     .a = by_rows(shifted(x, query_start(a, t)), a->heads * a->depth),
                     .b = by_columns(shifted(y, key_start(a, t)), a->key_heads * a->depth)};
}

/* x = scores y. */
static Gemm mixing(const Attention *a, Tile t, const float *scores, const float *y, float *x) {
    return (Gemm){.m = t.count, .n = a->depth, .k = key_count(t), .a = by_rows(scores, a->score_row),
                     .b = by_rows(shifted(y, key_start(a, t)), a->key_heads * a->depth),
                     .c = shifted(x, query_start(a, t)), .c_row = a->heads * a->depth};
}

/* sums += scores.T x, where sums is [keys, depth]. */
static Gemm gathering(const Attention *a, Tile t, const float *scores, const float *x, float *sums) {
    float *c = shifted(sums, t.keys.begin * a->depth);
    return (Gemm){.m = key_count(t), .n = a->depth, .k = t.count, .a = by_columns(scores, a->score_row),
                     .b = by_rows(shifted(x, query_start(a, t)), a->heads * a->depth),
                     .c = c, .residual = c, .c_row = a->depth};
}

static void multiply(Gemm p, float *scratch) { gemm(&p, scratch); }

static void cap_scores(const Attention *a, Tile t, float *scores, float *derivatives) {
    for (long at = 0; at < t.count * a->score_row; at += a->score_row)
        EACH_VECTOR(i, left, key_count(t)) {
            const vec capped = vsoftcap(load_part(scores + at + i, left), a->softcap);
            store_part(scores + at + i, capped, left);
            if (derivatives) store_part(derivatives + at + i, vsoftcap_derivative(capped, a->softcap), left);
        }
}

/* Leaves the tile's weights in `weights`, and the soft cap's derivatives in `derivatives`, which may be NULL.
 * If it sees no key, it zeroes the tile's part of `out` and returns false. */
static bool weigh(const Attention *a, Tile t, float *weights, float *derivatives, float *scratch, float *out) {
    if (!t.keys.end) {
        for (long r = 0; r < t.count; r++)
            memset(out + query_start(a, t) + r * a->heads * a->depth, 0, a->depth * sizeof(float));
        return false;
    }
    Gemm p = scoring(a, t, a->q, a->k, weights);
    p.scaled = true, p.scale = a->score_scale, p.residual_scale = 1;
    gemm(&p, scratch);
    if (a->softcap) cap_scores(a, t, weights, derivatives);
    for (long r = 0; r < t.count; r++) {
        const Range seen = seen_by(a, t.first + r);
        const long skipped = seen.end ? seen.begin - t.keys.begin : 0, count = seen.end - seen.begin;
        float *row = weights + r * a->score_row;
        memset(row, 0, skipped * sizeof(float));
        if (count) softmax_row(count, row + skipped, row + skipped);
        memset(row + skipped + count, 0, (key_count(t) - skipped - count) * sizeof(float));
    }
    return true;
}

static void attend(const void *arguments, long task, int worker) {
    const Attention *a = arguments;
    const long tiles = ceil_div(a->rows, TILE);
    float *scratch = a->scratch + worker * a->worker_scratch, *weights = scratch + a->gemm_scratch;
    const Tile t = tile_at(a, task / tiles, task % tiles * TILE);
    if (weigh(a, t, weights, NULL, scratch, a->y)) multiply(mixing(a, t, weights, a->v, a->y), scratch);
}

static void attend_backward(const void *arguments, long head, int worker) {
    const Attention *a = arguments;
    float *scratch = a->scratch + worker * a->worker_scratch, *weights = scratch + a->gemm_scratch;
    float *dscores = weights + min(TILE, a->rows) * a->score_row;
    float *derivatives = a->softcap ? dscores + min(TILE, a->rows) * a->score_row : NULL;
    float *dk = a->partials + 2 * head * a->keys * a->depth, *dv = dk + a->keys * a->depth;
    memset(dk, 0, 2 * a->keys * a->depth * sizeof(float));
    for (long first = 0; first < a->rows; first += TILE) {
        const Tile t = tile_at(a, head, first);
        if (!weigh(a, t, weights, derivatives, scratch, a->dq)) continue;
        multiply(scoring(a, t, a->dy, a->v, dscores), scratch);
        for (long r = 0; r < t.count; r++) {
            const float *w = weights + r * a->score_row, scale = a->score_scale;
            float *d = dscores + r * a->score_row;
            vec sums = {0};
            EACH_VECTOR(i, left, key_count(t)) sums += load_part(w + i, left) * load_part(d + i, left);
            const float mean = sum_lanes(sums);
            EACH_VECTOR(i, left, key_count(t))
                store_part(d + i, (load_part(d + i, left) - mean) * scale * load_part(w + i, left), left);
            if (!derivatives) continue;
            EACH_VECTOR(i, left, key_count(t))
                store_part(d + i, load_part(d + i, left) * load_part(derivatives + r * a->score_row + i, left), left);
        }
        multiply(gathering(a, t, weights, a->dy, dv), scratch);
        multiply(gathering(a, t, dscores, a->q, dk), scratch);
        multiply(mixing(a, t, dscores, a->k, a->dq), scratch);
    }
}

static void join_heads(const void *arguments, long task, int worker) {
    const Attention *a = arguments;
    const long shared = task / 2, group = a->heads / a->key_heads, plane = a->keys * a->depth;
    const float *first = a->partials + (2 * shared * group + task % 2) * plane;
    for (long key = 0; key < a->keys; key++)
        EACH_VECTOR(i, left, a->depth) {
            vec sum = {0};
            for (long h = 0; h < group; h++) sum += load_part(first + 2 * h * plane + key * a->depth + i, left);
            store_part((task % 2 ? a->dv : a->dk) + (key * a->key_heads + shared) * a->depth + i, sum, left);
        }
}

INLINE long query_values(const Attention *a) { return a->rows * a->heads * a->depth; }
INLINE long key_values(const Attention *a) { return a->keys * a->key_heads * a->depth; }

static void bind_attention(Attention *a, Binder *binder, long score_tiles) {
    POSITIVE(rows); POSITIVE(keys); POSITIVE(heads); POSITIVE(key_heads); POSITIVE(depth); POSITIVE(steps);
    INT(window); INT(both_ways); REAL(score_scale); REAL(softcap);
    IN(q, query_values(a)); IN(k, key_values(a)); IN(v, key_values(a));
    if (a->both_ways) IN(positions, 2 * a->rows);
    else OPTIONAL_IN(positions, a->rows);
    REQUIRE(a->heads % a->key_heads == 0 && a->keys == a->rows);
    a->score_row = round_up(a->keys, LINE) | LINE; /* an odd number of lines spreads the rows over the cache sets */
    const Tile largest = {0, 0, min(TILE, a->rows), {0, a->keys}};
    const Gemm products[] = {scoring(a, largest, NULL, NULL, NULL), mixing(a, largest, NULL, NULL, NULL),
                                gathering(a, largest, NULL, NULL, NULL)};
    for (int i = 0; i <= score_tiles; i++)
        a->gemm_scratch = max(a->gemm_scratch, round_up(gemm_scratch(products + i), LINE));
    if (a->softcap && score_tiles > 1) score_tiles++; /* the gradient keeps the derivatives of the soft cap */
    a->worker_scratch = a->gemm_scratch + score_tiles * largest.count * a->score_row;
    SCRATCH(scratch, THREADS * a->worker_scratch);
}

BIND(causal_attention, Attention) {
    bind_attention(a, binder, 1);
    OUT(y, query_values(a));
}
RUN(causal_attention, Attention) { parallel(a->heads * ceil_div(a->rows, TILE), attend, a); }

BIND(causal_attention_gradient, Attention) {
    bind_attention(a, binder, 2);
    IN(dy, query_values(a)); OUT(dq, query_values(a)); OUT(dk, key_values(a)); OUT(dv, key_values(a));
    SCRATCH(partials, 2 * a->heads * a->keys * a->depth);
}
RUN(causal_attention_gradient, Attention) {
    parallel(a->heads, attend_backward, a);
    parallel(2 * a->key_heads, join_heads, a);
}
