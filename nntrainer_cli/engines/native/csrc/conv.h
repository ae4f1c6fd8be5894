/* What the convolution kernels share. Filters are (rows, columns, channels / groups, filters); images are
 * (batch, height, width, channels) except in conv_planar.c. */
#pragma once

#include "kernel.h"
#include "permute.h"

/* A window sliding over x to give y, whichever of the two a kernel computes. Pooling uses it too. */
typedef struct {
    long batch, height, width, channels, out_height, out_width, filters, groups;
    long rows, columns, stride_y, stride_x, dilation_y, dilation_x, top, left;
} Geometry;

void bind_geometry(Geometry *g, Binder *binder);

INLINE long x_size(const Geometry *g) { return g->batch * g->height * g->width * g->channels; }
INLINE long y_pixels(const Geometry *g) { return g->batch * g->out_height * g->out_width; }
INLINE long y_size(const Geometry *g) { return y_pixels(g) * g->filters; }
/* The number of terms in one output. */
INLINE long depth_of(const Geometry *g) { return g->rows * g->columns * (g->channels / g->groups); }
INLINE long filter_size(const Geometry *g) { return depth_of(g) * g->filters; }

INLINE long floor_div(long a, long b) { return a >= 0 ? a / b : -ceil_div(-a, b); }

/* Those i in 0..count for which first + i * step lies in 0..limit. */
INLINE Range inside(long count, long first, long step, long limit) {
    long begin = min(count, first >= 0 ? 0 : step == 1 ? -first : ceil_div(-first, step));
    if (first + (count - 1) * step < limit) return (Range){begin, count};
    return (Range){begin, max(begin, step == 1 ? limit - first : floor_div(limit - 1 - first, step) + 1)};
}

/* How a sum becomes a result: relu(sum * scale + shift + residual), kept where gate > 0. Every part is optional.
 * `scale` and `shift` have a value for each channel. `residual` may be the result's own memory. */
typedef struct {
    const float *scale, *shift, *residual, *gate;
    float *result;
    bool relu, capped; /* `capped` makes the relu a relu6, and closes the gate from 6 on */
} Epilogue;

/* The arguments of a convolution (x to y) or, if `transposed`, of its input gradient (dy to dx). */
typedef struct {
    Geometry geometry;
    Epilogue epilogue;
    const float *source, *w;
    bool transposed;
    long panel; /* if not 0, w is stored in panels of so many filters */
} Convolution;

void bind_convolution(Convolution *convolution, Binder *binder);

/* The arguments of a filter gradient. `parts` of the batch are summed apart, the first of them in dw. */
typedef struct {
    Geometry geometry;
    const float *x, *dy;
    float *dw, *partials;
    long parts;
} FilterGradient;

void bind_filter_gradient(FilterGradient *gradient, Binder *binder);
void bind_partials(FilterGradient *gradient, Binder *binder, long parts);
void add_partials(const FilterGradient *gradient);

INLINE float *partial_of(const FilterGradient *gradient, long part) {
    return part ? gradient->partials + (part - 1) * filter_size(&gradient->geometry) : gradient->dw;
}

/* The part of an epilogue that does not depend on the channel, for `count` lanes from element `at` on. */
INLINE void put_result(const Epilogue *e, vec value, long at, long count) {
    if (e->residual) value += load_part(e->residual + at, count);
    if (e->relu) value = vrelu(value);
    if (e->gate) value = keep(load_part(e->gate + at, count) > 0, value);
    if (e->capped) value = e->gate ? keep(load_part(e->gate + at, count) < 6, value) : vmin(splat(6), value);
    store_part(e->result + at, value, count);
}

INLINE vec channel_values(const float *values, long channel, long count, float otherwise) {
    return values ? load_part(values + channel, count) : splat(otherwise);
}

/* Ends the sums of some pixels and channels, where a pixel of the result has `width` channels. */
void end_pixels(const Epilogue *epilogue, Range pixels, Range channels, long width, const float *sums, long stride);

INLINE void fill_zeros(float *to, long count) {
    for (long i = 0; i < count; i += LANES) store_part(to + i, splat(0), count - i);
}

/* A row length for scratch: whole vectors, and never a multiple that makes rows compete for a few cache sets. */
INLINE long padded_stride(long count) {
    long stride = round_up(count, 16);
    return stride % 128 ? stride : stride + 16;
}

/* Work space for the tasks of a parallel loop: a piece for each that can run at one time. */
typedef struct {
    float *memory;
    long size;
    bool by_task;
} ThreadScratch;

void bind_thread_scratch(ThreadScratch *thread_scratch, Binder *binder, long tasks, long size);

INLINE float *get_thread_scratch(const ThreadScratch *thread_scratch, long task, int worker) {
    return thread_scratch->memory + (thread_scratch->by_task ? task : worker) * thread_scratch->size;
}
