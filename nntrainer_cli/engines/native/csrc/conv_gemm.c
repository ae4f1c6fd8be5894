/* A forward convolution as one matmul. The image is unfolded whole, unless the filter has a single cell and
 * the image is the matrix already. */
#include "conv.h"
#include "gemm.h"

typedef struct {
    Convolution convolution;
    Gemm gemm;
    GemmPlan plan;
    long unfold_tasks;
    float *unfolded, *scratch;
} GemmConvolution;

static void unfold_pixels(const void *arguments, long task, int worker) {
    const GemmConvolution *a = arguments;
    const Geometry *g = &a->convolution.geometry;
    const Range pixels = share(y_pixels(g), 1, task, a->unfold_tasks);
    for (long pixel = pixels.begin; pixel < pixels.end; pixel++) {
        const long line = pixel / g->out_width, sample = line / g->out_height;
        const long top = line % g->out_height * g->stride_y - g->top, left = pixel % g->out_width * g->stride_x - g->left;
        float *to = a->unfolded + pixel * a->gemm.a.row;
        for (long row = 0, y = top; row < g->rows; row++, y += g->dilation_y)
            for (long column = 0, x = left; column < g->columns; column++, x += g->dilation_x, to += g->channels) {
                const long at = ((sample * g->height + y) * g->width + x) * g->channels;
                if (y < 0 || y >= g->height || x < 0 || x >= g->width) fill_zeros(to, g->channels);
                else copy_floats(to, a->convolution.source + at, g->channels);
            }
    }
}

BIND(gemm_convolution, GemmConvolution) {
    const Convolution *c = &a->convolution;
    const Geometry *g = &c->geometry;
    const Epilogue *e = &c->epilogue;
    bind_convolution(&a->convolution, binder);
    REQUIRE(!c->transposed && !e->gate && g->groups == 1);
    Gemm *p = &a->gemm;
    *p = whole_gemm(y_pixels(g), g->filters, depth_of(g), c->source, false, c->w, false, e->result);
    p->scales = e->scale, p->bias = e->shift, p->residual = e->residual;
    p->activation = !e->relu ? ACTIVATION_NONE : e->capped ? ACTIVATION_RELU6 : ACTIVATION_RELU;
    const bool moves = g->stride_y > 1 || g->stride_x > 1 || g->out_height != g->height || g->out_width != g->width;
    if (moves || g->rows * g->columns > 1) {
        SCRATCH(unfolded, p->m * padded_stride(p->k));
        p->a = by_rows(a->unfolded, padded_stride(p->k));
        a->unfold_tasks = min(p->m, tasks_for((int64_t)p->m * p->k));
    }
    a->plan = plan_gemm(p, THREADS);
    if (IF_PORTABLE(false, c->panel)) plan_for_panels(p, &a->plan, THREADS);
    SCRATCH(scratch, a->plan.scratch);
}
RUN(gemm_convolution, GemmConvolution) {
    parallel(a->unfold_tasks, unfold_pixels, a);
    parallel_gemm(&a->gemm, &a->plan, a->scratch);
}
