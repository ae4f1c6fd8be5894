/* Sums, differences and products of int8 tensors. Bit i of `a_axes` says that a is not repeated along axis i. */
#include "grid.h"
#include "int8_lanes.h"
#if LANES > 1
#include "int8_estimate.h"
#endif

typedef struct {
    Grid grid;
    long a_axes, b_axes;
    Int8Sum sum; /* a product uses only its zero points and its `y` */
    const int8_t *a, *b;
    int8_t *y;
#if LANES > 1
    SumEstimate estimate;
#endif
} Int8Binary;

static void bind_operands(Int8Binary *a, Binder *binder) {
    Grid *grid = &a->grid;
    bind_grid(grid, binder);
    INT(a_axes); INT(b_axes);
    IN(a, set_strides(grid->sizes, a->a_axes, grid->strides[0]));
    IN(b, set_strides(grid->sizes, a->b_axes, grid->strides[1]));
    OUT(y, grid->count);
}

typedef ints Operation(const Int8Sum *sum, ints a, ints b);

/* The operands' strides are 1, or 0 to repeat a code. */
INLINE void combine_run(Operation operation, const Int8Sum *sum, const int8_t *a, long a_stride, const int8_t *b,
                        long b_stride, int8_t *y, long count) {
    for (; count > 0; count -= LANES, y += LANES) {
        const ints a_codes = a_stride || LANES == 1 ? load_codes(a, count) : splat_int(*a);
        const ints b_codes = b_stride || LANES == 1 ? load_codes(b, count) : splat_int(*b);
        store_codes(y, operation(sum, a_codes - sum->a_zero_point, b_codes - sum->b_zero_point), count);
        a += a_stride * LANES;
        b += b_stride * LANES;
    }
}

INLINE void combine_part(Operation operation, const Int8Binary *p, long task, bool is_sum) {
    const Int8Sum sum = p->sum; /* a copy, which no store of a code can alias */
    const long a_stride = last_stride(&p->grid, 0), b_stride = last_stride(&p->grid, 1);
    EACH_RUN(run, &p->grid, task) {
        const int8_t *a = p->a + run.offsets[0], *b = p->b + run.offsets[1];
        int8_t *y = p->y + run.at;
        long i = 0;
#if LANES > 1
        const SumEstimate estimate = p->estimate;
        for (; is_sum && a_stride && b_stride && i + VECTOR_BYTES <= run.length; i += VECTOR_BYTES)
            store_bytes(y + i, add_code_vectors(&p->sum, estimate, sum.y, a + i, b + i));
#endif
        combine_run(operation, &sum, a + i, a_stride, b + i, b_stride, y + i, run.length - i);
    }
}

static void add_part(const void *arguments, long task, int worker) { combine_part(add_steps, arguments, task, true); }

BIND(int8_add, Int8Binary) {
    bind_operands(a, binder);
    bind_sum(&a->sum, binder);
#if LANES > 1
    a->estimate = prepare_sum_estimate(&a->sum);
#endif
}
RUN(int8_add, Int8Binary) { parallel(a->grid.tasks, add_part, a); }

INLINE ints multiply_steps(const Int8Sum *sum, ints a, ints b) { return requantize_ints(&sum->y, a * b); }

static void multiply_part(const void *arguments, long task, int worker) {
    combine_part(multiply_steps, arguments, task, false);
}

BIND(int8_multiply, Int8Binary) {
    bind_operands(a, binder);
    INTEGER_FROM(sum.a_zero_point, "a_zero_point", INT8_MIN); INTEGER_FROM(sum.b_zero_point, "b_zero_point", INT8_MIN);
    bind_requantization(&a->sum.y, binder);
}
RUN(int8_multiply, Int8Binary) { parallel(a->grid.tasks, multiply_part, a); }
