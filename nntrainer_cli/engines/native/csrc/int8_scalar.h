/* Int8 convolution without vectors: what the ordinary and the depthwise routine share.
 *
 * Both go through the output pixels of the whole batch in order, a tile at a time. On one thread y may overlap x and
 * the residual, by the distances that engines/native/int8_scalar.py declares.
 */
#pragma once

#include "int8_microkernels.h"

/* The filters whose sums are on the stack at once. */
enum { FILTER_BLOCK = 32 };

/* A factor (multiplier, shift) of `rescale`, as 2 multiplier - 2^32 and -shift - 1. Where the factor is below 1/2,
 * `right_shift` is not negative, and `rescale` takes five instructions. */
typedef struct { int32_t multiplier, right_shift; } Factor;

/* The settings of an Int8Add. The major term has the larger scale, so it is only shifted. */
typedef struct {
    long residual_is_major, major_zero_point, minor_zero_point, zero_point, low, high;
    Factor minor_factor, factor;
} ResidualSum;

typedef struct {
    long height, width, channels, out_height, out_width, filters, groups, rows, columns;
    long stride_y, stride_x, dilation_y, dilation_x, top, left, batch;
    long x_zero_point, zero_point, low, high;
    long factor_stride; /* 0 if all filters share one factor, else 1 */
    long pixel_count, task_count, slot_count;
    long inner_height, inner_width; /* the number of origins at which a window touches no padding */
    long slot_bytes;                /* of a worker's scratch, which starts with a tile's codes if there is a residual */
    ResidualSum sum;
    const int8_t *x, *residual;
    const int32_t *weights, *factors;
    int8_t *y, *scratch;
} ScalarConvolution;

/* An output pixel, with the input row and column of its window's first cell. */
typedef struct { long sample_offset, row, column, top, left; } Cursor;

INLINE void advance_cursor(const ScalarConvolution *a, Cursor *cursor) {
    cursor->left += a->stride_x;
    if (++cursor->column < a->out_width) return;
    cursor->column = 0;
    cursor->left = -a->left;
    cursor->top += a->stride_y;
    if (++cursor->row < a->out_height) return;
    cursor->row = 0;
    cursor->top -= a->out_height * a->stride_y;
    cursor->sample_offset += a->height * a->width * a->channels;
}

INLINE bool is_below(long index, long limit) { return (unsigned long)index < (unsigned long)limit; }

INLINE bool is_window_inside(const ScalarConvolution *a, const Cursor *cursor) {
    return is_below(cursor->top, a->inner_height) && is_below(cursor->left, a->inner_width);
}

/* The offset in x of the window's first cell, which may be padding. */
INLINE long get_window_offset(const ScalarConvolution *a, const Cursor *cursor) {
    return cursor->sample_offset + (cursor->top * a->width + cursor->left) * a->channels;
}

/* A task's pixels, its input, and the scratch that the routine asked for. */
typedef struct { Range pixels; Cursor cursor; const int8_t *x; int8_t *scratch, *tile_codes; } ScalarTask;

/* Binds all arguments but `weights`. */
void bind_scalar_convolution(ScalarConvolution *a, Binder *binder);
void bind_scalar_scratch(ScalarConvolution *a, Binder *binder, long size_bytes);
void start_scalar_task(const ScalarConvolution *a, long task_index, int worker, ScalarTask *task);

/* Where the codes go of the tile that starts at the task's next pixel. */
INLINE int8_t *get_tile_codes(const ScalarConvolution *a, const ScalarTask *task) {
    return a->residual ? task->tile_codes : a->y + task->pixels.begin * a->filters;
}

/* Turns the `sums` of the filters from `first` on into a tile's `codes`. `pixel_count` is TILE_PIXELS or 1. */
void requantize_sums(const ScalarConvolution *a, const Sums *sums, int8_t *codes, long first, long filter_count,
                     long pixel_count);
void apply_scalar_epilogue(const ScalarConvolution *a, const ScalarTask *task, long pixel_count);

/* Clamps the codes of the task's next pixels, adds the residual, and steps past them. */
INLINE void finish_tile(const ScalarConvolution *a, ScalarTask *task, long pixel_count) {
    if (a->residual || a->high - a->low < UINT8_MAX) apply_scalar_epilogue(a, task, pixel_count);
    task->pixels.begin += pixel_count;
}
