/* A float32 matmul whose order of summation is the same for any number of rows and threads. It serves the small
 * matrices of a language model under `compute_type = INT8`, such as adapters and routers. */
#include "dynamic_int8.h"

enum { TILE = REGISTERS / 8, BAND_ROWS = 32 }; /* a tile's rows and columns; the rows of x in a task */

/* The columns of y in a task. */
INLINE long get_task_width(const Packed *a) { return a->transposed ? TILE : 16 * LINE; }
INLINE long get_worker_scratch(const Packed *a) { return round_up(get_task_width(a) * (a->transposed ? a->k : 1), LINE); }

/* `count` values of the matrix from `start` on, decoded into `buffer` if need be. */
INLINE const float *read_values(const Packed *a, long start, long count, float *buffer) {
    if (a->storage == FP32) return a->values + start;
    expand_range(a, start, count, buffer);
    return buffer;
}

/* A tile that is cut off by the edge repeats its last row or column. */
static void multiply_transposed(const Packed *a, Range rows, Range columns, float *buffer) {
    const long k = a->k;
    const float *matrix = read_values(a, columns.begin * k, length(columns) * k, buffer);
    for (long first = rows.begin; first < rows.end; first += TILE) {
        vec sums[TILE][TILE] = {0};
        EACH_VECTOR(at, left, k)
            UNROLL for (int i = 0; i < TILE; i++) {
                const vec x = load_part(a->x + min(first + i, rows.end - 1) * k + at, left);
                UNROLL for (int j = 0; j < TILE; j++)
                    sums[i][j] = plus_product(sums[i][j], x, load_part(matrix + min(j, length(columns) - 1) * k + at, left));
            }
        UNROLL for (int i = 0; i < TILE; i++)
            UNROLL for (int j = 0; j < TILE; j++)
                if (first + i < rows.end && j < length(columns))
                    a->y[(first + i) * a->n + columns.begin + j] = sum_lanes(sums[i][j]) + (a->bias ? a->bias[columns.begin + j] : 0);
    }
}

static void multiply_plain(const Packed *a, Range rows, Range columns, float *buffer) {
    const long n = a->n, count = length(columns);
    for (long row = rows.begin; row < rows.end; row++)
        EACH_VECTOR(j, left, count)
            store_part(a->y + row * n + columns.begin + j, a->bias ? load_part(a->bias + columns.begin + j, left) : splat(0), left);
    for (long i = 0; i < a->k; i++) {
        const float *values = read_values(a, i * n + columns.begin, count, buffer);
        for (long row = rows.begin; row < rows.end; row++) {
            float *y = a->y + row * n + columns.begin;
            const vec x = splat(a->x[row * a->k + i]);
            EACH_VECTOR(j, left, count) store_part(y + j, plus_product(load_part(y + j, left), x, load_part(values + j, left)), left);
        }
    }
}

INLINE long count_blocks(const Packed *a) { return ceil_div(a->m, BAND_ROWS) * ceil_div(a->n, get_task_width(a)); }
INLINE long count_tasks(const Packed *a) { return min(count_blocks(a), tasks_for((int64_t)a->m * a->n * a->k / 4)); }

static void multiply_blocks(const void *arguments, long task, int worker) {
    const Packed *a = arguments;
    const long width = get_task_width(a), band_count = ceil_div(a->m, BAND_ROWS);
    const Range blocks = share(count_blocks(a), 1, task, count_tasks(a));
    for (long block = blocks.begin; block < blocks.end; block++) {
        const long row = block % band_count * BAND_ROWS, column = block / band_count * width;
        const Range rows = {row, min(row + BAND_ROWS, a->m)}, columns = {column, min(column + width, a->n)};
        (a->transposed ? multiply_transposed : multiply_plain)(a, rows, columns, a->scratch + worker * get_worker_scratch(a));
    }
}

long plan_rowwise_gemm(const Packed *a) { return a->storage == FP32 ? 0 : a->thread_count * get_worker_scratch(a); }
void rowwise_gemm(const Packed *a) { parallel(count_tasks(a), multiply_blocks, a); }
