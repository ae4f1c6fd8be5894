/* Divides a matmul c = a b among the threads.
 *
 * A task computes some rows and some columns of c. When c is small and the sums are long, that gives too few tasks,
 * so the sums are divided as well: each task then adds up a part of the terms into a copy of c of its own, and a
 * second loop adds those partial sums together. `plan_gemm` tries every such division and keeps the one that it
 * estimates to be fastest. */
#include "gemm.h"

#ifndef PORTABLE
enum {
    MIN_TASK_CYCLES = 6000,      /* below this a task is not worth handing to another core */
    MAX_PARTIALS = 256 * 1024,   /* floats of partial sums, unless there are many threads */
    LONG_SUM = 2048,             /* terms: only parts this long repay having more of them than threads */
};

/* The rows are divided at multiples of this number. With many rows it is a multiple of the tile's height. Otherwise,
 * if a is stored by columns, it keeps two tasks from reading the same cache lines. */
static long row_unit(const Gemm *p, long parts) { return p->m >= 1024 * parts ? 48 : p->a.row == 1 ? LINE : 2; }

static long widest_part(const Gemm *p, const GemmPlan *plan) {
    return min(p->n, ceil_div(ceil_div(p->n, PANEL), plan->column_parts) * PANEL);
}

static long deepest_part(const Gemm *p, const GemmPlan *plan) {
    return min(p->k, ceil_div(ceil_div(p->k, LINE), plan->depth_parts) * LINE);
}

/* Estimates the processor cycles of the largest task: its arithmetic, and reading its parts of a and b once. */
static double task_cycles(const Gemm *p, const GemmPlan *plan) {
    long unit = row_unit(p, plan->row_parts);
    double rows = min(p->m, ceil_div(ceil_div(p->m, unit), plan->row_parts) * unit);
    double vectors = ceil_div(widest_part(p, plan), LANES), depth = deepest_part(p, plan);
    double lines = vectors * LANES / LINE;
    /* Cycles for one cache line. It costs more if it must be copied first, and more again if transposed or decoded. */
    double a_cycles = p->a.column == 1 ? 4 : 10;
    double b_cycles = p->packed_b ? 2 : in_panels(p) ? 6 : p->encoded ? 40 : p->b.column == 1 ? 10 : 14;
    /* Where b is read in place, dividing its columns gives each task short pieces of rows, which are slow to read. */
    if (streams_b(p) && !in_panels(p) && plan->column_parts > 1) b_cycles += 64 / lines;
    /* So does dividing the sums, where b runs along them. */
    if (takes_dots(p) && plan->depth_parts > 1) b_cycles += 64 * LINE / depth;
    double partial_cycles = plan->depth_parts > 1 ? 64 : 0;
    return rows * vectors * depth / 2 + rows * depth / LINE * a_cycles + depth * lines * b_cycles +
           rows * lines * partial_cycles;
}

static double total_cycles(const Gemm *p, const GemmPlan *plan, int threads) {
    long tasks = planned_tasks(plan), rounds = ceil_div(tasks, threads);
    /* Cores never finish together: on average this share of a task runs while the others wait. */
    double imbalance = threads > 1 && tasks > 1 ? 0.15 : 0;
    return task_cycles(p, plan) * (rounds + imbalance) + (tasks > 1 ? MIN_TASK_CYCLES / 2 : 0) +
           (plan->depth_parts > 1 ? MIN_TASK_CYCLES / 2 : 0);
}

static long partial_size(const Gemm *p) { return round_up(p->m * p->n, LINE); }
static long partials_size(const Gemm *p, const GemmPlan *plan) {
    return plan->depth_parts > 1 ? plan->depth_parts * partial_size(p) : 0;
}

/* The fastest division of those that cut the sums into a number of parts from `depths`. */
static GemmPlan fastest_division(const Gemm *p, Range depths, int threads) {
    GemmPlan best = {1, 1, depths.begin};
    double minimum = total_cycles(p, &best, threads);
    long max_tasks = threads == 1 ? 1 : 16L * threads;
    for (long depth = depths.begin; depth < min(depths.end, max_tasks + 1); depth++) {
        for (long columns = 1; columns <= min(max_tasks / depth, ceil_div(p->n, PANEL)); columns++) {
            for (long rows = 1; rows <= min(max_tasks / depth / columns, ceil_div(p->m, LINE)); rows++) {
                GemmPlan plan = {rows, columns, depth};
                double cycles = total_cycles(p, &plan, threads);
                if (cycles < minimum) minimum = cycles, best = plan;
            }
        }
    }
    return best;
}

GemmPlan plan_gemm(const Gemm *p, int threads) {
    const long fitting = MAX_PARTIALS * ceil_div(threads, 4) / max(1, partial_size(p));
    const long useful = min(p->k / LINE, max(threads, p->k / LONG_SUM));
    const long max_parts = p->packed_b ? 1 : max(1, min(useful, fitting));
    GemmPlan plan = fastest_division(p, (Range){1, max_parts + 1}, threads);
    Gemm part = *p;
    part.n = widest_part(p, &plan);
    plan.worker_scratch = round_up(gemm_scratch(&part), LINE);
    part.m = ceil_div(p->m, plan.row_parts), part.k = deepest_part(p, &plan);
    plan.block_depth = block_depth_of(&part);
    plan.slots = min(planned_tasks(&plan), threads);
    plan.scratch = plan.slots * plan.worker_scratch + partials_size(p, &plan);
    return plan;
}

/* The scratch stays as large as it was. Its size decides how a smaller batch is run, and so that batch's last bits. */
void plan_for_panels(Gemm *p, GemmPlan *plan, int threads) {
    const long parts = plan->depth_parts;
    p->panel_rows = p->k, p->was_by_columns = p->b.column != 1, p->b = by_rows(p->b.data, PANEL);
    const GemmPlan shared = fastest_division(p, (Range){parts, parts + 1}, threads);
    const GemmPlan whole = fastest_division(p, (Range){1, 2}, threads);
    const bool whole_depth = total_cycles(p, &whole, threads) < total_cycles(p, &shared, threads);
    const GemmPlan *best = whole_depth ? &whole : &shared;
    plan->row_parts = best->row_parts, plan->column_parts = best->column_parts, plan->whole_depth = whole_depth;
    plan->worker_scratch = 0;
}

typedef struct {
    const Gemm *whole;
    const GemmPlan *plan;
    float *partials, *scratch;
    long sum_tasks;
} Job;

static Range rows_of(const Job *job, long task) {
    const long parts = job->plan->row_parts;
    return share(job->whole->m, row_unit(job->whole, parts), task / job->plan->column_parts % parts, parts);
}

static Range columns_of(const Job *job, long task) {
    return share(job->whole->n, PANEL, task % job->plan->column_parts, job->plan->column_parts);
}

/* One of the smaller matmuls. They are numbered by their part of the sums, then of the rows, then of the columns. */
static Gemm part_of(const Job *job, long number) {
    const GemmPlan *plan = job->plan;
    Gemm p = *job->whole;
    long layer = number / plan->column_parts / plan->row_parts;
    Range m = rows_of(job, number), n = columns_of(job, number);
    Range k = share(p.k, p.encoded && p.k >= 2 * LINE * plan->depth_parts ? 2 * LINE : LINE, layer, plan->depth_parts);
    if (plan->depth_parts > 1)
        p = (Gemm){.a = p.a, .b = p.b, .encoded = p.encoded, .panel_rows = p.panel_rows,
                      .was_by_columns = p.was_by_columns, .c = job->partials + layer * partial_size(&p), .c_row = p.n};
    p.block_depth = plan->block_depth;
    long at = m.begin * p.c_row + n.begin;
    p.a = from(p.a, m.begin, k.begin);
    if (p.packed_b) p.packed_b += n.begin * p.k;
    else if (p.encoded) p.b_start = k.begin * p.b.row + n.begin * p.b.column;
    else p.b = b_from(&p, k.begin, n.begin);
    p.m = m.end - m.begin, p.n = n.end - n.begin, p.k = k.end - k.begin;
    p.c += at;
    if (p.residual) p.residual += at;
    if (p.gate) p.gate += at;
    if (p.scales) p.scales += n.begin;
    if (p.bias) p.bias += n.begin;
    return p;
}

/* Adds up the partial sums of a part of c, and then applies the bias, the activation and the rest. */
static void add_up(const Job *job, Range rows, Range columns) {
    const Gemm *p = job->whole;
    for (long row = rows.begin; row < rows.end; row++) {
        const long at = row * p->c_row + columns.begin;
        EACH_VECTOR(j, left, length(columns)) {
            vec sum = {0};
            for (long layer = 0; layer < job->plan->depth_parts; layer++)
                sum += load_part(job->partials + layer * partial_size(p) + row * p->n + columns.begin + j, left);
            store_sums(p, sum, at + j, columns.begin + j, left);
        }
        if (p->activation || p->gate) finish_rows(p, row, 1, columns);
    }
}

static void multiply_part(const void *arguments, long task, int worker) {
    const Job *job = arguments;
    const GemmPlan *plan = job->plan;
    const long tasks = planned_tasks(plan), parts = plan->row_parts * plan->column_parts * plan->depth_parts;
    for (long number = task; number < parts; number += tasks) {
        const long later = number + tasks < parts ? number + tasks : task + 1 < tasks ? task + 1 : 0;
        Gemm p = part_of(job, number), next;
        if (later) next = part_of(job, later), p.next = &next;
        gemm(&p, job->scratch + slot_of(task, worker, tasks, plan->slots) * plan->worker_scratch);
    }
    if (tasks < parts) add_up(job, rows_of(job, task), columns_of(job, task));
}

static void add_up_rows(const void *arguments, long task, int worker) {
    const Job *job = arguments;
    add_up(job, share(job->whole->m, 1, task, job->sum_tasks), (Range){0, job->whole->n});
}

void parallel_gemm(const Gemm *p, const GemmPlan *plan, float *scratch) {
    const long partials = partials_size(p, plan);
    Job job = {p, plan, scratch, scratch + partials, min(p->m, tasks_for(partials))};
    parallel(planned_tasks(plan), multiply_part, &job);
    if (partials && !plan->whole_depth) parallel(job.sum_tasks, add_up_rows, &job);
}
#endif
