/* Copying the few channels of a pixel, for which a call of memcpy costs more than the moves. */
#pragma once

#include "kernel.h"

#if LANES > 1
#include "int8_dot.h"

INLINE void copy_codes(int8_t *to, const int8_t *from, long count) {
    if (count <= 16) copy_few_bytes(to, from, count, 16);
    else if (count <= VECTOR_BYTES) copy_few_bytes(to, from, count, VECTOR_BYTES);
    else memcpy(to, from, count);
}
#else
INLINE void copy_codes(int8_t *to, const int8_t *from, long count) { memcpy(to, from, count); }
#endif
