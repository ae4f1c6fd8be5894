/* The sequences in a stream of tokens, as in ops/token_stream.py. */

typedef struct {
    const __global int *positions, *slots;
    int rows, steps, slot_count;
} TokenStream;

#define GIVEN_STREAM (LITERAL(TokenStream){(const __global int *)positions, (const __global int *)slots, rows, steps, slot_count})

INLINE int get_slot(TokenStream stream, int row) { return stream.slots ? stream.slots[row] : 0; }

/* Negative for padding, and for a row whose slot is out of range. */
INLINE int get_position(TokenStream stream, int row) {
    if (stream.slots && (uint)stream.slots[row] >= stream.slot_count) return -1;
    return stream.positions ? stream.positions[row] : row % stream.steps;
}

/* Whether `row` is in the sequence of the row before it. */
INLINE bool continues_sequence(TokenStream stream, int row) {
    return row > 0 && row < stream.rows && get_position(stream, row) > 0 && get_position(stream, row - 1) >= 0 &&
           get_slot(stream, row) == get_slot(stream, row - 1);
}

/* The row after the last of the sequence that has `row`. */
INLINE int find_sequence_end(TokenStream stream, int row) {
    do row++;
    while (continues_sequence(stream, row));
    return row;
}
