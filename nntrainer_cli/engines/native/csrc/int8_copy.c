/* Copies between strided regions of int8 tensors: reordering of axes, joins, cuts and padding. */
#include "int8_copy.h"

/* A step along axis i of the region moves by `x_stride<i>` in x and by `y_stride<i>` in y. */
typedef struct {
    long size0, size1, size2, size3, tasks;
    long x_count, x_start, x_stride0, x_stride1, x_stride2, x_stride3;
    long y_count, y_start, y_stride0, y_stride1, y_stride2, y_stride3;
    const int8_t *x;
    int8_t *y;
} Int8Copy;

/* From the three planes of a colour image to its pixels. With constants, the compiler uses vectors. */
NOINLINE void interleave_planes(const int8_t *restrict x, long plane_stride, int8_t *restrict y, long count) {
    for (long i = 0; i < count; i++)
        UNROLL_ALWAYS for (int plane = 0; plane < 3; plane++) y[3 * i + plane] = x[plane * plane_stride + i];
}

/* Copies the two inner axes. */
INLINE void copy_matrix(const Int8Copy *a, const int8_t *x, int8_t *y) {
    const long count = a->size3, x_stride = a->x_stride3, y_stride = a->y_stride3;
    if (a->size2 == 3 && a->y_stride2 == 1 && y_stride == 3 && x_stride == 1)
        return interleave_planes(x, a->x_stride2, y, count);
    const long row_count = a->size2, x_row_stride = a->x_stride2, y_row_stride = a->y_stride2;
    for (long row = 0; row < row_count; row++) {
        const int8_t *from = x + row * x_row_stride;
        int8_t *to = y + row * y_row_stride;
        if (x_stride == 1 && y_stride == 1) copy_codes(to, from, count);
        else for (long i = 0; i < count; i++) to[i * y_stride] = from[i * x_stride];
    }
}

static void copy_part(const void *arguments, long task, int worker) {
    const Int8Copy *a = arguments;
    const Range part = share(a->size0 * a->size1, 1, task, a->tasks);
    for (long matrix = part.begin; matrix < part.end; matrix++) {
        const long i = matrix / a->size1, j = matrix % a->size1;
        copy_matrix(a, a->x + a->x_start + i * a->x_stride0 + j * a->x_stride1,
                    a->y + a->y_start + i * a->y_stride0 + j * a->y_stride1);
    }
}

#define LAST_INDEX(tensor)                                                                                   \
    (a->tensor##_start + (a->size0 - 1) * a->tensor##_stride0 + (a->size1 - 1) * a->tensor##_stride1 +      \
     (a->size2 - 1) * a->tensor##_stride2 + (a->size3 - 1) * a->tensor##_stride3)

BIND(int8_copy, Int8Copy) {
    POSITIVE(size0); POSITIVE(size1); POSITIVE(size2); POSITIVE(size3);
    INT(x_count); INT(x_start); INT(x_stride0); INT(x_stride1); INT(x_stride2); INT(x_stride3);
    INT(y_count); INT(y_start); INT(y_stride0); INT(y_stride1); INT(y_stride2); INT(y_stride3);
    REQUIRE(LAST_INDEX(x) < a->x_count && LAST_INDEX(y) < a->y_count);
    IN(x, a->x_count); OUT(y, a->y_count);
    a->tasks = min(a->size0 * a->size1, tasks_for(a->size0 * a->size1 * a->size2 * a->size3 / 4));
}
RUN(int8_copy, Int8Copy) { parallel(a->tasks, copy_part, a); }

typedef struct {
    long count;
    int32_t code;
    int8_t *y;
} Int8Fill;

BIND(int8_fill, Int8Fill) { INT(count); SIGNED(code); OUT(y, a->count); }
RUN(int8_fill, Int8Fill) { memset(a->y, a->code, a->count); }
