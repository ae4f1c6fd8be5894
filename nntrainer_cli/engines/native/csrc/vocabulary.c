/* A token table in slices, as in ops/vocabulary.py. */
#include "bf16.h"
#include "dynamic_int8.h"

enum { CHUNK = 256 }; /* tokens whose logits exist at once */

typedef struct {
    Packed forward, backward; /* logits = x slice.T, and dx = dlogits slice */
    long m, first, worker_scratch;
    bool bf16, int8;
    float softcap;
    const float *x, *before, *derivatives_before, *dafter, *scores;
    const int32_t *labels;
    float *after, *derivatives, *dx, *dbefore, *dslice;
    float *gathered, *logits, *scratch;
    float *shares; /* of the softmax, for each row of the chunk: that of earlier slices, and that of an exponential of 1 */
    float *label_derivatives; /* of the soft cap at the label, for each row of the chunk */
    /* The chunk in hand: its rows of x, of which there are forward.m. */
    int32_t *tokens;
} Score;

/* Always for a whole chunk. Fewer tokens might be split otherwise, and need more scratch than the full batch has. */
static long plan(const Score *a, Packed *p, int threads) {
    const long rows = p->m;
    p->m = CHUNK;
    const long scratch = (a->bf16 ? plan_bf16_packed_gemm : a->int8 ? plan_dynamic_int8_gemm : plan_packed_gemm)(p, threads);
    p->m = rows;
    return scratch;
}

static void multiply(const Score *a, const Packed *p) { (a->bf16 ? bf16_packed_gemm : a->int8 ? dynamic_int8_gemm : packed_gemm)(p); }

/* Computes the logits of the next rows that have a label, from *row on. False if there are none. */
static bool next_chunk(Score *a, long *row) {
    const long width = a->forward.width;
    long count = 0;
    for (; *row < a->m && count < CHUNK; ++*row) {
        if (a->labels[*row] < 0) continue;
        memcpy(a->gathered + count * width, a->x + *row * width, width * sizeof(float));
        a->tokens[count++] = *row;
    }
    a->forward.m = a->backward.m = count;
    a->forward.x = a->backward.y = a->gathered;
    a->backward.x = a->forward.y = a->logits;
    a->forward.scratch = a->backward.scratch = a->scratch;
    if (count) multiply(a, &a->forward);
    return count;
}

static void cap_logits(const Score *a, float *logits) {
    EACH_VECTOR(i, left, a->forward.height) store_part(logits + i, vsoftcap(load_part(logits + i, left), a->softcap), left);
}

static float get_cap_derivative(const Score *a, float capped) {
    return a->softcap ? 1 - (capped / a->softcap) * (capped / a->softcap) : 1;
}

static void score_row(const void *arguments, long task, int worker) {
    const Score *a = arguments;
    const long n = a->forward.height, token = a->tokens[task], label = a->labels[token] - a->first;
    const float earlier = a->before ? a->before[2 * token] : -INFINITY;
    float *logits = a->logits + task * n;
    if (a->softcap) cap_logits(a, logits);
    const float peak = fmaxf(largest(n, logits), earlier);
    a->after[2 * token + 1] = (a->before ? a->before[2 * token + 1] : 0) + (label >= 0 && label < n ? logits[label] : 0);
    if (a->label_derivatives && label >= 0 && label < n) a->label_derivatives[task] = get_cap_derivative(a, logits[label]);
    vec sums = {0};
    EACH_VECTOR(i, left, n) {
        const vec z = load_part(logits + i, left), exponentials = keep(first_lanes(left), vexp(z - peak));
        if (a->derivatives) store_part(logits + i, a->softcap ? exponentials * vsoftcap_derivative(z, a->softcap) : exponentials, left);
        sums += exponentials;
    }
    const float total = sum_lanes(sums) + expf(earlier - peak);
    a->after[2 * token] = peak + logf(total);
    if (a->derivatives) a->shares[2 * task] = expf(earlier - peak) / total, a->shares[2 * task + 1] = 1 / total;
}

/* Once `gathered` holds the exponentials times the slice. */
static void add_to_derivatives(const void *arguments, long task, int worker) {
    const Score *a = arguments;
    const long width = a->forward.width, token = a->tokens[task], label = a->labels[token] - a->first;
    const float earlier = a->shares[2 * task], own = a->shares[2 * task + 1];
    float *mean = a->derivatives + 2 * token * width;
    EACH_VECTOR(i, left, width) {
        const vec added = load_part(a->gathered + task * width + i, left);
        store_part(mean + i, earlier * load_part(mean + i, left) + own * added, left);
    }
    if (label < 0 || label >= a->forward.height) return;
    expand_range(&a->forward, label * width, width, mean + width);
    if (a->bf16) copy_rounded(mean + width, mean + width, width); /* it must cancel against its share of the mean */
    if (!a->label_derivatives) return;
    EACH_VECTOR(i, left, width) store_part(mean + width + i, a->label_derivatives[task] * load_part(mean + width + i, left), left);
}

static void bind_score(Score *a, Binder *binder, long scratch) {
    const long chunk = a->forward.m;
    IN(x, a->m * a->forward.width); IN(labels, a->m); OPTIONAL_IN(before, 2 * a->m);
    SCRATCH(tokens, chunk); SCRATCH(gathered, chunk * a->forward.width); SCRATCH(logits, chunk * a->forward.height);
    SCRATCH(scratch, max(scratch, plan(a, &a->forward, THREADS)));
}

static bool bind_sizes(Score *a, Binder *binder) {
    bind_matrix(&a->forward, binder);
    POSITIVE(m); INT(first); INT(bf16); INT(int8); REAL(softcap);
    a->forward.m = min(a->m, CHUNK);
    a->backward = a->forward;
    a->forward.transposed = true;
    return !binder->error[0];
}

BIND(score, Score) {
    if (!bind_sizes(a, binder)) return;
    const long derivative_count = 2 * a->m * a->forward.width;
    OUT(after, 2 * a->m); OPTIONAL_IN(derivatives_before, derivative_count); OPTIONAL_OUT(derivatives, derivative_count);
    bind_score(a, binder, a->derivatives ? plan(a, &a->backward, THREADS) : 0);
    if (a->derivatives) SCRATCH(shares, 2 * a->forward.m);
    if (a->derivatives && a->softcap) SCRATCH(label_derivatives, a->forward.m);
}
RUN(score, Score) {
    Score chunk = *a;
    const size_t derivative_bytes = 2 * a->m * a->forward.width * sizeof(float);
    memset(a->after, 0, 2 * a->m * sizeof(float));
    if (a->derivatives && !a->derivatives_before) memset(a->derivatives, 0, derivative_bytes);
    else if (a->derivatives && a->derivatives != a->derivatives_before) memcpy(a->derivatives, a->derivatives_before, derivative_bytes);
    for (long row = 0; next_chunk(&chunk, &row);) {
        parallel(chunk.forward.m, score_row, &chunk);
        if (!a->derivatives) continue;
        multiply(a, &chunk.backward);
        parallel(chunk.forward.m, add_to_derivatives, &chunk);
    }
}

/* From logits to their gradient, in place. */
static void score_row_gradient(const void *arguments, long task, int worker) {
    const Score *a = arguments;
    const long n = a->forward.height, token = a->tokens[task], label = a->labels[token] - a->first;
    const float total = a->scores[2 * token], *d = a->dafter + 2 * token, factor = d[0];
    float *logits = a->logits + task * n;
    if (a->softcap) cap_logits(a, logits);
    const bool has_label = label >= 0 && label < n;
    const float label_gradient = has_label ? d[1] * get_cap_derivative(a, logits[label]) : 0;
    EACH_VECTOR(i, left, n) {
        const vec z = load_part(logits + i, left), gradient = vexp(z - total) * factor;
        store_part(logits + i, a->softcap ? gradient * vsoftcap_derivative(z, a->softcap) : gradient, left);
    }
    if (has_label) logits[label] += label_gradient;
    if (!a->dbefore) return;
    a->dbefore[2 * token] = factor * expf(a->before[2 * token] - total);
    a->dbefore[2 * token + 1] = d[1];
}

static Gemm slice_gemm(const Score *a, long rows) {
    const long width = a->forward.width;
    return (Gemm){.m = rows, .n = width, .k = a->forward.m, .c_row = width,
                     .a = by_columns(a->logits, a->forward.height), .b = by_rows(a->gathered, width)};
}

static void add_to_slice(const void *arguments, long task, int worker) {
    const Score *a = arguments;
    Gemm p = slice_gemm(a, min(CHUNK, a->forward.height - task * CHUNK));
    p.a = from(p.a, task * CHUNK, 0);
    p.residual = p.c = a->dslice + task * CHUNK * p.n;
    gemm(&p, a->scratch + worker * a->worker_scratch);
}

/* Gives dx and dbefore, or dslice. */
BIND(score_gradient, Score) {
    if (!bind_sizes(a, binder)) return;
    const Gemm largest = slice_gemm(a, CHUNK);
    a->worker_scratch = round_up(gemm_scratch(&largest), LINE);
    bind_score(a, binder, max(THREADS * a->worker_scratch, plan(a, &a->backward, THREADS)));
    IN(scores, 2 * a->m); IN(dafter, 2 * a->m);
    OPTIONAL_OUT(dx, a->m * a->forward.width); OPTIONAL_OUT(dbefore, 2 * a->m);
    OPTIONAL_OUT(dslice, a->forward.height * a->forward.width);
    REQUIRE(!a->dx != !a->dslice && (a->before || !a->dbefore));
}
RUN(score_gradient, Score) {
    Score chunk = *a;
    const long height = a->forward.height, width = a->forward.width;
    memset(a->dx ? a->dx : a->dslice, 0, (a->dx ? a->m : height) * width * sizeof(float));
    if (a->dbefore) memset(a->dbefore, 0, 2 * a->m * sizeof(float));
    for (long row = 0; next_chunk(&chunk, &row);) {
        parallel(chunk.forward.m, score_row_gradient, &chunk);
        if (a->dslice) {
            if (a->bf16) copy_rounded(a->logits, a->logits, chunk.forward.m * height);
            if (a->bf16) copy_rounded(a->gathered, a->gathered, chunk.forward.m * width);
            parallel(ceil_div(height, CHUNK), add_to_slice, &chunk);
            continue;
        }
        multiply(a, &chunk.backward);
        for (long i = 0; i < chunk.forward.m; i++)
            memcpy(a->dx + a->tokens[i] * width, a->gathered + i * width, width * sizeof(float));
    }
}

typedef struct { long m; const float *scores; const double *dtotal; double *total; float *dscores; } TokenLoss;

BIND(token_loss, TokenLoss) { POSITIVE(m); IN(scores, 2 * a->m); OUT(total, 1); }
RUN(token_loss, TokenLoss) {
    double total = 0;
    for (long i = 0; i < a->m; i++) total += (double)a->scores[2 * i] - a->scores[2 * i + 1];
    *a->total = total;
}

BIND(token_loss_gradient, TokenLoss) { POSITIVE(m); IN(dtotal, 1); OUT(dscores, 2 * a->m); }
RUN(token_loss_gradient, TokenLoss) {
    for (long i = 0; i < a->m; i++) a->dscores[2 * i] = *a->dtotal, a->dscores[2 * i + 1] = -*a->dtotal;
}
