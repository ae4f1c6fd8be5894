/* Int8 depthwise convolution on vectors. A lane is a channel, and its quad is four rows of one column of the window.
 *
 * For each panel, a band stages (output rows, groups of four window rows, padded columns, vectors) of quads. It is whole
 * rows of the output, or one of `row_parts` parts of a long row. */
#ifndef PORTABLE

#include "int8_panel.h"

typedef struct {
    PanelConvolution shared;
    long row_groups, row_parts;
    long cell_vectors; /* those of the widest panel */
} Int8Depthwise;

/* Where a band's inputs are, in the images and in its scratch. */
typedef struct {
    Range output_rows;
    long first_column, column_count; /* of the inputs, with padding */
    long cell_bytes;
} Region;

INLINE void stage_pixels(int8_t *to, long cell_bytes, bvec rows[4], const int vector_count, const bool dot) {
    const int vector_bytes = VECTOR_BYTES * get_input_bytes(dot);
    bvec quads[4];
    interleave_rows(rows, quads);
    UNROLL for (int j = 0; j < 4; j++)
        stage_quads(to + j / vector_count * cell_bytes + j % vector_count * vector_bytes, quads[j], dot);
}

/* Stages `count` pixels of up to four rows, of which NULL is padding. It may write three cells past its end. */
INLINE void stage_row_group(const Int8Depthwise *a, const Panel *panel, int8_t *to, long cell_bytes,
                            const int8_t *const sources[4], const int8_t *last_source, long count, const int row_count,
                            const int vector_count, const bool dot) {
    const long stride = a->shared.geometry.channels, group = 4 / vector_count;
    const int8_t *end = a->shared.x + x_size(&a->shared.geometry);
    const long loadable = last_source ? count_loadable_pixels(last_source, end, stride, vector_count, count) : count;
    const bvec padding = splat_byte(a->shared.x_zero_point ^ INPUT_OFFSET);
    bvec rows[4];
    long i = 0;
    for (; i < loadable; i += group, to += group * cell_bytes) {
        UNROLL for (int row = 0; row < 4; row++) {
            if (row >= row_count) rows[row] = rows[row - 1]; /* its weights are zero */
            else if (!sources[row]) rows[row] = padding;
            else rows[row] = load_pixels(sources[row] + i * stride, stride, vector_count) ^ (int8_t)INPUT_OFFSET;
        }
        stage_pixels(to, cell_bytes, rows, vector_count, dot);
    }
    for (; i < count; i += group, to += group * cell_bytes) {
        bvec last_rows[4];
        for (int row = 0; row < 4; row++) {
            last_rows[row] = padding;
            if (!sources[row]) continue;
            const int8_t *from = sources[row] + i * stride;
            load_last_pixels(&last_rows[row], from, stride, vector_count, count - i, panel->channel_count);
            last_rows[row] ^= (int8_t)INPUT_OFFSET;
        }
        stage_pixels(to, cell_bytes, last_rows, vector_count, dot);
    }
}

/* Each write may pass its end, so they go in the order of their addresses. */
INLINE void stage_region(const Int8Depthwise *a, const Region *region, const Panel *panel, int8_t *to,
                         const int vector_count, const bool dot) {
    const Geometry g = a->shared.geometry;
    const Range columns = inside(region->column_count, region->first_column, 1, g.width);
    const long cell_bytes = region->cell_bytes, row_bytes = region->column_count * cell_bytes;
    const bvec padding = stage_padding(&a->shared);
    long sample = region->output_rows.begin / g.out_height, output_row = region->output_rows.begin % g.out_height;
    for (long remaining = length(region->output_rows); remaining > 0; remaining--) {
        for (long first = 0; first < g.rows; first += QUAD, to += row_bytes) {
            const int8_t *sources[4], *last_source = NULL;
            UNROLL for (int i = 0; i < 4; i++) {
                const long row = output_row * g.stride_y + (first + i) * g.dilation_y - g.top;
                const long pixel = (sample * g.height + row) * g.width + region->first_column + columns.begin;
                const bool is_inside = first + i < g.rows && row >= 0 && row < g.height && length(columns);
                sources[i] = is_inside ? last_source = a->shared.x + pixel * g.channels + panel->first_channel : NULL;
            }
            fill_bytes(to, columns.begin * cell_bytes, padding);
            int8_t *cells = to + columns.begin * cell_bytes;
            if (g.rows - first < 4)
                stage_row_group(a, panel, cells, cell_bytes, sources, last_source, length(columns), 3, vector_count, dot);
            else
                stage_row_group(a, panel, cells, cell_bytes, sources, last_source, length(columns), 4, vector_count, dot);
            fill_bytes(to + columns.end * cell_bytes, row_bytes - columns.end * cell_bytes, padding);
        }
        if (++output_row == g.out_height) output_row = 0, sample++;
    }
}

static void convolve_band(const void *arguments, long task, int worker) {
    const Int8Depthwise *a = arguments;
    const PanelConvolution *shared = &a->shared;
    const Geometry *g = &shared->geometry;
    const long band_index = task % shared->band_count;
    const Range columns = share(g->out_width, 1, band_index % a->row_parts, a->row_parts);
    const Region region = {
        .output_rows = share(g->batch * g->out_height, 1, band_index / a->row_parts, shared->band_count / a->row_parts),
        .first_column = columns.begin * g->stride_x - g->left,
        .column_count = (length(columns) - 1) * g->stride_x + (g->columns - 1) * g->dilation_x + 1,
        .cell_bytes = a->cell_vectors * VECTOR_BYTES * get_input_bytes(shared->dot),
    };
    Band band = get_band(shared, task, worker);
    band.first_pixel = region.output_rows.begin * g->out_width + columns.begin;
    band.pixel_count = length(region.output_rows) * length(columns);
    const long row_bytes = region.column_count * region.cell_bytes;
    for (long i = 0; i < a->row_groups; i++)
        fill_offsets(band.quad_offsets + i * g->columns, g->columns, i * row_bytes, g->dilation_x * region.cell_bytes);
    for (long i = 0; i < length(region.output_rows); i++)
        fill_offsets(band.pixel_offsets + i * length(columns), length(columns), i * a->row_groups * row_bytes,
                     g->stride_x * region.cell_bytes);

    const Range vectors = share(shared->vector_count, MAX_PANEL_VECTORS, task / shared->band_count, shared->slice_count);
    for (long vector = vectors.begin; vector < vectors.end;) {
        const Panel panel = select_panel(vector, vectors.end, g->filters);
        if (shared->dot) WITH_CONSTANT_COUNT(panel.vector_count, stage_region(a, &region, &panel, band.inputs, COUNT, true));
        else WITH_CONSTANT_COUNT(panel.vector_count, stage_region(a, &region, &panel, band.inputs, COUNT, false));
        convolve_panel(shared, &band, &panel);
        vector += panel.vector_count;
    }
}

/* A panel's staged quads stay in the first-level cache. */
static void plan_bands(Int8Depthwise *a, Binder *binder) {
    enum { BAND_INPUTS = 1536 * LANES };
    PanelConvolution *shared = &a->shared;
    const Geometry *g = &shared->geometry;
    const long row_count = g->batch * g->out_height, window_width = (g->columns - 1) * g->dilation_x + 1;
    const long column_inputs = a->row_groups * a->cell_vectors * VECTOR_BYTES;
    const long max_columns = max(BAND_INPUTS / column_inputs, 2 * window_width);
    a->row_parts = ceil_div(g->out_width, (max_columns - window_width) / g->stride_x + 1);
    const long part_pixels = ceil_div(g->out_width, a->row_parts);
    const long column_count = (part_pixels - 1) * g->stride_x + window_width;
    const long max_rows = a->row_parts > 1 ? 1 : min(max_columns / column_count, row_count);

    const long task_count = count_panel_tasks(shared, THREADS);
    long row_bands = max(ceil_div(row_count, max_rows), task_count);
    if (task_count >= THREADS) row_bands = round_up(row_bands, THREADS);
    shared->band_count = min(row_bands, row_count) * a->row_parts;
    shared->slice_count = min(ceil_div(task_count, shared->band_count), ceil_div(shared->vector_count, MAX_PANEL_VECTORS));
    shared->max_band_pixels = max_rows * part_pixels;
    bind_band_scratch(shared, binder, max_rows * column_count * column_inputs + 3 * a->cell_vectors * VECTOR_BYTES);
}

BIND(int8_panel_depthwise, Int8Depthwise) {
    const Geometry *g = &a->shared.geometry;
    bind_geometry(&a->shared.geometry, binder);
    if (binder->error[0]) return;
    REQUIRE(g->groups == g->channels && g->groups == g->filters);
    a->row_groups = ceil_div(g->rows, QUAD);
    a->shared.is_depthwise = true;
    a->shared.quad_count = a->row_groups * g->columns;
    a->shared.vector_count = ceil_div(g->filters, LANES);
    a->cell_vectors = select_panel(0, a->shared.vector_count, g->filters).vector_count;
    bind_panel_convolution(&a->shared, binder);
    plan_bands(a, binder);
}
RUN(int8_panel_depthwise, Int8Depthwise) { parallel(a->shared.band_count * a->shared.slice_count, convolve_band, a); }

#endif
