/* Any convolution as a matmul with the unfolded image, which exists only a cache-sized patch at a time.
 *
 * The unfolded image has a row for each output pixel and a column for each term (window row, window column,
 * channel of the group), so y = unfolded w, dw = unfolded' dy, and dx is dy w' folded back.
 */
#include "conv_block.h"

enum { PATCH_PIXELS = 256, PATCH_K = 256 };
enum { TASK_FILTERS = 256, PACKED_DEPTH = 128 };
enum { PACKED_SIZE = PACKED_DEPTH * SLAB };

/* Some pixels and terms of one group's unfolded image. */
typedef struct {
    Range pixels, k_range;
    long group, stride;
    float *values;
} Patch;

INLINE void move_lanes(const bool fold, float *on_image, float *in_patch, long count) {
    if (fold) store_part(on_image, load_part(on_image, count) + load_part(in_patch, count), count);
    else store_part(in_patch, load_part(on_image, count), count);
}

/* Moves `count` terms for some pixels of one column. Their rows of the image start at `starts`, or are padding. */
INLINE void move_column(const bool fold, float *image, const long *starts, Range lines, float *values, long stride,
                        long count) {
    const long whole = (count - 1) / LANES * LANES;
    for (long line = lines.begin; line < lines.end; line++, values += stride) {
        if (starts[line] < 0) {
            if (!fold) fill_zeros(values, count);
            continue;
        }
        for (long i = 0; i < whole; i += LANES) move_lanes(fold, image + starts[line] + i, values + i, LANES);
        move_lanes(fold, image + starts[line] + whole, values + whole, count - whole);
    }
}

/* Fills a patch from the image or, if `fold`, adds it to the image. Terms that are neighbours in memory move
 * together as a run: a whole row of the window where nothing lies between its cells, else one cell. It goes down
 * the columns of pixels, because along a row each addition would wait for the overlapping one before it. */
INLINE void move_patch(const bool fold, const Geometry g, float *image, const Patch p) {
    const long channels = g.channels / g.groups, line_size = g.width * g.channels, width = g.out_width;
    const long cells = g.groups == 1 && g.dilation_x == 1 ? g.columns : 1, run = cells * channels;
    const long first_line = p.pixels.begin / width, lines = ceil_div(p.pixels.end, width) - first_line;
    const long first_column = p.pixels.begin % width, last_column = (p.pixels.end - 1) % width;
    long starts[PATCH_PIXELS + 1];
    for (long k_index = p.k_range.begin, count; k_index < p.k_range.end; k_index += count) {
        count = min(run - k_index % run, p.k_range.end - k_index);
        long cell = k_index / run * cells, down = cell / g.columns * g.dilation_y - g.top;
        long across = (cell % g.columns * g.dilation_x - g.left) * g.channels + p.group * channels + k_index % run;
        for (long line = 0, i = first_line % g.out_height, sample = first_line / g.out_height; line < lines; line++) {
            long y = i * g.stride_y + down;
            starts[line] = y >= 0 && y < g.height ? (sample * g.height + y) * line_size : -1;
            if (++i == g.out_height) i = 0, sample++;
        }
        for (long pixel = 0, j = first_column; pixel < min(width, length(p.pixels)); pixel++, j++) {
            if (j == width) j = 0;
            Range own = {j < first_column, lines - (j > last_column)};
            long at = across + j * g.stride_x * g.channels;
            Range real = inside(count, at, 1, line_size);
            float *values = p.values + pixel * p.stride + k_index - p.k_range.begin;
            if (!fold && length(real) < count)
                for (long line = 0; line < length(own); line++) fill_zeros(values + line * width * p.stride, count);
            if (length(real))
                move_column(fold, image + at + real.begin, starts, own, values + real.begin, width * p.stride,
                            length(real));
        }
    }
}

/* Where each pixel's window lies in the image, counted from `origin`, and each term in a window. */
typedef struct { long pixels[PATCH_PIXELS], k_offsets[PATCH_K]; } Tables;

static void fill_tables(const Geometry g, const Patch p, long origin, Tables *tables) {
    const long channels = g.channels / g.groups;
    for (long pixel = p.pixels.begin, *at = tables->pixels; pixel < p.pixels.end;) {
        long line = pixel / g.out_width, j = pixel % g.out_width;
        long start = (line / g.out_height * g.height + line % g.out_height * g.stride_y) * g.width;
        for (; j < g.out_width && pixel < p.pixels.end; j++, pixel++)
            *at++ = (start + j * g.stride_x) * g.channels - origin;
    }
    for (long k_index = p.k_range.begin, *at = tables->k_offsets; k_index < p.k_range.end;) {
        long cell = k_index / channels, c = k_index % channels;
        long start = (cell / g.columns * g.dilation_y * g.width + cell % g.columns * g.dilation_x) * g.channels;
        for (; c < channels && k_index < p.k_range.end; c++, k_index++) *at++ = start + p.group * channels + c;
    }
}

/* The image with as much of its padding as the windows reach. */
static Geometry with_padding(Geometry g) {
    g.height = (g.out_height - 1) * g.stride_y + (g.rows - 1) * g.dilation_y + 1;
    g.width = (g.out_width - 1) * g.stride_x + (g.columns - 1) * g.dilation_x + 1;
    return g;
}

static bool touches_padding(const Geometry *g) {
    const Geometry padded = with_padding(*g);
    return g->top || g->left || padded.height > g->height || padded.width > g->width;
}

/* The rows of the padded images, counted over all samples, that lie under some pixels of the output. */
static Range rows_under(const Geometry *padded, Range pixels) {
    const long first = pixels.begin / padded->out_width, last = (pixels.end - 1) / padded->out_width;
    const long lines = padded->out_height, span = (padded->rows - 1) * padded->dilation_y + 1;
    return (Range){first / lines * padded->height + first % lines * padded->stride_y,
                   last / lines * padded->height + last % lines * padded->stride_y + span};
}

static void pad_rows(const Geometry *g, const Geometry *padded, const float *x, Range rows, float *to) {
    const long line = padded->width * g->channels, before = g->left * g->channels;
    fill_zeros(to, length(rows) * line);
    const long count = min(g->width * g->channels, line - before);
    long sample = rows.begin / padded->height, row = rows.begin % padded->height;
    for (long i = 0; i < length(rows) && count > 0; i++, to += line) {
        long y = row - g->top;
        if (y >= 0 && y < g->height)
            copy_floats(to + before, x + (sample * g->height + y) * g->width * g->channels, count);
        if (++row == padded->height) row = 0, sample++;
    }
}

/* Makes the patch, or its transpose, the a of a matmul. Without padding it is read from the image in place, and
 * from a padded copy of some rows where that is much smaller than the patch. */
NOINLINE void unfold(const Geometry *g, const float *x, const Patch *p, bool transposed, Tables *tables, Block *m) {
    if (touches_padding(g)) {
        const Geometry padded = with_padding(*g);
        const Range rows = rows_under(&padded, p->pixels);
        const long line = padded.width * g->channels;
        if (2 * length(rows) * line > length(p->pixels) * p->stride) {
            move_patch(false, *g, (float *)x, *p);
            m->a = p->values, m->a_row = transposed ? 1 : p->stride, m->a_depth = transposed ? p->stride : 1;
            return;
        }
        pad_rows(g, &padded, x, rows, p->values);
        fill_tables(padded, *p, rows.begin * line, tables);
        x = p->values;
    } else {
        fill_tables(*g, *p, 0, tables);
    }
    m->a = x, m->a_rows = transposed ? tables->k_offsets : tables->pixels;
    m->a_depths = transposed ? tables->pixels : tables->k_offsets;
}

NOINLINE void fold(const Geometry *g, float *dx, const Patch *p) { move_patch(true, *g, dx, *p); }

/* The rows of the image under some pixels of the output, if there are such. */
static Prefetch image_prefetch(const Geometry *g, const float *x, Range pixels) {
    if (length(pixels) <= 0 || g->groups > 1) return (Prefetch){0};
    long first = pixels.begin / g->out_width, last = (pixels.end - 1) / g->out_width, line = g->width * g->channels;
    long top = max(0, first % g->out_height * g->stride_y - g->top);
    long bottom = min(g->height, last % g->out_height * g->stride_y - g->top + (g->rows - 1) * g->dilation_y + 1);
    long begin = first / g->out_height * g->height + top, end = last / g->out_height * g->height + bottom;
    if (end <= begin || g->out_width > length(pixels)) return (Prefetch){0};
    if (g->rows == 1 && g->stride_y > 1)
        return (Prefetch){x + begin * line, ceil_div(end - begin, g->stride_y), line, g->stride_y * line};
    return (Prefetch){x + begin * line, (end - begin) * line / SLAB, SLAB, SLAB};
}

/* The part of a matmul from term `k` and column `j` on, with at most so many of each. Its b is left to the caller. */
INLINE Block part_from(Block m, long k, long j, long depth, long columns) {
    if (m.a_depths) m.a_depths += k;
    else m.a += k * m.a_depth;
    m.c += j, m.accumulate |= k > 0;
    m.depth = min(depth, m.depth - k), m.columns = min(columns, m.columns - j);
    return m;
}

/* The matmul `m` where b is not packed yet: it is b[k * stride + j] or, if `transposed`, b[j * stride + k]. Each
 * part packs some of b, and prefetches for later parts, up to `more` rows past the matmul's depth. */
static void multiply_unpacked(Block m, long stride, bool transposed, long more, float *packed) {
    const long piece = even_piece(m.depth, PACKED_DEPTH, 16), pieces = ceil_div(m.depth, piece);
    const long slabs = ceil_div(m.columns, SLAB);
    for (long k = 0; k < m.depth; k += piece) {
        for (long j = 0; j < m.columns; j += SLAB) {
            Block part = part_from(m, k, j, piece, SLAB);
            part.b = packed, part.b_depth = part.depth;
            const float *b = m.b + (transposed ? j * stride + k : k * stride + j);
            pack_panels(packed, part.depth, part.columns, b, stride, transposed);
            long next = k + part.depth;
            if (!transposed)
                part.prefetch = some_rows((Prefetch){m.b + next * stride, min(piece, m.depth + more - next), m.columns,
                                               stride}, j / SLAB, slabs);
            else if (k == 0)
                part.prefetch = (Prefetch){m.b + (j + part.columns) * stride, min(SLAB, m.columns + more - j - part.columns),
                                     m.depth, stride};
            part.extra_prefetch = some_rows(m.extra_prefetch, k / piece * slabs + j / SLAB, pieces * slabs);
            multiply_block(&part);
        }
    }
}

/* The same sums, where b is stored in panels of `m.b_depth` rows. */
static void multiply_panels(Block m, long more) {
    const long piece = even_piece(m.depth, PACKED_DEPTH, 16), pieces = ceil_div(m.depth, piece), panels = m.columns / PANEL;
    for (long k = 0; k < m.depth; k += piece) {
        for (long j = 0; j < m.columns; j += PANEL) {
            Block part = part_from(m, k, j, piece, PANEL);
            part.b += packed_at(k, j, m.b_depth);
            part.prefetch = (Prefetch){part.b + part.depth * PANEL, min(piece, m.depth + more - k - part.depth), PANEL, PANEL};
            part.extra_prefetch = some_rows(m.extra_prefetch, k / piece * panels + j / PANEL, pieces * panels);
            multiply_block(&part);
        }
    }
}

/* Into how many pieces to cut something so that, with `others` ways to divide the work, threads get equal shares. */
static long balanced(long pieces, long others, long threads, long maximum) {
    while (pieces < maximum && pieces * others < 8 * threads && pieces * others % threads) pieces++;
    return pieces;
}

typedef struct {
    Convolution convolution;
    long pieces, slices; /* a task has a piece of the pixels or samples, and a slice of one group's channels */
    long k_size, patch_size, sums_stride;
    ThreadScratch thread_scratch;
} Unfolded;

static void forward_task(const void *arguments, long task, int worker) {
    const Unfolded *a = arguments;
    const Geometry *g = &a->convolution.geometry;
    long group = task / a->slices % g->groups, depth = depth_of(g), before = group * (g->filters / g->groups);
    Range pixels = share(y_pixels(g), 2, task / a->slices / g->groups, a->pieces);
    Range filters = share(g->filters / g->groups, SLAB, task % a->slices, a->slices);
    filters = (Range){before + filters.begin, before + filters.end};
    if (!length(pixels)) return;
    Range after = {pixels.end, min(y_pixels(g), pixels.end + length(pixels))};
    Prefetch next = image_prefetch(g, a->convolution.source, after);
    float *packed = get_thread_scratch(&a->thread_scratch, task, worker), *values = packed + PACKED_SIZE, *sums = values + a->patch_size;
    for (long k_index = 0; k_index < depth; k_index += a->k_size) {
        Patch p = {pixels, {k_index, min(depth, k_index + a->k_size)}, group, padded_stride(a->k_size), values};
        Block m = {length(pixels), length(filters), length(p.k_range),
                   .b = a->convolution.w + k_index * g->filters + filters.begin, .c = sums, a->sums_stride, k_index > 0};
        Tables tables;
        unfold(g, a->convolution.source, &p, false, &tables, &m);
        m.extra_prefetch = some_rows(next, k_index / a->k_size, ceil_div(depth, a->k_size));
        if (a->convolution.panel) {
            m.b = a->convolution.w + packed_at(k_index, filters.begin, depth), m.b_depth = depth;
            multiply_panels(m, depth - p.k_range.end);
        } else {
            multiply_unpacked(m, g->filters, false, depth - p.k_range.end, packed);
        }
    }
    end_pixels(&a->convolution.epilogue, pixels, filters, g->filters, sums, a->sums_stride);
}

/* Adds to dx what some samples give through a range of terms. */
static void fold_k_range(const Unfolded *a, Range samples, Range k_range, long group, float *packed) {
    const Geometry *g = &a->convolution.geometry;
    long area = g->out_height * g->out_width, end = samples.end * area, filters = g->filters / g->groups;
    long pixels = even_piece(length(samples) * area, PATCH_PIXELS, 1);
    for (long pixel = samples.begin * area; pixel < end; pixel += pixels) {
        long after = min(end, pixel + pixels);
        Prefetch next = {a->convolution.source + after * g->filters + group * filters, min(pixels, y_pixels(g) - after),
                      filters, g->filters};
        for (long k_index = k_range.begin; k_index < k_range.end; k_index += a->k_size) {
            Patch p = {{pixel, after}, {k_index, min(k_range.end, k_index + a->k_size)}, group,
                       padded_stride(a->k_size), packed + PACKED_SIZE};
            Block m = {length(p.pixels), length(p.k_range), filters,
                       .a = a->convolution.source + pixel * g->filters + group * filters, g->filters, 1,
                       .b = a->convolution.w + k_index * g->filters + group * filters, .c = p.values, p.stride};
            m.extra_prefetch = some_rows(next, (k_index - k_range.begin) / a->k_size, ceil_div(length(k_range), a->k_size));
            multiply_unpacked(m, g->filters, true, k_range.end - p.k_range.end, packed);
            fold(g, a->convolution.epilogue.result, &p);
        }
    }
}

static void transposed_task(const void *arguments, long task, int worker) {
    const Unfolded *a = arguments;
    const Geometry *g = &a->convolution.geometry;
    long group = task / a->slices % g->groups, channels = g->channels / g->groups, area = g->height * g->width;
    Range samples = share(g->batch, 1, task / a->slices / g->groups, a->pieces);
    Range slice = share(channels, SLAB, task % a->slices, a->slices);
    Range own = {group * channels + slice.begin, group * channels + slice.end};
    Range pixels = {samples.begin * area, samples.end * area};
    Epilogue e = a->convolution.epilogue;
    bool dense = length(own) == g->channels;
    for (long pixel = pixels.begin; pixel < pixels.end; pixel += dense ? area : 1) {
        long at = pixel * g->channels + own.begin, count = dense ? area * g->channels : length(own);
        if (!e.residual) fill_zeros(e.result + at, count);
        else if (e.residual != e.result) copy_floats(e.result + at, e.residual + at, count);
    }
    float *own_scratch = get_thread_scratch(&a->thread_scratch, task, worker);
    if (a->slices == 1) fold_k_range(a, samples, (Range){0, depth_of(g)}, group, own_scratch);
    else
        for (long k_index = 0; k_index < depth_of(g); k_index += channels)
            fold_k_range(a, samples, (Range){k_index + slice.begin, k_index + slice.end}, group, own_scratch);
    e.residual = NULL;
    if (e.shift || e.relu || e.gate)
        end_pixels(&e, pixels, own, g->channels, e.result + pixels.begin * g->channels + own.begin, g->channels);
}

BIND(unfolded_convolution, Unfolded) {
    const Geometry *g = &a->convolution.geometry;
    bind_convolution(&a->convolution, binder);
    if (binder->error[0]) return;
    bool transposed = a->convolution.transposed;
    REQUIRE(!(transposed && a->convolution.epilogue.scale));
    long width = (transposed ? g->channels : g->filters) / g->groups, slabs = ceil_div(width, SLAB);
    long max_pieces = transposed ? g->batch : ceil_div(y_pixels(g), TILE_ROWS);
    a->pieces = min(max_pieces, ceil_div(y_pixels(g), PATCH_PIXELS));
    /* Every piece packs the filter anew, so the channels are divided first. */
    a->slices = balanced(ceil_div(width, TASK_FILTERS), a->pieces * g->groups, THREADS, slabs);
    a->pieces = balanced(a->pieces, a->slices * g->groups, THREADS, max_pieces);
    a->k_size = even_piece(depth_of(g), PATCH_K, transposed ? SLAB : 16);
    long pixels = min(PATCH_PIXELS, y_pixels(g) + 1);
    a->patch_size = transposed || touches_padding(g) ? pixels * padded_stride(a->k_size) : 0;
    a->sums_stride = transposed ? 0 : padded_stride(min(width, ceil_div(slabs, a->slices) * SLAB));
    bind_thread_scratch(&a->thread_scratch, binder, a->pieces * a->slices * g->groups,
               PACKED_SIZE + a->patch_size + pixels * a->sums_stride);
}
RUN(unfolded_convolution, Unfolded) {
    long tasks = a->pieces * a->slices * a->convolution.geometry.groups;
    parallel(tasks, a->convolution.transposed ? transposed_task : forward_task, a);
}

typedef struct {
    FilterGradient gradient;
    long slices, k_size; /* a task has a slice of one group's terms, over a part of the pixels */
    ThreadScratch thread_scratch;
} UnfoldedGradient;

static void gradient_task(const void *arguments, long task, int worker) {
    const UnfoldedGradient *a = arguments;
    const Geometry *g = &a->gradient.geometry;
    long group = task / a->slices % g->groups, part = task / a->slices / g->groups, filters = g->filters / g->groups;
    Range pixels = share(y_pixels(g), 1, part, a->gradient.parts);
    Range k_range = share(depth_of(g), 1, task % a->slices, a->slices);
    float *packed = get_thread_scratch(&a->thread_scratch, task, worker);
    float *dw = partial_of(&a->gradient, part) + k_range.begin * g->filters + group * filters;
    for (long pixel = pixels.begin; pixel < pixels.end; pixel += PATCH_PIXELS) {
        Patch p = {{pixel, min(pixels.end, pixel + PATCH_PIXELS)}, k_range, group, padded_stride(a->k_size),
                   packed + PACKED_SIZE};
        Block m = {length(k_range), filters, length(p.pixels),
                   .b = a->gradient.dy + pixel * g->filters + group * filters, .c = dw, g->filters,
                   pixel > pixels.begin};
        Tables tables;
        unfold(g, a->gradient.x, &p, true, &tables, &m);
        Range next = {p.pixels.end, min(pixels.end, p.pixels.end + PATCH_PIXELS)};
        m.extra_prefetch = image_prefetch(g, a->gradient.x, next);
        multiply_unpacked(m, g->filters, false, pixels.end - p.pixels.end, packed);
    }
}

BIND(unfolded_filter_gradient, UnfoldedGradient) {
    enum { PARTIALS_SIZE = 1 << 19 };
    const Geometry *g = &a->gradient.geometry;
    bind_filter_gradient(&a->gradient, binder);
    if (binder->error[0]) return;
    a->slices = ceil_div(depth_of(g), PATCH_K);
    long max_parts = min(ceil_div(y_pixels(g), PATCH_PIXELS), 1 + PARTIALS_SIZE / filter_size(g));
    bind_partials(&a->gradient, binder, balanced(1, a->slices * g->groups, THREADS, max_parts));
    long others = a->gradient.parts * g->groups;
    a->slices = balanced(a->slices, others, THREADS, depth_of(g) / (4 * TILE_ROWS));
    a->k_size = ceil_div(depth_of(g), a->slices);
    long patch_size = touches_padding(g) ? min(PATCH_PIXELS, y_pixels(g)) * padded_stride(a->k_size) : 0;
    bind_thread_scratch(&a->thread_scratch, binder, a->slices * others, PACKED_SIZE + patch_size);
}
RUN(unfolded_filter_gradient, UnfoldedGradient) {
    parallel(a->slices * a->gradient.geometry.groups * a->gradient.parts, gradient_task, a);
    add_partials(&a->gradient);
}
