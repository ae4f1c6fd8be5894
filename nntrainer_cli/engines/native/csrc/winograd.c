/* Winograd's convolution for 3 x 3 filters at stride 1: which transformed operand is kept, and who works on what.
 *
 * On large maps the transformed filter is small. It is made once, and each task takes a few tiles from the image
 * to the result inside its own cache. On small maps with many channels it would be the largest tensor of the
 * model, so the threads share a round of transformed tiles instead, and each task takes a slab of filters and
 * transforms them a few channels at a time, just before it needs them. If the tiles are very few, each thread
 * transforms them all for itself, which is quicker than fetching them from another core's cache.
 */
#include "winograd.h"

enum {
    SHARED_SIZE = 1300000,      /* floats in the operand that all threads read */
    SUMS_SIZE = 2000000,        /* floats in the transformed gradients of all tasks */
    REPEATED_SIZE = 1 << 18,    /* floats in the tiles that each thread transforms for itself */
    TASK_TILES = 24,
    ROUND_TILES = 96,
    FILTER_CHANNELS = 64,   /* transformed at a time */
    GRADIENT_CHANNELS = 48, /* restored at a time */
};

static void tile_geometry(const Geometry *g, Binder *binder, long side, bool transposed, Tiling *source,
                          Tiling *result) {
    Tiling x = {side, .height = g->height, g->width, g->channels};
    Tiling y = {side, .height = g->out_height, g->out_width, g->filters};
    *source = transposed ? y : x, *result = transposed ? x : y;
    source->top = transposed ? 2 - g->top : g->top, source->left = transposed ? 2 - g->left : g->left;
    source->down = result->down = ceil_div(result->height, side);
    source->across = result->across = ceil_div(result->width, side);
    REQUIRE((side == 2 || side == 4) && g->rows == 3 && g->columns == 3 && g->groups == 1);
    REQUIRE(g->stride_y == 1 && g->stride_x == 1 && g->dilation_y == 1 && g->dilation_x == 1);
    REQUIRE((int64_t)g->batch * result->down * result->across <= UINT32_MAX);
}

/* Some transformed tiles that the threads make together and then share. */
typedef struct {
    const void *kernel;
    const Tiling *tiling;
    const float *image, *zeros;
    Range tiles;
    Planes planes;
    long stride, tasks;
} Round;

static void round_task(const void *arguments, long task, int worker) {
    const Round *r = arguments;
    Range part = share(length(r->tiles), 1, task, r->tasks);
    transform_images(r->tiling, (Range){r->tiles.begin + part.begin, r->tiles.begin + part.end}, r->image, r->zeros,
                     (Planes){r->planes.first + part.begin * r->stride, r->planes.plane}, r->stride);
}

static void run_rounds(Round round, long tiles, long tiles_per_round, long slabs, Task *slab_task) {
    for (long tile = 0; tile < tiles; tile += tiles_per_round) {
        round.tiles = (Range){tile, min(tiles, tile + tiles_per_round)};
        round.tasks = min(length(round.tiles), tasks_for(length(round.tiles) * round.stride * 16));
        parallel(round.tasks, round_task, &round);
        parallel(slabs, slab_task, &round);
    }
}

/* Enough slabs for the channels, and more of them, narrower, if the threads then finish together. */
static long count_slabs(long channels, long threads) {
    long minimum = ceil_div(channels, SLAB), even = round_up(minimum, threads);
    return max(minimum, min(even, channels / max(16, 2 * LANES)));
}

static long round_size(long tiles, long floats_per_tile) {
    return even_piece(tiles, min(ROUND_TILES, max(4 * TILE_ROWS, SHARED_SIZE / floats_per_tile)), 1);
}

static Range slab_of(long channels, long slab, long slabs) { return share(channels, 16, slab, slabs); }

/* The memory that the next transforms will touch. Transforms are limited by memory and matmuls by arithmetic, so
 * the matmuls prefetch these regions, one after another. */
typedef struct {
    Prefetch regions[9];
    long count;
} PrefetchRegions;

static void queue_tiles(PrefetchRegions *prefetches, const Tiling *t, const float *image, Range tiles, Range channels) {
    if (!image || length(tiles) <= 0) return;
    long first = tiles.begin / t->across, last = (tiles.end - 1) / t->across;
    long begin = first / t->down * t->height + min(t->height, first % t->down * t->side);
    long end = last / t->down * t->height + min(t->height, (last % t->down + 1) * t->side + (t->top > 0));
    prefetches->regions[prefetches->count++] = (Prefetch){image + begin * t->width * t->channels + channels.begin,
                                                 (end - begin) * t->width, length(channels), t->channels};
}

static void queue_epilogue(PrefetchRegions *prefetches, const Tiling *t, const Epilogue *e, Range tiles, Range slab) {
    queue_tiles(prefetches, t, e->result, tiles, slab);
    queue_tiles(prefetches, t, e->gate, tiles, slab);
    if (e->residual != e->result) queue_tiles(prefetches, t, e->residual, tiles, slab);
}

static void want_filters(PrefetchRegions *prefetches, const Geometry *g, const float *w, bool panelled, Range channels, Range filters) {
    const long panels = ceil_div(filters.end, PANEL) - filters.begin / PANEL;
    for (long row = channels.begin; row < depth_of(g); row += g->channels) {
        const float *in_panel = w + packed_at(row, filters.begin, depth_of(g));
        prefetches->regions[prefetches->count++] =
            !panelled     ? (Prefetch){w + row * g->filters + filters.begin, length(channels), length(filters), g->filters}
            : panels == 1 ? (Prefetch){in_panel, length(channels), length(filters), PANEL}
                          : (Prefetch){in_panel, panels, length(channels) * PANEL, depth_of(g) * PANEL};
    }
}

/* The matmul `m` on every plane of its operands. */
static void multiply_planes(long side, Block m, Planes a, Planes b, Planes c, const PrefetchRegions *prefetches) {
    long planes = planes_of(side), shares = planes / max(1, prefetches->count);
    for (long plane = 0; plane < planes; plane++) {
        m.a = a.first + plane * a.plane, m.b = b.first + plane * b.plane, m.c = c.first + plane * c.plane;
        long region = plane / shares;
        m.prefetch = region < prefetches->count ? some_rows(prefetches->regions[region], plane % shares, shares) : (Prefetch){0};
        multiply_block(&m);
    }
}

typedef struct {
    Convolution convolution;
    Tiling source, result;
    bool keeps_filters, repeats_tiles;
    long side, tiles, slabs, tasks;
    long block;                                  /* tiles of a task, or of a round */
    long stride, image_plane, filter_plane, sum_plane;
    float *zeros, *shared;
    ThreadScratch thread_scratch;
} Winograd;

static Planes kept_filters(const Winograd *a, long slab) {
    return (Planes){a->shared + slab * planes_of(a->side) * a->filter_plane, a->filter_plane};
}

static void filter_task(const void *arguments, long task, int worker) {
    const Winograd *a = arguments;
    long channels = a->source.channels, pieces = ceil_div(channels, 16), slab = task / pieces;
    Range sources = share(channels, 16, task % pieces, pieces);
    Planes filters = kept_filters(a, slab);
    filters.first += sources.begin * PANEL;
    transform_filters(a->side, &a->convolution, sources, slab_of(a->result.channels, slab, a->slabs), filters,
                      channels);
}

/* Its columns are whole vectors, which the filter transform fills up with zeros. */
static Block forward_gemm(const Winograd *a, Range tiles, Range slab, long depth, bool accumulate) {
    return (Block){length(tiles), round_up(length(slab), LANES), depth, .a_row = a->stride, .a_depth = 1,
                   .b_depth = depth, .c_row = SLAB, .accumulate = accumulate};
}

static void tiles_task(const void *arguments, long task, int worker) {
    const Winograd *a = arguments;
    const Convolution *c = &a->convolution;
    long channels = a->source.channels;
    Range tiles = share(a->tiles, TILE_ROWS, task, a->tasks);
    if (!length(tiles)) return;
    Planes sums = {get_thread_scratch(&a->thread_scratch, task, worker), a->sum_plane};
    Planes images = {sums.first + planes_of(a->side) * sums.plane, a->image_plane};
    transform_images(&a->source, tiles, c->source, a->zeros, images, a->stride);
    for (long i = 0; i < a->slabs; i++) {
        Range slab = slab_of(a->result.channels, i, a->slabs);
        PrefetchRegions prefetches = {0};
        queue_epilogue(&prefetches, &a->result, &c->epilogue, tiles, slab);
        if (i == a->slabs - 1) {
            queue_tiles(&prefetches, &a->source, c->source, share(a->tiles, TILE_ROWS, task + 1, a->tasks),
                       (Range){0, channels});
            /* In the last slab, the sums' plane n overwrites the image's plane n - 1, which is used up and in cache. */
            if (a->stride >= SLAB) sums = (Planes){images.first - sums.plane, sums.plane};
        }
        multiply_planes(a->side, forward_gemm(a, tiles, slab, channels, false), images, kept_filters(a, i), sums,
                        &prefetches);
        restore_images(&a->result, tiles, slab, sums, &c->epilogue);
    }
}

static void convolve_slab(const Round *round, long number, float *own_scratch) {
    const Winograd *a = round->kernel;
    const Convolution *c = &a->convolution;
    long channels = a->source.channels, piece = even_piece(channels, FILTER_CHANNELS, 16);
    Range slab = slab_of(a->result.channels, number, a->slabs);
    Range next_slab = slab_of(a->result.channels, number + 1, a->slabs);
    Planes filters = {own_scratch, a->filter_plane};
    Planes sums = {filters.first + planes_of(a->side) * filters.plane, a->sum_plane};
    for (long first = 0; first < channels; first += piece) {
        Range sources = {first, min(channels, first + piece)};
        transform_filters(a->side, c, sources, slab, filters, length(sources));
        bool last = sources.end == channels;
        Range next = {last ? 0 : sources.end, min(channels, last ? piece : sources.end + piece)};
        Range results = last ? next_slab : slab;
        PrefetchRegions prefetches = {0};
        if (last && length(round->tiles) * a->side * a->side > 9 * piece) /* the larger of the two */
            queue_epilogue(&prefetches, &a->result, &c->epilogue, round->tiles, slab);
        else if (length(results))
            want_filters(&prefetches, &c->geometry, c->w, c->panel, c->transposed ? results : next,
                         c->transposed ? next : results);
        multiply_planes(a->side, forward_gemm(a, round->tiles, slab, length(sources), first > 0),
                        (Planes){round->planes.first + first, round->planes.plane}, filters, sums, &prefetches);
    }
    restore_images(&a->result, round->tiles, slab, sums, &c->epilogue);
}

static void slab_task(const void *arguments, long task, int worker) {
    const Round *round = arguments;
    const Winograd *a = round->kernel;
    convolve_slab(round, task, get_thread_scratch(&a->thread_scratch, task, worker));
}

static void repeating_task(const void *arguments, long task, int worker) {
    const Winograd *a = arguments;
    float *images = get_thread_scratch(&a->thread_scratch, task, worker), *own_scratch = images + planes_of(a->side) * a->image_plane;
    const Round own = {a, .tiles = {0, a->tiles}, {images, a->image_plane}};
    const Range slabs = share(a->slabs, 1, task, a->tasks);
    transform_images(&a->source, own.tiles, a->convolution.source, a->zeros, own.planes, a->stride);
    for (long slab = slabs.begin; slab < slabs.end; slab++) convolve_slab(&own, slab, own_scratch);
}

BIND(winograd_convolution, Winograd) {
    const Geometry *g = &a->convolution.geometry;
    POSITIVE(side);
    bind_convolution(&a->convolution, binder);
    tile_geometry(g, binder, a->side, a->convolution.transposed, &a->source, &a->result);
    if (binder->error[0]) return;
    long planes = planes_of(a->side), channels = a->source.channels;
    a->tiles = g->batch * a->result.down * a->result.across;
    a->stride = padded_stride(channels);
    a->slabs = ceil_div(a->result.channels, SLAB);
    const bool few_tiles = a->tiles <= min(ROUND_TILES, REPEATED_SIZE / planes / a->stride);
    a->repeats_tiles = few_tiles && THREADS > 1 && a->result.channels >= SLAB * THREADS;
    a->keeps_filters = !a->repeats_tiles && planes * channels * a->slabs * SLAB <= SHARED_SIZE &&
                       a->tiles >= TASK_TILES * THREADS;
    SCRATCH(zeros, channels);
    if (a->keeps_filters) {
        a->tasks = round_up(ceil_div(a->tiles, TASK_TILES), THREADS);
        a->block = ceil_div(ceil_div(a->tiles, TILE_ROWS), a->tasks) * TILE_ROWS;
    } else {
        a->slabs = count_slabs(a->result.channels, THREADS);
        a->tasks = a->repeats_tiles ? THREADS : a->slabs;
        a->block = a->repeats_tiles ? a->tiles : round_size(a->tiles, planes * a->stride);
    }
    a->image_plane = plane_stride(a->block * a->stride);
    a->filter_plane = plane_stride((a->keeps_filters ? channels : min(channels, FILTER_CHANNELS)) * SLAB);
    a->sum_plane = plane_stride(a->block * SLAB);
    SCRATCH(shared, planes * (a->keeps_filters ? a->slabs * a->filter_plane : a->repeats_tiles ? 0 : a->image_plane));
    const long images = a->keeps_filters || a->repeats_tiles ? a->image_plane : 0;
    bind_thread_scratch(&a->thread_scratch, binder, a->tasks, planes * (a->sum_plane + images + (a->keeps_filters ? 0 : a->filter_plane)));
}
RUN(winograd_convolution, Winograd) {
    fill_zeros(a->zeros, a->source.channels);
    if (a->repeats_tiles) return parallel(a->tasks, repeating_task, a);
    if (a->keeps_filters) {
        parallel(a->slabs * ceil_div(a->source.channels, 16), filter_task, a);
        parallel(a->tasks, tiles_task, a);
        return;
    }
    Round round = {a, &a->source, a->convolution.source, a->zeros, .planes = {a->shared, a->image_plane}, a->stride};
    run_rounds(round, a->tiles, a->block, a->slabs, slab_task);
}

/* With a small filter each task sums a whole transformed gradient over its tiles, and restores it once. Else the
 * threads share rounds, and each restores its slab a few channels at a time. Where there are more threads than
 * slabs, the channels of each slab are divided into bands. */
typedef struct {
    FilterGradient gradient;
    Tiling source, result;
    bool keeps_sums;
    long side, tiles, slabs, bands, block;
    long stride, image_plane, derivative_plane, sum_plane;
    float *zeros, *shared;
    ThreadScratch thread_scratch;
} WinogradGradient;

static Block gradient_gemm(const WinogradGradient *a, Range tiles, Range slab, long channels, bool accumulate) {
    return (Block){channels, round_up(length(slab), LANES), length(tiles), .a_row = 1, .a_depth = a->stride,
                   .b_depth = length(tiles), .c_row = SLAB, .accumulate = accumulate};
}

static void tiles_gradient_task(const void *arguments, long task, int worker) {
    const WinogradGradient *a = arguments;
    const Geometry *g = &a->gradient.geometry;
    long planes = planes_of(a->side);
    Range part = share(a->tiles, 1, task, a->gradient.parts), channels = {0, g->channels};
    Planes images = {get_thread_scratch(&a->thread_scratch, task, worker), a->image_plane};
    Planes derivatives = {images.first + planes * images.plane, a->derivative_plane};
    for (long tile = part.begin; tile < part.end; tile += a->block) {
        Range tiles = {tile, min(part.end, tile + a->block)}, next = {tiles.end, min(part.end, tiles.end + a->block)};
        transform_images(&a->source, tiles, a->gradient.x, a->zeros, images, a->stride);
        for (long i = 0; i < a->slabs; i++) {
            Range slab = slab_of(g->filters, i, a->slabs);
            Planes sums = {derivatives.first + planes * (derivatives.plane + i * a->sum_plane), a->sum_plane};
            transform_derivatives(&a->result, tiles, slab, a->gradient.dy, a->zeros, derivatives);
            PrefetchRegions prefetches = {0};
            bool last = i == a->slabs - 1;
            queue_tiles(&prefetches, &a->result, a->gradient.dy, last ? next : tiles,
                       slab_of(g->filters, last ? 0 : i + 1, a->slabs));
            if (last) queue_tiles(&prefetches, &a->source, a->gradient.x, next, channels);
            multiply_planes(a->side, gradient_gemm(a, tiles, slab, g->channels, tile > part.begin), images,
                            derivatives, sums, &prefetches);
            if (!length(next)) restore_filters(a->side, g, channels, slab, sums, partial_of(&a->gradient, task), false);
        }
    }
}

static void slab_gradient_task(const void *arguments, long task, int worker) {
    const Round *round = arguments;
    const WinogradGradient *a = round->kernel;
    const Geometry *g = &a->gradient.geometry;
    Range slab = slab_of(g->filters, task / a->bands, a->slabs);
    Range band = share(g->channels, 16, task % a->bands, a->bands);
    Planes derivatives = {get_thread_scratch(&a->thread_scratch, task, worker), a->derivative_plane};
    Planes sums = {derivatives.first + planes_of(a->side) * derivatives.plane, a->sum_plane};
    transform_derivatives(&a->result, round->tiles, slab, a->gradient.dy, a->zeros, derivatives);
    for (long first = band.begin; first < band.end; first += GRADIENT_CHANNELS) {
        Range channels = {first, min(band.end, first + GRADIENT_CHANNELS)};
        PrefetchRegions prefetches = {0};
        want_filters(&prefetches, g, a->gradient.dw, false, channels, slab);
        multiply_planes(a->side, gradient_gemm(a, round->tiles, slab, length(channels), false),
                        (Planes){round->planes.first + first, round->planes.plane}, derivatives, sums, &prefetches);
        restore_filters(a->side, g, channels, slab, sums, a->gradient.dw, round->tiles.begin > 0);
    }
}

BIND(winograd_filter_gradient, WinogradGradient) {
    const Geometry *g = &a->gradient.geometry;
    POSITIVE(side);
    bind_filter_gradient(&a->gradient, binder);
    tile_geometry(g, binder, a->side, false, &a->source, &a->result);
    if (binder->error[0]) return;
    long planes = planes_of(a->side);
    a->tiles = g->batch * a->result.down * a->result.across;
    a->stride = padded_stride(g->channels);
    a->slabs = ceil_div(g->filters, SLAB);
    long queue = min(THREADS, a->tiles / TASK_TILES);
    long parts = min(queue, SUMS_SIZE / (planes * g->channels * a->slabs * SLAB));
    a->bands = max(1, min(THREADS / count_slabs(g->filters, THREADS), g->channels / 32));
    a->keeps_sums = parts > 0 && parts >= min(queue, count_slabs(g->filters, THREADS) * a->bands);
    if (a->keeps_sums) {
        a->block = even_piece(ceil_div(a->tiles, parts), TASK_TILES, 1);
    } else {
        a->slabs = count_slabs(g->filters, THREADS);
        a->block = round_size(a->tiles, planes * a->stride);
    }
    a->image_plane = plane_stride(a->block * a->stride);
    a->derivative_plane = plane_stride(a->block * SLAB);
    a->sum_plane = plane_stride((a->keeps_sums ? g->channels : GRADIENT_CHANNELS) * SLAB);
    bind_partials(&a->gradient, binder, a->keeps_sums ? parts : 1);
    SCRATCH(zeros, max(g->channels, g->filters));
    SCRATCH(shared, a->keeps_sums ? 0 : planes * a->image_plane);
    long own = a->derivative_plane + (a->keeps_sums ? a->image_plane + a->slabs * a->sum_plane : a->sum_plane);
    bind_thread_scratch(&a->thread_scratch, binder, a->keeps_sums ? parts : a->slabs * a->bands, planes * own);
}
RUN(winograd_filter_gradient, WinogradGradient) {
    fill_zeros(a->zeros, max(a->source.channels, a->result.channels));
    if (a->keeps_sums) {
        parallel(a->gradient.parts, tiles_gradient_task, a);
        return add_partials(&a->gradient);
    }
    Round round = {a, &a->source, a->gradient.x, a->zeros, .planes = {a->shared, a->image_plane}, a->stride};
    run_rounds(round, a->tiles, a->block, a->slabs * a->bands, slab_gradient_task);
}
