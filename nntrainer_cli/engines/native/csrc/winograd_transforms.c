#include "winograd.h"

/* Tiles of 2 interpolate at 0, 1, -1 and infinity; tiles of 4 at 0, P, -P, Q, -Q and infinity. These two round
 * several times less than the customary 1 and 2, and they and their powers are exact in float32. */
#define P 0.625f
#define Q 1.5f
#define AT_0 (1 / (P * P * Q * Q)) /* the Lagrange denominators, which G carries */
#define AT_P (1 / (2 * P * P * (P * P - Q * Q)))
#define AT_Q (1 / (2 * Q * Q * (Q * Q - P * P)))

enum { MAX_SIDE = 6 }; /* points a side */

/* Each of these multiplies a line of vectors by one matrix. */

INLINE void times_b_transposed(int side, const vec *x, vec *v) {
    if (side == 2) {
        v[0] = x[0] - x[2], v[1] = x[2] + x[1], v[2] = x[2] - x[1], v[3] = x[3] - x[1];
        return;
    }
    vec even_p = x[4] - Q * Q * x[2], odd_p = x[3] - Q * Q * x[1];
    vec even_q = x[4] - P * P * x[2], odd_q = x[3] - P * P * x[1];
    v[0] = x[4] + P * P * Q * Q * x[0] - (P * P + Q * Q) * x[2];
    v[1] = even_p + P * odd_p, v[2] = even_p - P * odd_p;
    v[3] = even_q + Q * odd_q, v[4] = even_q - Q * odd_q;
    v[5] = x[5] + P * P * Q * Q * x[1] - (P * P + Q * Q) * x[3];
}

INLINE void times_g(int side, const vec *w, vec *u) {
    if (side == 2) {
        vec even = 0.5f * (w[0] + w[2]);
        u[0] = w[0], u[1] = even + 0.5f * w[1], u[2] = even - 0.5f * w[1], u[3] = w[2];
        return;
    }
    vec even_p = AT_P * (w[0] + P * P * w[2]), even_q = AT_Q * (w[0] + Q * Q * w[2]);
    u[0] = AT_0 * w[0];
    u[1] = even_p + AT_P * P * w[1], u[2] = even_p - AT_P * P * w[1];
    u[3] = even_q + AT_Q * Q * w[1], u[4] = even_q - AT_Q * Q * w[1];
    u[5] = w[2];
}

INLINE void times_g_transposed(int side, const vec *m, vec *w) {
    if (side == 2) {
        vec even = 0.5f * (m[1] + m[2]);
        w[0] = m[0] + even, w[1] = 0.5f * (m[1] - m[2]), w[2] = even + m[3];
        return;
    }
    vec even_p = m[1] + m[2], even_q = m[3] + m[4];
    w[0] = AT_0 * m[0] + AT_P * even_p + AT_Q * even_q;
    w[1] = AT_P * P * (m[1] - m[2]) + AT_Q * Q * (m[3] - m[4]);
    w[2] = m[5] + AT_P * P * P * even_p + AT_Q * Q * Q * even_q;
}

INLINE void times_a_transposed(int side, const vec *m, vec *y) {
    if (side == 2) {
        y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] + m[3];
        return;
    }
    vec even_p = m[1] + m[2], odd_p = m[1] - m[2], even_q = m[3] + m[4], odd_q = m[3] - m[4];
    y[0] = m[0] + even_p + even_q;
    y[1] = P * odd_p + Q * odd_q;
    y[2] = P * P * even_p + Q * Q * even_q;
    y[3] = m[5] + P * P * P * odd_p + Q * Q * Q * odd_q;
}

INLINE void times_a(int side, const vec *y, vec *m) {
    if (side == 2) {
        m[0] = y[0], m[1] = y[0] + y[1], m[2] = y[0] - y[1], m[3] = y[1];
        return;
    }
    vec even_p = y[0] + P * P * y[2], odd_p = y[1] + P * P * y[3];
    vec even_q = y[0] + Q * Q * y[2], odd_q = y[1] + Q * Q * y[3];
    m[0] = y[0];
    m[1] = even_p + P * odd_p, m[2] = even_p - P * odd_p;
    m[3] = even_q + Q * odd_q, m[4] = even_q - Q * odd_q;
    m[5] = y[3];
}

/* Multiplies a square of `from` cells a side by a matrix on both sides, which gives `to` cells a side. READ is an
 * expression for the vector at `cell`, and WRITE a statement that disposes of the `value` at `cell`. */
#define SANDWICH(line, from, to, READ, WRITE)                                                                  \
    do {                                                                                                       \
        vec halfway[MAX_SIDE][MAX_SIDE], in[MAX_SIDE], out[MAX_SIDE];                                          \
        UNROLL for (int across = 0; across < (from); across++) {                                               \
            UNROLL for (int down = 0, cell = across; down < (from); down++, cell += (from)) in[down] = (READ); \
            line(side, in, out);                                                                               \
            UNROLL for (int down = 0; down < (to); down++) halfway[down][across] = out[down];                  \
        }                                                                                                      \
        UNROLL for (int down = 0; down < (to); down++) {                                                       \
            line(side, halfway[down], out);                                                                    \
            UNROLL for (int across = 0, cell = down * (to); across < (to); across++, cell++) {                 \
                vec value = out[across];                                                                       \
                WRITE;                                                                                         \
            }                                                                                                  \
        }                                                                                                      \
    } while (0)

/* Calls a function with its first argument as a constant, so that its loops unroll. */
#define FOR_SIDE(side, function, ...) ((side) == 2 ? function(2, __VA_ARGS__) : function(4, __VA_ARGS__))

/* Where each of the `size` x `size` pixels of a tile starts in the image, or -1 for those outside. */
INLINE void locate(const Tiling *t, unsigned tile, const int size, long *at) {
    unsigned row = tile / (unsigned)t->across, sample = row / (unsigned)t->down;
    long top = (row - sample * t->down) * t->side - t->top, left = (tile - row * t->across) * t->side - t->left;
    UNROLL for (int i = 0; i < size; i++) {
        UNROLL for (int j = 0; j < size; j++) {
            bool real = (size_t)(top + i) < (size_t)t->height && (size_t)(left + j) < (size_t)t->width;
            at[i * size + j] = real ? (long)((sample * t->height + top + i) * t->width + left + j) * t->channels : -1;
        }
    }
}

INLINE void point_at(const Tiling *t, long tile, const int size, const float *image, const float *zeros,
                     const float **pixels) {
    long at[MAX_SIDE * MAX_SIDE];
    locate(t, tile, size, at);
    UNROLL for (int cell = 0; cell < size * size; cell++) pixels[cell] = at[cell] < 0 ? zeros : image + at[cell];
}

INLINE void images_of(const int side, const Tiling *t, Range tiles, const float *x, const float *zeros, Planes to,
                      long stride) {
    const long channels = t->channels;
    for (long tile = tiles.begin; tile < tiles.end; tile++, to.first += stride) {
        const float *pixels[MAX_SIDE * MAX_SIDE];
        point_at(t, tile, side + 2, x, zeros, pixels);
        for (long c = 0; c < channels; c += LANES)
            SANDWICH(times_b_transposed, side + 2, side + 2, load_part(pixels[cell] + c, channels - c),
                     store(to.first + cell * to.plane + c, value));
    }
}

void transform_images(const Tiling *t, Range tiles, const float *x, const float *zeros, Planes to, long stride) {
    FOR_SIDE(t->side, images_of, t, tiles, x, zeros, to, stride);
}

INLINE void derivatives_of(const int side, const Tiling *t, Range tiles, Range slab, const float *dy,
                           const float *zeros, Planes to) {
    for (long tile = tiles.begin; tile < tiles.end; tile++) {
        const float *pixels[MAX_SIDE * MAX_SIDE];
        point_at(t, tile, side, dy, zeros, pixels);
        for (long c = slab.begin; c < slab.end; c += LANES) {
            float *first = to.first + packed_at(tile - tiles.begin, c - slab.begin, length(tiles));
            SANDWICH(times_a, side, side + 2, load_part(pixels[cell] + c, slab.end - c),
                     store(first + cell * to.plane, value));
        }
    }
}

void transform_derivatives(const Tiling *t, Range tiles, Range slab, const float *dy, const float *zeros, Planes to) {
    FOR_SIDE(t->side, derivatives_of, t, tiles, slab, dy, zeros, to);
}

INLINE void restored_images_of(const int side, const Tiling *t, Range tiles, Range slab, Planes from, const Epilogue e) {
    for (long tile = tiles.begin; tile < tiles.end; tile++, from.first += SLAB) {
        long at[MAX_SIDE * MAX_SIDE];
        locate(t, tile, side, at);
        for (long c = slab.begin; c < slab.end; c += LANES) {
            long count = slab.end - c;
            vec scale = channel_values(e.scale, c, count, 1), shift = channel_values(e.shift, c, count, 0);
            SANDWICH(times_a_transposed, side + 2, side, load(from.first + cell * from.plane + c - slab.begin),
                     if (at[cell] >= 0) put_result(&e, value * scale + shift, at[cell] + c, count));
        }
    }
}

void restore_images(const Tiling *t, Range tiles, Range slab, Planes from, const Epilogue *epilogue) {
    FOR_SIDE(t->side, restored_images_of, t, tiles, slab, from, *epilogue);
}

/* The filter is w[cell * cell_stride + k * stride + column]. */
INLINE void filters_of(const int side, const float *w, long cell_stride, long stride, long rows, Range columns,
                       Planes to, long depth) {
    for (long k = 0; k < rows; k++) {
        for (long j = 0; j < length(columns); j += LANES) {
            float *first = to.first + packed_at(k, columns.begin + j, depth);
            SANDWICH(times_g, 3, side + 2, load_part(w + cell * cell_stride + k * stride + j, length(columns) - j),
                     store(first + cell * to.plane, value));
        }
    }
}

void transform_filters(long side, const Convolution *c, Range sources, Range slab, Planes to, long depth) {
    const long filters = c->geometry.filters, cell_stride = c->geometry.channels * filters;
    if (c->panel) {
        for (long j = slab.begin, end; j < slab.end; j = end) {
            end = min(slab.end, j / PANEL * PANEL + PANEL);
            const float *w = c->w + packed_at(sources.begin, j, depth_of(&c->geometry));
            FOR_SIDE(side, filters_of, w, c->geometry.channels * PANEL, PANEL, length(sources),
                     (Range){j - slab.begin, end - slab.begin}, to, depth);
        }
        return;
    }
    if (!c->transposed)
        return FOR_SIDE(side, filters_of, c->w + sources.begin * filters + slab.begin, cell_stride, filters,
                        length(sources), (Range){0, length(slab)}, to, depth);
    for (long j = 0; j < length(slab); j += LANES) {
        for (long k = 0; k < length(sources); k += LANES) {
            _Alignas(64) float transposed_copy[9][LANES * LANES];
            long rows = min(LANES, length(sources) - k), columns = min(LANES, length(slab) - j);
            const float *w = c->w + (slab.begin + j) * filters + sources.begin + k;
            for (int cell = 0; cell < 9; cell++)
                transpose(columns, rows, w + cell * cell_stride, filters, transposed_copy[8 - cell], LANES);
            FOR_SIDE(side, filters_of, (const float *)transposed_copy, LANES * LANES, LANES, rows, (Range){j, j + columns},
                     (Planes){to.first + k * PANEL, to.plane}, depth);
        }
    }
}

INLINE void add_or_store(float *to, vec value, long count, bool accumulate) {
    store_part(to, accumulate ? value + load_part(to, count) : value, count);
}

INLINE void restored_filters_of(const int side, const Geometry *g, Range channels, Range slab, Planes from, float *dw,
                                bool accumulate) {
    const long filters = g->filters, cell_stride = g->channels * filters;
    for (long c = channels.begin; c < channels.end; c++, from.first += SLAB)
        for (long f = slab.begin; f < slab.end; f += LANES)
            SANDWICH(times_g_transposed, side + 2, 3, load(from.first + cell * from.plane + f - slab.begin),
                     add_or_store(dw + cell * cell_stride + c * filters + f, value, slab.end - f, accumulate));
}

void restore_filters(long side, const Geometry *g, Range channels, Range slab, Planes from, float *dw,
                     bool accumulate) {
    FOR_SIDE(side, restored_filters_of, g, channels, slab, from, dw, accumulate);
}
