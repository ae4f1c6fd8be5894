/* Convolution of channels-last images as a matmul, for each group of channels. The sizes have the names of
 * `Geometry.arguments`. */
#include "gemm.h"

/* A move in an image whose rows have `width` pixels of `channels` values. */
INLINE Coordinates moved(int rows, int columns, int width, int channels) {
    return make_int3((rows * width + columns) * channels, rows, columns);
}

/* (sample, row, column) over a grid of `rows` x `columns` pixels, `step` apart, from `corner` on. */
INLINE Axis pixel_axis(int batch, int rows, int columns, int2 corner, int2 step, int height, int width, int channels) {
    return LITERAL(Axis){false, batch * rows * columns, rows, columns, moved(corner.x, corner.y, width, channels),
                  make_int3(height * width * channels, 0, 0), moved(step.x, 0, width, channels), moved(0, step.y, width, channels)};
}

/* (row, column, channel) over a window whose cells are `step` apart, for `count` channels from `first` on. */
INLINE Axis tap_axis(int rows, int columns, int2 step, int first, int count, int width, int channels) {
    return LITERAL(Axis){false, rows * columns * count, columns, count, make_int3(first, 0, 0),
                  moved(step.x, 0, width, channels), moved(0, step.y, width, channels), make_int3(1, 0, 0)};
}

#define WINDOWS_OF_X \
    pixel_axis(batch, out_height, out_width, make_int2(-top, -left), make_int2(stride_y, stride_x), height, width, channels)
#define TAPS_OF_X(group)                                                                                       \
    tap_axis(rows, columns, make_int2(dilation_y, dilation_x), (group) * (channels / channel_groups), channels / channel_groups, \
             width, channels)

/* a is x, and b the filter. */
ROUTINE(forward) {
    LOCAL_ARRAY float space[GEMM_SPACE];
    int m = batch * out_height * out_width, n = filters / channel_groups;
    Tile tile = tile_of_group(m, n, splits);
    Operand image = {a, WINDOWS_OF_X, TAPS_OF_X(tile.matmul_index), height, width, true, WHOLE_A, 0};
    Operand filter = matrix(b, flat_axis(n, tile.matmul_index * n, 1), flat_axis(image.depth.count, 0, filters), false, WHOLE_B);
    multiply(tile, image, filter, 1, GIVEN_EPILOGUE, flat_axis(m, 0, filters), tile.matmul_index * n, splits, y_size, space);
}

/* a is x, and b is dy. */
ROUTINE(filter_gradient) {
    LOCAL_ARRAY float space[GEMM_SPACE];
    int m = rows * columns * (channels / channel_groups), n = filters / channel_groups;
    Tile tile = tile_of_group(m, n, splits);
    Operand image = {a, TAPS_OF_X(tile.matmul_index), WINDOWS_OF_X, height, width, false, WHOLE_A, 0};
    Operand dy = matrix(b, flat_axis(n, tile.matmul_index * n, 1), flat_axis(image.depth.count, 0, filters), false, WHOLE_B);
    multiply(tile, image, dy, 1, GIVEN_EPILOGUE, flat_axis(m, 0, filters), tile.matmul_index * n, splits, y_size, space);
}

/* The cells of a window that reach the pixels of one phase of the stride: `count` of them, from `first` on, `step`
 * apart. The first takes the phase's first pixel from position `source`, and each further one from `back` less. */
typedef struct {
    int first, step, count, source, back;
} Cells;

INLINE Cells cells_of_phase(int phase, int size, int stride, int dilation, int padding) {
    Cells cells = {0, 1, 0, 0, 0};
    while (cells.step * dilation % stride) cells.step++;
    while (cells.first < cells.step && (phase + padding - cells.first * dilation) % stride) cells.first++;
    if (cells.first < min(cells.step, size)) cells.count = divide_up(size - cells.first, cells.step);
    cells.source = (phase + padding - cells.first * dilation) / stride;
    cells.back = cells.step * dilation / stride;
    return cells;
}

/* a is dy, and b the filter. Each phase of the stride is a matmul of its own, so no zeros are multiplied. */
ROUTINE(transposed) {
    LOCAL_ARRAY float space[GEMM_SPACE];
    int n = channels / channel_groups, own_filters = filters / channel_groups;
    Tile tile = tile_of_group(batch * divide_up(height, stride_y) * divide_up(width, stride_x), n, splits);
    int group = tile.matmul_index, phase_x = take_digit(&group, stride_x), phase_y = take_digit(&group, stride_y);
    int phase_rows = divide_up(height - phase_y, stride_y), phase_columns = divide_up(width - phase_x, stride_x);
    Cells down = cells_of_phase(phase_y, rows, stride_y, dilation_y, top);
    Cells across = cells_of_phase(phase_x, columns, stride_x, dilation_x, left);

    Axis windows = pixel_axis(batch, phase_rows, phase_columns, make_int2(down.source, across.source), 1, out_height, out_width, filters);
    Axis taps = tap_axis(down.count, across.count, make_int2(-down.back, -across.back), group * own_filters, own_filters,
                         out_width, filters);
    Operand dy = {a, windows, taps, out_height, out_width, true, WHOLE_A, 0};
    int cell = n * filters;
    taps.start = make_int3((down.first * columns + across.first) * cell + group * own_filters, 0, 0);
    taps.outer = make_int3(down.step * columns * cell, 0, 0);
    taps.middle = make_int3(across.step * cell, 0, 0);
    Operand filter = matrix(b, flat_axis(n, 0, filters), taps, true, WHOLE_B);
    Axis pixels = pixel_axis(batch, phase_rows, phase_columns, make_int2(phase_y, phase_x), make_int2(stride_y, stride_x), height, width, channels);
    multiply(tile, dy, filter, 1, GIVEN_EPILOGUE, pixels, group * n, splits, y_size, space);
}
