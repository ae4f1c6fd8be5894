/* Pooling of int8 images (batch, height, width, channels), and means along an axis. */
#include "int8_copy.h"
#include "int8_lanes.h"

/* Sums `count` vectors of codes that lie `stride` apart, of which the first `lane_count` lanes exist. */
LONG_INLINE ints sum_codes(const int8_t *x, long count, long stride, long lane_count) {
    ints sum = splat_int(0);
    const int8_t *end = x + count * stride;
    do sum += load_codes(x, lane_count); while ((x += stride) != end);
    return sum;
}

typedef struct {
    long batch, height, width, channels, out_height, out_width, rows, columns, stride_y, stride_x, top, left, tasks;
    int32_t zero_point, low, high;
    const int8_t *x;
    int8_t *y;
} Int8Pool;

/* Writes the channels of one output. `x` is the first of the `rows` x `columns` pixels of its window. */
typedef void Reduction(const Int8Pool *a, const int8_t *x, long rows, long columns, int8_t *y);

INLINE void average_window(const Int8Pool *a, const int8_t *x, long rows, long columns, int8_t *y) {
    const int32_t count = rows * columns;
    if (columns == a->width) columns = count, rows = 1; /* whole rows are contiguous */
    EACH_VECTOR(i, left, a->channels) {
        ints sum = splat_int(0);
        for (long row = 0; row < rows; row++)
            sum += sum_codes(x + row * a->width * a->channels + i, columns, a->channels, left);
        const ints sign = sum >> 31, rounding = ((count / 2) ^ sign) - sign;
        store_codes(y + i, clamp_ints(divide_ints(sum + rounding, count), a->low, a->high), left);
    }
}

#define SELECT_GREATER(a, b) (((a) & ((a) > (b))) | ((b) & ~((a) > (b))))
#define EACH_CELL(cell, a, x, rows, columns)                                                             \
    for (long row = 0; row < rows; row++)                                                                \
        for (const int8_t *cell = x + row * a->width * a->channels, *end = cell + columns * a->channels; \
             cell != end; cell += a->channels)

/* A maximum needs no wider type, so it works on vectors of bytes. This defines maximize_WIDTH, which reads WIDTH
 * channels of each cell, and writes the first `count` maxima. */
#define DEFINE_MAXIMIZE(WIDTH)                                                                                        \
    INLINE void maximize_##WIDTH(const Int8Pool *a, const int8_t *x, long rows, long columns, int8_t *y, long count) { \
        typedef int8_t Block __attribute__((vector_size(WIDTH), aligned(1)));                                         \
        const Block high = (Block){0} + (int8_t)a->high;                                                              \
        Block best = (Block){0} + (int8_t)a->low;                                                                     \
        EACH_CELL(cell, a, x, rows, columns) best = SELECT_GREATER(*(const Block *)cell, best);                       \
        best ^= high ^ SELECT_GREATER(best, high);                                                                    \
        if (count == WIDTH) *(Block *)y = best;                                                                       \
        else copy_codes(y, (const int8_t *)&best, count % WIDTH);                                                     \
    }
DEFINE_MAXIMIZE(64) DEFINE_MAXIMIZE(32) DEFINE_MAXIMIZE(16)

INLINE void maximize_window(const Int8Pool *a, const int8_t *x, long rows, long columns, int8_t *y) {
    long i = 0;
    for (; LANES >= 16 && i + 64 <= a->channels; i += 64) maximize_64(a, x + i, rows, columns, y + i, 64);
    for (; LANES >= 8 && i + 32 <= a->channels; i += 32) maximize_32(a, x + i, rows, columns, y + i, 32);
    for (; LANES >= 4 && i + 16 <= a->channels; i += 16) maximize_16(a, x + i, rows, columns, y + i, 16);
    /* The last block reads into the next pixels, where the tensor has them. */
    const long last_cell = x - a->x + ((rows - 1) * a->width + columns - 1) * a->channels;
    if (LANES >= 4 && i < a->channels && last_cell + i + 16 <= a->batch * a->height * a->width * a->channels)
        return maximize_16(a, x + i, rows, columns, y + i, a->channels - i);
#ifdef HAS_ARM_DSP
    for (; i + 4 <= a->channels; i += 4) {
        uint32_t best = splat_quad(a->low);
        EACH_CELL(cell, a, x + i, rows, columns) best = max_quads(best, *(const unaligned_word *)cell);
        *(unaligned_word *)(y + i) = min_quads(best, splat_quad(a->high));
    }
#endif
    for (; i < a->channels; i++) {
        int32_t best = a->low;
        EACH_CELL(cell, a, x + i, rows, columns) best = max(best, *cell);
        y[i] = min(best, a->high);
    }
}

INLINE void pool_part(Reduction reduce, const Int8Pool *arguments, long task) {
    const Int8Pool a = *arguments; /* a copy, which no store of a code can alias */
    const Range part = share(a.batch * a.out_height, 1, task, a.tasks);
    int8_t *y = a.y + part.begin * a.out_width * a.channels;
    for (long line = part.begin; line < part.end; line++) {
        const long top = line % a.out_height * a.stride_y - a.top, first_row = max(top, 0);
        const long rows = min(top + a.rows, a.height) - first_row;
        const long first_pixel = (line / a.out_height * a.height + first_row) * a.width;
        for (long column = 0; column < a.out_width; column++, y += a.channels) {
            const long left = column * a.stride_x - a.left, first_column = max(left, 0);
            const long columns = min(left + a.columns, a.width) - first_column;
            if (rows > 0 && columns > 0) reduce(&a, a.x + (first_pixel + first_column) * a.channels, rows, columns, y);
            else memset(y, clamp_code(a.zero_point, a.low, a.high), a.channels);
        }
    }
}

static void bind_pool(Int8Pool *a, Binder *binder) {
    POSITIVE(batch); POSITIVE(height); POSITIVE(width); POSITIVE(channels); POSITIVE(out_height); POSITIVE(out_width);
    POSITIVE(rows); POSITIVE(columns); POSITIVE(stride_y); POSITIVE(stride_x); INT(top); INT(left);
    SIGNED(zero_point); SIGNED(low); SIGNED(high);
    const long x_count = a->batch * a->height * a->width * a->channels;
    IN(x, x_count); OUT(y, a->batch * a->out_height * a->out_width * a->channels);
    a->tasks = tasks_for(x_count / 4);
}

static void average_part(const void *arguments, long task, int worker) { pool_part(average_window, arguments, task); }
BIND(int8_average_pool, Int8Pool) { bind_pool(a, binder); }
RUN(int8_average_pool, Int8Pool) { parallel(a->tasks, average_part, a); }

static void maximum_part(const void *arguments, long task, int worker) { pool_part(maximize_window, arguments, task); }
BIND(int8_max_pool, Int8Pool) { bind_pool(a, binder); }
RUN(int8_max_pool, Int8Pool) { parallel(a->tasks, maximum_part, a); }

/* y (outer, inner) is the sum of x (outer, count, inner) over the middle axis, requantized. */
typedef struct {
    long outer, count, inner, tasks;
    int32_t x_zero_point;
    Requantization requantization;
    const int8_t *x;
    int8_t *y;
} Int8Mean;

static void mean_part(const void *arguments, long task, int worker) {
    const Int8Mean a = *(const Int8Mean *)arguments;
    const Range part = share(a.outer, 1, task, a.tasks);
    const int32_t offset = a.count * a.x_zero_point;
    for (long row = part.begin; row < part.end; row++) {
        EACH_VECTOR(i, left, a.inner) {
            const ints sum = sum_codes(a.x + row * a.count * a.inner + i, a.count, a.inner, left);
            store_codes(a.y + row * a.inner + i, requantize_ints(&a.requantization, sum - offset), left);
        }
    }
}

BIND(int8_mean, Int8Mean) {
    POSITIVE(outer); POSITIVE(count); POSITIVE(inner); SIGNED(x_zero_point);
    bind_requantization(&a->requantization, binder);
    IN(x, a->outer * a->count * a->inner); OUT(y, a->outer * a->inner);
    a->tasks = tasks_for(a->outer * a->count * a->inner / 4);
}
RUN(int8_mean, Int8Mean) { parallel(a->tasks, mean_part, a); }
