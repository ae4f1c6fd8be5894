/* Pooling of channels-last images, with a thread for each element of the result. A max index is the number of the cell
 * that held the maximum, counted from 1; with 0, nothing passes a gradient. */

/* How many of the `size` cells from `first` on lie on an axis of `count` pixels. */
INLINE int cells_inside(int first, int size, int count) { return max(min(first + size, count) - max(first, 0), 0); }

#define CELLS_INSIDE(row, column)                               \
    max(cells_inside((row) * stride_y - top, rows, height) * cells_inside((column) * stride_x - left, columns, width), 1)

ROUTINE(pool) {
    int rest = ITEM, channel = take_digit(&rest, channels), column = take_digit(&rest, out_width);
    int row = take_digit(&rest, out_height), sample = rest, max_index = 0;
    if (sample >= batch) return;
    int first_y = row * stride_y - top, first_x = column * stride_x - left;
    float result = 0;
    for (int r = max(first_y, 0); r < min(first_y + rows, height); r++)
        for (int s = max(first_x, 0); s < min(first_x + columns, width); s++) {
            float value = x[((sample * height + r) * width + s) * channels + channel];
            if (!max_indices)
                result += value;
            else if (!max_index || value > result || isnan(value))
                result = value, max_index = (r - first_y) * columns + s - first_x + 1;
        }
    if (relu && result <= 0) result = 0, max_index = 0;
    y[ITEM] = max_indices ? result : result / CELLS_INSIDE(row, column);
    if (max_indices) ((__global uchar *)max_indices)[ITEM] = max_index;
}

ROUTINE(gradient) {
    int rest = ITEM, channel = take_digit(&rest, channels), across = take_digit(&rest, width) + left;
    int down = take_digit(&rest, height) + top, sample = rest;
    if (sample >= batch) return;
    float sum = 0;
    for (int row = min(down / stride_y, out_height - 1); row >= 0 && down - row * stride_y < rows; row--)
        for (int column = min(across / stride_x, out_width - 1); column >= 0 && across - column * stride_x < columns; column--) {
            int at = ((sample * out_height + row) * out_width + column) * channels + channel;
            if (!max_indices)
                sum += dy[at] / CELLS_INSIDE(row, column);
            else if (((__global uchar *)max_indices)[at] == (down - row * stride_y) * columns + across - column * stride_x + 1)
                sum += dy[at];
        }
    dx[ITEM] = sum;
}
