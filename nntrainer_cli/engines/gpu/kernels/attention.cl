/* Attention in tiles, as in ops/attention.py and ops/causal_attention.py: all the scores never exist at once.
 *
 * A group owns TILE steps of one head (queries, or keys for their gradients) and TILE columns of the result. It goes
 * through the other steps a tile at a time: it takes their scores, turns those into weights, and mixes rows with
 * them. Its threads form a square, and each has 4 x 4 elements of a tile. */
#include "dropout.h"

#define TILE (4 * SIDE)
#define SLAB SIDE
#define STRIDE (TILE + 4)
#define DOWN (4 * (THREAD / SIDE))
#define ACROSS (4 * (THREAD % SIDE))

/* One head of a sequence. */
typedef struct {
    __global float *values;
    int steps, depth, stride;
} Head;

INLINE Head head_of(__global float *values, int number, int heads, int steps, int depth) {
    return LITERAL(Head){values + (number / heads * steps * heads + number % heads) * depth, steps, depth, heads * depth};
}

/* Several heads of queries may read the same keys and values. */
#define SHARED_HEAD(values, depth) head_of(values, number / (heads / key_heads), key_heads, keys, depth)

INLINE float4 get_vec4(Head head, int step, int column) {
    if (step >= head.steps || column >= head.depth) return 0;
    return load_vec4(head.values + step * head.stride + column, head.depth - column, WHOLE);
}

INLINE void add_outer_products(float4 *sums, const __local float *left, const __local float *right) {
    UNROLL for (int level = 0; level < SLAB; level++) {
        float4 a = LOCAL_VEC4(left + level * STRIDE + DOWN), b = LOCAL_VEC4(right + level * STRIDE + ACROSS);
        sums[0] += a.x * b, sums[1] += a.y * b, sums[2] += a.z * b, sums[3] += a.w * b;
    }
}

INLINE void put_down(__local float *at, float4 vec4) {
    at[0] = vec4.x, at[STRIDE] = vec4.y, at[2 * STRIDE] = vec4.z, at[3 * STRIDE] = vec4.w;
}

/* The dot products of a tile of the rows of a with a tile of those of b. */
INLINE void dots(float4 *sums, Head a, int first_a, Head b, int first_b, __local float *slabs) {
    int line = THREAD / (SLAB / 4), level = THREAD % (SLAB / 4) * 4;
    UNROLL for (int i = 0; i < 4; i++) sums[i] = 0;
    float4 next_a = get_vec4(a, first_a + line, level), next_b = get_vec4(b, first_b + line, level);
    int column = 0;
    do {
        LOCAL_BARRIER();
        put_down(slabs + level * STRIDE + line, next_a);
        put_down(slabs + (SLAB + level) * STRIDE + line, next_b);
        LOCAL_BARRIER();
        next_a = get_vec4(a, first_a + line, column + SLAB + level), next_b = get_vec4(b, first_b + line, column + SLAB + level);
        add_outer_products(sums, slabs, slabs + SLAB * STRIDE);
    } while ((column += SLAB) < a.depth);
}

/* sums += weights @ a tile of the head. */
INLINE void mix_rows(float4 *sums, const float4 *weights, Head head, int first_step, int first_column, __local float *square,
                __local float *slabs) {
    int level = THREAD / SIDE;
    float4 next = get_vec4(head, first_step + level, first_column + ACROSS);
    LOCAL_BARRIER();
    UNROLL for (int i = 0; i < 4; i++) put_down(square + ACROSS * STRIDE + DOWN + i, weights[i]);
    int step = 0;
    do {
        LOCAL_BARRIER();
        LOCAL_VEC4(slabs + level * STRIDE + ACROSS) = next;
        LOCAL_BARRIER();
        next = get_vec4(head, first_step + step + SLAB + level, first_column + ACROSS);
        add_outer_products(sums, square + step * STRIDE, slabs);
    } while ((step += SLAB) < min(TILE, head.steps - first_step));
}

/* For each of a thread's four rows, the largest or the sum of the values that the row's threads have. */
INLINE float4 along_rows(float4 values, bool largest, __local float *slabs) {
    LOCAL_BARRIER();
    LOCAL_VEC4(slabs + THREAD % SIDE * STRIDE + DOWN) = values;
    LOCAL_BARRIER();
    values = LOCAL_VEC4(slabs + DOWN);
    UNROLL for (int other = 1; other < SIDE; other++) {
        float4 more = LOCAL_VEC4(slabs + other * STRIDE + DOWN);
        values = largest ? fmax(values, more) : values + more;
    }
    return values;
}

INLINE float element(float4 vec4, int i) { return i == 0 ? vec4.x : i == 1 ? vec4.y : i == 2 ? vec4.z : vec4.w; }

/* How one head's dot products become scores. A stream of tokens is one sample, with `positions` or `sample_steps`.
 * With `slots`, each slot of the KV cache is a sample: all have the same queries, and each takes only its own. */
typedef struct {
    const __global float *mask;
    const __global int *positions, *slots;
    int slot, mask_row, queries, keys, sample_steps, window;
    uint first_position;
    float scale, softcap;
    bool causal, both_ways;
    Dropout dropout;
} Scoring;

#define GIVEN_SCORING(number)                                                                                          \
    LITERAL(Scoring){mask ? mask + ((number) / heads * mask_heads + (number) % heads % mask_heads) * mask_queries * keys : 0, \
              (__global int *)positions, (__global int *)slots, (number) / heads, mask_queries > 1 ? keys : 0,         \
              queries, keys, sample_steps, window,                                                                     \
              (uint)(number) * queries * keys, score_scale, CAPPED ? softcap : 0, causal, both_ways, GIVEN_DROPOUT}

/* Slot 0 also takes the fillers. */
INLINE bool is_in_other_slot(Scoring s, int query) { return s.slots && max(s.slots[query], 0) != s.slot; }

/* The keys that a query sees: from x up to, but without, y. */
INLINE int2 sight(Scoring s, int query) {
    if (query >= s.queries || !s.causal) return make_int2(0, query < s.queries ? s.keys : 0);
    if (is_in_other_slot(s, query)) return make_int2(0, 0);
    int position = s.positions ? s.positions[query] : query % s.sample_steps;
    int onward = 1 + (s.both_ways ? s.positions[s.queries + query] : 0);
    int end = min((s.slots ? position : query) + onward, s.keys);
    return make_int2(max(end - min(position + onward, s.window), 0), end);
}

/* The same for a tile of queries together. */
INLINE int2 sight_of_tile(Scoring s, int first_query) {
    int2 all = s.causal ? make_int2(s.keys, 0) : make_int2(0, s.keys);
    for (int query = first_query; s.causal && query < min(first_query + TILE, s.queries); query++) {
        int2 own = sight(s, query);
        if (own.x < own.y) all = make_int2(min(all.x, own.x), max(all.y, own.y));
    }
    return all;
}

/* Where the queries end that see a tile of keys. Without a cache, no query looks further back than the one before. */
INLINE int end_of_onlookers(Scoring s, int first_key) {
    int query = first_key;
    while (s.causal && query < s.queries && sight(s, query).x < first_key + TILE) query += TILE;
    return s.causal ? min(query, s.queries) : s.queries;
}

INLINE float score(Scoring s, float product, int query, int2 seen, int key) {
    if (key < seen.x || key >= seen.y) return -INFINITY;
    if (s.softcap > 0) return s.softcap * tanh(s.scale * product / s.softcap);
    return fma(s.scale, product, s.mask ? s.mask[query * s.mask_row + key] : 0);
}

/* The derivative of a score by its dot product. */
INLINE float score_derivative(Scoring s, float product) {
    float ratio = s.softcap > 0 ? tanh(s.scale * product / s.softcap) : 0;
    return s.scale * (1 - ratio * ratio);
}

INLINE float kept(Scoring s, int query, int key) { return dropout_factor(s.dropout, s.first_position + (uint)query * s.keys + key); }

/* With dy it gives the statistics that the gradients need, for each query: the largest score, one over the sum of the
 * weights, and the weighted mean of the weights' gradients. Without, it gives y. */
ROUTINE(attend) {
    LOCAL_ARRAY float slabs[2 * SLAB * STRIDE];
    LOCAL_ARRAY float square[STATISTICS ? 4 : TILE * STRIDE];
    int number = GROUP, first_column = STATISTICS ? 0 : take_digit(&number, divide_up(value_depth, TILE)) * TILE;
    int first_query = take_digit(&number, divide_up(queries, TILE)) * TILE;
    int query_head = slots ? number % heads : number;
    Head own_q = head_of(q, query_head, heads, queries, key_depth), own_k = SHARED_HEAD(k, key_depth);
    Head own_v = SHARED_HEAD(v, value_depth), own_y = head_of(y, query_head, heads, queries, value_depth);
    Scoring scoring = GIVEN_SCORING(number);
    float4 peaks = -INFINITY, totals = 0, means = 0, sums[4] = {0, 0, 0, 0}, weights[4], derivatives[4];
    int2 all = sight_of_tile(scoring, first_query);
    own_k.steps = own_v.steps = all.y; /* a cache has nothing yet behind them */
    int first_key = all.x;
    do {
        int query = first_query + DOWN, key = first_key + ACROSS;
        float tops[4], added[4], moved[4];
        dots(weights, own_q, first_query, own_k, first_key, slabs);
        if (STATISTICS) dots(derivatives, own_y, first_query, own_v, first_key, slabs);
        UNROLL for (int i = 0; i < 4; i++) {
            float4 w = weights[i];
            int2 seen = sight(scoring, query + i);
            weights[i] = w = make_float4(score(scoring, w.x, query + i, seen, key), score(scoring, w.y, query + i, seen, key + 1),
                                      score(scoring, w.z, query + i, seen, key + 2), score(scoring, w.w, query + i, seen, key + 3));
            tops[i] = fmax(fmax(w.x, w.y), fmax(w.z, w.w));
        }
        float4 before = peaks;
        peaks = fmax(peaks, along_rows(make_float4(tops[0], tops[1], tops[2], tops[3]), true, slabs));
        float4 bases = select(peaks, (float4)0, peaks == -INFINITY), shrink = exp(before - bases);
        UNROLL for (int i = 0; i < 4; i++) {
            float4 w = exp(weights[i] - element(bases, i));
            added[i] = w.x + w.y + w.z + w.w;
            weights[i] = w *= make_float4(kept(scoring, query + i, key), kept(scoring, query + i, key + 1),
                                       kept(scoring, query + i, key + 2), kept(scoring, query + i, key + 3));
            if (STATISTICS) w *= derivatives[i];
            moved[i] = w.x + w.y + w.z + w.w;
            sums[i] *= element(shrink, i);
        }
        totals = totals * shrink + make_float4(added[0], added[1], added[2], added[3]);
        means = means * shrink + make_float4(moved[0], moved[1], moved[2], moved[3]);
        if (!STATISTICS) mix_rows(sums, weights, own_v, first_key, first_column, square, slabs);
    } while ((first_key += TILE) < all.y);
    totals = along_rows(totals, false, slabs);
    float4 inverses = select(1 / totals, (float4)0, totals == 0);
    if (STATISTICS) means = along_rows(means, false, slabs) * inverses;
    peaks = select(peaks, (float4)0, peaks == -INFINITY);
    UNROLL for (int i = 0; i < 4; i++) {
        int query = first_query + DOWN + i, column = first_column + ACROSS;
        if (query >= queries) break;
        if (is_in_other_slot(scoring, query)) continue;
        if (STATISTICS && ACROSS == 0)
            ((__global float4 *)statistics)[number * queries + query] = make_float4(element(peaks, i), element(inverses, i), element(means, i), 0);
        if (!STATISTICS && column < value_depth)
            store_vec4(own_y.values + query * own_y.stride + column, value_depth - column, WHOLE, sums[i] * element(inverses, i));
    }
}

/* The gradient of q, of k if OF_KEYS, or of v if also OF_VALUES. Each head of queries gives its own. */
ROUTINE(gradient) {
    LOCAL_ARRAY float slabs[2 * SLAB * STRIDE];
    LOCAL_ARRAY float square[TILE * STRIDE];
    int steps = OF_KEYS ? keys : queries, depth = OF_VALUES ? value_depth : key_depth;
    int number = GROUP, first_column = take_digit(&number, divide_up(depth, TILE)) * TILE;
    int first = take_digit(&number, divide_up(steps, TILE)) * TILE;
    Head own_q = head_of(q, number, heads, queries, key_depth), own_k = SHARED_HEAD(k, key_depth);
    Head own_v = SHARED_HEAD(v, value_depth), own_dy = head_of(y, number, heads, queries, value_depth);
    Scoring scoring = GIVEN_SCORING(number);
    float4 sums[4] = {0, 0, 0, 0}, weights[4], derivatives[4] = {0, 0, 0, 0};
    int2 others = OF_KEYS ? make_int2(causal ? first : 0, end_of_onlookers(scoring, first)) : sight_of_tile(scoring, first);
    int other = OF_KEYS && both_ways ? min(first, sight(scoring, first).x) : others.x;
    do {
        dots(weights, OF_KEYS ? own_k : own_q, first, OF_KEYS ? own_q : own_k, other, slabs);
        if (!OF_VALUES) dots(derivatives, OF_KEYS ? own_v : own_dy, first, OF_KEYS ? own_dy : own_v, other, slabs);
        UNROLL for (int i = 0; i < 4; i++) {
            float row[4];
            UNROLL for (int j = 0; j < 4; j++) {
                int query = OF_KEYS ? other + ACROSS + j : first + DOWN + i, key = OF_KEYS ? first + DOWN + i : other + ACROSS + j;
                float4 known = ((__global float4 *)statistics)[number * queries + min(query, queries - 1)];
                float weight = exp(score(scoring, element(weights[i], j), query, sight(scoring, query), key) - known.x) * known.y;
                float factor = kept(scoring, query, key);
                row[j] = weight * (OF_VALUES ? factor : score_derivative(scoring, element(weights[i], j)) * (factor * element(derivatives[i], j) - known.z));
            }
            weights[i] = make_float4(row[0], row[1], row[2], row[3]);
        }
        mix_rows(sums, weights, OF_VALUES ? own_dy : OF_KEYS ? own_q : own_k, other, first_column, square, slabs);
    } while ((other += TILE) < others.y);
    Head own_result = head_of(result, number, heads, steps, depth);
    UNROLL for (int i = 0; i < 4; i++) {
        int step = first + DOWN + i, column = first_column + ACROSS;
        if (step < steps && column < depth) store_vec4(own_result.values + step * own_result.stride + column, depth - column, WHOLE, sums[i]);
    }
}
