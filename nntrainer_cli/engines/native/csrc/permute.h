/* Moving floats about, on one thread. */
#pragma once

#include "kernel.h"

/* y[j * y_stride + i] = x[i * x_stride + j] for i < rows and j < columns. */
void transpose(long rows, long columns, const float *x, long x_stride, float *y, long y_stride);

INLINE void copy_floats(float *to, const float *from, long count) {
    long i = 0;
    for (; i + LANES <= count; i += LANES) store(to + i, load(from + i));
    if (i < count) store_part(to + i, load_part(from + i, count - i), count - i);
}
