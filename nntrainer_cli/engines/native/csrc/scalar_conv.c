/* Any convolution and its gradients, for a processor without vectors or a cache. Padding is skipped, not stored. */
#include "conv.h"
#include "scalar_gemm.h"

/* Along one axis, the `count` cells of the filter that reach a position of the result, and the first one's source. */
typedef struct { long count, cell, source; } Taps;

/* From one tap to the next, the cell moves by `cell_step` and the source by `source_step`. */
typedef struct { long cells, stride, dilation, padding, sources, cell_step, source_step; } Axis;

static Axis create_axis(bool transposed, long cells, long stride, long dilation, long padding, long sources) {
    Axis axis = {cells, stride, dilation, padding, sources, 1, dilation};
    if (!transposed) return axis;
    while (axis.cell_step * dilation % stride) axis.cell_step++;
    axis.source_step = -axis.cell_step * dilation / stride;
    return axis;
}

NOINLINE Taps find_taps(const Axis *axis, bool transposed, long position) {
    Taps taps = {0};
    for (long cell = axis->cells - 1; cell >= 0; cell--) {
        const long shift = cell * axis->dilation - axis->padding;
        if (transposed && (position - shift) % axis->stride) continue;
        const long source = transposed ? (position - shift) / axis->stride : position * axis->stride + shift;
        if (source >= 0 && source < axis->sources) taps = (Taps){taps.count + 1, cell, source};
    }
    return taps;
}

static bool is_depthwise(const Geometry *g) { return g->groups > 1 && g->groups == g->channels && g->groups == g->filters; }

/* Removes the innermost loop, if it has one step or the next loop only continues it. */
static void merge_loops(SumLoop loops[3]) {
    const SumLoop inner = loops[0], middle = loops[1];
    const bool continues = middle.a_step == inner.count * inner.a_step && middle.b_step == inner.count * inner.b_step;
    if (inner.count > 1 && !continues) return;
    loops[0] = continues ? (SumLoop){inner.count * middle.count, inner.a_step, inner.b_step} : middle;
    loops[1] = loops[2], loops[2].count = 1;
}

BIND(scalar_convolution, Convolution) {
    bind_convolution(a, binder);
    REQUIRE(!a->panel);
}
/* The pixels of a line that meet the same cells of the filter are the rows of one matmul. In the input gradient, they
 * are a stride apart. */
RUN(scalar_convolution, Convolution) {
    const Geometry *g = &a->geometry;
    const Epilogue *e = &a->epilogue;
    const bool transposed = a->transposed, depthwise = is_depthwise(g);
    const long height = transposed ? g->height : g->out_height, width = transposed ? g->width : g->out_width;
    const long inputs = transposed ? g->filters : g->channels, outputs = transposed ? g->channels : g->filters;
    const long groups = depthwise ? 1 : g->groups, depth = inputs / g->groups, spacing = transposed ? g->stride_x : 1;
    const long cell_size = g->channels / g->groups * g->filters;
    const long source_height = transposed ? g->out_height : g->height, source_width = transposed ? g->out_width : g->width;
    const Axis down = create_axis(transposed, g->rows, g->stride_y, g->dilation_y, g->top, source_height);
    const Axis across = create_axis(transposed, g->columns, g->stride_x, g->dilation_x, g->left, source_width);
    ScalarGemm p = {
        .n = outputs / groups, .a_row = transposed ? inputs : g->stride_x * inputs,
        .b_column = transposed && !depthwise ? g->filters : 1, .is_depthwise = depthwise,
        .c = e->result, .residual = e->residual, .gate = e->gate, .c_row = spacing * outputs,
        .scale = 1, .maximum = e->capped ? 6 : 0, .relu = e->relu,
    };
    for (long phase = 0; phase < spacing; phase++) {
        for (long x = phase; x < width; x += p.m * spacing) {
            const Taps columns = find_taps(&across, transposed, x);
            for (p.m = 1; x + p.m * spacing < width; p.m++) {
                const Taps next = find_taps(&across, transposed, x + p.m * spacing);
                if (next.count != columns.count || next.cell != columns.cell) break;
            }
            for (long line = 0; line < g->batch * height; line++) {
                const Taps rows = find_taps(&down, transposed, line % height);
                p.loops[0] = (SumLoop){depth, 1, transposed ? 1 : g->filters};
                p.loops[1] = (SumLoop){columns.count, across.source_step * inputs, across.cell_step * cell_size};
                p.loops[2] = (SumLoop){rows.count, down.source_step * across.sources * inputs,
                                       down.cell_step * g->columns * cell_size};
                merge_loops(p.loops);
                const long pixel = (line / height * down.sources + rows.source) * across.sources + columns.source;
                for (long group = 0; group < groups; group++) {
                    p.a = a->source + pixel * inputs + group * depth;
                    p.b = a->w + (rows.cell * g->columns + columns.cell) * cell_size + group * (g->filters / groups);
                    p.c_start = (line * width + x) * outputs + group * p.n;
                    p.scales = e->scale ? e->scale + group * p.n : NULL;
                    p.bias = e->shift ? e->shift + group * p.n : NULL;
                    scalar_gemm(&p);
                }
            }
        }
    }
}

BIND(scalar_filter_gradient, FilterGradient) { bind_filter_gradient(a, binder); }
/* Each cell of the filter is one matmul, whose terms are the pixels that it meets. */
RUN(scalar_filter_gradient, FilterGradient) {
    const Geometry *g = &a->geometry;
    const bool depthwise = is_depthwise(g);
    const long groups = depthwise ? 1 : g->groups, line_size = g->width * g->channels;
    ScalarGemm p = {
        .m = g->channels / g->groups, .n = g->filters / groups, .a_row = 1, .b_column = 1, .is_depthwise = depthwise,
        .c = a->dw, .c_row = g->filters, .scale = 1,
    };
    for (long cell = 0; cell < g->rows * g->columns; cell++) {
        const long top = cell / g->columns * g->dilation_y - g->top, left = cell % g->columns * g->dilation_x - g->left;
        const Range lines = inside(g->out_height, top, g->stride_y, g->height);
        const Range columns = inside(g->out_width, left, g->stride_x, g->width);
        const bool has_terms = length(lines) && length(columns);
        const long source = (top + lines.begin * g->stride_y) * g->width + left + columns.begin * g->stride_x;
        p.loops[0] = (SumLoop){length(columns), g->stride_x * g->channels, g->filters};
        p.loops[1] = (SumLoop){length(lines), g->stride_y * line_size, g->out_width * g->filters};
        p.loops[2] = (SumLoop){g->batch, g->height * line_size, g->out_height * g->out_width * g->filters};
        if (has_terms) merge_loops(p.loops);
        for (long group = 0; group < groups; group++) {
            p.a = a->x + (has_terms ? source * g->channels + group * p.m : 0);
            p.b = a->dy + (has_terms ? (lines.begin * g->out_width + columns.begin) * g->filters + group * p.n : 0);
            p.c_start = cell * p.m * g->filters + group * p.n;
            scalar_gemm(&p);
        }
    }
}
