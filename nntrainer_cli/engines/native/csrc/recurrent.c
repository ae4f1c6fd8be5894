/* A recurrent cell over a whole sequence, forward or backward: Recurrence and RecurrenceGradient.
 *
 * The weight is packed once. Samples are independent, so each task takes a few of them through all the steps
 * without waiting. Only where the samples are too few for that do the threads share the work of each step. */
#include "recurrent.h"

#include "permute.h"

enum {
    MIN_ROWS = 4,         /* with fewer samples, a thread spends its time reading the whole weight at each step */
    MAX_ROWS = 24,        /* a task's samples, so that their scratch stays in the first-level cache */
    SHARED_WEIGHT = 6 * 1024 * LANES, /* floats: with a smaller weight, waking threads takes longer than the matmul */
};

/* One matmul with a block of the weight's columns, and the gates that go with it. */
typedef struct {
    Gemm gemm;
    GemmPlan plan;
    float *packed;
    Gates *gates;
} Stage;

typedef struct {
    long samples, steps, units;
    long panel; /* if not 0, w is stored in panels, and so is packed already */
    Cell cell;
    Activation hidden, gate;
    bool reverse, backward;
    InnerDropout dropout;
    const float *w, *given, *c0;
    float *made;
    const float *bias, *h0; /* forward only */
    float *h, *inner;
    const float *dh, *dc, *kept, *before; /* backward only */
    float *extra, *dh0, *dc0;

    long width, extra_width, stage_count, tasks;
    bool shares_steps;
    Stage stages[2];
    /* A row for each sample, in which the parts of Step that are scratch follow each other. */
    long padded_units, row_size;
    float *rows, *scratch;
} Sweep;

/* Where the rows of a sample at a time begin, in a tensor that may be absent. */
#define ROW(tensor, index, width) (a->tensor ? a->tensor + (index) * (width) : NULL)

INLINE bool has_softmax(const Sweep *a) { return a->hidden == SOFTMAX || a->gate == SOFTMAX; }

static Step scratch_of(const Sweep *a, long sample) {
    float *row = a->rows + sample * a->row_size;
    long size = a->padded_units;
    return (Step){.state = row, .cell = row + size, .reset = row + 2 * size, .wide = row + 3 * size,
                  .spare = row + 3 * size + a->width};
}

INLINE void add_row(float *sum, const float *row, long count) {
    if (row) EACH_VECTOR(i, left, count) store_part(sum + i, load_part(sum + i, left) + load_part(row + i, left), left);
}

/* Step number `order` of the forward direction, for one sample, as far as it belongs to one stage. */
static void run_gates(const Sweep *a, long stage, long order, long sample) {
    const long units = a->units, direction = a->reverse ? -1 : 1;
    const long at = sample * a->steps + (a->reverse ? a->steps - 1 - order : order);
    const bool at_output = stage == a->stage_count - 1;
    Step s = scratch_of(a, sample);
    s.units = units, s.hidden = a->hidden, s.gate = a->gate, s.bias = a->bias;
    s.given = a->given + at * a->width, s.made = a->made + at * a->width;
    s.inner = ROW(inner, at, units), s.kept = ROW(kept, at, units);
    s.h_before = ROW(before, at, units), s.extra = ROW(extra, at, a->extra_width);
    s.c_before = order ? ROW(kept, at - direction, units) : ROW(c0, sample, units);
    if (a->backward && at_output) {
        add_row(s.state, ROW(dh, at, units), units);
        add_row(s.cell, ROW(dc, at, units), units);
        drop(&a->dropout, at * units, units, s.state);
    }
    a->stages[stage].gates(&s);
    if (!a->backward && at_output) {
        drop(&a->dropout, at * units, units, s.state);
        copy_floats(a->h + at * units, s.state, units);
    }
}

typedef struct { const Sweep *sweep; long stage, order, tasks; } SharedGates;

static void gates_part(const void *arguments, long task, int worker) {
    const SharedGates *job = arguments;
    Range samples = share(job->sweep->samples, 1, task, job->tasks);
    for (long sample = samples.begin; sample < samples.end; sample++)
        run_gates(job->sweep, job->stage, job->order, sample);
}

static void all_gates(const Sweep *a, long stage, long order, Range samples) {
    if (a->shares_steps) {
        SharedGates job = {a, stage, order, min(a->samples, tasks_for(8 * a->samples * a->width))};
        return parallel(job.tasks, gates_part, &job);
    }
    for (long sample = samples.begin; sample < samples.end; sample++) run_gates(a, stage, order, sample);
}

static void multiply(const Sweep *a, const Stage *stage, long order, Range samples) {
    Gemm p = stage->gemm;
    p.last_panel_first = order % 2;
    if (a->shares_steps) return parallel_gemm(&p, &stage->plan, a->scratch);
    p.m = samples.end - samples.begin;
    p.a = from(p.a, samples.begin, 0);
    p.c += samples.begin * p.c_row;
    if (p.residual) p.residual = p.c;
    gemm(&p, a->scratch); /* which is not touched: b is packed, and a lies by rows */
}

static void sweep_part(const void *arguments, long task, int worker) {
    const Sweep *a = arguments;
    const Range samples = share(a->samples, 1, task, a->tasks);
    for (long sample = samples.begin; sample < samples.end; sample++) {
        Step s = scratch_of(a, sample);
        memset(s.state, 0, 2 * a->padded_units * sizeof(float)); /* and the cell */
        add_row(s.state, ROW(h0, sample, a->units), a->units);
        if (!a->backward) add_row(s.cell, ROW(c0, sample, a->units), a->units);
    }
    for (long count = a->steps * a->stage_count, done = 0; done < count; done++) {
        long position = a->backward ? count - 1 - done : done;
        long stage = position % a->stage_count, order = position / a->stage_count;
        if (!a->backward) multiply(a, &a->stages[stage], order, samples);
        all_gates(a, stage, order, samples);
        if (a->backward) multiply(a, &a->stages[stage], order, samples);
    }
    for (long sample = samples.begin; sample < samples.end; sample++) {
        if (a->dh0) copy_floats(a->dh0 + sample * a->units, scratch_of(a, sample).state, a->units);
        if (a->dc0) copy_floats(a->dc0 + sample * a->units, scratch_of(a, sample).cell, a->units);
    }
}

/* Forward, columns of `wide` = the state @ the same columns of w. Backward, the state = those @ the transpose. */
static void bind_stage(Sweep *a, Binder *binder, int number, Range columns) {
    const Step rows = scratch_of(a, 0);
    const long count = columns.end - columns.begin;
    float *state = number ? rows.reset : rows.state, *wide = rows.wide + columns.begin;
    const float *w = a->w + columns.begin;
    const bool bypassed = a->cell >= CELL_GRU && number == 0; /* a part of the old state reaches the new one */
    Stage *stage = &a->stages[number];
    Gemm *p = &stage->gemm;
    if (a->backward) {
        *p = (Gemm){.n = a->units, .k = count, .a = by_rows(wide, a->row_size), .b = by_columns(w, a->width),
                       .c = state, .residual = bypassed ? state : NULL};
    } else {
        *p = (Gemm){.n = count, .k = a->units, .a = by_rows(state, a->row_size), .b = by_rows(w, a->width),
                       .c = wide};
    }
    p->m = a->samples, p->c_row = a->row_size;
    if (!a->panel) stage->packed = bind_scratch(binder, packed_b_size(p->k, p->n), sizeof(float));
    p->packed_b = a->panel ? a->w : stage->packed;
    stage->plan = plan_gemm(p, a->shares_steps ? THREADS : 1);
    stage->gates = has_softmax(a) ? softmax_gates_of(a->cell, number, a->backward)
                                  : gates_of(a->cell, number, a->backward, a->hidden, a->gate);
}

static void bind_sweep(Sweep *a, Binder *binder) {
    static const long gates[CELL_COUNT] = {1, 4, 3, 3}, extra_gates[CELL_COUNT] = {0, 0, 3, 1};
    POSITIVE(samples); POSITIVE(steps); POSITIVE(units); INT(cell); INT(hidden); INT(gate); INT(reverse);
    REQUIRE(a->cell < CELL_COUNT && a->hidden <= SOFTMAX && a->gate <= SOFTMAX);
    bind_dropout(&a->dropout, binder);
    a->width = gates[a->cell] * a->units, a->extra_width = extra_gates[a->cell] * a->units;
    const long count = a->samples * a->steps * a->width;
    IN(w, a->units * a->width); IN(given, count); OUT(made, count); OPTIONAL_IN(c0, a->samples * a->units);

    a->shares_steps = THREADS > 1 && a->samples < MIN_ROWS * THREADS && a->units * a->width > SHARED_WEIGHT;
    a->tasks = a->shares_steps ? 1 : min(a->samples, round_up(ceil_div(a->samples, MAX_ROWS), THREADS));
    a->padded_units = round_up(a->units, LINE);
    a->row_size = 3 * a->padded_units + round_up(a->width + has_softmax(a) * SPARE_BLOCKS * a->units, LINE);
    a->row_size |= LINE; /* an odd number of lines, so that the rows fall into different cache sets */
    SCRATCH(rows, a->samples * a->row_size);
    a->stage_count = a->cell == CELL_EARLY_RESET_GRU ? 2 : 1;
    const long cut = a->stage_count == 2 ? 2 * a->units : a->width;
    bind_stage(a, binder, 0, (Range){0, cut});
    if (a->stage_count == 2) bind_stage(a, binder, 1, (Range){cut, a->width});
    SCRATCH(scratch, max(a->stages[0].plan.scratch, a->stages[1].plan.scratch));
}

static void pack_panel(const void *arguments, long task, int worker) {
    const Stage *stage = arguments;
    const Gemm *p = &stage->gemm;
    long column = task * PANEL;
    pack_b(p->k, min(PANEL, p->n - column), from(p->b, 0, column), stage->packed + column * p->k);
}

static void sweep(const Sweep *a) {
    for (const Stage *stage = a->stages; stage < a->stages + a->stage_count && !a->panel; stage++)
        parallel(ceil_div(stage->gemm.n, PANEL), pack_panel, stage);
    if (a->shares_steps) sweep_part(a, 0, 0);
    else parallel(a->tasks, sweep_part, a);
}

INLINE bool keeps_inner(const Sweep *a) { return a->cell == CELL_LSTM || a->cell == CELL_GRU; }

BIND(recurrence, Sweep) {
    INT(panel);
    bind_sweep(a, binder);
    const long start = a->samples * a->units, count = start * a->steps;
    OPTIONAL_IN(bias, a->width); OPTIONAL_IN(h0, start); OUT(h, count); OPTIONAL_OUT(inner, count);
    REQUIRE(a->inner || !keeps_inner(a));
    REQUIRE(!a->bias || a->cell == CELL_GRU);
    REQUIRE(!a->panel || (a->panel == PANEL && a->width % PANEL == 0 && a->stage_count == 1));
}
RUN(recurrence, Sweep) { sweep(a); }

BIND(recurrence_gradient, Sweep) {
    a->backward = true;
    bind_sweep(a, binder);
    const long start = a->samples * a->units, count = start * a->steps;
    OPTIONAL_IN(dh, count); OPTIONAL_IN(dc, count); OPTIONAL_IN(kept, count); OPTIONAL_IN(before, count);
    OPTIONAL_OUT(extra, a->samples * a->steps * a->extra_width); OPTIONAL_OUT(dh0, start); OPTIONAL_OUT(dc0, start);
    REQUIRE(a->kept || !keeps_inner(a));
    REQUIRE((a->before && a->extra) || !a->extra_width);
}
RUN(recurrence_gradient, Sweep) { sweep(a); }

typedef struct {
    long samples, steps, units, tasks;
    bool reverse;
    const float *h, *h0;
    float *y;
} Delay;

static void delay_part(const void *arguments, long task, int worker) {
    const Delay *a = arguments;
    const long size = a->steps * a->units, moved = size - a->units;
    const Range samples = share(a->samples, 1, task, a->tasks);
    for (long sample = samples.begin; sample < samples.end; sample++) {
        float *y = a->y + sample * size, *start = a->reverse ? y + moved : y;
        const float *h = a->h + sample * size;
        memmove(a->reverse ? y : y + a->units, a->reverse ? h + a->units : h, moved * sizeof(float));
        memset(start, 0, a->units * sizeof(float));
        add_row(start, ROW(h0, sample, a->units), a->units);
    }
}

BIND(delay, Delay) {
    POSITIVE(samples); POSITIVE(steps); POSITIVE(units); INT(reverse);
    const long start = a->samples * a->units;
    IN(h, start * a->steps); OPTIONAL_IN(h0, start); OUT(y, start * a->steps);
    a->tasks = min(a->samples, tasks_for(start * a->steps));
}
RUN(delay, Delay) { parallel(a->tasks, delay_part, a); }
