/* Matmuls in which each token selects its matrices, as in ops/experts.py. They go expert by expert: a chunk of its
 * assignments is gathered into scratch, so that the shared matmuls apply and the scratch does not depend on the routing. */
#include "bf16.h"
#include "dynamic_int8.h"
#include "permute.h"

/* The most assignments in a chunk: of the matmul, which decodes the expert's matrix once for each, and of the gradient. */
enum { CHUNK = IF_PORTABLE(8, 256), GRADIENT_CHUNK = IF_PORTABLE(8, 64) };

/* From so many tokens on, and on up to so many threads, each thread takes some columns through all experts. */
enum { MIN_COLUMN_SPLIT_TOKENS = 128, MAX_COLUMN_PARTS = IF_PORTABLE(1, 4) };

typedef struct { long tokens, top_k, first, count; const int32_t *indices; } Routing;

static void bind_routing(Routing *a, Binder *binder) {
    POSITIVE(tokens); POSITIVE(top_k); INT(first); POSITIVE(count);
    IN(indices, a->tokens * a->top_k);
}

/* Lists up to `capacity` assignments of expert `first + expert`, from position *next on, and advances that. */
static long find_assignments(const Routing *routing, long expert, long *next, long capacity, int32_t *assignments) {
    const long end = routing->tokens * routing->top_k, index = routing->first + expert;
    long count = 0, position = *next;
    for (; position < end && count < capacity; position++)
        if (routing->indices[position] == index) assignments[count++] = position;
    *next = position;
    return count;
}

INLINE long count_rows(const Routing *routing, bool per_token) { return routing->tokens * (per_token ? 1 : routing->top_k); }
INLINE long find_row(const Routing *routing, bool per_token, long assignment) {
    return per_token ? assignment / routing->top_k : assignment;
}

typedef struct {
    Routing routing;
    /* Both describe the first expert's matrix. One is planned for a chunk, and one for a single row. */
    Packed chunk, single;
    long input_width, output_width, capacity;
    bool transposed, bf16, int8, x_per_token, sums;
    const float *x, *before;
    float *y, *gathered, *products, *scratch;
    int32_t *assignments;
    long row_count; /* of the current chunk */
    long column_parts, part_floats; /* for multiply_columns, or 0 */
} ExpertMatMul;

static void initialize_part(const void *arguments, long task, int worker) {
    const ExpertMatMul *a = arguments;
    const long size = count_rows(&a->routing, a->sums) * a->output_width;
    const Range part = share(size, LINE, task, tasks_for(size));
    if (a->before) memcpy(a->y + part.begin, a->before + part.begin, length(part) * sizeof(float));
    else memset(a->y + part.begin, 0, length(part) * sizeof(float));
}

static void gather_rows(const ExpertMatMul *a, const int32_t *assignments, Range rows, float *gathered) {
    const long width = a->input_width;
    for (long i = rows.begin; i < rows.end; i++)
        copy_floats(gathered + i * width, a->x + find_row(&a->routing, a->x_per_token, assignments[i]) * width, width);
}

static void gather_part(const void *arguments, long task, int worker) {
    const ExpertMatMul *a = arguments;
    gather_rows(a, a->assignments, share(a->row_count, 1, task, tasks_for(a->row_count * a->input_width)), a->gathered);
}

static void add_product_rows(const ExpertMatMul *a, const int32_t *assignments, Range rows, Range columns, const float *products) {
    for (long i = rows.begin; i < rows.end; i++) {
        float *y = a->y + find_row(&a->routing, a->sums, assignments[i]) * a->output_width + columns.begin;
        const float *product = products + i * length(columns);
        EACH_VECTOR(j, left, length(columns)) store_part(y + j, load_part(y + j, left) + load_part(product + j, left), left);
    }
}

/* A token selects an expert only once, so the rows of y in a chunk are distinct. */
static void scatter_part(const void *arguments, long task, int worker) {
    const ExpertMatMul *a = arguments;
    const long width = a->output_width;
    add_product_rows(a, a->assignments, share(a->row_count, 1, task, tasks_for(a->row_count * width)), (Range){0, width}, a->products);
}

static void multiply_chunk(const ExpertMatMul *a, long expert) {
    Packed p = a->row_count == 1 ? a->single : a->chunk;
    const int64_t start = (int64_t)expert * p.height * p.width;
    if (p.storage == FP32) p.values += start;
    else p.encoded.bytes = p.packed += start * p.encoded.bytes_per_256 / 256;
    /* Dot products decode the matrix again for every 8 rows, so with more it is faster to decode blocks once. A batch
     * of generated tokens keeps them, for the same bits as a single token. */
    if (a->row_count > 8 && a->routing.tokens > 16 && p.storage != BF16 && p.storage != FP16) p.by_dots = false;
    p.m = a->row_count, p.x = a->gathered, p.y = a->products, p.scratch = a->scratch;
    (a->bf16 ? bf16_packed_gemm : a->int8 ? dynamic_int8_gemm : packed_gemm)(&p);
}

/* The product of `row_count` gathered rows and some columns of an expert's matrix. */
static Gemm describe_columns(const ExpertMatMul *a, long expert, Range columns, long row_count, const float *x, float *y) {
    const Packed *matrix = &a->chunk;
    const long start = expert * matrix->height * matrix->width + columns.begin * (a->transposed ? matrix->width : 1);
    const float *values = matrix->storage == FP32 ? matrix->values + start : NULL;
    return (Gemm){
        .m = row_count, .n = length(columns), .k = a->input_width, .a = by_rows(x, a->input_width),
        .b = a->transposed ? by_columns(values, matrix->width) : by_rows(values, matrix->width),
        .encoded = values ? NULL : &matrix->encoded, .b_start = values ? 0 : start, .c = y, .c_row = length(columns),
    };
}

/* A task gathers the rows for itself. That repeats a copy, but no core then reads what another has just written. */
static void multiply_columns(const void *arguments, long task, int worker) {
    const ExpertMatMul *a = arguments;
    const Range columns = share(a->output_width, PANEL, task, a->column_parts);
    float *gathered = a->scratch + task * a->part_floats, *products = gathered + round_up(a->capacity * a->input_width, LINE);
    float *scratch = products + round_up(a->capacity * length(columns), LINE);
    int32_t assignments[CHUNK];
    for (long expert = 0; expert < a->routing.count; expert++)
        for (long next = 0, row_count; (row_count = find_assignments(&a->routing, expert, &next, a->capacity, assignments));) {
            gather_rows(a, assignments, (Range){0, row_count}, gathered);
            Gemm p = describe_columns(a, expert, columns, row_count, gathered, products), later;
            if (expert + 1 < a->routing.count) later = describe_columns(a, expert + 1, columns, row_count, gathered, products), p.next = &later;
            gemm(&p, scratch);
            add_product_rows(a, assignments, (Range){0, row_count}, columns, products);
        }
}

/* Returns the floats of scratch, or 0 where each expert's matmul is divided among the threads instead. */
static long plan_columns(ExpertMatMul *a, int threads) {
    if (a->bf16 || a->int8 || a->routing.tokens < MIN_COLUMN_SPLIT_TOKENS) return 0;
    if (threads == 1 || threads > MAX_COLUMN_PARTS || a->output_width < threads * PANEL) return 0;
    const Range widest = {0, ceil_div(ceil_div(a->output_width, PANEL), threads) * PANEL};
    const Gemm largest = describe_columns(a, 0, widest, a->capacity, NULL, NULL);
    a->column_parts = threads;
    a->part_floats = round_up(a->capacity * a->input_width, LINE) + round_up(a->capacity * widest.end, LINE) +
                     round_up(gemm_scratch(&largest), LINE);
    return threads * a->part_floats;
}

static long plan_rows(const ExpertMatMul *a, Packed *p, long row_count, int threads) {
    p->m = row_count, p->transposed = p->by_dots = a->transposed;
    return (a->bf16 ? plan_bf16_packed_gemm : a->int8 ? plan_dynamic_int8_gemm : plan_packed_gemm)(p, threads);
}

BIND(expert_matmul, ExpertMatMul) {
    bind_routing(&a->routing, binder);
    bind_matrix(&a->chunk, binder);
    INT(transposed); INT(bf16); INT(int8); INT(x_per_token); INT(sums);
    if (binder->error[0]) return;
    REQUIRE(a->chunk.height % a->routing.count == 0 && a->chunk.storage != QINT8);
    a->chunk.height /= a->routing.count;
    a->single = a->chunk;
    a->input_width = a->transposed ? a->chunk.width : a->chunk.height;
    a->output_width = a->transposed ? a->chunk.height : a->chunk.width;
    a->capacity = min(a->routing.tokens, CHUNK);
    const long y_size = count_rows(&a->routing, a->sums) * a->output_width;
    IN(x, count_rows(&a->routing, a->x_per_token) * a->input_width); OPTIONAL_IN(before, y_size); OUT(y, y_size);
    /* Always for a whole chunk. Fewer tokens might be split otherwise, and need more scratch than the full batch has. */
    const long matmul_floats = max(plan_rows(a, &a->chunk, CHUNK, THREADS), plan_rows(a, &a->single, 1, THREADS));
    const long column_floats = plan_columns(a, THREADS);
    if (column_floats) { /* with capacity for the four aligned pieces below, which a smaller batch may need */
        SCRATCH(scratch, max(column_floats, a->capacity * (1 + a->input_width + a->output_width) + matmul_floats + 4 * LINE));
        return;
    }
    SCRATCH(assignments, a->capacity);
    SCRATCH(gathered, a->capacity * a->input_width); SCRATCH(products, a->capacity * a->output_width);
    SCRATCH(scratch, matmul_floats);
}
RUN(expert_matmul, ExpertMatMul) {
    ExpertMatMul current = *a;
    if (a->before != a->y) parallel(tasks_for(count_rows(&a->routing, a->sums) * a->output_width), initialize_part, a);
    if (a->column_parts) return parallel(a->column_parts, multiply_columns, a);
    for (long expert = 0; expert < a->routing.count; expert++) {
        long next = 0;
        while ((current.row_count = find_assignments(&a->routing, expert, &next, a->capacity, a->assignments))) {
            parallel(tasks_for(current.row_count * a->input_width), gather_part, &current);
            multiply_chunk(&current, expert);
            parallel(tasks_for(current.row_count * a->output_width), scatter_part, &current);
        }
    }
}

typedef struct {
    Routing routing;
    long height, width, slots, slot_floats;
    bool left_per_token, right_per_token;
    const float *left, *right;
    float *dmatrices, *scratch;
} MatrixGradient;

static Gemm describe_outer_products(const MatrixGradient *a, long row_count, const float *left, const float *right) {
    return (Gemm){.m = a->height, .n = a->width, .k = row_count, .c_row = a->width,
                  .a = by_columns(left, a->height), .b = by_rows(right, a->width)};
}

INLINE long count_gathered_floats(const MatrixGradient *a) { return round_up(GRADIENT_CHUNK * (a->height + a->width), LINE); }

static void differentiate_expert(const void *arguments, long expert, int worker) {
    const MatrixGradient *a = arguments;
    float *left = a->scratch + slot_of(expert, worker, a->routing.count, a->slots) * a->slot_floats;
    float *right = left + GRADIENT_CHUNK * a->height, *dmatrix = a->dmatrices + expert * a->height * a->width;
    int32_t assignments[GRADIENT_CHUNK];
    memset(dmatrix, 0, a->height * a->width * sizeof(float));
    for (long next = 0, row_count; (row_count = find_assignments(&a->routing, expert, &next, GRADIENT_CHUNK, assignments));) {
        for (long i = 0; i < row_count; i++) {
            const long left_row = find_row(&a->routing, a->left_per_token, assignments[i]);
            const long right_row = find_row(&a->routing, a->right_per_token, assignments[i]);
            copy_floats(left + i * a->height, a->left + left_row * a->height, a->height);
            copy_floats(right + i * a->width, a->right + right_row * a->width, a->width);
        }
        Gemm p = describe_outer_products(a, row_count, left, right);
        p.residual = p.c = dmatrix;
        gemm(&p, left + count_gathered_floats(a));
    }
}

BIND(expert_matrix_gradient, MatrixGradient) {
    bind_routing(&a->routing, binder);
    POSITIVE(height); POSITIVE(width); INT(left_per_token); INT(right_per_token);
    IN(left, count_rows(&a->routing, a->left_per_token) * a->height);
    IN(right, count_rows(&a->routing, a->right_per_token) * a->width);
    OUT(dmatrices, a->routing.count * a->height * a->width);
    const Gemm largest = describe_outer_products(a, GRADIENT_CHUNK, NULL, NULL);
    a->slots = min(a->routing.count, THREADS);
    a->slot_floats = count_gathered_floats(a) + round_up(gemm_scratch(&largest), LINE);
    SCRATCH(scratch, a->slots * a->slot_floats);
}
RUN(expert_matrix_gradient, MatrixGradient) { parallel(a->routing.count, differentiate_expert, a); }
