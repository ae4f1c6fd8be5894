/* The arguments and the last steps that the convolution kernels share. */
#include "conv.h"

void bind_geometry(Geometry *a, Binder *binder) {
    POSITIVE(batch); POSITIVE(height); POSITIVE(width); POSITIVE(channels);
    POSITIVE(out_height); POSITIVE(out_width); POSITIVE(filters); POSITIVE(groups);
    POSITIVE(rows); POSITIVE(columns); POSITIVE(stride_y); POSITIVE(stride_x);
    POSITIVE(dilation_y); POSITIVE(dilation_x); INT(top); INT(left);
    REQUIRE(a->channels % a->groups == 0 && a->filters % a->groups == 0);
}

static void bind_epilogue(Epilogue *a, Binder *binder, long channels, long size) {
    INT(relu); INT(capped);
    OPTIONAL_IN(scale, channels); OPTIONAL_IN(shift, channels);
    OPTIONAL_IN(residual, size); OPTIONAL_IN(gate, size); OUT(result, size);
}

void bind_convolution(Convolution *a, Binder *binder) {
    const Geometry *g = &a->geometry;
    bind_geometry(&a->geometry, binder);
    INT(transposed); INT(panel);
    REQUIRE(!a->panel || (a->panel == PANEL && g->filters % PANEL == 0 && g->groups == 1 && !a->transposed));
    IN(source, a->transposed ? y_size(g) : x_size(g)); IN(w, filter_size(g));
    bind_epilogue(&a->epilogue, binder, a->transposed ? g->channels : g->filters, a->transposed ? x_size(g) : y_size(g));
}

void bind_filter_gradient(FilterGradient *a, Binder *binder) {
    const Geometry *g = &a->geometry;
    bind_geometry(&a->geometry, binder);
    IN(x, x_size(g)); IN(dy, y_size(g)); OUT(dw, filter_size(g));
}

void bind_partials(FilterGradient *a, Binder *binder, long parts) {
    a->parts = parts;
    SCRATCH(partials, (parts - 1) * filter_size(&a->geometry));
}

void bind_thread_scratch(ThreadScratch *a, Binder *binder, long tasks, long size) {
    a->by_task = tasks <= THREADS;
    a->size = round_up(size, 16);
    SCRATCH(memory, min(tasks, THREADS) * a->size);
}

static void add_partials_part(const void *arguments, long task, int worker) {
    const FilterGradient *a = arguments;
    long size = filter_size(&a->geometry);
    Range range = share(size, LANES, task, tasks_for(size));
    for (long i = range.begin; i < range.end; i += LANES) {
        vec sum = load_part(a->dw + i, size - i);
        for (long part = 1; part < a->parts; part++) sum += load_part(a->partials + (part - 1) * size + i, size - i);
        store_part(a->dw + i, sum, size - i);
    }
}

void add_partials(const FilterGradient *a) {
    if (a->parts > 1) parallel(tasks_for(filter_size(&a->geometry)), add_partials_part, a);
}

INLINE void end_lanes(const Epilogue *e, const float *sums, long at, long channel, long count) {
    vec scale = channel_values(e->scale, channel, count, 1), shift = channel_values(e->shift, channel, count, 0);
    put_result(e, load_part(sums, count) * scale + shift, at + channel, count);
}

void end_pixels(const Epilogue *epilogue, Range pixels, Range channels, long width, const float *sums, long stride) {
    const Epilogue e = *epilogue;
    long rest = length(channels) % LANES, whole = length(channels) - rest;
    for (long pixel = pixels.begin; pixel < pixels.end; pixel++, sums += stride) {
        for (long i = 0; i < whole; i += LANES) end_lanes(&e, sums + i, pixel * width, channels.begin + i, LANES);
        if (rest) end_lanes(&e, sums + whole, pixel * width, channels.begin + whole, rest);
    }
}
