/* Direct convolution of (batch, channels, height, width) images with too few channels to fill a vector.
 *
 * A band of rows is first "staged": copied to scratch with its padding. The copy has a plane for each channel and each
 * phase, where a pixel's phase is its position modulo the stride. Rows are equally far apart in all planes (the pitch).
 * Each cell of the filter therefore multiplies one unbroken run of the copy, and vectors can run across the ends of
 * rows. The results that fall between two rows are never used.
 */
#include "conv_block.h"

enum { MAX_STRIDE = 4 };
/* Floats staged at a time. With AVX-512 they must fit the first-level cache. For narrower vectors the second-level
 * cache is fast enough, and a larger band is read faster from memory. */
enum { BAND_SIZE = LANES == 16 ? 3072 : 24576 };

/* Cell (i, j) of plane (c, p, q) is pixel (c, i stride_y + p - top, j stride_x + q - left), or 0 outside. */
typedef struct {
    long channels, height, width, stride_y, stride_x, top, left;
    long rows, pitch, plane; /* rows of the image in a band, and the distances between staged rows and planes */
    long band, bands; /* of rows that are computed */
} Stage;

INLINE long stage_planes(const Stage *s) { return s->channels * s->stride_y * s->stride_x; }
INLINE long band_size(const Stage *s, long rows) { return round_up(rows * s->pitch, SLAB); }

/* For `rows` x `columns` results, each of which reads pixels up to `down` rows and `across` columns from its first. */
static void size_stage(Stage *s, long rows, long columns, long down, long across) {
    long extra_rows = down / s->stride_y, extra_columns = across / s->stride_x;
    s->pitch = columns + extra_columns;
    s->band = even_piece(rows, max(max(1, 2 * extra_rows), BAND_SIZE / (stage_planes(s) * s->pitch)), 1);
    s->rows = (s->band - 1) * s->stride_y + down + 1;
    s->bands = ceil_div(rows, s->band);
    s->plane = round_up((s->band + extra_rows) * s->pitch + extra_columns + SLAB, 16);
}

/* Deals the pixels of a row out in turn to `stride` phases. Pixel i goes to to[i % stride][i / stride]. */
INLINE void deal_row(const long stride, float *const *to, const float *from, long count) {
    if (stride == 1) return copy_floats(to[0], from, count);
    if (stride > 2) {
        for (long phase = 0; phase < stride; phase++)
            for (long i = phase, j = 0; i < count; i += stride) to[phase][j++] = from[i];
        return;
    }
    float *even = to[0], *odd = to[1];
    for (; count >= 2 * LANES; count -= 2 * LANES, from += 2 * LANES, even += LANES, odd += LANES) {
        vec low = load(from), high = load(from + LANES);
        store(even, even_lanes(low, high)), store(odd, odd_lanes(low, high));
    }
    if (!count) return;
    vec low = load_part(from, count), high = load_part(from + LANES, count - LANES);
    store_part(even, even_lanes(low, high), (count + 1) / 2), store_part(odd, odd_lanes(low, high), count / 2);
}

INLINE void stage_rows(const long stride, const Stage s, const float *images, long sample, long first_row,
                       float *planes) {
    const Range real = inside(s.pitch * stride, -s.left, 1, s.width);
    if (!length(real)) return;
    for (long c = 0; c < s.channels; c++) {
        const float *image = images + (sample * s.channels + c) * s.height * s.width + real.begin - s.left;
        for (long row = 0, i = 0, p = 0, y = first_row * s.stride_y - s.top; row < s.rows; row++, y++) {
            float *line = planes + (c * s.stride_y + p) * stride * s.plane + i * s.pitch, *to[MAX_STRIDE] = {0};
            if (y >= 0 && y < s.height) {
                for (long q = 0; q < stride; q++)
                    to[q] = line + (real.begin + q) % stride * s.plane + (real.begin + q) / stride;
                deal_row(stride, to, image + y * s.width, length(real));
            } else {
                for (long q = 0; q < stride; q++) fill_zeros(line + q * s.plane, s.pitch);
            }
            if (++p == s.stride_y) p = 0, i++;
        }
    }
}

/* The columns of padding are not written: `planes` starts as zeros. */
static void stage_band(const Stage *s, const float *images, long sample, long first_row, float *planes) {
    if (s->stride_x == 1) stage_rows(1, *s, images, sample, first_row, planes);
    else if (s->stride_x == 2) stage_rows(2, *s, images, sample, first_row, planes);
    else stage_rows(s->stride_x, *s, images, sample, first_row, planes);
}

/* The rows that a band will be staged from, for the band before it to fetch while it multiplies. */
static Prefetch band_prefetch(const Stage *s, const float *images, long band, Range bands) {
    if (band < bands.begin || band >= bands.end) return (Prefetch){0};
    long area = s->height * s->width, top = band % s->bands * s->band * s->stride_y - s->top;
    Range rows = inside(s->rows, top, 1, s->height);
    if (!length(rows)) return (Prefetch){0};
    return (Prefetch){images + band / s->bands * s->channels * area + (top + rows.begin) * s->width, s->channels,
                   length(rows) * s->width, area};
}

static void stage_input(Stage *s, const Geometry *g) {
    *s = (Stage){g->channels, g->height, g->width, g->stride_y, g->stride_x, g->top, g->left};
    size_stage(s, g->out_height, g->out_width, (g->rows - 1) * g->dilation_y, (g->columns - 1) * g->dilation_x);
}

/* The offset of each term, in the filter's order. */
static void compute_k_offsets(const Stage *s, const Geometry *g, long *offsets) {
    for (long y = 0; y < g->rows * g->dilation_y; y += g->dilation_y) {
        for (long x = 0; x < g->columns * g->dilation_x; x += g->dilation_x) {
            long phase = y % s->stride_y * s->stride_x + x % s->stride_x;
            long first = phase * s->plane + y / s->stride_y * s->pitch + x / s->stride_x;
            for (long c = 0; c < g->channels; c++) *offsets++ = first + c * s->stride_y * s->stride_x * s->plane;
        }
    }
}

/* Some rows of one channel of the result. Pixel j of row i has its sum at
 * sums[i * pitch + j % phases * distance + j / phases], and goes to at + i * step + j. */
typedef struct {
    long channel, at, step, rows, width;
    const float *sums;
    long pitch, phases, distance;
} Rows;

INLINE vec sums_at(const long phases, const Rows *r, long j) {
    if (phases == 1) return load(r->sums + j);
    if (phases == 2) return zip_low(load(r->sums + j / 2), load(r->sums + r->distance + j / 2));
    vec sums = splat(0);
    for (long i = j; i < min(r->width, j + LANES); i++) sums[i - j] = r->sums[i % phases * r->distance + i / phases];
    return sums;
}

INLINE void end_phases(const long phases, const Epilogue e, Rows r) {
    const float scale = e.scale ? e.scale[r.channel] : 1, shift = e.shift ? e.shift[r.channel] : 0;
    const long whole = (r.width - 1) / LANES * LANES;
    for (long i = 0; i < r.rows; i++, r.sums += r.pitch, r.at += r.step) {
        for (long j = 0; j < whole; j += LANES) put_result(&e, sums_at(phases, &r, j) * scale + shift, r.at + j, LANES);
        put_result(&e, sums_at(phases, &r, whole) * scale + shift, r.at + whole, r.width - whole);
    }
}

static void end_rows(const Epilogue *e, const Rows *rows) {
    if (rows->phases == 1) end_phases(1, *e, *rows);
    else if (rows->phases == 2) end_phases(2, *e, *rows);
    else end_phases(rows->phases, *e, *rows);
}

typedef struct {
    Convolution convolution;
    Stage stage;
    long tasks, *offsets;
    /* When transposed, each phase of the stride is a convolution of its own, with these terms and weights. */
    long *phase_starts;
    float *weights;
    ThreadScratch thread_scratch;
} Planar;

static void forward_band(const Planar *a, long sample, long first_row, const float *planes, float *sums, Prefetch prefetch) {
    const Geometry *g = &a->convolution.geometry;
    long rows = min(a->stage.band, g->out_height - first_row), size = band_size(&a->stage, rows);
    Block m = {g->filters, size, depth_of(g), a->convolution.w, 1, g->filters, planes, .c = sums, size, .prefetch = prefetch};
    multiply_shifted(&m, a->offsets);
    for (long f = 0; f < g->filters; f++) {
        long at = ((sample * g->filters + f) * g->out_height + first_row) * g->out_width;
        end_rows(&a->convolution.epilogue,
                 &(Rows){f, at, g->out_width, rows, g->out_width, sums + f * size, a->stage.pitch, 1});
    }
}

static void gather_phases(const Planar *a) {
    const Geometry *g = &a->convolution.geometry;
    const Stage *s = &a->stage;
    long term = 0;
    for (long phase = 0; phase < g->stride_y * g->stride_x; phase++) {
        a->phase_starts[phase] = term;
        for (long cell = 0; cell < g->rows * g->columns; cell++) {
            long y = phase / g->stride_x + g->top - cell / g->columns * g->dilation_y;
            long x = phase % g->stride_x + g->left - cell % g->columns * g->dilation_x;
            if (y % g->stride_y || x % g->stride_x) continue;
            for (long f = 0; f < g->filters; f++, term++) {
                a->offsets[term] = f * s->plane + (y / g->stride_y + s->top) * s->pitch + x / g->stride_x + s->left;
                for (long c = 0; c < g->channels; c++)
                    a->weights[term * g->channels + c] = a->convolution.w[(cell * g->channels + c) * g->filters + f];
            }
        }
    }
    a->phase_starts[g->stride_y * g->stride_x] = term;
}

static void transposed_band(const Planar *a, long sample, long first_row, const float *planes, float *sums,
                            Prefetch prefetch) {
    const Geometry *g = &a->convolution.geometry;
    long size = band_size(&a->stage, a->stage.band);
    for (long p = 0; p < g->stride_y; p++) {
        for (long q = 0; q < g->stride_x; q++) {
            const long *terms = a->phase_starts + p * g->stride_x + q;
            Block m = {g->channels, size, terms[1] - terms[0], a->weights + terms[0] * g->channels, 1, g->channels,
                       planes, .c = sums + q * g->channels * size, size};
            if (p + q == 0) m.prefetch = prefetch;
            multiply_shifted(&m, a->offsets + terms[0]);
        }
        long y = first_row * g->stride_y + p, rows = length(inside(a->stage.band, y, g->stride_y, g->height));
        for (long c = 0; c < g->channels; c++) {
            long at = ((sample * g->channels + c) * g->height + y) * g->width;
            end_rows(&a->convolution.epilogue, &(Rows){c, at, g->stride_y * g->width, rows, g->width, sums + c * size,
                                                     a->stage.pitch, g->stride_x, g->channels * size});
        }
    }
}

static void planar_task(const void *arguments, long task, int worker) {
    const Planar *a = arguments;
    const Stage *s = &a->stage;
    float *planes = get_thread_scratch(&a->thread_scratch, task, worker), *sums = planes + stage_planes(s) * s->plane;
    fill_zeros(planes, sums - planes);
    Range bands = share(a->convolution.geometry.batch * s->bands, 1, task, a->tasks);
    for (long band = bands.begin; band < bands.end; band++) {
        long sample = band / s->bands, first_row = band % s->bands * s->band;
        stage_band(s, a->convolution.source, sample, first_row, planes);
        Prefetch prefetch = band_prefetch(s, a->convolution.source, band + 1, bands);
        (a->convolution.transposed ? transposed_band : forward_band)(a, sample, first_row, planes, sums, prefetch);
    }
}

BIND(planar_convolution, Planar) {
    const Geometry *g = &a->convolution.geometry;
    Stage *s = &a->stage;
    bind_convolution(&a->convolution, binder);
    REQUIRE(g->groups == 1 && g->stride_x <= MAX_STRIDE && !binder->error[0]);
    long sum_planes = g->filters;
    if (a->convolution.transposed) {
        long top = -floor_div(g->top - (g->rows - 1) * g->dilation_y, g->stride_y);
        long left = -floor_div(g->left - (g->columns - 1) * g->dilation_x, g->stride_x);
        *s = (Stage){g->filters, g->out_height, g->out_width, 1, 1, top, left};
        size_stage(s, ceil_div(g->height, g->stride_y), ceil_div(g->width, g->stride_x),
                   top + ceil_div(g->top, g->stride_y), left + ceil_div(g->left, g->stride_x));
        sum_planes = g->stride_x * g->channels;
        SCRATCH(phase_starts, g->stride_y * g->stride_x + 1); SCRATCH(weights, filter_size(g));
    } else {
        stage_input(s, g);
    }
    SCRATCH(offsets, g->rows * g->columns * s->channels);
    a->tasks = min(g->batch * s->bands, 4 * THREADS);
    bind_thread_scratch(&a->thread_scratch, binder, a->tasks, stage_planes(s) * s->plane + sum_planes * band_size(s, s->band) + LANES);
}
RUN(planar_convolution, Planar) {
    if (a->convolution.transposed) gather_phases(a);
    else compute_k_offsets(&a->stage, &a->convolution.geometry, a->offsets);
    parallel(a->tasks, planar_task, a);
}

typedef struct {
    FilterGradient gradient;
    Stage input, derivative;
    long *offsets;
    ThreadScratch thread_scratch;
} PlanarGradient;

enum { DOT_K = 4, DOT_FILTERS = REGISTERS * 3 / 16 };

/* Adds to sums[term][filter], lane by lane, the products of DOT_K terms with some filters' derivatives. */
INLINE void dot_tile(const int filters, const PlanarGradient *a, const float *x, const long *offsets, const float *dy,
                     long size, vec *sums) {
    const long plane = a->derivative.plane, stride = a->gradient.geometry.filters;
    vec tile[DOT_K][DOT_FILTERS] = {0};
    for (long i = 0; i < size; i += LANES) {
        vec derivatives[DOT_FILTERS];
        UNROLL for (int f = 0; f < filters; f++) derivatives[f] = load_once(dy + f * plane + i);
        UNROLL for (int k = 0; k < DOT_K; k++) {
            const vec term = load_once(x + offsets[k] + i);
            UNROLL for (int f = 0; f < filters; f++) tile[k][f] += term * derivatives[f];
        }
    }
    UNROLL for (int k = 0; k < DOT_K; k++)
        UNROLL for (int f = 0; f < filters; f++) sums[k * stride + f] += tile[k][f];
}

static void dot_band(const PlanarGradient *a, const float *x, const float *dy, long size, vec *sums,
                     Prefetch next_x, Prefetch next_dy) {
    const long filters = a->gradient.geometry.filters, depth = depth_of(&a->gradient.geometry);
    for (long f = 0, count; f < filters; f += count, dy += count * a->derivative.plane) {
        count = filters - f >= DOT_FILTERS ? DOT_FILTERS : min(3, filters - f);
        for (long k = 0; k < depth; k += DOT_K) {
            if (f == 0) fetch_share(next_x, k, DOT_K, depth), fetch_share(next_dy, k, DOT_K, depth);
            vec *first = sums + k * filters + f;
            if (count == DOT_FILTERS) dot_tile(DOT_FILTERS, a, x, a->offsets + k, dy, size, first);
            else if (count == 3) dot_tile(3, a, x, a->offsets + k, dy, size, first);
            else if (count == 2) dot_tile(2, a, x, a->offsets + k, dy, size, first);
            else dot_tile(1, a, x, a->offsets + k, dy, size, first);
        }
    }
}

static void gradient_task(const void *arguments, long task, int worker) {
    const PlanarGradient *a = arguments;
    const Geometry *g = &a->gradient.geometry;
    const Stage *s = &a->input;
    float *x = get_thread_scratch(&a->thread_scratch, task, worker), *dy = x + stage_planes(s) * s->plane;
    vec *sums = (vec *)(dy + g->filters * a->derivative.plane);
    fill_zeros(x, a->thread_scratch.size);
    /* Backwards: the kernel before this one left the last bands in the cache, and the next one starts at the first. */
    Range bands = share(g->batch * s->bands, 1, task, a->gradient.parts);
    for (long band = bands.end - 1; band >= bands.begin; band--) {
        long sample = band / s->bands, first_row = band % s->bands * s->band;
        stage_band(s, a->gradient.x, sample, first_row, x);
        stage_band(&a->derivative, a->gradient.dy, sample, first_row, dy);
        dot_band(a, x, dy, min(s->band, g->out_height - first_row) * s->pitch, sums,
                 band_prefetch(s, a->gradient.x, band - 1, bands),
                 band_prefetch(&a->derivative, a->gradient.dy, band - 1, bands));
    }
    float *dw = partial_of(&a->gradient, task);
    for (long i = 0, size = filter_size(g); i < size; i++) dw[i] = sum_lanes(sums[i]);
}

BIND(planar_filter_gradient, PlanarGradient) {
    const Geometry *g = &a->gradient.geometry;
    const Stage *s = &a->input;
    bind_filter_gradient(&a->gradient, binder);
    REQUIRE(g->groups == 1 && g->stride_x <= MAX_STRIDE && !binder->error[0]);
    stage_input(&a->input, g);
    a->derivative = (Stage){g->filters, g->out_height, g->out_width, 1, 1, .rows = s->band, .pitch = s->pitch,
                            .plane = band_size(s, s->band) + 16, .band = s->band, .bands = s->bands};
    long terms = round_up(depth_of(g), DOT_K);
    bind_partials(&a->gradient, binder, min(g->batch * s->bands, THREADS));
    SCRATCH(offsets, terms);
    bind_thread_scratch(&a->thread_scratch, binder, a->gradient.parts,
               stage_planes(s) * s->plane + g->filters * (a->derivative.plane + terms * LANES));
}
RUN(planar_filter_gradient, PlanarGradient) {
    const Geometry *g = &a->gradient.geometry;
    compute_k_offsets(&a->input, g, a->offsets);
    for (long k = depth_of(g); k % DOT_K; k++) a->offsets[k] = 0;
    parallel(a->gradient.parts, gradient_task, a);
    add_partials(&a->gradient);
}
