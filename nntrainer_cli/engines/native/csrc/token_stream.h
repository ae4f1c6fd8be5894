/* The sequences in a stream of tokens, as in ops/token_stream.py. */
#pragma once

#include "kernel.h"

typedef struct {
    long rows, steps, slot_count;
    const int32_t *positions, *slots;
} TokenStream;

/* A stream with `slot_count` states has positions. One with none has no slots. */
static inline void bind_stream(TokenStream *a, Binder *binder) {
    POSITIVE(rows); POSITIVE(steps); INT(slot_count);
    OPTIONAL_IN(positions, a->rows); OPTIONAL_IN(slots, a->rows);
}

INLINE long get_slot(const TokenStream *stream, long row) { return stream->slots ? stream->slots[row] : 0; }

/* Negative for padding, and for a row whose slot is out of range. */
INLINE long get_position(const TokenStream *stream, long row) {
    if (stream->slots && (stream->slots[row] < 0 || stream->slots[row] >= stream->slot_count)) return -1;
    return stream->positions ? stream->positions[row] : row % stream->steps;
}

/* The rows from `first` on that continue its sequence. `first` is no padding. */
INLINE Range find_sequence(const TokenStream *stream, long first) {
    long end = first + 1;
    while (end < stream->rows && get_position(stream, end) > 0 && get_slot(stream, end) == get_slot(stream, first)) end++;
    return (Range){first, end};
}
