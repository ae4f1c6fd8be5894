/* Cuts a matmul of bfloat16 operands into blocks. A block of b is rounded and packed once, and stays in the
 * second-level cache while strips of a are rounded and pass over it. */
#include "bf16.h"
#include "packed_groups.h"
#include "permute.h"

enum {
    BLOCK_LANES = IF_PORTABLE(32, 256), /* along k */
    BLOCK_COLUMNS = IF_PORTABLE(16, 256),
    STAGE_ROWS = IF_PORTABLE(2, 16),    /* of b that are read together */
    STRIP_ROWS = IF_PORTABLE(12, 48),   /* of a transposed a that are read together: whole bundles and cache lines */
    ROW_PIECE = IF_PORTABLE(128, 2048), /* with a single row of a, the values of a row of b that are read together */
};

/* Piece by piece, each of at most `maximum`. */
#define EACH_PIECE(piece, whole, maximum)                                                             \
    for (Range piece = {(whole).begin, min((whole).end, (whole).begin + (maximum))}; length(piece) > 0; \
         piece = (Range){piece.end, min((whole).end, piece.end + (maximum))})

/* Some rows and columns of an operand: where they lie, or else read into `stage`. */
static Matrix part_of(const Operand *f, Range rows, Range columns, float *stage) {
    const Range lines = f->transposed ? columns : rows, along = f->transposed ? rows : columns;
    const long stride = f->data ? f->stride : length(along);
    for (long line = lines.begin; !f->data && line < lines.end; line++)
        f->read(f->source, line, along, stage + (line - lines.begin) * stride);
    const float *first = f->data ? f->data + lines.begin * stride + along.begin : stage;
    return f->transposed ? by_columns(first, stride) : by_rows(first, stride);
}

static void activate_rows(const Bf16Gemm *p, Range m, Range n) {
    for (long at = m.begin * p->n + n.begin; at < m.end * p->n; at += p->n) {
        if (p->activation) activate(p->activation, length(n), p->c + at, p->c + at);
        if (p->gate) activate_gradient(p->gated, length(n), p->c + at, p->gate + at, p->c + at);
    }
}

/* Takes into c the sums over a part of k. The first part brings the bias and the residual, and the last ends it. */
static void add_sums(const Bf16Gemm *p, Range m, Range n, const float *sums, long sums_row, bool first, bool last) {
    const float *scale = p->scale ? p->scale + n.begin : NULL, *bias = first && p->bias ? p->bias + n.begin : NULL;
    const float *earlier = first ? p->residual : p->c;
    for (long row = m.begin, at = row * p->n + n.begin; row < m.end; row++, at += p->n, sums += sums_row) {
        EACH_VECTOR(j, left, length(n)) {
            vec sum = load_part(sums + j, left);
            if (scale) sum *= load_part(scale + j, left);
            if (bias) sum += load_part(bias + j, left);
            store_part(p->c + at + j, earlier ? sum + load_part(earlier + at + j, left) : sum, left);
        }
        if (last) activate_rows(p, (Range){row, row + 1}, n);
    }
}

/* Without the instructions, the rounded values are multiplied as floats. */
static void floats_along(long lines, long depth, Matrix x, float *to, long stride) {
    for (long i = 0; i < lines; i++) copy_rounded(to + i * stride, from(x, i, 0).data, depth);
}

static void floats_across(long lines, long depth, Matrix x, float *to, long stride) {
    for (long l = 0; l < depth; l++) copy_rounded(to + l * stride, from(x, 0, l).data, lines);
}

static const Form FLOAT_FORM = {1, floats_along, floats_across, &TILES};

/* Where the parts of a worker's scratch start, after the packed block of b. */
typedef struct { long stage, strip, end; } Layout;

static Layout layout_of(const Bf16Gemm *p) {
    const long lanes = round_up(min(p->k, BLOCK_LANES), LINE), width = round_up(min(p->n, BLOCK_COLUMNS), LANES);
    const long lines = max(p->a.transposed ? STRIP_ROWS : TILE_ROWS, LANES), depth = min(p->k, 2 * lanes);
    Layout at = {.stage = lanes * width};
    at.strip = at.stage + (p->a.data && p->b.data ? 0 : round_up(max(lines * depth, STAGE_ROWS * width), LINE));
    at.end = at.strip + lines * lanes;
    return at;
}

typedef struct { const Bf16Gemm *p; const Form *form; float *packed, *stage, *strip; } Worker;

/* Some columns of a block of a transposed b, each as a row of lanes. Stored bfloat16 are pairs already. */
static Matrix lanes_of_columns(const Worker *w, Range k_range, Range columns, long lanes) {
    const Operand *f = &w->p->b;
    if (f->is_bf16 && w->form->per_lane == 2 && f->stride % 2 == 0 && (uintptr_t)f->encoded->bytes % sizeof(float) == 0)
        return from(by_rows((const float *)f->encoded->bytes, f->stride / 2), columns.begin, k_range.begin / 2);
    const Matrix b = part_of(f, k_range, columns, w->stage);
    w->form->round_along(length(columns), length(k_range), by_rows(b.data, b.column), w->strip, lanes);
    return by_rows(w->strip, lanes);
}

/* Pairs an even number of rows of stored bfloat16, which need no rounding. */
static void pair_stored_rows(const Operand *f, Block block, float *packed) {
    const long lanes = length(block.k) / 2, columns = length(block.n);
    for (long lane = 0; lane < lanes; lane++) {
        const uint8_t *first = f->encoded->bytes + 2 * ((block.k.begin + 2 * lane) * f->stride + block.n.begin);
        for (long panel = 0; panel < columns; panel += PANEL) {
            float *to = packed + panel * lanes + lane * panel_width(columns - panel);
            EACH_VECTOR(j, left, min(PANEL, columns - panel)) {
                const uint8_t *at = first + 2 * (panel + j);
                store(to + j, (vec)((uvec)load_brain_floats(at, left) >> 16 | (uvec)load_brain_floats(at + 2 * f->stride, left)));
            }
        }
    }
}

/* As pack_b, but the lanes that fill up the last vector keep whatever they held, and give sums that nobody reads. */
static void pack_block(const Worker *w, Block block) {
    const long lanes = ceil_div(length(block.k), w->form->per_lane), columns = length(block.n);
    if (w->p->b.transposed) EACH_PIECE(group, block.n, LANES) {
        const Matrix b = lanes_of_columns(w, block.k, group, lanes);
        const long j = group.begin - block.n.begin, panel = j / PANEL * PANEL;
        transpose(length(group), lanes, b.data, b.row, w->packed + panel * lanes + j - panel, panel_width(columns - panel));
    }
    else if (w->p->b.is_bf16 && length(block.k) == 2 * lanes) pair_stored_rows(&w->p->b, block, w->packed);
    else EACH_PIECE(k_range, block.k, STAGE_ROWS) {
        const Matrix b = part_of(&w->p->b, k_range, block.n, w->stage);
        for (long j = 0, lane = (k_range.begin - block.k.begin) / w->form->per_lane; j < columns; j += PANEL) {
            const long width = panel_width(columns - j);
            w->form->round_across(min(PANEL, columns - j), length(k_range), by_columns(b.data + j, b.row),
                                  w->packed + j * lanes + lane * width, width);
        }
    }
}

static void pack_strip(const Worker *w, Range rows, Range k_range, long lanes) {
    const Matrix a = part_of(&w->p->a, rows, k_range, w->stage);
    if (!w->p->a.transposed) return w->form->round_along(length(rows), length(k_range), a, w->strip, lanes);
    for (long i = 0; i < length(rows); i += BUNDLE)
        w->form->round_across(min(BUNDLE, length(rows) - i), length(k_range), from(a, i, 0), w->strip + i * lanes, BUNDLE);
}

static PrefetchQueue queue_part(const Operand *f, Range rows, Range columns, long tiles, long steps) {
    if (!(f->data || f->encoded) || !length(rows) || !length(columns)) return (PrefetchQueue){0};
    const Range lines = f->transposed ? columns : rows, along = f->transposed ? rows : columns;
    return queue_values(f->data, f->encoded, lines.begin * f->stride + along.begin, length(lines), length(along), f->stride,
                       tiles, steps);
}

/* Adds one block's share to rows `m` of c, and meanwhile fetches the strip of a and the block of b that come next. */
static void multiply_block(const Worker *w, Range m, Block block, Block next, bool first, bool last) {
    const Bf16Gemm *p = w->p;
    const long lanes = ceil_div(length(block.k), w->form->per_lane), columns = length(block.n);
    const long panels = ceil_div(columns, PANEL), strip_rows = p->a.transposed ? STRIP_ROWS : TILE_ROWS;
    const bool in_registers = p->activation <= ACTIVATION_RELU6 && (!p->gate || p->gated == ACTIVATION_RELU);
    const float *residual = first ? p->residual : p->c, *gate = last && in_registers ? p->gate : NULL;
    const Pass pass = {
        .depth = lanes, .a_row = p->a.transposed ? 1 : lanes, .a_column = p->a.transposed ? BUNDLE : 1, .c_row = p->n,
        .scale = 1, .activation = last && in_registers ? p->activation : ACTIVATION_NONE,
    };
    PrefetchQueue next_b = queue_part(&p->b, next.k, next.n, min(ceil_div(length(m), TILE_ROWS) * panels, MAX_FETCHING_TILES), lanes);
    pack_block(w, block);
    EACH_PIECE(strip, m, strip_rows) {
        const Range later = {strip.end, min(m.end, strip.end + strip_rows)};
        PrefetchQueue next_a = queue_part(&p->a, later, block.k, strip_rows / TILE_ROWS * panels, lanes);
        pack_strip(w, strip, block.k, lanes);
        EACH_PIECE(rows, strip, TILE_ROWS) {
            const long i = rows.begin - strip.begin;
            Tile tile = {.a = w->strip + i / BUNDLE * BUNDLE * lanes + i % BUNDLE};
            for (long j = 0; j < columns; j += PANEL) {
                const long column = block.n.begin + j, at = rows.begin * p->n + column;
                tile.columns = min(PANEL, columns - j);
                tile.b = w->packed + j * lanes, tile.b_row = panel_width(columns - j);
                tile.c = p->c + at;
                tile.residual = residual ? residual + at : NULL;
                tile.gate = gate ? gate + at : NULL;
                tile.scales = p->scale ? p->scale + column : NULL;
                tile.bias = last && p->bias ? p->bias + column : NULL;
                tile.prefetch = p->a.transposed ? take(&next_a, &next_b, tile.a) : take(&next_b, &next_a, tile.a);
                (*w->form->tiles)[length(rows) - 1][tile.b_row / LANES - 1](&pass, &tile);
            }
            if (last && !in_registers) activate_rows(p, rows, block.n);
        }
    }
}

static void multiply_blocks(const Bf16Gemm *p, Range m, Range n, Range k, float *scratch) {
    const Layout at = layout_of(p);
    const Worker w = {p, pair_form() ? pair_form() : &FLOAT_FORM, scratch, scratch + at.stage, scratch + at.strip};
    const long depth = even_piece(length(k), BLOCK_LANES * w.form->per_lane, 2 * LINE);
    const long width = even_piece(length(n), BLOCK_COLUMNS, PANEL);
    EACH_PIECE(columns, n, width) EACH_PIECE(k_range, k, depth) {
        const Block block = {k_range, columns}, next = block_after(block, (Block){k, n}, depth, width);
        multiply_block(&w, m, block, next, k_range.begin == k.begin, k_range.end == k.end);
    }
}

static float dot_with_rounded(long count, const float *x, const float *row) {
    enum { SUMS = 4 };
    vec sums[SUMS] = {0};
    long l = 0;
    for (; l + SUMS * LANES <= count; l += SUMS * LANES)
        UNROLL for (int v = 0; v < SUMS; v++) sums[v] += load(x + l + v * LANES) * round_to_bf16(load(row + l + v * LANES));
    EACH_VECTOR(i, left, count - l) sums[0] += load_part(x + l + i, left) * round_to_bf16(load_part(row + l + i, left));
    return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
}

INLINE long row_piece(const Bf16Gemm *p) { return round_up(min(max(p->n, p->k), ROW_PIECE), LINE); }

/* A single row runs at the pace of memory on any processor, so b is read in its own order and never packed. */
static void multiply_row(const Bf16Gemm *p, Range n, Range k, float *scratch) {
    float *x = scratch, *stage = x + row_piece(p), *sums = stage + row_piece(p);
    const Range row = {0, 1};
    EACH_PIECE(k_range, k, ROW_PIECE) {
        copy_rounded(x, part_of(&p->a, row, k_range, stage).data, length(k_range));
        EACH_PIECE(columns, n, ROW_PIECE) {
            memset(sums, 0, row_piece(p) * sizeof *sums);
            if (p->b.transposed) EACH_PIECE(j, columns, 1)
                sums[j.begin - columns.begin] = dot_with_rounded(length(k_range), x, part_of(&p->b, k_range, j, stage).data);
            else EACH_PIECE(l, k_range, 1) {
                const float *b = part_of(&p->b, l, columns, stage).data, factor = x[l.begin - k_range.begin];
                EACH_VECTOR(j, left, length(columns))
                    store(sums + j, load(sums + j) + factor * round_to_bf16(load_part(b + j, left)));
            }
            add_sums(p, row, columns, sums, 0, k_range.begin == k.begin, k_range.end == k.end);
        }
    }
}

/* Of the sums over each part of k, where tasks share that. */
INLINE long partials_size(const Bf16Gemm *p, const GemmPlan *plan) {
    return plan->depth_parts > 1 ? round_up(plan->depth_parts * p->m * p->n, LINE) : 0;
}

GemmPlan plan_bf16_gemm(const Bf16Gemm *p, int threads) {
    const Gemm plain = whole_gemm(p->m, p->n, p->k, NULL, p->a.transposed, NULL, p->b.transposed, NULL);
    GemmPlan plan = plan_gemm(&plain, threads);
    plan.slots = min(planned_tasks(&plan), threads);
    plan.worker_scratch = max(p->m > 1 ? layout_of(p).end : 0, 3 * row_piece(p));
    plan.scratch = partials_size(p, &plan) + plan.slots * plan.worker_scratch;
    return plan;
}

typedef struct { const Bf16Gemm *whole; const GemmPlan *plan; float *scratch; long sum_tasks; } Job;

static void multiply_part(const void *arguments, long task, int worker) {
    const Job *job = arguments;
    const GemmPlan *plan = job->plan;
    Bf16Gemm p = *job->whole;
    const long layer = task / plan->column_parts / plan->row_parts;
    const Range m = share(p.m, TILE_ROWS, task / plan->column_parts % plan->row_parts, plan->row_parts);
    const Range n = share(p.n, PANEL, task % plan->column_parts, plan->column_parts);
    const Range k = share(p.k, LINE, layer, plan->depth_parts);
    const long slot = slot_of(task, worker, planned_tasks(plan), plan->slots);
    float *scratch = job->scratch + partials_size(&p, plan) + slot * plan->worker_scratch;
    if (!length(m) || !length(n)) return;
    if (plan->depth_parts > 1) p = (Bf16Gemm){p.m, p.n, p.k, p.a, p.b, .c = job->scratch + layer * p.m * p.n};
    if (p.m == 1) multiply_row(&p, n, k, scratch);
    else multiply_blocks(&p, m, n, k, scratch);
}

static void add_partials(const void *arguments, long task, int worker) {
    const Job *job = arguments;
    const Bf16Gemm *p = job->whole;
    const Range m = share(p->m, 1, task, job->sum_tasks);
    for (long layer = 0, layers = job->plan->depth_parts; layer < layers; layer++)
        add_sums(p, m, (Range){0, p->n}, job->scratch + (layer * p->m + m.begin) * p->n, p->n, !layer, layer == layers - 1);
}

void bf16_gemm(const Bf16Gemm *p, const GemmPlan *plan, float *scratch) {
    const Job job = {p, plan, scratch, min(p->m, tasks_for(partials_size(p, plan)))};
    parallel(planned_tasks(plan), multiply_part, &job);
    if (plan->depth_parts > 1) parallel(job.sum_tasks, add_partials, &job);
}
