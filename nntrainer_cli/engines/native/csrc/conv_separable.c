/* A block of MobileNet's kind in one call: a convolution of one cell that expands the channels, a depthwise one, and one
 * of one cell that projects them back. The first may be absent.
 *
 * The two wide images between them never exist whole. A task takes a band of the result's lines, and keeps its part of
 * them in its own cache. Where the image is small and the weights are large, tasks take a group of the wide channels
 * each instead, and their projections are added up afterwards. */
#include "conv_slide.h"
#include "prefetch.h"

enum {
    SLAB = 64,                                                  /* channels that are expanded at a time: whole panels */
    GROUP_UNIT = 32,                                            /* channels, at whose multiples the groups are cut */
    THREAD_SCRATCH_FLOATS = LANES == 16 ? 160 << 10 : 64 << 10, /* the aim for a task's parts of the wide images */
    FETCHED_FLOATS = 8 << 10,                                   /* of the source, which a task asks for as it begins */
    DEPTH = 256,                                                /* of a block of sums, alike for weights in panels and in rows */
};

typedef struct {
    const float *w, *scale, *shift;
    Activation activation;
    long panel;
} Stage;

typedef struct {
    Geometry geometry; /* of the depthwise convolution */
    long inputs, outputs; /* the channels at both ends */
    Stage expand, depthwise, project;
    const float *source, *residual;
    float *result, *partials;
    long bands, groups, expanded_size, filtered_size, sum_tasks;
    ThreadScratch thread_scratch;
} Separable;

/* The first row of the source that a line of the result needs, or with `cell` 3 the one after the last. Both are counted
 * over all samples. */
static long row_under(const Geometry *g, long line, long cell) {
    const long row = line % g->out_height * g->stride_y - g->top + cell;
    return line / g->out_height * g->height + max(0, min(row, g->height));
}

/* Some rows and columns of a stage's weights, as the b of a matmul. */
static Gemm gemm_of(const Stage *stage, long height, long width, Range rows, Range columns) {
    Gemm p = {.k = length(rows), .n = length(columns), .b = by_rows(stage->w, stage->panel ? PANEL : width),
                 .panel_rows = stage->panel ? height : 0, .block_depth = even_piece(length(rows), DEPTH, LINE)};
    p.b = from(b_from(&p, rows.begin, columns.begin / PANEL * PANEL), 0, columns.begin % PANEL);
    return p;
}

static void add_epilogue(Gemm *p, const Stage *stage, long column) {
    p->scales = stage->scale ? stage->scale + column : NULL, p->bias = stage->shift ? stage->shift + column : NULL;
    p->activation = stage->activation;
}

static Range slab_from(long channel, Range group) { return (Range){channel, min(group.end, channel / SLAB * SLAB + SLAB)}; }

static Gemm expansion(const Separable *a, Range rows, Range slab, float *expanded) {
    const Geometry *g = &a->geometry;
    Gemm p = gemm_of(&a->expand, a->inputs, g->channels, (Range){0, a->inputs}, slab);
    p.m = length(rows) * g->width, p.a = by_rows(a->source + rows.begin * g->width * a->inputs, a->inputs);
    p.c = expanded, p.c_row = SLAB;
    add_epilogue(&p, &a->expand, slab.begin);
    return p;
}

static Gemm projection(const Separable *a, Range lines, long group, Range channels, const float *filtered) {
    const Geometry *g = &a->geometry;
    const long at = lines.begin * g->out_width * a->outputs;
    Gemm p = gemm_of(&a->project, g->channels, a->outputs, channels, (Range){0, a->outputs});
    p.m = length(lines) * g->out_width, p.a = by_rows(filtered, padded_stride(p.k)), p.c_row = a->outputs;
    p.c = (a->groups > 1 ? a->partials + group * y_pixels(g) * a->outputs : a->result) + at;
    if (a->groups == 1) add_epilogue(&p, &a->project, 0), p.residual = a->residual ? a->residual + at : NULL;
    return p;
}

/* The depthwise convolution of a slab. `source` begins with row `first_row`, and `to` with the first of the lines. */
static void filter_slab(const Separable *a, Matrix source, long first_row, Range lines, Range slab, Matrix to) {
    const Geometry *g = &a->geometry;
    const Stage *stage = &a->depthwise;
    Slide s = {
        source.data, stage->w + slab.begin,
        {stage->scale ? stage->scale + slab.begin : NULL, stage->shift ? stage->shift + slab.begin : NULL,
         .result = (float *)to.data, .relu = stage->activation, .capped = stage->activation == ACTIVATION_RELU6},
        length(slab), source.row, g->channels, to.row,
        g->height, g->width, g->out_width, g->stride_y, g->stride_x, g->top, g->left,
    };
    for (long line = lines.begin, count; line < lines.end; line += count) {
        const long sample = line / g->out_height, first = line % g->out_height;
        count = min(lines.end - line, g->out_height - first);
        slide_lines(&s, first_row - sample * g->height, (Range){first, first + count});
        s.epilogue.result += count * g->out_width * to.row;
    }
}

static void separable_task(const void *arguments, long task, int worker) {
    const Separable *a = arguments;
    const Geometry *g = &a->geometry;
    const Range lines = share(g->batch * g->out_height, 1, task / a->groups, a->bands);
    const Range channels = share(g->channels, GROUP_UNIT, task % a->groups, a->groups);
    const Range rows = {row_under(g, lines.begin, 0), row_under(g, lines.end - 1, 3)};
    float *expanded = get_thread_scratch(&a->thread_scratch, task, worker), *filtered = expanded + a->expanded_size;
    float *scratch = filtered + a->filtered_size;
    /* Other cores have just written the source, and the first tiles would wait for it line by line. */
    const float *source = a->source + rows.begin * g->width * a->inputs;
    for (long i = 0; i < min(FETCHED_FLOATS, length(rows) * g->width * a->inputs); i += LINE)
        prefetch_line((uintptr_t)(source + i));
    const Gemm last = projection(a, lines, task % a->groups, channels, filtered);
    Range slab = slab_from(channels.begin, channels);
    Gemm later = a->expand.w ? expansion(a, rows, slab, expanded) : last;
    for (Range next; length(slab); slab = next) {
        next = slab_from(slab.end, channels);
        const Matrix to = by_rows(filtered + slab.begin - channels.begin, last.a.row);
        if (!a->expand.w) {
            filter_slab(a, by_rows(a->source + slab.begin, g->channels), 0, lines, slab, to);
            continue;
        }
        Gemm p = later;
        later = length(next) ? expansion(a, rows, next, expanded) : last;
        p.next = &later;
        gemm(&p, scratch);
        filter_slab(a, by_rows(expanded, SLAB), rows.begin, lines, slab, to);
    }
    gemm(&last, scratch);
}

static void add_groups(const void *arguments, long task, int worker) {
    const Separable *a = arguments;
    const long width = a->outputs, all = y_pixels(&a->geometry);
    const Range pixels = share(all, 1, task, a->sum_tasks);
    const Stage *stage = &a->project;
    const Epilogue e = {.residual = a->residual, .result = a->result, .relu = stage->activation,
                      .capped = stage->activation == ACTIVATION_RELU6};
    for (long at = pixels.begin * width; at < pixels.end * width; at += width)
        EACH_VECTOR(c, left, width) {
            vec sum = {0};
            for (long group = 0; group < a->groups; group++)
                sum += load_part(a->partials + group * all * width + at + c, left);
            const vec scale = channel_values(stage->scale, c, left, 1), shift = channel_values(stage->shift, c, left, 0);
            put_result(&e, sum * scale + shift, at + c, left);
        }
}

/* The most that a task has of each, with so many bands and groups. */
typedef struct { long source_pixels, pixels, channels; } Extent;

static Extent largest_task(const Separable *a, long bands, long groups) {
    const Geometry *g = &a->geometry;
    const long lines = ceil_div(g->batch * g->out_height, bands), samples = ceil_div(lines - 1, g->out_height) + 1;
    /* From one sample's last line to the next one's first, the rows may move on by more than the stride. */
    const long skipped = max(0, g->height - g->out_height * g->stride_y);
    const long rows = min(g->batch * g->height, (lines - 1) * g->stride_y + 3 + (samples - 1) * skipped);
    return (Extent){a->expand.w ? rows * g->width : 0, lines * g->out_width,
                    min(g->channels, ceil_div(ceil_div(g->channels, GROUP_UNIT), groups) * GROUP_UNIT)};
}

/* An estimate, in processor cycles. Each task reads its weights anew, and expands the rows at its edges again. */
static double cycles_of(const Separable *a, long bands, long groups, int threads) {
    const Extent e = largest_task(a, bands, groups);
    const double vectors = (double)e.channels / LANES, inputs = a->expand.w ? a->inputs : 0;
    const double task = vectors * (e.source_pixels * (inputs / 2 + 4) + e.pixels * (a->outputs / 2.0 + 6)) +
                        3 * e.channels * (inputs + a->outputs) / LINE + 2000;
    const double sums = groups > 1 ? 8.0 * groups * y_pixels(&a->geometry) * a->outputs / LINE + 3000 : 0;
    return task * ceil_div(bands * groups, threads) + sums;
}

static bool fits_cache(Extent e) { return (int64_t)e.source_pixels * SLAB + (int64_t)e.pixels * e.channels <= THREAD_SCRATCH_FLOATS; }

/* Chooses the bands and the groups. The bands are about as few as the cache allows. */
static void divide(Separable *a, int threads) {
    const Geometry *g = &a->geometry;
    const long lines = g->batch * g->out_height;
    double minimum = INFINITY;
    for (long groups = 1; groups <= min(threads, ceil_div(g->channels, GROUP_UNIT)); groups++) {
        long min_bands = 1;
        while (min_bands < lines && !fits_cache(largest_task(a, min_bands, groups))) min_bands += 1 + min_bands / 16;
        for (long bands = min(min_bands, lines); bands <= min(min_bands + threads, lines); bands++) {
            const double cycles = cycles_of(a, bands, groups, threads);
            if (cycles < minimum) minimum = cycles, a->bands = bands, a->groups = groups;
        }
    }
}

#define BIND_STAGE(stage, rows, columns, flags)                                                    \
    INTEGER_FROM(stage.activation, #stage "_activation", 0);                                       \
    INTEGER_FROM(stage.panel, #stage "_panel", 0);                                                 \
    ARRAY(stage.w, #stage "_w", (rows) * (columns), flags);                                        \
    ARRAY(stage.scale, #stage "_scale", columns, MAY_BE_ABSENT);                                   \
    ARRAY(stage.shift, #stage "_shift", columns, MAY_BE_ABSENT);                                   \
    REQUIRE(a->stage.activation <= ACTIVATION_RELU6);                                              \
    REQUIRE(!a->stage.panel || (a->stage.panel == PANEL && (columns) % PANEL == 0))

BIND(separable_convolution, Separable) {
    const Geometry *g = &a->geometry;
    bind_geometry(&a->geometry, binder);
    POSITIVE(inputs); POSITIVE(outputs);
    BIND_STAGE(expand, a->inputs, g->channels, MAY_BE_ABSENT);
    BIND_STAGE(depthwise, 9, g->channels, 0);
    BIND_STAGE(project, g->channels, a->outputs, 0);
    const long result_size = y_pixels(g) * a->outputs;
    IN(source, g->batch * g->height * g->width * a->inputs); OPTIONAL_IN(residual, result_size); OUT(result, result_size);
    REQUIRE(can_slide(g) && g->groups == g->channels && g->filters == g->channels && !a->depthwise.panel);
    REQUIRE(a->expand.w || a->inputs == g->channels);

    divide(a, THREADS);
    const Extent e = largest_task(a, a->bands, a->groups);
    a->expanded_size = e.source_pixels * SLAB, a->filtered_size = e.pixels * padded_stride(e.channels);
    const Gemm expands = whole_gemm(2 * FEW_ROWS, SLAB, min(a->inputs, DEPTH), NULL, false, NULL, false, NULL);
    const Gemm projects = whole_gemm(2 * FEW_ROWS, a->outputs, min(e.channels, DEPTH), NULL, false, NULL, false, NULL);
    bind_thread_scratch(&a->thread_scratch, binder, a->bands * a->groups,
               a->expanded_size + a->filtered_size + max(gemm_scratch(&expands), gemm_scratch(&projects)));
    if (a->groups > 1) SCRATCH(partials, a->groups * result_size);
    a->sum_tasks = a->groups > 1 ? tasks_for(4 * a->groups * result_size) : 0;
}
RUN(separable_convolution, Separable) {
    parallel(a->bands * a->groups, separable_task, a);
    parallel(a->sum_tasks, add_groups, a);
}
