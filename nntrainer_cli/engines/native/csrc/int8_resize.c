/* Enlarging int8 images (batch, height, width, channels) by whole factors. */
#include "int8_copy.h"
#include "int8_lanes.h"

/* A position on the small image has so many fraction bits. `step_y` and `step_x` are the outputs' distances. */
enum { POSITION_BITS = 10, UNIT = 1 << POSITION_BITS };

typedef struct {
    long batch, height, width, channels, factor_y, factor_x, step_y, step_x, tasks;
    const int8_t *x;
    int8_t *y;
} Int8Resize;

static void bind_resize(Int8Resize *a, Binder *binder) {
    POSITIVE(batch); POSITIVE(height); POSITIVE(width); POSITIVE(channels); POSITIVE(factor_y); POSITIVE(factor_x);
    const long x_count = a->batch * a->height * a->width * a->channels, y_count = x_count * a->factor_y * a->factor_x;
    IN(x, x_count); OUT(y, y_count);
    a->tasks = tasks_for(y_count / 4);
}

static void repeat_part(const void *arguments, long task, int worker) {
    const Int8Resize a = *(const Int8Resize *)arguments;
    const Range part = share(a.batch * a.height, 1, task, a.tasks);
    const long line_size = a.width * a.factor_x * a.channels;
    const int8_t *x = a.x + part.begin * a.width * a.channels;
    int8_t *y = a.y + part.begin * a.factor_y * line_size;
    for (long line = part.begin; line < part.end; line++) {
        for (long column = 0; column < a.width; column++, x += a.channels)
            for (long copy = 0; copy < a.factor_x; copy++, y += a.channels) copy_codes(y, x, a.channels);
        for (long copy = 1; copy < a.factor_y; copy++, y += line_size) memcpy(y, y - line_size, line_size);
    }
}

BIND(int8_repeat, Int8Resize) { bind_resize(a, binder); }
RUN(int8_repeat, Int8Resize) { parallel(a->tasks, repeat_part, a); }

/* The two pixels of an axis between which an output lies, and the second one's weight out of UNIT. */
typedef struct { long first, second; int32_t weight; } Neighbours;

INLINE Neighbours find_neighbours(long index, long step, long size) {
    const long position = min(max(index * step + step / 2 - UNIT / 2, 0), (size - 1) * UNIT);
    return (Neighbours){position / UNIT, min(position / UNIT + 1, size - 1), position % UNIT};
}

INLINE ints blend_codes(ints first, ints second, int32_t weight) { return first * UNIT + (second - first) * weight; }

INLINE ints blend_pixels(const int8_t *line, Neighbours columns, long stride, long count) {
    const ints first = load_codes(line + columns.first * stride, count);
    return blend_codes(first, load_codes(line + columns.second * stride, count), columns.weight);
}

static void bilinear_part(const void *arguments, long task, int worker) {
    const Int8Resize a = *(const Int8Resize *)arguments;
    const long out_height = a.height * a.factor_y, out_width = a.width * a.factor_x, line_size = a.width * a.channels;
    const Range part = share(a.batch * out_height, 1, task, a.tasks);
    int8_t *y = a.y + part.begin * out_width * a.channels;
    for (long line = part.begin; line < part.end; line++) {
        const Neighbours rows = find_neighbours(line % out_height, a.step_y, a.height);
        const int8_t *image = a.x + line / out_height * a.height * line_size;
        const int8_t *top = image + rows.first * line_size, *bottom = image + rows.second * line_size;
        for (long column = 0; column < out_width; column++, y += a.channels) {
            const Neighbours columns = find_neighbours(column, a.step_x, a.width);
            EACH_VECTOR(i, left, a.channels) {
                const ints upper = blend_pixels(top + i, columns, a.channels, left);
                const ints blend = blend_codes(upper, blend_pixels(bottom + i, columns, a.channels, left), rows.weight);
                store_codes(y + i, shift_rounding_ints(blend, 2 * POSITION_BITS), left);
            }
        }
    }
}

BIND(int8_bilinear, Int8Resize) { bind_resize(a, binder); INT(step_y); INT(step_x); }
RUN(int8_bilinear, Int8Resize) { parallel(a->tasks, bilinear_part, a); }
