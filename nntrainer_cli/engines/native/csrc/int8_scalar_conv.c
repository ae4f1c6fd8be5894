/* Int8 convolution and dense layers without vectors.
 *
 * The patches of a tile are expanded to 16 bits once, for all filters of a group. Pixels that fill no tile, such as
 * the one of a dense layer, are multiplied as codes. To bound the scratch, a large window is split into bands of rows,
 * each with its own patches and weights. `base.rows` is then the height of a band.
 */
#include "int8_scalar.h"

typedef struct {
    ScalarConvolution base;
    long group_channels, group_filters, band_count, quad_count;
    long totals_bytes;    /* of the sums of earlier bands, which precede the patches in the scratch */
    long row_quads;       /* of a row of a window, if that is contiguous in x and in whole quads; else 0 */
    bool reads_in_place;  /* whether there is no tile, and each patch is a pixel of x */
} PatchConvolution;

/* The cells of a window, which starts at `origin` of an axis of `size`, that are no padding. */
INLINE Range clip_window(long origin, long cell_count, long dilation, long size) {
    Range cells = {0, cell_count};
    while (cells.begin < cells.end && origin + cells.begin * dilation < 0) cells.begin++;
    while (cells.begin < cells.end && origin + (cells.end - 1) * dilation >= size) cells.end--;
    return cells;
}

/* Copies the window at `cursor` of one group's channels, which start at `x`. The weights ignore the rest of a quad. */
NOINLINE void gather_patch(const PatchConvolution *p, const int8_t *x, const Cursor *cursor, int8_t *patch) {
    const ScalarConvolution *a = &p->base;
    const long row_size = a->columns * p->group_channels, row_step = a->dilation_y * a->width * a->channels;
    const long column_step = a->dilation_x * a->channels;
    long offset = get_window_offset(a, cursor), row_count = a->rows, column_count = a->columns;
    if (!is_window_inside(a, cursor)) {
        const uint32_t padding = splat_quad(a->x_zero_point);
        for (long quad = p->quad_count; quad--;) ((uint32_t *)patch)[quad] = padding;
        const Range rows = clip_window(cursor->top, a->rows, a->dilation_y, a->height);
        const Range columns = clip_window(cursor->left, a->columns, a->dilation_x, a->width);
        offset += rows.begin * row_step + columns.begin * column_step;
        patch += rows.begin * row_size + columns.begin * p->group_channels;
        row_count = length(rows);
        column_count = length(columns);
        if (!row_count || !column_count) return;
    }
    /* A run is the codes of a row that are contiguous in x. */
    long run_size = p->group_channels;
    if (column_step == run_size) run_size *= column_count, column_count = 1;
    for (; column_count--; offset += column_step, patch += run_size)
        for (long row = 0; row < row_count; row++)
            copy_codes(patch + row * row_size, x + offset + row * row_step, run_size);
}

INLINE TileQuad *expand_quads(TileQuad *tile, long pixel, const int8_t *codes, long quad_count) {
    const int8_t *end = codes + 4 * quad_count;
    do expand_quad(tile++, pixel, codes);
    while ((codes += 4) != end);
    return tile;
}

/* Expands the patches of the tile at `cursor`, and advances that past them. */
NOINLINE void gather_tile(const PatchConvolution *p, const int8_t *x, Cursor *cursor, int8_t *scratch) {
    const ScalarConvolution *a = &p->base;
    TileQuad *tile = (TileQuad *)scratch;
    for (long pixel = 0; pixel < TILE_PIXELS; pixel++, advance_cursor(a, cursor)) {
        if (p->row_quads && is_window_inside(a, cursor)) {
            const int8_t *codes = x + get_window_offset(a, cursor);
            TileQuad *next = expand_quads(tile, pixel, codes, p->row_quads);
            for (long row = 1; row < a->rows; row++)
                next = expand_quads(next, pixel, codes += a->dilation_y * a->width * a->channels, p->row_quads);
        } else {
            int8_t *patch = (int8_t *)(tile + p->quad_count);
            gather_patch(p, x, cursor, patch);
            expand_quads(tile, pixel, patch, p->quad_count);
        }
    }
}

/* Multiplies one patch by `pair_count` pairs of filters. An odd pair is multiplied twice. */
static void multiply_pixel(const FilterPair *filters, const int8_t *patch, Sums *sums, long pair_count,
                           long quad_count) {
    for (; pair_count > 0; pair_count -= 2, sums += 4) {
        const FilterPair *second = skip_filter_pairs(filters, pair_count > 1, quad_count);
        multiply_patch(filters, second, patch, sums, quad_count);
        filters = skip_filter_pairs(second, 1, quad_count);
    }
}

/* Adds the `totals` of earlier bands to `sums`, and keeps the result for later ones. */
NOINLINE void add_totals(Sums *totals, Sums *sums, long filter_count, bool is_first) {
    const uint32_t mask = is_first ? 0 : UINT32_MAX;
    for (const Sums *end = sums + filter_count; sums != end; sums++, totals++)
        UNROLL_ALWAYS for (int i = 0; i < TILE_PIXELS; i++)
            totals->pixels[i] = sums->pixels[i] += totals->pixels[i] & mask;
}

/* Returns the patches of `pixel_count` pixels from `cursor` on, which it advances. */
INLINE const int8_t *gather_patches(const PatchConvolution *p, const int8_t *x, Cursor *cursor, int8_t *scratch,
                                    long pixel_count) {
    const int8_t *patches = scratch;
    if (pixel_count == TILE_PIXELS) {
        gather_tile(p, x, cursor, scratch);
    } else {
        if (p->reads_in_place) patches = x + get_window_offset(&p->base, cursor);
        else gather_patch(p, x, cursor, scratch);
        advance_cursor(&p->base, cursor);
    }
    return patches;
}

/* Multiplies the patches of one band by the group of filters from `first` on. Returns the weights after those. */
INLINE const FilterPair *multiply_band(const PatchConvolution *p, const ScalarTask *task, const FilterPair *filters,
                                       const int8_t *patches, long first, long band, long pixel_count) {
    Sums sums[FILTER_BLOCK];
    for (long done = 0; done < p->group_filters; done += FILTER_BLOCK) {
        const long count = min(p->group_filters - done, FILTER_BLOCK), pair_count = (count + 1) >> 1;
        if (pixel_count == 1) multiply_pixel(filters, patches, sums, pair_count, p->quad_count);
        else multiply_tile(filters, (const TileQuad *)patches, sums, pair_count, p->quad_count);
        filters = skip_filter_pairs(filters, pair_count, p->quad_count);
        if (p->totals_bytes) add_totals((Sums *)task->scratch + done, sums, count, band == p->band_count - 1);
        if (!band) requantize_sums(&p->base, sums, get_tile_codes(&p->base, task), first + done, count, pixel_count);
    }
    return filters;
}

/* Bands run from the bottom up, so that the last one advances the task's own cursor. */
static void convolve_part(const void *arguments, long task_index, int worker) {
    const PatchConvolution *p = arguments;
    const ScalarConvolution *a = &p->base;
    ScalarTask task;
    for (start_scalar_task(a, task_index, worker, &task); length(task.pixels);) {
        const long pixel_count = length(task.pixels) < TILE_PIXELS ? 1 : TILE_PIXELS;
        const FilterPair *filters = (const FilterPair *)a->weights;
        const int8_t *x = task.x;
        for (long first = 0; first < a->filters; first += p->group_filters, x += p->group_channels)
            for (long band = p->band_count; band--;) {
                Cursor copy, *cursor = &task.cursor;
                if (band || first + p->group_filters < a->filters) {
                    copy = task.cursor;
                    copy.top += band * a->rows * a->dilation_y;
                    cursor = &copy;
                }
                const int8_t *patches = gather_patches(p, x, cursor, task.scratch + p->totals_bytes, pixel_count);
                filters = multiply_band(p, &task, filters, patches, first, band, pixel_count);
            }
        finish_tile(a, &task, pixel_count);
    }
}

BIND(int8_scalar_convolution, PatchConvolution) {
    const ScalarConvolution *base = &a->base;
    bind_scalar_convolution(&a->base, binder);
    POSITIVE(band_count);
    if (binder->error[0]) return;
    REQUIRE(base->channels % base->groups == 0 && base->filters % base->groups == 0);
    a->group_channels = base->channels / base->groups;
    a->group_filters = base->filters / base->groups;
    const long row_size = base->columns * a->group_channels;
    a->quad_count = ceil_div(base->rows * row_size, 4);
    const long pair_count = base->groups * a->band_count * ceil_div(a->group_filters, 2);
    ARRAY(base.weights, "weights", pair_count * 2 * (1 + a->quad_count), 0);

    const bool is_contiguous = base->columns == 1 || (base->groups == 1 && base->dilation_x == 1);
    a->row_quads = is_contiguous && row_size % 4 == 0 ? row_size / 4 : 0;
    const bool has_tile = base->pixel_count >= TILE_PIXELS;
    const bool is_dense = base->out_height * base->out_width * a->band_count * base->rows * base->columns == 1;
    a->reads_in_place = is_dense && !base->top && !base->left && a->row_quads && !has_tile;
    a->totals_bytes = a->band_count > 1 ? a->group_filters * sizeof(Sums) : 0;
    const long patch_bytes = a->quad_count * (has_tile * sizeof(TileQuad) + 4 * !a->reads_in_place);
    bind_scalar_scratch(&a->base, binder, a->totals_bytes + patch_bytes);
}
RUN(int8_scalar_convolution, PatchConvolution) { parallel(a->base.task_count, convolve_part, a); }
