/* From padded texts to a stream of tokens, as in ops/text_layout.py. */
#include "kernel.h"

typedef struct {
    long samples, width, length, padding;
    const int32_t *texts;
    int32_t *tokens, *positions, *reach, *places;
    float *shares;
} LayOut;

BIND(lay_out, LayOut) {
    POSITIVE(samples); POSITIVE(width); POSITIVE(length); INT(padding);
    IN(texts, a->samples * a->width);
    OUT(tokens, a->samples * a->length); OUT(positions, a->samples * a->length); OUT(reach, 2 * a->samples * a->length);
    OUT(places, a->samples * a->width); OUT(shares, a->samples * a->width);
}
RUN(lay_out, LayOut) {
    const long rows = a->samples * a->length;
    long row = 0;
    for (long sample = 0; sample < a->samples; sample++) {
        const long first = sample * a->width;
        long count = a->width;
        while (count > 1 && a->texts[first + count - 1] == a->padding) count--;
        count = min(count, rows - row - (a->samples - sample - 1));
        for (long i = 0; i < count; i++, row++) {
            a->tokens[row] = a->texts[first + i];
            a->positions[row] = a->reach[row] = i, a->reach[rows + row] = count - 1 - i;
            a->places[first + i] = row, a->shares[first + i] = 1.0f / count;
        }
        for (long i = count; i < a->width; i++) a->places[first + i] = -1, a->shares[first + i] = 0;
    }
    for (; row < rows; row++) a->tokens[row] = a->padding, a->positions[row] = a->reach[row] = -1, a->reach[rows + row] = 0;
}

typedef struct {
    long rows, separator, escape;
    const int32_t *tokens, *positions;
    int32_t *unescaped, *segments;
} MarkSegments;

BIND(mark_segments, MarkSegments) {
    POSITIVE(rows); INT(separator); INT(escape);
    IN(tokens, a->rows); IN(positions, a->rows);
    OUT(unescaped, a->rows); OUT(segments, a->rows);
}
RUN(mark_segments, MarkSegments) {
    int32_t segment = 0;
    for (long row = 0; row < a->rows; row++) {
        const int32_t token = a->tokens[row];
        a->segments[row] = segment = a->positions[row] > 0 ? segment : 0;
        a->unescaped[row] = token == a->escape ? a->separator : token;
        segment |= token == a->separator;
    }
}

typedef struct {
    long samples, width, modulus, factor, buckets;
    const int32_t *tokens, *positions;
    int32_t *hashes;
} HashBigrams;

BIND(hash_bigrams, HashBigrams) {
    POSITIVE(samples); POSITIVE(width); POSITIVE(modulus); POSITIVE(factor); POSITIVE(buckets);
    IN(tokens, a->samples * a->width); OPTIONAL_IN(positions, a->samples * a->width); OUT(hashes, a->samples * a->width);
}
RUN(hash_bigrams, HashBigrams) {
    for (long i = 0; i < a->samples * a->width; i++) {
        const int has_previous = i && (a->positions ? a->positions[i] > 0 : i % a->width != 0);
        const uint32_t previous = has_previous ? (uint32_t)a->tokens[i - 1] % (uint32_t)a->modulus : 0;
        a->hashes[i] = (int32_t)((previous * (uint32_t)a->factor + (uint32_t)a->tokens[i]) % (uint32_t)a->buckets);
    }
}
