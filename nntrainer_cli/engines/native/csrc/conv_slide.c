/* One vector of channels at a time, the filter stays in registers and slides along the lines. Each column of the source
 * is read once, and added to all the results that it belongs to. */
#include "conv_slide.h"

/* The three rows of the source under a line of the result. One that is padding stays on a vector of zeros. */
typedef struct { const float *at[3]; long step[3]; } Rows;

/* Adds the next column of the rows to sums[i] through column cells[i] of the filter, for the first `uses` of each. */
INLINE void add_column(Rows *rows, long count, vec w[3][3], const int uses, vec *sums, const int *cells) {
    UNROLL for (int r = 0; r < 3; r++) {
        const vec value = load_part(rows->at[r], count);
        rows->at[r] += rows->step[r];
        UNROLL for (int i = 0; i < uses; i++) sums[i] += w[r][cells[i]] * value;
    }
}

/* A `plain` epilogue has neither a residual nor a gate. */
INLINE void slide_vector(const int stride, const bool plain, long count, const Slide *given, long first_row, Range lines,
                         long channel) {
    static const float zeros[LANES];
    const Slide s = *given;
    const Epilogue e = s.epilogue;
    const vec scale = channel_values(e.scale, channel, count, 1), shift = channel_values(e.shift, channel, count, 0);
    const vec minimum = splat(e.relu ? 0 : -INFINITY), maximum = splat(e.capped ? 6 : INFINITY);
    vec w[3][3];
    UNROLL for (int cell = 0; cell < 9; cell++) w[cell / 3][cell % 3] = load_part(s.w + cell * s.w_cell + channel, count);
    for (long line = lines.begin, at = channel; line < lines.end; line++) {
        Rows rows;
        UNROLL for (int r = 0; r < 3; r++) {
            const long y = line * s.stride_y - s.top + r;
            const bool real = y >= 0 && y < s.height;
            rows.at[r] = real ? s.source + (y - first_row) * s.width * s.source_pixel + channel : zeros;
            rows.step[r] = real ? s.source_pixel : 0;
        }
        /* A single line jumps through images that are in no cache, so it asks for the next line of both, in order. */
        uintptr_t next_source = (uintptr_t)rows.at[2] + 4 * (s.width * (s.source_pixel + stride * channel) - channel);
        uintptr_t next_result = (uintptr_t)(e.result + at) + 4 * (s.out_width * (s.result_pixel + channel) - channel);
        vec sums[3] = {0}; /* of this result and the next two */
        long unread = s.width;
        if (stride == 1 && s.left < 1 && unread-- > 0) add_column(&rows, count, w, 1, sums, (int[]){0});
        if (stride == 1 && s.left < 2 && unread-- > 0) add_column(&rows, count, w, 2, sums, (int[]){1, 0});
        if (stride == 2 && s.left < 1 && unread-- > 0) add_column(&rows, count, w, 1, sums, (int[]){0});
        for (long x = 0; x < s.out_width; x++, at += s.result_pixel) {
            if (length(lines) == 1) {
                UNROLL for (int i = 0; i < stride * stride; i++, next_source += 4 * LANES)
                    __builtin_prefetch((const void *)next_source, 0, 2);
                __builtin_prefetch((const void *)next_result, 0, 2);
                next_result += 4 * LANES;
            }
            if (stride == 1 && unread-- > 0) add_column(&rows, count, w, 3, sums, (int[]){2, 1, 0});
            if (stride == 2 && unread-- > 0) add_column(&rows, count, w, 1, sums, (int[]){1});
            if (stride == 2 && unread-- > 0) add_column(&rows, count, w, 2, sums, (int[]){2, 0});
            const vec value = sums[0] * scale + shift;
            if (plain) store_part(e.result + at, vmin(maximum, vmax(minimum, value)), count);
            else put_result(&e, value, at, count);
            sums[0] = sums[1], sums[1] = sums[2], sums[2] = splat(0);
        }
    }
}

INLINE void slide_channels(const int stride, const Slide *s, long first_row, Range lines) {
    const bool plain = !s->epilogue.residual && !s->epilogue.gate;
    EACH_VECTOR(c, left, s->channels) {
        if (left < LANES) slide_vector(stride, false, left, s, first_row, lines, c);
        else if (plain) slide_vector(stride, true, LANES, s, first_row, lines, c);
        else slide_vector(stride, false, LANES, s, first_row, lines, c);
    }
}

void slide_lines(const Slide *s, long first_row, Range lines) {
    if (s->stride_x == 1) slide_channels(1, s, first_row, lines);
    else slide_channels(2, s, first_row, lines);
}
