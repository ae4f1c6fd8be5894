/* Convolutions of one group with bfloat16 operands, as matmuls with the unfolded image. That has a row for each
 * position of the window and a column for each cell and channel, and is made as the matmul reads it. */
#include "bf16.h"
#include "conv.h"

typedef struct { Geometry geometry; const float *data; } Source;

INLINE bool is_pointwise(const Geometry *g) {
    return g->rows * g->columns * g->stride_y * g->stride_x == 1 && !g->top && !g->left &&
           g->out_height == g->height && g->out_width == g->width;
}

static void read_unfolded(const void *source, long pixel, Range k_range, float *to) {
    const Source *image = source;
    const Geometry *g = &image->geometry;
    const long line = pixel / g->out_width, first_row = line / g->out_height * g->height;
    const long top = line % g->out_height * g->stride_y - g->top, left = pixel % g->out_width * g->stride_x - g->left;
    const long cell = k_range.begin / g->channels;
    long row = cell / g->columns, column = cell % g->columns, channel = k_range.begin % g->channels;
    for (long rest = length(k_range), count; rest > 0; rest -= count, to += count, channel = 0) {
        const long y = top + row * g->dilation_y, x = left + column * g->dilation_x;
        count = min(rest, g->channels - channel);
        if (y < 0 || y >= g->height || x < 0 || x >= g->width) fill_zeros(to, count);
        else copy_floats(to, image->data + ((first_row + y) * g->width + x) * g->channels + channel, count);
        if (++column == g->columns) column = 0, row++;
    }
}

static Operand unfolded(const Source *image, bool transposed) {
    const Geometry *g = &image->geometry;
    return (Operand){is_pointwise(g) ? image->data : NULL, g->channels, transposed, read_unfolded, image};
}

/* With a stride of 1, the transpose of a convolution is one from y to x whose window reaches backwards. */
static Geometry reversed(const Geometry *g) {
    Geometry back = *g;
    back.height = g->out_height, back.width = g->out_width, back.channels = g->filters;
    back.out_height = g->height, back.out_width = g->width, back.filters = g->channels;
    back.dilation_y *= -1, back.dilation_x *= -1, back.top *= -1, back.left *= -1;
    return back;
}

/* Its filter, with a row for each channel of x and a column for each cell and channel of y. */
static void read_transposed_filter(const void *source, long channel, Range k_range, float *to) {
    const Convolution *c = source;
    const long channels = c->geometry.channels, filters = c->geometry.filters;
    for (long k_index = k_range.begin, count; k_index < k_range.end; k_index += count, to += count) {
        count = min(k_range.end - k_index, filters - k_index % filters);
        copy_floats(to, c->w + (k_index / filters * channels + channel) * filters + k_index % filters, count);
    }
}

typedef struct {
    Convolution convolution;
    FilterGradient gradient;
    GemmPlan plan;
    float *scratch;
} Unfolded;

/* It refers to `image`, which it fills. */
static Bf16Gemm convolution_gemm(const Convolution *c, Source *image) {
    *image = (Source){c->transposed ? reversed(&c->geometry) : c->geometry, c->source};
    const Geometry *g = &image->geometry;
    const Operand transposed_copy = {is_pointwise(g) ? c->w : NULL, g->channels, true, read_transposed_filter, c};
    const Epilogue *e = &c->epilogue;
    const Activation relu = e->capped ? ACTIVATION_RELU6 : ACTIVATION_RELU;
    return (Bf16Gemm){
        y_pixels(g), g->filters, depth_of(g), unfolded(image, false), c->transposed ? transposed_copy : (Operand){c->w, g->filters},
        e->result, e->scale, e->shift, e->residual, e->gate, e->relu ? relu : ACTIVATION_NONE, relu,
    };
}

static Bf16Gemm gradient_gemm(const FilterGradient *f, Source *image) {
    const Geometry *g = &f->geometry;
    *image = (Source){*g, f->x};
    return (Bf16Gemm){depth_of(g), g->filters, y_pixels(g), unfolded(image, true), {f->dy, g->filters}, f->dw};
}

static void bind_gemm(Unfolded *a, Binder *binder, Bf16Gemm p) {
    if (binder->error[0]) return;
    a->plan = plan_bf16_gemm(&p, THREADS);
    SCRATCH(scratch, a->plan.scratch);
}

BIND(bf16_convolution, Unfolded) {
    const Geometry *g = &a->convolution.geometry;
    bind_convolution(&a->convolution, binder);
    REQUIRE(g->groups == 1 && (!a->convolution.transposed || g->stride_y * g->stride_x == 1));
    Source image;
    bind_gemm(a, binder, convolution_gemm(&a->convolution, &image));
}
RUN(bf16_convolution, Unfolded) {
    Source image;
    const Bf16Gemm p = convolution_gemm(&a->convolution, &image);
    bf16_gemm(&p, &a->plan, a->scratch);
}

BIND(bf16_filter_gradient, Unfolded) {
    bind_filter_gradient(&a->gradient, binder);
    REQUIRE(a->gradient.geometry.groups == 1);
    Source image;
    bind_gemm(a, binder, gradient_gemm(&a->gradient, &image));
}
RUN(bf16_filter_gradient, Unfolded) {
    Source image;
    const Bf16Gemm p = gradient_gemm(&a->gradient, &image);
    bf16_gemm(&p, &a->plan, a->scratch);
}
