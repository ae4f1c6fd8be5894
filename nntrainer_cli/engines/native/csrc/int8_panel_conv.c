/* Int8 convolution of any geometry, and dense layers, on vectors. A band is whole rows of the output.
 *
 * The padded images of the batch count as one tall image, of which a band stages some rows. A window is then read in
 * runs of contiguous inputs, each rounded up to whole quads, whose surplus weights are zero. A run has `run_rows` x
 * `run_columns` cells. */
#ifndef PORTABLE

#include "int8_panel.h"

typedef struct {
    PanelConvolution shared;
    long run_rows, run_columns, run_quads;
    long group_vectors;
    long padded_height, padded_width, window_height;
} Int8Convolution;

/* The row of the tall image at which the windows of an output row start. */
static long find_padded_row(const Int8Convolution *a, long output_row) {
    const Geometry *g = &a->shared.geometry;
    return output_row / g->out_height * a->padded_height + output_row % g->out_height * g->stride_y;
}

/* Stages `rows` of the tall image. Each write may pass its end, so they go in the order of their addresses. */
INLINE void stage_rows(const Int8Convolution *a, int8_t *to, Range rows, const bool dot) {
    const Geometry g = a->shared.geometry;
    const long cell_bytes = g.channels * get_input_bytes(dot), row_bytes = a->padded_width * cell_bytes;
    const long left = min(g.left, a->padded_width), width = min(g.width, a->padded_width - left);
    const bool is_contiguous = width == g.width && width == a->padded_width;
    const int8_t *x = a->shared.x, *end = x + x_size(&g);
    const bvec padding = stage_padding(&a->shared);
    long sample = rows.begin / a->padded_height, row = rows.begin % a->padded_height;
    for (long remaining = length(rows), count; remaining > 0; remaining -= count, to += count * row_bytes) {
        const long image_row = row - g.top;
        count = min(remaining, a->padded_height - row);
        if (image_row < 0 || image_row >= g.height) {
            if (image_row < 0) count = min(count, -image_row);
            fill_bytes(to, count * row_bytes, padding);
        } else {
            count = is_contiguous ? min(count, g.height - image_row) : 1;
            fill_bytes(to, left * cell_bytes, padding);
            const int8_t *from = x + (sample * g.height + image_row) * g.width * g.channels;
            stage_run(to + left * cell_bytes, from, count * width * g.channels, end, dot);
            fill_bytes(to + (left + width) * cell_bytes, row_bytes - (left + width) * cell_bytes, padding);
        }
        row += count;
        if (row == a->padded_height) row = 0, sample++;
    }
    store_bytes(to, padding); /* the last quad may reach here */
}

static void fill_tables(const Int8Convolution *a, const Band *band, Range rows) {
    const Geometry g = a->shared.geometry;
    const long input_bytes = get_input_bytes(a->shared.dot);
    const long cell_bytes = g.channels * input_bytes, row_bytes = a->padded_width * cell_bytes;
    int32_t *to = band->quad_offsets;
    for (long row = 0; row < g.rows; row += a->run_rows)
        for (long column = 0; column < g.columns; column += a->run_columns, to += a->run_quads) {
            const long run_offset = row * g.dilation_y * row_bytes + column * g.dilation_x * cell_bytes;
            fill_offsets(to, a->run_quads, run_offset, QUAD * input_bytes);
        }
    to = band->pixel_offsets;
    long row = rows.begin % g.out_height, start = 0;
    for (long remaining = length(rows), count; remaining > 0; remaining -= count, to += count * g.out_width) {
        count = g.out_width == 1 ? min(remaining, g.out_height - row) : 1;
        fill_offsets(to, count * g.out_width, start, g.out_width == 1 ? g.stride_y * row_bytes : g.stride_x * cell_bytes);
        start += count * g.stride_y * row_bytes;
        row += count;
        if (row == g.out_height) row = 0, start += (a->window_height - g.stride_y) * row_bytes;
    }
}

static void convolve_band(const void *arguments, long task, int worker) {
    const Int8Convolution *a = arguments;
    const PanelConvolution *shared = &a->shared;
    const Geometry *g = &shared->geometry;
    const Range rows = share(g->batch * g->out_height, 1, task % shared->band_count, shared->band_count);
    Band band = get_band(shared, task, worker);
    band.first_pixel = rows.begin * g->out_width;
    band.pixel_count = length(rows) * g->out_width;
    fill_tables(a, &band, rows);
    const Range padded_rows = {find_padded_row(a, rows.begin), find_padded_row(a, rows.end - 1) + a->window_height};
    if (shared->dot) stage_rows(a, band.inputs, padded_rows, true);
    else stage_rows(a, band.inputs, padded_rows, false);

    const Range vectors = share(shared->vector_count, MAX_PANEL_VECTORS, task / shared->band_count, shared->slice_count);
    const long group_filters = g->filters / g->groups, group_bytes = g->channels / g->groups * get_input_bytes(shared->dot);
    int8_t *const inputs = band.inputs;
    for (long vector = vectors.begin; vector < vectors.end;) {
        const long group = vector / a->group_vectors, start = group * a->group_vectors;
        Panel panel = select_panel(vector - start, min(vectors.end - start, a->group_vectors), group_filters);
        panel.first_vector = vector;
        panel.first_channel += group * group_filters;
        band.inputs = inputs + group * group_bytes;
        convolve_panel(shared, &band, &panel);
        vector += panel.vector_count;
    }
}

/* A band's inputs stay in the first-level cache, unless the weights are so many that reading them again costs more.
 * Threads get bands of their own, or slices where the weights are larger than the images. */
static void plan_bands(Int8Convolution *a, Binder *binder) {
    enum { MIN_BAND_INPUTS = 1 << 14, MAX_BAND_INPUTS = 1 << 17, MIN_BAND_PIXELS = 48, MAX_BAND_PIXELS = 2048 };
    PanelConvolution *shared = &a->shared;
    const Geometry *g = &shared->geometry;
    const long row_count = g->batch * g->out_height, row_inputs = a->padded_width * g->channels;
    const long weight_bytes = shared->vector_count * shared->quad_count * VECTOR_BYTES;
    const long band_inputs = min(max(weight_bytes / 4, MIN_BAND_INPUTS), MAX_BAND_INPUTS);
    const long cached_rows = band_inputs / row_inputs / max(g->stride_y, a->padded_height / g->out_height);
    const long max_rows = max(min(cached_rows, MAX_BAND_PIXELS / g->out_width), ceil_div(MIN_BAND_PIXELS, g->out_width));

    const long task_count = count_panel_tasks(shared, THREADS);
    shared->band_count = ceil_div(row_count, max_rows);
    shared->slice_count = 1;
    if (shared->band_count < task_count && (weight_bytes > x_size(g) + y_size(g) || row_count < task_count)) {
        const long slice_count = round_up(ceil_div(task_count, shared->band_count), 2);
        shared->slice_count = min(slice_count, ceil_div(shared->vector_count, MAX_PANEL_VECTORS));
    }
    shared->band_count = max(shared->band_count, ceil_div(task_count, shared->slice_count));
    if (shared->slice_count == 1 && task_count >= THREADS) shared->band_count = round_up(shared->band_count, THREADS);
    shared->band_count = min(shared->band_count, row_count);

    /* By the limit, and not by this band count, so that a smaller batch needs no more scratch. */
    const long band_rows = min(max_rows, row_count);
    const long boundary_count = min(ceil_div(band_rows - 1, g->out_height), g->batch - 1);
    const long boundary_rows = boundary_count * max(0, a->window_height - g->stride_y);
    const long padded_rows = (band_rows - 1) * g->stride_y + a->window_height + boundary_rows;
    shared->max_band_pixels = band_rows * g->out_width;
    bind_band_scratch(shared, binder, padded_rows * row_inputs);
}

BIND(int8_panel_convolution, Int8Convolution) {
    const Geometry *g = &a->shared.geometry;
    bind_geometry(&a->shared.geometry, binder);
    POSITIVE(run_rows); POSITIVE(run_columns);
    if (binder->error[0]) return;
    a->window_height = (g->rows - 1) * g->dilation_y + 1;
    a->padded_height = (g->out_height - 1) * g->stride_y + a->window_height;
    a->padded_width = (g->out_width - 1) * g->stride_x + (g->columns - 1) * g->dilation_x + 1;
    REQUIRE(a->run_columns == 1 || (a->run_columns == g->columns && g->dilation_x == 1 && g->groups == 1));
    REQUIRE(a->run_rows == 1 || (a->run_rows == g->rows && g->dilation_y == 1 && g->groups == 1));
    REQUIRE(a->run_rows == 1 || a->run_columns == a->padded_width);
    a->run_quads = ceil_div(a->run_rows * a->run_columns * (g->channels / g->groups), QUAD);
    a->group_vectors = ceil_div(g->filters / g->groups, LANES);
    a->shared.quad_count = g->rows / a->run_rows * (g->columns / a->run_columns) * a->run_quads;
    a->shared.vector_count = g->groups * a->group_vectors;
    bind_panel_convolution(&a->shared, binder);
    plan_bands(a, binder);
}
RUN(int8_panel_convolution, Int8Convolution) { parallel(a->shared.band_count * a->shared.slice_count, convolve_band, a); }

#endif
