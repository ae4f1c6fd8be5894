/* The usual depthwise convolution, on one thread: a filter of 3 x 3 cells, at a stride of 1 or 2 along the lines. */
#pragma once

#include "conv.h"

INLINE bool can_slide(const Geometry *g) {
    const bool moves = g->stride_x == 1 ? g->left <= 2 : g->stride_x == 2 && g->left <= 1;
    return g->rows == 3 && g->columns == 3 && g->dilation_y == 1 && g->dilation_x == 1 && moves;
}

/* Some channels of one sample. Each pointer is to the first of those channels. */
typedef struct {
    const float *source, *w;
    Epilogue epilogue;
    long channels;
    long source_pixel, w_cell, result_pixel; /* the distances between neighbours, in floats */
    long height, width, out_width, stride_y, stride_x, top, left;
} Slide;

/* Computes some lines of the result. `source` holds the image from its row `first_row` on, and the epilogue's images
 * begin with the first of these lines. */
void slide_lines(const Slide *s, long first_row, Range lines);
