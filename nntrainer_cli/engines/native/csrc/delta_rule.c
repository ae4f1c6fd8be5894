/* The gated delta rule, as in ops/delta_rule.py.
 *
 * The columns of a state S evolve independently, so a scan takes a strip of them through a whole sequence, and the strip
 * stays in the first-level cache. A token is one sweep, which updates the strip and reads it for the next token. A
 * token's sums therefore have the same order wherever it lies in the stream, and however a prompt is cut into chunks.
 *
 * The gradient keeps no state for each token. With the updates u = beta (v - k S) and G, the gradient of the decayed
 * state, it has four scans:
 *
 *     1. forward over S, for the errors v - k S;
 *     2. backward over G = decay G + outer(q, dy) - outer(k, dv), for dv and dbeta;
 *     3. forward over the transposed S, for dq and the part of dk that reads S;
 *     4. backward over the transposed G, for the part of dk that writes S.
 *
 * dlog_decay is the inner product of G and the decayed S. From a token to the one before it, that changes by
 * q . dq + k . (dk_read - dk_write), where the terms of a token with itself cancel and are left out. It is computed
 * directly at every ANCHOR_INTERVAL-th token, so that rounding errors do not accumulate.
 */
#include "token_stream.h"

enum { STRIP_VECTORS = LANES == 4 && REGISTERS == 32 ? 4 : 2, STRIP_COLUMNS = STRIP_VECTORS * LANES };
enum { ANCHOR_INTERVAL = 64 };
static const float LENGTH_EPSILON = 1e-6f;

#define EACH_STRIP_VECTOR(i) UNROLL for (int i = 0; i < STRIP_VECTORS; i++)

typedef struct { vec vectors[STRIP_VECTORS]; } Strip;

/* The strip of a row of `width` values that starts at `column`. Columns past the end are zero. */
LONG_INLINE Strip load_strip(const float *row, long column, long width) {
    Strip x;
    EACH_STRIP_VECTOR(i) x.vectors[i] = load_part(row + min(column + i * LANES, width), width - column - i * LANES);
    return x;
}

LONG_INLINE void store_strip(float *row, long column, long width, Strip x) {
    EACH_STRIP_VECTOR(i) store_part(row + min(column + i * LANES, width), x.vectors[i], width - column - i * LANES);
}

LONG_INLINE Strip scale_strip(float factor, Strip x) {
    EACH_STRIP_VECTOR(i) x.vectors[i] *= factor;
    return x;
}

/* sum + factor * x */
LONG_INLINE Strip add_scaled(Strip sum, float factor, Strip x) {
    EACH_STRIP_VECTOR(i) sum.vectors[i] = plus_product(sum.vectors[i], splat(factor), x.vectors[i]);
    return sum;
}

LONG_INLINE float dot_strips(Strip x, Strip y) {
    vec sums = {0};
    EACH_STRIP_VECTOR(i) sums += x.vectors[i] * y.vectors[i];
    return sum_lanes(sums);
}

static float dot_rows(long count, const float *x, const float *y) {
    vec sums = {0};
    EACH_VECTOR(i, left, count) sums += load_part(x + i, left) * load_part(y + i, left);
    return sum_lanes(sums);
}

/* outer(column, row) */
typedef struct { const float *column; Strip row; } Outer;

/* state = decay * state + update. Then results[n] = probe_n @ state. */
LONG_INLINE void sweep_forward(Strip *state, long height, float decay, Outer update, const float *probe_0,
                               const float *probe_1, Strip results[2]) {
    Strip sums_0 = {0}, sums_1 = {0};
    for (long i = 0; i < height; i++) {
        const float weight_0 = probe_0[i], weight_1 = probe_1[i];
        const Strip row = add_scaled(scale_strip(decay, state[i]), update.column[i], update.row);
        sums_0 = add_scaled(sums_0, weight_0, row);
        sums_1 = add_scaled(sums_1, weight_1, row);
        EACH_STRIP_VECTOR(j) state[i].vectors[j] = row.vectors[j];
    }
    results[0] = sums_0, results[1] = sums_1;
}

/* state = decay * state + first + second. Returns probe @ state. */
LONG_INLINE Strip sweep_backward(Strip *state, long height, float decay, Outer first, Outer second, const float *probe) {
    Strip sums = {0};
    for (long i = 0; i < height; i++) {
        const Strip partial = add_scaled(scale_strip(decay, state[i]), first.column[i], first.row);
        const Strip row = add_scaled(partial, second.column[i], second.row);
        sums = add_scaled(sums, probe[i], row);
        EACH_STRIP_VECTOR(j) state[i].vectors[j] = row.vectors[j];
    }
    return sums;
}

typedef struct {
    TokenStream stream;
    long key_heads, value_heads, key_depth, value_depth;
    const float *qkv, *log_decay, *beta, *dy;
    float *y, *states, *dqkv, *dlog_decay, *dbeta;
    long worker_floats;
    float *scratch;
} DeltaRule;

INLINE long get_qkv_width(const DeltaRule *a) { return 2 * a->key_heads * a->key_depth + a->value_heads * a->value_depth; }
/* The offset in qkv of a head's query (part 0) or key (part 1), and that of a head's value. */
INLINE long get_key_offset(const DeltaRule *a, long row, long part, long key_head) {
    return row * get_qkv_width(a) + (part * a->key_heads + key_head) * a->key_depth;
}
INLINE long get_value_offset(const DeltaRule *a, long row, long head) { return get_key_offset(a, row, 2, 0) + head * a->value_depth; }
INLINE long get_output_offset(const DeltaRule *a, long row, long head) { return (row * a->value_heads + head) * a->value_depth; }

typedef struct {
    float decay, beta, qk;            /* qk is q . k */
    float dbeta, dlog_decay, udy;     /* udy is u . dy */
    float change;                     /* scan 3's share of the change of dlog_decay, for one strip */
} Scalars;

/* A worker's copy of one head's part of one sequence. The matrices have a row for each of `count` tokens. */
typedef struct {
    long count, key_depth, value_depth;
    Strip *state, *anchors;
    Scalars *scalars;
    float *q, *k, *v;      /* the forward scan replaces v by its results */
    float *dq, *dk, *dv, *dy;
} Head;

INLINE void *take_floats(const float *scratch, long *used, long count) {
    const uintptr_t address = (uintptr_t)scratch + *used * sizeof(float); /* while planning there is no memory */
    *used += round_up(count, LINE);
    return (void *)address;
}

/* Returns the floats that it takes. */
static long lay_out_head(const DeltaRule *a, bool has_gradient, const float *scratch, Head *h) {
    const long rows = a->stream.rows, keys = rows * a->key_depth, values = rows * a->value_depth;
    long used = 0;
    *h = (Head){.key_depth = a->key_depth, .value_depth = a->value_depth};
    h->state = take_floats(scratch, &used, max(a->key_depth, a->value_depth) * STRIP_COLUMNS);
    h->scalars = take_floats(scratch, &used, rows * (sizeof(Scalars) / sizeof(float)));
    h->q = take_floats(scratch, &used, keys);
    h->k = take_floats(scratch, &used, keys);
    h->v = take_floats(scratch, &used, values);
    if (!has_gradient) return used;
    h->anchors = take_floats(scratch, &used, ceil_div(rows, ANCHOR_INTERVAL) * a->value_depth * STRIP_COLUMNS);
    h->dq = take_floats(scratch, &used, keys);
    h->dk = take_floats(scratch, &used, keys);
    h->dv = take_floats(scratch, &used, values);
    h->dy = take_floats(scratch, &used, values);
    return used;
}

static float compute_inverse_length(long count, const float *x) { return 1 / sqrtf(dot_rows(count, x, x) + LENGTH_EPSILON); }
INLINE float get_target_length(const DeltaRule *a, long part) { return part ? 1 : 1 / sqrtf(a->key_depth); }

static void load_queries_and_keys(const DeltaRule *a, Head *h, Range rows, long key_head) {
    h->count = length(rows);
    for (long t = 0; t < h->count; t++)
        for (long part = 0; part < 2; part++) {
            const float *x = a->qkv + get_key_offset(a, rows.begin + t, part, key_head);
            const float factor = get_target_length(a, part) * compute_inverse_length(a->key_depth, x);
            float *scaled = (part ? h->k : h->q) + t * a->key_depth;
            EACH_VECTOR(i, left, a->key_depth) store_part(scaled + i, load_part(x + i, left) * factor, left);
        }
}

static void load_values(const DeltaRule *a, const Head *h, Range rows, long head) {
    for (long t = 0; t < h->count; t++) {
        const long row = rows.begin + t, gate = row * a->value_heads + head;
        memcpy(h->v + t * a->value_depth, a->qkv + get_value_offset(a, row, head), a->value_depth * sizeof(float));
        h->scalars[t] = (Scalars){.decay = expf(a->log_decay[gate]), .beta = a->beta[gate],
                                  .qk = dot_rows(a->key_depth, h->q + t * a->key_depth, h->k + t * a->key_depth)};
    }
}

/* Takes the strip in h->state through the sequence. It replaces that strip of v by the outputs, or by the errors. */
LONG_INLINE void scan_values(const Head *h, long column, bool gives_errors) {
    const long height = h->key_depth, width = h->value_depth;
    Strip reads[2];
    sweep_forward(h->state, height, 1, (Outer){.column = h->k}, h->k, h->q, reads);
    for (long t = 0; t < h->count; t++) {
        const Scalars s = h->scalars[t];
        const long next = min(t + 1, h->count - 1) * height;
        const Strip error = add_scaled(load_strip(h->v + t * width, column, width), -s.decay, reads[0]);
        const Strip update = scale_strip(s.beta, error);
        store_strip(h->v + t * width, column, width, gives_errors ? error : add_scaled(scale_strip(s.decay, reads[1]), s.qk, update));
        sweep_forward(h->state, height, s.decay, (Outer){h->k + t * height, update}, h->k + next, h->q + next, reads);
    }
}

static void run_sequence(const DeltaRule *a, Head *h, Range rows, long head) {
    const long height = a->key_depth, width = a->value_depth;
    float *stored = a->states ? a->states + (get_slot(&a->stream, rows.begin) * a->value_heads + head) * height * width : NULL;
    const bool continues = stored && get_position(&a->stream, rows.begin) > 0;
    load_queries_and_keys(a, h, rows, head / (a->value_heads / a->key_heads));
    load_values(a, h, rows, head);
    for (long column = 0; column < width; column += STRIP_COLUMNS) {
        for (long i = 0; i < height; i++) h->state[i] = continues ? load_strip(stored + i * width, column, width) : (Strip){0};
        scan_values(h, column, false);
        for (long i = 0; stored && i < height; i++) store_strip(stored + i * width, column, width, h->state[i]);
    }
    for (long t = 0; t < h->count; t++)
        memcpy(a->y + get_output_offset(a, rows.begin + t, head), h->v + t * width, width * sizeof(float));
}

static void run_head(const void *arguments, long head, int worker) {
    const DeltaRule *a = arguments;
    Head h;
    lay_out_head(a, false, a->scratch + worker * a->worker_floats, &h);
    for (long row = 0; row < a->stream.rows;) {
        if (get_position(&a->stream, row) < 0) {
            memset(a->y + get_output_offset(a, row++, head), 0, a->value_depth * sizeof(float));
            continue;
        }
        const Range rows = find_sequence(&a->stream, row);
        run_sequence(a, &h, rows, head);
        row = rows.end;
    }
}

INLINE float get_next_decay(const Head *h, long t) { return t + 1 < h->count ? h->scalars[t + 1].decay : 0; }

/* Scans 1 and 2 for one strip of the values. They leave the updates in v. */
static void backpropagate_values(const Head *h, long column) {
    const long height = h->key_depth, width = h->value_depth;
    memset(h->state, 0, height * sizeof(Strip));
    scan_values(h, column, true);
    memset(h->state, 0, height * sizeof(Strip));
    Strip read = {0};
    for (long t = h->count - 1; t >= 0; t--) {
        Scalars *s = h->scalars + t;
        const float decay = get_next_decay(h, t);
        const Strip dy = load_strip(h->dy + t * width, column, width), error = load_strip(h->v + t * width, column, width);
        const Strip dupdate = add_scaled(scale_strip(decay, read), s->qk, dy), update = scale_strip(s->beta, error);
        s->dbeta += dot_strips(dupdate, error);
        s->udy += dot_strips(update, dy);
        store_strip(h->v + t * width, column, width, update);
        store_strip(h->dv + t * width, column, width, scale_strip(s->beta, dupdate));
        const Outer output = {h->q + t * height, dy}, retrieval = {h->k + t * height, scale_strip(-s->beta, dupdate)};
        read = sweep_backward(h->state, height, decay, output, retrieval, h->k + max(t - 1, 0) * height);
    }
}

/* The strip of `row` += x + factor * y */
LONG_INLINE void accumulate_strip(float *row, long column, long width, Strip x, float factor, Strip y) {
    store_strip(row, column, width, add_scaled(load_strip(row, column, width), 1, add_scaled(x, factor, y)));
}

/* Scan 3 for one strip of the keys. */
static void backpropagate_reads(const Head *h, long column) {
    const long height = h->value_depth, width = h->key_depth;
    memset(h->state, 0, height * sizeof(Strip));
    Strip reads[2] = {0};
    for (long t = 0; t < h->count; t++) {
        Scalars *s = h->scalars + t;
        const long next = min(t + 1, h->count - 1) * height;
        const Strip q = load_strip(h->q + t * width, column, width), k = load_strip(h->k + t * width, column, width);
        const Strip dq = scale_strip(s->decay, reads[0]), dk = scale_strip(-s->decay, reads[1]);
        s->change = dot_strips(q, dq) + dot_strips(k, dk);
        accumulate_strip(h->dq + t * width, column, width, dq, s->udy, k);
        accumulate_strip(h->dk + t * width, column, width, dk, s->udy, q);
        if (t % ANCHOR_INTERVAL == 0) memcpy(h->anchors + t / ANCHOR_INTERVAL * height, h->state, height * sizeof(Strip));
        sweep_forward(h->state, height, s->decay, (Outer){h->v + t * height, k}, h->dy + next, h->dv + next, reads);
    }
}

/* Scan 4 for the same strip. */
static void backpropagate_writes(const Head *h, long column) {
    const long height = h->value_depth, width = h->key_depth;
    memset(h->state, 0, height * sizeof(Strip));
    Strip read = {0};
    float dlog_decay = 0;
    for (long t = h->count - 1; t >= 0; t--) {
        Scalars *s = h->scalars + t;
        const float decay = get_next_decay(h, t);
        const Strip q = load_strip(h->q + t * width, column, width), k = load_strip(h->k + t * width, column, width);
        accumulate_strip(h->dk + t * width, column, width, (Strip){0}, decay, read);
        dlog_decay += s->change - decay * dot_strips(k, read);
        const Outer output = {h->dy + t * height, q}, retrieval = {h->dv + t * height, scale_strip(-1, k)};
        read = sweep_backward(h->state, height, decay, output, retrieval, h->v + max(t - 1, 0) * height);
        if (t % ANCHOR_INTERVAL == 0) {
            const Strip *anchor = h->anchors + t / ANCHOR_INTERVAL * height;
            dlog_decay = s->decay * dot_rows(height * STRIP_COLUMNS, (const float *)h->state, (const float *)anchor);
        }
        s->dlog_decay += dlog_decay;
    }
}

/* Adds to h->dq and h->dk, and writes the other gradients. */
static void backpropagate_value_head(const DeltaRule *a, const Head *h, Range rows, long head) {
    const size_t bytes = a->value_depth * sizeof(float);
    load_values(a, h, rows, head);
    for (long t = 0; t < h->count; t++) memcpy(h->dy + t * a->value_depth, a->dy + get_output_offset(a, rows.begin + t, head), bytes);
    for (long column = 0; column < a->value_depth; column += STRIP_COLUMNS) backpropagate_values(h, column);
    for (long column = 0; column < a->key_depth; column += STRIP_COLUMNS) {
        backpropagate_reads(h, column);
        backpropagate_writes(h, column);
    }
    for (long t = 0; t < h->count; t++) {
        const long row = rows.begin + t;
        memcpy(a->dqkv + get_value_offset(a, row, head), h->dv + t * a->value_depth, bytes);
        a->dlog_decay[row * a->value_heads + head] = h->scalars[t].dlog_decay;
        a->dbeta[row * a->value_heads + head] = h->scalars[t].dbeta;
    }
}

/* From the gradients of the scaled queries and keys to those of the inputs. */
static void backpropagate_lengths(const DeltaRule *a, const Head *h, Range rows, long key_head) {
    for (long t = 0; t < h->count; t++)
        for (long part = 0; part < 2; part++) {
            const long offset = get_key_offset(a, rows.begin + t, part, key_head);
            const float *x = a->qkv + offset, *dscaled = (part ? h->dk : h->dq) + t * a->key_depth;
            const float inverse = compute_inverse_length(a->key_depth, x), factor = get_target_length(a, part) * inverse;
            const float projection = inverse * inverse * dot_rows(a->key_depth, dscaled, x);
            EACH_VECTOR(i, left, a->key_depth)
                store_part(a->dqkv + offset + i, (load_part(dscaled + i, left) - projection * load_part(x + i, left)) * factor, left);
        }
}

static void clear_gradients(const DeltaRule *a, long row, long key_head, Range heads) {
    for (long part = 0; part < 2; part++) memset(a->dqkv + get_key_offset(a, row, part, key_head), 0, a->key_depth * sizeof(float));
    memset(a->dqkv + get_value_offset(a, row, heads.begin), 0, length(heads) * a->value_depth * sizeof(float));
    memset(a->dlog_decay + row * a->value_heads + heads.begin, 0, length(heads) * sizeof(float));
    memset(a->dbeta + row * a->value_heads + heads.begin, 0, length(heads) * sizeof(float));
}

static void backpropagate_key_head(const void *arguments, long key_head, int worker) {
    const DeltaRule *a = arguments;
    const Range heads = share(a->value_heads, 1, key_head, a->key_heads);
    Head h;
    lay_out_head(a, true, a->scratch + worker * a->worker_floats, &h);
    for (long row = 0; row < a->stream.rows;) {
        if (get_position(&a->stream, row) < 0) {
            clear_gradients(a, row++, key_head, heads);
            continue;
        }
        const Range rows = find_sequence(&a->stream, row);
        load_queries_and_keys(a, &h, rows, key_head);
        memset(h.dq, 0, h.count * a->key_depth * sizeof(float));
        memset(h.dk, 0, h.count * a->key_depth * sizeof(float));
        for (long head = heads.begin; head < heads.end; head++) backpropagate_value_head(a, &h, rows, head);
        backpropagate_lengths(a, &h, rows, key_head);
        row = rows.end;
    }
}

static void bind_delta_rule(DeltaRule *a, Binder *binder, bool has_gradient) {
    POSITIVE(key_heads); POSITIVE(value_heads); POSITIVE(key_depth); POSITIVE(value_depth);
    bind_stream(&a->stream, binder);
    IN(qkv, a->stream.rows * get_qkv_width(a));
    IN(log_decay, a->stream.rows * a->value_heads); IN(beta, a->stream.rows * a->value_heads);
    REQUIRE(a->value_heads % a->key_heads == 0);
    Head h;
    a->worker_floats = lay_out_head(a, has_gradient, NULL, &h);
    SCRATCH(scratch, THREADS * a->worker_floats);
}

BIND(delta_rule, DeltaRule) {
    bind_delta_rule(a, binder, false);
    OUT(y, get_output_offset(a, a->stream.rows, 0));
    if (a->stream.slot_count) OUT(states, a->stream.slot_count * a->value_heads * a->key_depth * a->value_depth);
}
RUN(delta_rule, DeltaRule) { parallel(a->value_heads, run_head, a); }

BIND(delta_rule_gradient, DeltaRule) {
    bind_delta_rule(a, binder, true);
    IN(dy, get_output_offset(a, a->stream.rows, 0)); OUT(dqkv, a->stream.rows * get_qkv_width(a));
    OUT(dlog_decay, a->stream.rows * a->value_heads); OUT(dbeta, a->stream.rows * a->value_heads);
}
RUN(delta_rule_gradient, DeltaRule) { parallel(a->key_heads, backpropagate_key_head, a); }
