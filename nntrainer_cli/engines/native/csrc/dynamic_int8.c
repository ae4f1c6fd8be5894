/* Block-quantized weights times activations that are quantized to int8 in groups of the same size.
 *
 * A panel is LANES rows of the matrix, one in each lane, and a band is the panels of a tile. A chunk of a band's groups
 * is decoded once, and multiplied by many rows of x. A group's products are summed exactly, in integers, and the groups
 * are then added in order, so that no split of the work changes a bit. */
#include "dynamic_int8.h"

#include "dynamic_int8_decode.h"

enum { CHUNK_GROUPS = 8, BAND_PANELS = REGISTERS / 16, TILE_ROW_COUNT = 4, MAX_PASS_ROWS = IF_PORTABLE(8, 128) };

/* A group of a row of x. They are stored as [chunk, row, CHUNK_GROUPS]. */
typedef struct {
    int8_t codes[GROUP];
    float scale;
    /* For each part: what the weights' zero point adds to its integer sum or, for weights with offsets, its own sum. */
    union { int32_t correction; float sum; } parts[2];
} ActivationGroup;

typedef struct {
    WeightGroup weights[BAND_PANELS][CHUNK_GROUPS];
    vec sums[][BAND_PANELS]; /* for each row of x in a pass */
} WorkerScratch;

INLINE long count_groups(const Packed *a) { return a->k / GROUP; }
INLINE long get_worker_floats(const Packed *a) {
    return round_up((sizeof(WorkerScratch) + min(a->m, MAX_PASS_ROWS) * BAND_PANELS * sizeof(vec)) / sizeof(float), LINE);
}
INLINE ActivationGroup *get_activations(const Packed *a, long group, long row) {
    ActivationGroup *all = (ActivationGroup *)(a->scratch + a->thread_count * get_worker_floats(a));
    return all + (group / CHUNK_GROUPS * a->m + row) * CHUNK_GROUPS + group % CHUNK_GROUPS;
}

INLINE void quantize_group(const float *x, CodeFormat format, ActivationGroup *group) {
    enum { VECTOR_COUNT = GROUP / LANES };
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    vec magnitudes = splat(1e-30f), sums[2] = {0};
    UNROLL for (int v = 0; v < VECTOR_COUNT; v++) magnitudes = vmax(vabs(load(x + v * LANES)), magnitudes);
    const float magnitude = max_lanes(magnitudes), factor = 127 / magnitude;
    UNROLL for (int v = 0; v < VECTOR_COUNT; v++) {
        /* The bound keeps the compiler from fusing the two roundings. */
        const vec shifted = vmin(splat(127), load(x + v * LANES) * factor) + rounder;
        sums[2 * v / VECTOR_COUNT] += shifted - rounder;
#if LANES > 1
        store_codes(group->codes + v * LANES, (ivec)((uvec)shifted - (uvec)splat(rounder)), LANES);
#else
        group->codes[v] = (int8_t)((ivec)shifted)[0];
#endif
    }
    float scale = magnitude / 127;
    for (int part = 0; part < format.part_count; part++) {
        float sum = sum_lanes(format.part_count == 1 ? sums[0] + sums[1] : sums[part]);
        if (sum != sum) scale = sum, sum = 0; /* a NaN or an infinity in x must reach y */
        if (format.has_offsets) group->parts[part].sum = sum * scale;
        else group->parts[part].correction = (int32_t)sum * -format.zero_point;
    }
    group->scale = scale;
}

INLINE long count_quantizing_tasks(const Packed *a) { return min(a->m, tasks_for((int64_t)a->m * a->k)); }

static void quantize_rows(const void *arguments, long task, int worker) {
    const Packed *a = arguments;
    const CodeFormat format = get_code_format(a->storage);
    const Range rows = share(a->m, 1, task, count_quantizing_tasks(a));
    const long group_count = count_groups(a), chunk_stride = a->m * CHUNK_GROUPS;
    for (long row = rows.begin; row < rows.end; row++) {
        ActivationGroup *groups = get_activations(a, 0, row);
        const float *x = a->x + row * a->k;
        for (long g = 0; g < group_count; g++)
            quantize_group(x + g * GROUP, format, groups + g / CHUNK_GROUPS * chunk_stride + g % CHUNK_GROUPS);
    }
}

/* Adds the products of `count` quads from `first` on, of row i and panel p, to the corrections in sums[i][p]. */
INLINE void add_products(ivec sums[][BAND_PANELS], const WeightGroup *weights, const ActivationGroup *x, const int first,
                         const int count, const int row_count, const int bits, const bool dot) {
#define EACH_SUM UNROLL for (int i = 0; i < row_count; i++) UNROLL for (int p = 0; p < BAND_PANELS; p++)
#define INPUTS (x[i * CHUNK_GROUPS].codes + 4 * q)
#define QUADS weights[p * CHUNK_GROUPS].quads[q]
#if defined(X86)
    if (dot) {
        UNROLL for (int q = first; q < first + count; q++)
            EACH_SUM accumulate(&sums[i][p], (bvec)QUADS, broadcast_inputs(INPUTS, 0, true), true, false);
        return;
    }
#if LANES == 8
    if (bits == 8) { /* With each weight's sign moved to its input, a pair cannot overflow, and no zero point is left. */
        UNROLL for (int q = first; q < first + count; q++)
            EACH_SUM {
                const X86Vector codes = (X86Vector)(QUADS ^ 128u * EACH_BYTE);
                const X86Vector inputs = X86_BINARY(sign_epi8, broadcast_inputs(INPUTS, 0, true), codes);
                const ivec products = (ivec)X86(madd_epi16)(X86(maddubs_epi16)(X86(abs_epi8)(codes), inputs), X86(set1_epi16)(1));
                sums[i][p] = q == first ? products : sums[i][p] + products;
                __asm__ volatile("" : "+v"(sums[i][p]));
            }
        return;
    }
#endif
    /* vpmaddubsw gives 16-bit sums of pairs. A run of so many cannot overflow, once 8-bit codes are split in two. */
    const int run = min(count, bits == 6 ? 2 : bits == 5 ? 4 : 8), shift_end = bits == 8 ? 8 : 4;
    UNROLL for (int shift = 0; shift < shift_end; shift += 4)
        UNROLL for (int start = first; start < first + count; start += run) {
            X86Vector pairs[TILE_ROW_COUNT][BAND_PANELS];
            UNROLL for (int q = start; q < start + run; q++)
                EACH_SUM {
                    const uvec quads = bits == 8 ? move_bits(QUADS, shift, 4, 0) : QUADS;
                    const X86Vector products = X86_BINARY(maddubs_epi16, quads, broadcast_inputs(INPUTS, 0, true));
                    pairs[i][p] = q == start ? products : X86(add_epi16)(pairs[i][p], products);
                    __asm__ volatile("" : "+v"(pairs[i][p])); /* or GCC reorders the sums, and spills them */
                }
            EACH_SUM sums[i][p] += (ivec)X86(madd_epi16)(pairs[i][p], X86(set1_epi16)(1 << shift));
        }
#elif defined(NEON)
    UNROLL for (int q = first; q < first + count; q++)
        UNROLL for (int step = 0; step < get_step_count(dot); step++)
            EACH_SUM accumulate(&sums[i][p], broadcast_inputs(INPUTS, step, dot), select_weights((bvec)QUADS, step, dot), dot, true);
#else
    _Pragma("GCC unroll 1") for (int q = first; q < first + count; q++)
        UNROLL for (int byte = 0; byte < 4; byte++)
            EACH_SUM sums[i][p] += ((ivec)(QUADS << (24 - 8 * byte)) >> 24) * (int32_t)INPUTS[byte];
#endif
}

INLINE void multiply_tile(const CodeFormat format, const WeightGroup *weights, const ActivationGroup *x, long group_count,
                          vec totals[][BAND_PANELS], const int row_count, const bool dot) {
    const int quad_count = GROUP_QUADS / format.part_count;
    vec results[TILE_ROW_COUNT][BAND_PANELS];
    EACH_SUM results[i][p] = totals[i][p];
    for (long g = 0; g < group_count; g++, weights++, x++)
        UNROLL for (int part = 0; part < format.part_count; part++) {
            ivec sums[TILE_ROW_COUNT][BAND_PANELS];
            EACH_SUM sums[i][p] = (ivec){0} + (format.has_offsets ? 0 : x[i * CHUNK_GROUPS].parts[part].correction);
            add_products(sums, weights, x, part * quad_count, quad_count, row_count, format.bits, dot);
            EACH_SUM {
                const WeightGroup *w = weights + p * CHUNK_GROUPS;
                const ActivationGroup *input = x + i * CHUNK_GROUPS;
                results[i][p] = plus_product(results[i][p], to_float(sums[i][p]) * w->scales[part], splat(input->scale));
                if (format.has_offsets) results[i][p] = plus_product(results[i][p], w->offsets[part], splat(input->parts[part].sum));
            }
        }
    EACH_SUM totals[i][p] = results[i][p];
}

INLINE void multiply_tiles(const CodeFormat format, WorkerScratch *scratch, const ActivationGroup *x, long group_count,
                           long row_count, const bool dot) {
    long row = 0;
    for (; row + TILE_ROW_COUNT <= row_count; row += TILE_ROW_COUNT)
        multiply_tile(format, scratch->weights[0], x + row * CHUNK_GROUPS, group_count, scratch->sums + row, TILE_ROW_COUNT, dot);
    for (; row < row_count; row++)
        multiply_tile(format, scratch->weights[0], x + row * CHUNK_GROUPS, group_count, scratch->sums + row, 1, dot);
}

/* Formats share an instance where they can: the zero point is in x, and a dot product takes codes of any width. */
NOINLINE void multiply_chunk(const Packed *a, CodeFormat format, WorkerScratch *scratch, const ActivationGroup *x,
                             long group_count, long row_count) {
#define MULTIPLY_IF(max_bits, parts, offsets, dot)                                              \
    if (format.bits <= max_bits && format.part_count == parts && format.has_offsets == offsets) \
        return multiply_tiles((CodeFormat){max_bits, 0, parts, offsets}, scratch, x, group_count, row_count, dot)
#ifdef HAS_DOT_PRODUCT
    if (a->has_dot_product) {
        MULTIPLY_IF(8, 1, false, true);
        MULTIPLY_IF(8, 1, true, true);
        MULTIPLY_IF(8, 2, false, true);
        MULTIPLY_IF(8, 2, true, true);
    }
#endif
#ifdef X86
    MULTIPLY_IF(4, 1, false, false);
    MULTIPLY_IF(4, 1, true, false);
    MULTIPLY_IF(5, 1, false, false);
#endif
    MULTIPLY_IF(8, 1, false, false);
    MULTIPLY_IF(5, 1, true, false);
    MULTIPLY_IF(6, 2, false, false);
    MULTIPLY_IF(2, 2, true, false);
}

INLINE void decode_blocks(const Storage storage, Blocks *next, long group_count, WeightGroup *groups) {
    Blocks blocks = *next;
    _Pragma("GCC unroll 1") for (long g = 0; g < group_count; g += groups_in_block(storage)) {
        decode_block(storage, blocks, groups + g);
        blocks.first += block_bytes(storage), blocks.prefetch += STREAM_ROWS * block_bytes(storage);
    }
    *next = blocks;
}

/* Advances `next` past the groups. */
NOINLINE void decode_chunk(Storage storage, Blocks *next, long group_count, WeightGroup *groups) {
    switch (storage) { BLOCK_FORMAT_CASES(decode_blocks, next, group_count, groups); }
}

/* A matrix with fewer rows than LANES has a panel for each row, which fills all lanes. */
INLINE long get_panel_height(const Packed *a) { return a->n < LANES ? 1 : LANES; }
INLINE long count_bands(const Packed *a) { return ceil_div(a->n, BAND_PANELS * get_panel_height(a)); }

/* The first row that a panel reads. At the end of the matrix it overlaps the panel before it. */
INLINE long get_panel_start(const Packed *a, long panel) { return min(panel * get_panel_height(a), a->n - get_panel_height(a)); }

/* It prefetches `next_band` meanwhile. */
static void multiply_band(const Packed *a, long band, long next_band, Range rows, WorkerScratch *scratch) {
    const Storage storage = a->storage;
    const CodeFormat format = get_code_format(storage);
    const long group_count = count_groups(a), row_bytes = group_count / groups_in_block(storage) * block_bytes(storage);
    Blocks panels[BAND_PANELS];
    UNROLL for (int p = 0; p < BAND_PANELS; p++) {
        const uint8_t *first = a->packed + get_panel_start(a, band * BAND_PANELS + p) * row_bytes;
        panels[p] = (Blocks){first, a->n < LANES ? 0 : row_bytes, (uintptr_t)first + (next_band - band) * BAND_PANELS * LANES * row_bytes};
    }
    for (long group = 0; group < group_count; group += CHUNK_GROUPS) {
        const long count = min(CHUNK_GROUPS, group_count - group);
        for (int p = 0; p < BAND_PANELS; p++) decode_chunk(storage, panels + p, count, scratch->weights[p]);
        multiply_chunk(a, format, scratch, get_activations(a, group, rows.begin), count, length(rows));
    }
}

static void store_band(const Packed *a, long band, Range rows, const WorkerScratch *scratch) {
    const long n = a->n, height = get_panel_height(a);
    for (long p = 0, column = band * BAND_PANELS * height; p < BAND_PANELS && column < n; p++, column += height) {
        const long count = min(height, n - column), skipped = height - count;
        const vec bias = a->bias ? load_part(a->bias + column, count) : splat(0);
        float *y = a->y + rows.begin * n + column;
        for (long i = 0; i < length(rows); i++, y += n)
            store_part(y, load_part((const float *)&scratch->sums[i][p] + skipped, count) + bias, count);
    }
}

INLINE long count_tasks(const Packed *a) {
    enum { MIN_TASK_PRODUCTS = 1 << 15, TASKS_PER_THREAD = 8 };
    const int64_t worthwhile = (int64_t)a->m * a->n * a->k / MIN_TASK_PRODUCTS;
    const long limit = min(count_bands(a), a->thread_count == 1 ? 1 : TASKS_PER_THREAD * a->thread_count);
    return worthwhile < limit ? max(1, worthwhile) : limit;
}

static void multiply_bands(const void *arguments, long task, int worker) {
    enum { PASS_GROUPS = 1 << 14, MIN_PASS_ROWS = MAX_PASS_ROWS / 4 }; /* A pass's rows of x stay in the second-level cache. */
    const Packed *a = arguments;
    WorkerScratch *scratch = (WorkerScratch *)(a->scratch + worker * get_worker_floats(a));
    const long task_count = count_tasks(a);
    const Range bands = share(count_bands(a), 1, task, task_count);
    /* Each thread starts with a run of consecutive tasks. Prefetching past its end would waste bandwidth. */
    const bool ends_run = (task + 1) * a->thread_count / task_count != task * a->thread_count / task_count;
    const long max_rows = min(MAX_PASS_ROWS, max(MIN_PASS_ROWS, PASS_GROUPS / count_groups(a)));
    const long pass_rows = even_piece(a->m, max_rows, TILE_ROW_COUNT);
    for (long first = 0; first < a->m; first += pass_rows)
        for (long band = bands.begin; band < bands.end; band++) {
            const Range rows = {first, min(first + pass_rows, a->m)};
            memset(scratch->sums, 0, length(rows) * sizeof scratch->sums[0]);
            multiply_band(a, band, ends_run && band + 1 == bands.end ? band : band + 1, rows, scratch);
            store_band(a, band, rows, scratch);
        }
}

static bool has_int8_path(const Packed *a) {
    const bool has_blocks = block_bytes(a->storage) && a->storage != FP16 && a->storage != BF16;
    return has_blocks && a->transposed && a->width % (GROUP * groups_in_block(a->storage)) == 0;
}

long plan_dynamic_int8_gemm(Packed *a, int threads) {
    a->k = a->transposed ? a->width : a->height;
    a->n = a->transposed ? a->height : a->width;
    a->thread_count = threads;
    if (!has_int8_path(a)) return plan_rowwise_gemm(a);
#ifdef HAS_DOT_PRODUCT
    a->has_dot_product = has_dot_product();
#endif
    return threads * get_worker_floats(a) + a->m * round_up(count_groups(a), CHUNK_GROUPS) * (sizeof(ActivationGroup) / sizeof(float));
}

void dynamic_int8_gemm(const Packed *a) {
    if (!has_int8_path(a)) return rowwise_gemm(a);
    parallel(count_quantizing_tasks(a), quantize_rows, a);
    parallel(count_tasks(a), multiply_bands, a);
}

BIND(dynamic_int8_matmul, Packed) {
    bind_matrix(a, binder);
    POSITIVE(m); INT(transposed);
    const bool allows_dot_product = INTEGER_FROM(has_dot_product, "allows_dot_product", 0);
    if (binder->error[0]) return;
    const long scratch = plan_dynamic_int8_gemm(a, THREADS);
    a->has_dot_product &= allows_dot_product;
    IN(x, a->m * a->k); OPTIONAL_IN(bias, a->n); OUT(y, a->m * a->n);
    SCRATCH(scratch, scratch);
}
RUN(dynamic_int8_matmul, Packed) { dynamic_int8_gemm(a); }
