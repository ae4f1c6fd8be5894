/* Kernels that read a weight in the encodings of ops/encoding.py. */
#include "indices.h"
#include "packed_groups.h"
#if LANES >= 4
#include "packed_panels.h"
#else
#define decode_to_panels NULL
#endif

enum { PREFETCH_BYTES = 2048 }; /* where the matrix is read once and in order */

static long packed_bytes(const Packed *a) {
    long count = a->height * a->width;
    if (a->storage == FP16 || a->storage == BF16) return 2 * count;
    if (a->storage == QINT8) return 4 * a->width + count;
    return ceil_div(count, GROUP * groups_in_block(a->storage)) * block_bytes(a->storage);
}

static void expand_encoded(const Encoded *encoded, long start, long count, float *values) {
    expand_range((const Packed *)encoded, start, count, values);
}

void bind_matrix(Packed *a, Binder *binder) {
    INT(storage); POSITIVE(height); POSITIVE(width);
    REQUIRE(a->storage < STORAGE_COUNT);
    if (a->storage == FP32) IN(values, a->height * a->width);
    else IN(packed, packed_bytes(a));
    const long bytes_per_256 = a->storage == QINT8 ? 256 : 8 * block_bytes(a->storage) / groups_in_block(a->storage);
    a->encoded = (Encoded){expand_encoded, a->packed, bytes_per_256, decode_to_panels};
}

INLINE void expand_groups(const Storage storage, const uint8_t *packed, long first, long count, float *y) {
    for (long g = 0; g < count; g++) {
        vec values[GROUP_VECTORS];
        decode_unscaled(storage, packed, first + g, values);
        const vec scale = has_one_scale(storage) ? scale_at(block_of(storage, packed, first + g)) : splat(1);
        UNROLL for (int v = 0; v < GROUP_VECTORS; v++) store(y + g * GROUP + v * LANES, values[v] * scale);
    }
}

void expand_range(const Packed *a, long start, long count, float *y) {
    if (a->storage == FP32) {
        memcpy(y, a->values + start, count * sizeof(float));
        return;
    }
    if (a->storage == FP16) {
        EACH_VECTOR(i, left, count) store_part(y + i, load_halves(a->packed + 2 * (start + i), left), left);
        return;
    }
    if (a->storage == BF16) {
        EACH_VECTOR(i, left, count) store_part(y + i, load_brain_floats(a->packed + 2 * (start + i), left), left);
        return;
    }
    for (long done; count > 0; start += done, y += done, count -= done) {
        if (a->storage == QINT8) {
            const float *scales = (const float *)a->packed + start % a->width;
            const uint8_t *codes = a->packed + 4 * a->width + start;
            done = min(count, a->width - start % a->width);
            EACH_VECTOR(i, left, done)
                store_part(y + i, to_float(load_bytes(codes + i, left)) * load_part(scales + i, left), left);
            continue;
        }
        float group[GROUP];
        const bool whole = start % GROUP == 0 && count >= GROUP;
        WITH_BLOCKS(a->storage, expand_groups, a->packed, start / GROUP, whole ? count / GROUP : 1, whole ? y : group);
        done = whole ? count / GROUP * GROUP : min(count, GROUP - start % GROUP);
        if (!whole) memcpy(y, group + start % GROUP, done * sizeof(float));
    }
}

static void expand_part(const void *arguments, long task, int worker) {
    const Packed *a = arguments;
    Range part = share(a->height * a->width, GROUP, task, tasks_for(a->height * a->width));
    expand_range(a, part.begin, part.end - part.begin, a->y + part.begin);
}

BIND(expand, Packed) {
    bind_matrix(a, binder);
    OUT(y, a->height * a->width);
}
RUN(expand, Packed) { parallel(tasks_for(a->height * a->width), expand_part, a); }

/* y[i] = row indices[i] - first of the table, or others[i] where it has no such row, as in ops/embedding.py. */
typedef struct {
    Packed table;
    long m, first;
    bool strict;
    const int32_t *indices;
    const float *others;
    float *y;
} Lookup;

static void look_up(const void *arguments, long task, int worker) {
    const Lookup *a = arguments;
    const long width = a->table.width;
    const Range part = share(a->m, 1, task, tasks_for(a->m * width));
    for (long i = part.begin; i < part.end; i++) {
        const int64_t row = (int64_t)a->indices[i] - a->first;
        float *y = a->y + i * width;
        if (row >= 0 && row < a->table.height) expand_range(&a->table, row * width, width, y);
        else if (!a->others) memset(y, 0, width * sizeof(float));
        else if (a->others != a->y) memcpy(y, a->others + i * width, width * sizeof(float));
    }
}

BIND(lookup, Lookup) {
    bind_matrix(&a->table, binder);
    POSITIVE(m); INT(first); INT(strict); IN(indices, a->m);
    OPTIONAL_IN(others, a->m * a->table.width); OUT(y, a->m * a->table.width);
}
RUN(lookup, Lookup) {
    if (a->strict && !accept_indices(a->indices, a->m, a->table.height)) return;
    parallel(tasks_for(a->m * a->table.width), look_up, a);
}

static Gemm gemm_of(const Packed *a) {
    Gemm p = whole_gemm(a->m, a->n, a->k, a->x, false, a->values, a->transposed, a->y);
    p.bias = a->bias;
    p.encoded = a->storage == FP32 ? NULL : &a->encoded;
    return p;
}

enum { BANDS = 2, MAX_DOT_ROWS = IF_PORTABLE(1, 16) }; /* of the matrix, that are read side by side; of x */

/* Multiplies the stored rows `row` by `count` rows of x from `first_x` on. A sum has one order for every `count`. */
INLINE void dot_tile(const Storage storage, const int count, const Packed *a, const long row[BANDS], long first_x) {
    const long groups = a->width / GROUP;
    const float *x[8];
    vec sums[8][BANDS];
    UNROLL for (int r = 0; r < count; r++) {
        x[r] = a->x + min(first_x + r, a->m - 1) * a->width;
        UNROLL for (int i = 0; i < BANDS; i++) sums[r][i] = splat(0);
    }
    for (long g = 0; g < groups; g++)
        UNROLL for (int i = 0; i < BANDS; i++) {
            const uint8_t *block = block_of(storage, a->packed, row[i] * groups + g);
            vec values[GROUP_VECTORS];
            __builtin_prefetch((const void *)((uintptr_t)block + PREFETCH_BYTES));
            decode_unscaled(storage, a->packed, row[i] * groups + g, values);
            const vec scale = has_one_scale(storage) ? scale_at(block) : splat(1);
            UNROLL for (int r = 0; r < count; r++) {
                vec sum = values[0] * load(x[r] + g * GROUP);
                UNROLL for (int v = 1; v < GROUP_VECTORS; v++) sum += values[v] * load(x[r] + g * GROUP + v * LANES);
                sums[r][i] += has_one_scale(storage) ? sum * scale : sum;
            }
        }
    UNROLL for (int r = 0; r < count; r++)
        UNROLL for (int i = 0; i < BANDS; i++)
            a->y[min(first_x + r, a->m - 1) * a->height + row[i]] = sum_lanes(sums[r][i]) + (a->bias ? a->bias[row[i]] : 0);
}

/* A few rows of x run at the pace of memory, so each stored row is decoded straight into their sums. Memory is quickest
 * when a few distant stretches are each read in order, so the rows are cut into bands that are read side by side. */
INLINE void dot_rows(const Storage storage, const int count, const Packed *a, Range rows) {
    const long band = ceil_div(rows.end - rows.begin, BANDS);
    for (long first = rows.begin; first < rows.begin + band; first++) {
        long row[BANDS];
        UNROLL for (int i = 0; i < BANDS; i++) row[i] = min(first + i * band, rows.end - 1);
        for (long first_x = 0; first_x < (count == 1 ? 1 : a->m); first_x += count) dot_tile(storage, count, a, row, first_x);
    }
}

INLINE bool uses_dots(const Packed *a) { return a->by_dots && a->m <= MAX_DOT_ROWS; }
INLINE long dot_tasks(const Packed *a) { return tasks_for(a->height * a->width / 8); }

static void dot_part(const void *arguments, long task, int worker) {
    const Packed *a = arguments;
    const Range rows = share(a->height, LINE, task, dot_tasks(a));
    if (MAX_DOT_ROWS == 1 || a->m == 1) {
        WITH_BLOCKS(a->storage, dot_rows, 1, a, rows);
    } else if (REGISTERS < 32 || (a->m - 1) % 8 < 4) {
        WITH_BLOCKS(a->storage, dot_rows, 4, a, rows);
    } else {
        WITH_BLOCKS(a->storage, dot_rows, 8, a, rows);
    }
}

long plan_packed_gemm(Packed *a, int threads) {
    a->k = a->transposed ? a->width : a->height;
    a->n = a->transposed ? a->height : a->width;
    a->by_dots = a->by_dots && a->transposed && a->width % GROUP == 0 && block_bytes(a->storage);
    if (uses_dots(a)) return 0;
    const Gemm p = gemm_of(a);
    a->plan = plan_gemm(&p, threads);
    return a->plan.scratch;
}

void packed_gemm(const Packed *a) {
    if (uses_dots(a)) return parallel(dot_tasks(a), dot_part, a);
    const Gemm p = gemm_of(a);
    parallel_gemm(&p, &a->plan, a->scratch);
}

BIND(packed_matmul, Packed) {
    bind_matrix(a, binder);
    POSITIVE(m); INT(transposed); INT(by_dots);
    if (binder->error[0]) return;
    const long scratch = plan_packed_gemm(a, THREADS);
    IN(x, a->m * a->k); OPTIONAL_IN(bias, a->n); OUT(y, a->m * a->n);
    SCRATCH(scratch, scratch);
}
RUN(packed_matmul, Packed) { packed_gemm(a); }
