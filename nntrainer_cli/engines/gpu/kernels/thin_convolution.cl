/* Convolution whose groups have too few channels to fill a tile, as a depthwise one has: a thread for each sum. */
#include "epilogue.h"

ROUTINE(forward) {
    int rest = ITEM, filter = take_digit(&rest, filters), column = take_digit(&rest, out_width);
    int row = take_digit(&rest, out_height), sample = rest, depth = channels / channel_groups;
    if (sample >= batch) return;
    int first_channel = filter / (filters / channel_groups) * depth;
    float sum = 0;
    for (int r = 0; r < ROWS; r++)
        for (int s = 0; s < COLUMNS; s++) {
            int from_y = row * STRIDE_Y - top + r * DILATION_Y, from_x = column * STRIDE_X - left + s * DILATION_X;
            if ((uint)from_y >= height || (uint)from_x >= width) continue;
            const __global float *pixel = a + ((sample * height + from_y) * width + from_x) * channels + first_channel;
            for (int c = 0; c < depth; c++) sum += pixel[c] * b[((r * COLUMNS + s) * depth + c) * filters + filter];
        }
    apply_epilogue(GIVEN_EPILOGUE, ITEM, filter, 1, sum);
}

ROUTINE(transposed) {
    int rest = ITEM, channel = take_digit(&rest, channels), column = take_digit(&rest, width);
    int row = take_digit(&rest, height), sample = rest;
    if (sample >= batch) return;
    int depth = channels / channel_groups, own_filters = filters / channel_groups;
    int first_filter = channel / depth * own_filters;
    float sum = 0;
    for (int r = 0; r < ROWS; r++)
        for (int s = 0; s < COLUMNS; s++) {
            int down = row + top - r * DILATION_Y, across = column + left - s * DILATION_X;
            if (down < 0 || across < 0 || down % STRIDE_Y || across % STRIDE_X) continue;
            if (down / STRIDE_Y >= out_height || across / STRIDE_X >= out_width) continue;
            const __global float *pixel = a + ((sample * out_height + down / STRIDE_Y) * out_width + across / STRIDE_X) * filters;
            const __global float *weights = b + ((r * COLUMNS + s) * depth + channel % depth) * filters;
            for (int f = first_filter; f < first_filter + own_filters; f++) sum += pixel[f] * weights[f];
        }
    apply_epilogue(GIVEN_EPILOGUE, ITEM, channel, 1, sum);
}

/* Each split takes every `splits`-th row of the batch's outputs, and writes a y of its own. */
ROUTINE(filter_gradient) {
    int depth = channels / channel_groups, rest = ITEM, filter = take_digit(&rest, filters);
    int channel = filter / (filters / channel_groups) * depth + take_digit(&rest, depth);
    int s = take_digit(&rest, COLUMNS), r = take_digit(&rest, ROWS), split = rest;
    if (split >= splits) return;
    float sum = 0;
    for (int line = split; line < batch * out_height; line += splits) {
        int from_y = line % out_height * STRIDE_Y - top + r * DILATION_Y, first_pixel = (line / out_height * height + from_y) * width;
        if ((uint)from_y >= height) continue;
        for (int column = 0; column < out_width; column++) {
            int from_x = column * STRIDE_X - left + s * DILATION_X;
            if ((uint)from_x < width) sum += a[(first_pixel + from_x) * channels + channel] * b[(line * out_width + column) * filters + filter];
        }
    }
    y[ITEM] = sum;
}
