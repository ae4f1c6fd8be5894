/* Rotary position embeddings, as in ops/rotary.py. */
#include "gemm.h"

enum { ANGLES = 64 }; /* angles that are computed at once */

typedef struct {
    long rows, width, depth, rotary_width, steps, short_length, growth_span;
    double theta;
    float amplitude, growth;
    bool inverse;
    const int32_t *positions, *lengths;
    const float *x, *frequencies;
    float *y;
} RotaryEmbedding;

static long get_position(const RotaryEmbedding *a, long row) { return a->positions ? a->positions[row] : row % a->steps; }

static bool is_long_text(const RotaryEmbedding *a, long row) {
    if (!a->short_length) return false;
    if (a->lengths) return a->lengths[row] > a->short_length;
    if (!a->positions) return a->steps > a->short_length;
    const long probe = row - a->positions[row] + a->short_length - 1;
    return probe >= 0 && probe < a->rows && a->positions[probe] == a->short_length - 1;
}

static float compute_gain(const RotaryEmbedding *a, long position) {
    return a->growth && position > 0 ? 1 + a->growth * logf(1 + position / a->growth_span) : 1;
}

/* Rotates `count` pairs of each head of a row, from pair `first` on. */
static void rotate_pairs(const RotaryEmbedding *a, long row, long first, long count, const float *frequencies) {
    const long half = a->rotary_width / 2, position = get_position(a, row);
    const float signed_position = a->inverse ? -position : position, gain = a->amplitude * compute_gain(a, position);
    float cosines[ANGLES], sines[ANGLES];
    for (long i = 0; i < count; i++) {
        const float angle = signed_position * frequencies[i];
        cosines[i] = gain * cosf(angle), sines[i] = gain * sinf(angle);
    }
    for (long at = row * a->width + first; at < (row + 1) * a->width; at += a->depth)
        EACH_VECTOR(i, left, count) {
            const vec c = load_part(cosines + i, left), s = load_part(sines + i, left);
            const vec u = load_part(a->x + at + i, left), v = load_part(a->x + at + half + i, left);
            store_part(a->y + at + i, u * c - v * s, left);
            store_part(a->y + at + half + i, v * c + u * s, left);
        }
}

static void copy_unrotated(const RotaryEmbedding *a, long row) {
    const float gain = compute_gain(a, get_position(a, row));
    for (long at = row * a->width + a->rotary_width; at < (row + 1) * a->width; at += a->depth)
        EACH_VECTOR(i, left, a->depth - a->rotary_width) store_part(a->y + at + i, gain * load_part(a->x + at + i, left), left);
}

static void rotary_embedding_part(const void *arguments, long task, int worker) {
    const RotaryEmbedding *a = arguments;
    const Range part = share(a->rows, 1, task, tasks_for(a->rows * a->width));
    const long half = a->rotary_width / 2;
    const double ratio = pow(a->theta, -1.0 / half);
    double frequency = 1;
    for (long first = 0; first < half; first += ANGLES) {
        const long count = min(ANGLES, half - first);
        float base_frequencies[ANGLES];
        for (long i = 0; i < count; i++, frequency *= ratio) base_frequencies[i] = frequency;
        for (long row = part.begin; row < part.end; row++)
            rotate_pairs(a, row, first, count, a->frequencies ? a->frequencies + is_long_text(a, row) * half + first : base_frequencies);
    }
    if (a->rotary_width < a->depth)
        for (long row = part.begin; row < part.end; row++) copy_unrotated(a, row);
}

BIND(rotary_embedding, RotaryEmbedding) {
    POSITIVE(rows); POSITIVE(width); POSITIVE(depth); POSITIVE(rotary_width); POSITIVE(steps); POSITIVE(growth_span);
    INT(short_length); INT(inverse); REAL(theta); REAL(amplitude); REAL(growth);
    IN(x, a->rows * a->width); OPTIONAL_IN(positions, a->rows); OPTIONAL_IN(lengths, a->rows);
    OPTIONAL_IN(frequencies, a->short_length ? a->rotary_width : a->rotary_width / 2);
    OUT(y, a->rows * a->width);
    REQUIRE(a->rotary_width % 2 == 0 && a->rotary_width <= a->depth && a->width % a->depth == 0);
}
RUN(rotary_embedding, RotaryEmbedding) { parallel(tasks_for(a->rows * a->width), rotary_embedding_part, a); }
