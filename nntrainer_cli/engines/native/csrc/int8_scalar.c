/* The arguments, tasks and epilogue of the scalar int8 convolutions. */
#include "int8_scalar.h"

static void bind_residual_sum(ResidualSum *a, Binder *binder) {
    INT(residual_is_major); SIGNED(major_zero_point); SIGNED(minor_zero_point);
    INTEGER_FROM(zero_point, "sum_zero_point", INT8_MIN);
    INTEGER_FROM(low, "sum_low", INT8_MIN); INTEGER_FROM(high, "sum_high", INT8_MIN);
    INTEGER_FROM(minor_factor.multiplier, "minor_multiplier", INT32_MIN);
    INTEGER_FROM(minor_factor.right_shift, "minor_right_shift", 0);
    INTEGER_FROM(factor.multiplier, "sum_multiplier", INT32_MIN);
    INTEGER_FROM(factor.right_shift, "sum_right_shift", 0);
}

void bind_scalar_convolution(ScalarConvolution *a, Binder *binder) {
    POSITIVE(height); POSITIVE(width); POSITIVE(channels);
    POSITIVE(out_height); POSITIVE(out_width); POSITIVE(filters); POSITIVE(groups);
    POSITIVE(rows); POSITIVE(columns); POSITIVE(stride_y); POSITIVE(stride_x);
    POSITIVE(dilation_y); POSITIVE(dilation_x); INT(top); INT(left); POSITIVE(batch);
    SIGNED(x_zero_point); SIGNED(zero_point); SIGNED(low); SIGNED(high); INT(factor_stride);
    a->pixel_count = a->batch * a->out_height * a->out_width;
    IN(x, a->batch * a->height * a->width * a->channels);
    IN(factors, 2 * (a->factor_stride ? a->filters : 1));
    OUT(y, a->pixel_count * a->filters);
    OPTIONAL_IN(residual, a->pixel_count * a->filters);
    if (a->residual) bind_residual_sum(&a->sum, binder);
    a->inner_height = max(0, a->height - (a->rows - 1) * a->dilation_y);
    a->inner_width = max(0, a->width - (a->columns - 1) * a->dilation_x);
}

INLINE long get_tile_codes_bytes(const ScalarConvolution *a) {
    return a->residual ? round_up(min(a->pixel_count, TILE_PIXELS) * a->filters, 8) : 0;
}

void bind_scalar_scratch(ScalarConvolution *a, Binder *binder, long size_bytes) {
    enum { TASKS_PER_THREAD = 4 };
    const long threads = IF_PORTABLE(1, THREADS);
    a->task_count = threads == 1 ? 1 : min(ceil_div(a->pixel_count, TILE_PIXELS), TASKS_PER_THREAD * threads);
    a->slot_count = min(a->task_count, threads);
    a->slot_bytes = round_up(get_tile_codes_bytes(a) + size_bytes, IF_PORTABLE(8, 64));
    SCRATCH(scratch, a->slot_count * a->slot_bytes);
}

/* If a y that is no smaller than x overlaps it, x first moves to y's end, where the output reaches it last. */
static const int8_t *move_overlapped_input(const ScalarConvolution *a) {
    const long x_bytes = a->batch * a->height * a->width * a->channels, y_bytes = a->pixel_count * a->filters;
    if (y_bytes < x_bytes) return a->x;
    int8_t *target = a->y + y_bytes - x_bytes;
    if ((uintptr_t)a->x >= (uintptr_t)target || (uintptr_t)a->x + x_bytes <= (uintptr_t)a->y) return a->x;
    const long step = target - a->x;
    for (long end = x_bytes; end > 0; end -= step) {
        const long start = max(0, end - step);
        copy_codes(target + start, a->x + start, end - start);
    }
    return target;
}

void start_scalar_task(const ScalarConvolution *a, long task_index, int worker, ScalarTask *task) {
    task->pixels = share(a->pixel_count, TILE_PIXELS, task_index, a->task_count);
    const long line = task->pixels.begin / a->out_width;
    const long row = line % a->out_height, column = task->pixels.begin % a->out_width;
    task->cursor = (Cursor){line / a->out_height * a->height * a->width * a->channels, row, column,
                            row * a->stride_y - a->top, column * a->stride_x - a->left};
    task->x = move_overlapped_input(a);
    task->tile_codes = a->scratch + slot_of(task_index, worker, a->task_count, a->slot_count) * a->slot_bytes;
    task->scratch = task->tile_codes + get_tile_codes_bytes(a);
}

/* Twice the result of `rescale` before its last rounding, where adding 1 and halving rounds away from zero. */
INLINE int32_t compute_half_steps(int32_t x, Factor factor) {
    const int32_t product = multiply_add_high(x, factor.multiplier, x);
    return (product + (product >> 31)) >> factor.right_shift;
}

/* For a factor of 1/2 or more, which is rare. */
NOINLINE void requantize_large_factor(const ScalarConvolution *a, const Sums *sums, const Factor *factor, int8_t *codes,
                                      long pixel_count) {
    const int32_t multiplier = (uint32_t)factor->multiplier / 2, shift = -factor->right_shift - 1;
    const Requantization r = {multiplier, shift, a->zero_point, INT8_MIN, INT8_MAX};
    for (long pixel = 0; pixel < pixel_count; pixel++) codes[pixel * a->filters] = requantize(&r, sums->pixels[pixel]);
}

/* Goes from the last filter to the first, and returns the number left when it meets a large factor. */
INLINE long requantize_small_factors(const ScalarConvolution *a, const Sums *sums, const Factor *factors, int8_t *codes,
                                     long filter_count, long pixel_count) {
    const long offset = 2 * a->zero_point + 1, stride = a->filters, factor_stride = a->factor_stride;
    const Sums *filter_sums = sums + filter_count;
    factors += filter_count * factor_stride;
    codes += filter_count;
    do {
        const Factor factor = *(factors -= factor_stride);
        if (factor.right_shift < 0) return filter_sums - sums;
        int8_t *code = --codes;
        filter_sums--;
        UNROLL_ALWAYS for (long pixel = 0; pixel < pixel_count; pixel++)
            code[pixel * stride] = halve_to_code(compute_half_steps(filter_sums->pixels[pixel], factor), offset);
    } while (filter_sums != sums);
    return 0;
}

NOINLINE long requantize_tile(const ScalarConvolution *a, const Sums *sums, const Factor *factors, int8_t *codes,
                              long filter_count) {
    return requantize_small_factors(a, sums, factors, codes, filter_count, TILE_PIXELS);
}

NOINLINE long requantize_pixel(const ScalarConvolution *a, const Sums *sums, const Factor *factors, int8_t *codes,
                               long filter_count) {
    return requantize_small_factors(a, sums, factors, codes, filter_count, 1);
}

void requantize_sums(const ScalarConvolution *a, const Sums *sums, int8_t *codes, long first, long filter_count,
                     long pixel_count) {
    const Factor *factors = (const Factor *)a->factors + first * a->factor_stride;
    codes += first;
    do {
        filter_count = (pixel_count == 1 ? requantize_pixel : requantize_tile)(a, sums, factors, codes, filter_count);
        if (!filter_count) return;
        const long last = --filter_count;
        requantize_large_factor(a, sums + last, factors + last * a->factor_stride, codes + last, pixel_count);
    } while (filter_count);
}

NOINLINE void add_terms(const ResidualSum *sum, const int8_t *major, const int8_t *minor, int8_t *y, long count) {
    enum { ONE = 1 << SUM_FRACTION_BITS };
    const Factor minor_factor = sum->minor_factor, factor = sum->factor;
    const int32_t minor_offset = -sum->minor_zero_point * ONE, major_offset = 1 - sum->major_zero_point * ONE;
    const int32_t offset = 2 * sum->zero_point + 1;
    const int8_t *end = y + count;
    do {
        const int32_t doubled = compute_half_steps(*minor++ * ONE + minor_offset, minor_factor) + *major++ * ONE;
        *y++ = halve_to_code(compute_half_steps((doubled + major_offset) >> 1, factor), offset);
    } while (y != end);
}

NOINLINE void clamp_to_bounds(int8_t *codes, long count, long low, long high) {
    if (high - low < UINT8_MAX) clamp_codes(codes, count, low, high);
}

void apply_scalar_epilogue(const ScalarConvolution *a, const ScalarTask *task, long pixel_count) {
    const long count = pixel_count * a->filters, offset = task->pixels.begin * a->filters;
    int8_t *codes = get_tile_codes(a, task);
    clamp_to_bounds(codes, count, a->low, a->high);
    if (!a->residual) return;
    const int8_t *terms[] = {codes, a->residual + offset};
    add_terms(&a->sum, terms[!!a->sum.residual_is_major], terms[!a->sum.residual_is_major], a->y + offset, count);
    clamp_to_bounds(a->y + offset, count, a->sum.low, a->sum.high);
}
