/* The interface of gemm.h on a microcontroller, in place of gemm.c and gemm_parallel.c. The only activations are
 * relu and relu6, and neither goes with a gate. */
#include "gemm.h"

#ifdef PORTABLE
#include "scalar_gemm.h"

enum { BLOCK_DEPTH = 32, BLOCK_COLUMNS = 16 }; /* of an encoded b, which is expanded into the scratch */

/* By columns, so that any column begins a panel. */
void pack_b(long k, long n, Matrix b, float *packed) {
    for (long j = 0; j < n; j++)
        for (long i = 0; i < k; i++) *packed++ = *from(b, i, j).data;
}

long gemm_scratch(const Gemm *p) { return p->encoded ? BLOCK_DEPTH * BLOCK_COLUMNS : 0; }

/* Adds to some columns of c the terms of `rows`, for which `b` holds the operand. */
static void multiply_block(const Gemm *p, Matrix b, Range rows, Range columns) {
    const bool first = rows.begin == 0, last = rows.end == p->k;
    scalar_gemm(&(ScalarGemm){
        .m = p->m, .n = length(columns), .a = from(p->a, 0, rows.begin).data, .b = b.data,
        .a_row = p->a.row, .b_column = b.column, .loops = {{length(rows), p->a.column, b.row}, {1}, {1}},
        .c = p->c, .residual = first ? p->residual : p->c, .gate = last ? p->gate : NULL,
        .c_start = columns.begin, .c_row = p->c_row,
        .scales = p->scales ? p->scales + columns.begin : NULL, .bias = last && p->bias ? p->bias + columns.begin : NULL,
        .scale = p->scaled ? p->scale : 1, .residual_change = first ? residual_change(p) : 0,
        .relu = last && p->activation, .maximum = last && p->activation == ACTIVATION_RELU6 ? 6 : 0,
    });
}

static void multiply_encoded(const Gemm *p, float *scratch) {
    const bool is_by_rows = p->b.column == 1;
    for (long j = 0; j < p->n; j += BLOCK_COLUMNS) {
        for (long i = 0; i < p->k; i += BLOCK_DEPTH) {
            const Range rows = {i, min(p->k, i + BLOCK_DEPTH)}, columns = {j, min(p->n, j + BLOCK_COLUMNS)};
            const long run = length(is_by_rows ? columns : rows), start = p->b_start + i * p->b.row + j * p->b.column;
            for (long line = 0; line < length(is_by_rows ? rows : columns); line++)
                p->encoded->expand(p->encoded, start + line * max(p->b.row, p->b.column), run, scratch + line * run);
            multiply_block(p, is_by_rows ? by_rows(scratch, run) : by_columns(scratch, run), rows, columns);
        }
    }
}

void gemm(const Gemm *p, float *scratch) {
    if (p->encoded) multiply_encoded(p, scratch);
    else multiply_block(p, p->packed_b ? by_columns(p->packed_b, max(p->k, p->packed_rows)) : p->b,
                        (Range){0, p->k}, (Range){0, p->n});
}

GemmPlan plan_gemm(const Gemm *p, int threads) { return (GemmPlan){1, 1, 1, .slots = 1, .scratch = gemm_scratch(p)}; }
void parallel_gemm(const Gemm *p, const GemmPlan *plan, float *scratch) { gemm(p, scratch); }
#endif
