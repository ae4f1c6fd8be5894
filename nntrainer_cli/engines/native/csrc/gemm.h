/* The matmul, for any kernel to call. */
#pragma once

#include "activation.h"

/* The block of c that lives in registers. */
enum { TILE_ROWS = 6, TILE_VECTORS = PANEL / LANES };

/* Element (i, j) is data[i * row + j * column]. One of the two strides is 1. */
typedef struct { const float *data; long row, column; } Matrix;

INLINE Matrix by_rows(const float *data, long stride) { return (Matrix){data, stride, 1}; }
INLINE Matrix by_columns(const float *data, long stride) { return (Matrix){data, 1, stride}; }
INLINE Matrix from(Matrix x, long i, long j) { return (Matrix){x.data + i * x.row + j * x.column, x.row, x.column}; }

/* A matrix that is not stored as floats. `expand` gives `count` of its values, from number `start` on. */
typedef struct Encoded {
    void (*expand)(const struct Encoded *, long start, long count, float *values);
    const uint8_t *bytes;
    long bytes_per_256; /* values */
    /* If given: as pack_b, for the block from value `start` on with the strides of `b`. False if it has no fast way. */
    bool (*pack)(const struct Encoded *, long start, Matrix b, long k, long n, float *packed);
} Encoded;

/* c[m, n] = activation(a[m, k] b[k, n] * factors[n] + bias[n] + residual[m, n]), times (gate[m, n] > 0).
 * Set the fields by name: those left out are not applied. k is at least 1. */
typedef struct Gemm {
    long m, n, k;
    Matrix a, b;
    const float *packed_b; /* from pack_b, instead of b */
    long packed_rows;      /* of packed_b, if they are more than k. Only PORTABLE allows several panels with it. */
    bool last_panel_first; /* of packed_b. Changing it from one use to the next begins with what is in the cache. */
    const Encoded *encoded; /* instead of b.data: b then begins with its value number `b_start` */
    long b_start;
    long panel_rows;       /* if not 0, b is stored in panels of so many rows, and `b` describes the first */
    bool was_by_columns;   /* b in panels stands for a matrix that lies so, and its sums keep the order of that one */
    long block_depth;      /* the terms that are summed before c gets them; 0 leaves the choice to `gemm` */
    float *c;
    long c_row;            /* the stride of c, residual and gate */
    const float *scales, *bias;
    const float *residual; /* c itself to accumulate */
    Activation activation;
    const float *gate;     /* must not be c */
    bool scaled;           /* then a b is multiplied by `scale`, and the residual by `residual_scale` */
    float scale;
    double residual_scale;
    const struct Gemm *next; /* which this thread is likely to take next; its b is fetched meanwhile */
} Gemm;

INLINE bool in_panels(const Gemm *p) { return p->panel_rows; }

/* b from row i and column j on. In panels, j begins one, and the result holds for that one. */
INLINE Matrix b_from(const Gemm *p, long i, long j) {
    return in_panels(p) ? by_rows(p->b.data + j * p->panel_rows + i * PANEL, PANEL) : from(p->b, i, j);
}

/* The residual's factor less 1. Added on its own, a decay far below the precision of float32 still counts. */
INLINE float residual_change(const Gemm *p) { return p->scaled ? p->residual_scale - 1 : 0; }

/* Writes `count` lanes of a b to element `at` of c, with all that comes before the activation. */
INLINE void store_sums(const Gemm *p, vec sums, long at, long column, long count) {
    if (p->scaled) sums *= p->scale;
    if (p->scales) sums *= load_part(p->scales + column, count);
    if (p->residual && residual_change(p)) sums += residual_change(p) * load_part(p->residual + at, count);
    if (p->residual) sums += load_part(p->residual + at, count);
    if (p->bias) sums += load_part(p->bias + column, count);
    store_part(p->c + at, sums, count);
}

/* Applies the activation and the gate to some rows and columns of c. */
static inline void finish_rows(const Gemm *p, long row, long rows, Range n) {
    for (long at = row * p->c_row + n.begin; rows > 0; rows--, at += p->c_row) {
        activate(p->activation, n.end - n.begin, p->c + at, p->c + at);
        if (p->gate) activate_gradient(ACTIVATION_RELU, n.end - n.begin, p->c + at, p->gate + at, p->c + at);
    }
}

enum { FEW_ROWS = 128 }; /* of a: up to here, fetching b takes much of the time */

/* Whether b is read where it lies, because it is used too few times to repay packing. With wide vectors that holds
 * for more rows of a, if the rows of b are aligned and too short to compete for the same cache sets. */
INLINE bool streams_b(const Gemm *p) {
    if (in_panels(p)) return true;
    if (p->packed_b || p->encoded || p->b.column != 1) return false;
    if (p->a.column != 1) return p->m <= 2 * TILE_ROWS;
    return p->m <= 4 * TILE_ROWS || (LANES >= 8 && p->m <= FEW_ROWS && p->b.row <= 512 && p->b.row % LINE == 0);
}

/* Whether c is a row or two, or a column or two, and both factors run along k. Then the vectors do so too. */
INLINE bool takes_dots(const Gemm *p) {
    return !p->packed_b && !p->encoded && min(p->m, p->n) <= 2 && p->a.column == 1 &&
           (p->b.row == 1 || p->was_by_columns) && p->k >= 2 * LANES;
}

/* The plain matmul of three whole tensors. */
INLINE Gemm whole_gemm(long m, long n, long k, const float *a, bool transpose_a, const float *b,
                             bool transpose_b, float *c) {
    return (Gemm){
        .m = m, .n = n, .k = k, .c = c, .c_row = n,
        .a = transpose_a ? by_columns(a, m) : by_rows(a, k), .b = transpose_b ? by_columns(b, k) : by_rows(b, n),
    };
}

/* On the calling thread. `scratch` is aligned and has gemm_scratch floats, which depends only on the sizes,
 * the strides and whether b is packed, and is enough for any smaller matmul of the same kind. */
long gemm_scratch(const Gemm *p);
void gemm(const Gemm *p, float *scratch);
/* The `block_depth` that it takes. */
long block_depth_of(const Gemm *p);

/* For a b that many matmuls share: panels of PANEL columns, the last one filled up with zeros to a whole vector.
 * Columns from j on, where PANEL divides j, start at packed + j * k, and may be packed or used on their own.
 * With PORTABLE, each column is a panel. */
INLINE long packed_b_size(long k, long n) { return k * round_up(n, LANES); }
void pack_b(long k, long n, Matrix b, float *packed);

/* How a matmul is cut into tasks. It is made from the sizes and strides, when binding. */
typedef struct {
    long row_parts, column_parts, depth_parts, block_depth;
    bool whole_depth; /* one task takes all the depth_parts of its rows and columns, and adds them up itself */
    long slots, worker_scratch, scratch;
} GemmPlan;
INLINE long planned_tasks(const GemmPlan *plan) {
    return plan->row_parts * plan->column_parts * (plan->whole_depth ? 1 : plan->depth_parts);
}

/* On all threads, with plan->scratch floats. Not from inside a task. */
GemmPlan plan_gemm(const Gemm *p, int threads);
/* For a whole b that is in fact stored in panels: says so in `p`, and adapts the plan. Every sum keeps its order. */
void plan_for_panels(Gemm *p, GemmPlan *plan, int threads);
void parallel_gemm(const Gemm *p, const GemmPlan *plan, float *scratch);
