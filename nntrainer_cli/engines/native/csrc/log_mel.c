/* The logarithm of a mel spectrogram, as in ops/audio.py. Each lane of a vector works on a frame of its own.
 * The even and odd samples of a frame go through one Fourier transform, as the real and imaginary parts of its input,
 * and `find_powers` separates their spectra. */
#include "clip_reader.h"
#include "kernel.h"

/* Radix 2, in place, from bit-reversed order. A complex number is two neighbouring vectors. */
static void transform(long pairs, const float *turns, vec *z) {
    for (long span = 1; span < pairs; span *= 2)
        for (long k = 0; k < span; k++) {
            const float c = turns[2 * k * (pairs / span)], s = turns[2 * k * (pairs / span) + 1];
            for (long i = k; i < pairs; i += 2 * span) {
                vec *p = z + 2 * i, *q = p + 2 * span;
                const vec re = q[0] * c - q[1] * s, im = q[0] * s + q[1] * c;
                q[0] = p[0] - re, q[1] = p[1] - im;
                p[0] += re, p[1] += im;
            }
        }
}

/* Bin k is the even samples' bin, plus turns[k] times that of the odd ones. Both come out twice too large. */
static void find_powers(long pairs, const float *turns, const vec *z, vec *powers) {
    for (long k = 0; k <= pairs; k++) {
        const vec *p = z + 2 * (k & (pairs - 1)), *q = z + 2 * ((pairs - k) & (pairs - 1));
        const vec odd_re = p[1] + q[1], odd_im = q[0] - p[0];
        const float c = turns[2 * k], s = turns[2 * k + 1];
        const vec re = p[0] + q[0] + odd_re * c - odd_im * s, im = p[1] - q[1] + odd_re * s + odd_im * c;
        powers[k] = (re * re + im * im) * 0.25f;
    }
}

#ifndef PORTABLE
typedef struct {
    long rows, samples, size, window_length, hop, bands, frames, tasks, slots;
    double low, high, corner;
    float epsilon;
    const float *x;
    float *y;
    float *window, *turns; /* turns: the real and imaginary part of exp(-2 pi i k / size), for k up to size / 2 */
    double *edges;
    int32_t *reversed; /* each index of a complex sample, with its bits in reverse */
    float *work;       /* of each slot: `size` vectors for the transform, and size / 2 + 1 for the powers */
} LogMel;

INLINE long work_floats(const LogMel *a) { return (a->size + a->size / 2 + 1) * LANES; }

static void fill_tables(const LogMel *a) {
    const double circle = 6.283185307179586;
    const long pairs = a->size / 2;
    for (long i = 0; i < a->size; i++) {
        const long place = i - (a->size - a->window_length) / 2;
        a->window[i] = place >= 0 && place < a->window_length ? 0.5 - 0.5 * cos(circle * place / a->window_length) : 0;
    }
    for (long k = 0; k <= pairs; k++)
        a->turns[2 * k] = cos(circle * k / a->size), a->turns[2 * k + 1] = -sin(circle * k / a->size);
    a->reversed[0] = 0;
    for (long i = 1; i < pairs; i++) a->reversed[i] = a->reversed[i / 2] / 2 + i % 2 * (pairs / 2);
    for (long i = 0; i < a->bands + 2; i++)
        a->edges[i] = a->corner * expm1(a->low + (a->high - a->low) * i / (a->bands + 1));
}

/* Lanes past `count` repeat the last frame. */
static void gather_frames(const LogMel *a, long first, long count, vec *z) {
    const float *starts[LANES];
    for (long lane = 0; lane < LANES; lane++) {
        const long frame = first + min(lane, count - 1);
        starts[lane] = a->x + frame / a->frames * a->samples + frame % a->frames * a->hop;
    }
    EACH_VECTOR(i, left, a->size) {
        vec square[LANES];
        UNROLL for (int lane = 0; lane < LANES; lane++) square[lane] = load_part(starts[lane] + i, left);
        transpose_square(square);
        for (long j = 0; j < min(left, LANES); j++)
            z[2 * a->reversed[(i + j) / 2] + (i + j) % 2] = square[j] * a->window[i + j];
    }
}

static vec band_energy(const LogMel *a, const vec *powers, long band) {
    const double start = a->edges[band], top = a->edges[band + 1], end = a->edges[band + 2];
    const double rise = 1 / (top - start), fall = 1 / (end - top);
    vec sum = {0};
    for (long k = (long)start + 1; k < end && k <= a->size / 2; k++)
        sum += powers[k] * (float)(k < top ? (k - start) * rise : (end - k) * fall);
    return sum;
}

static void log_mel_part(const void *arguments, long task, int worker) {
    const LogMel *a = arguments;
    const Range frames = share(a->rows * a->frames, LANES, task, a->tasks);
    vec *z = (vec *)(a->work + slot_of(task, worker, a->tasks, a->slots) * work_floats(a)), *powers = z + a->size;
    for (long first = frames.begin; first < frames.end; first += LANES) {
        const long count = min(LANES, frames.end - first);
        gather_frames(a, first, count, z);
        transform(a->size / 2, a->turns, z);
        find_powers(a->size / 2, a->turns, z, powers);
        for (long band = 0; band < a->bands; band++) {
            const vec level = vlog(band_energy(a, powers, band) + a->epsilon);
            for (long lane = 0; lane < count; lane++) a->y[(first + lane) * a->bands + band] = level[lane];
        }
    }
}

BIND(log_mel, LogMel) {
    POSITIVE(rows); POSITIVE(samples); POSITIVE(size); POSITIVE(window_length); POSITIVE(hop); POSITIVE(bands);
    REAL(low); REAL(high); REAL(corner); REAL(epsilon);
    IN(x, a->rows * a->samples);
    REQUIRE(a->size >= 4 && !(a->size & (a->size - 1)) && a->size <= a->samples);
    REQUIRE(0 <= a->low && a->low < a->high && a->corner > 0);
    a->frames = 1 + (a->samples - a->size) / a->hop;
    OUT(y, a->rows * a->frames * a->bands);
    a->tasks = min(ceil_div(a->rows * a->frames, LANES), tasks_for((int64_t)a->rows * a->frames * a->size));
    a->slots = min(a->tasks, THREADS);
    SCRATCH(window, a->size); SCRATCH(turns, a->size + 2); SCRATCH(edges, a->bands + 2);
    SCRATCH(reversed, a->size / 2); SCRATCH(work, a->slots * work_floats(a));
}
RUN(log_mel, LogMel) {
    fill_tables(a);
    parallel(a->tasks, log_mel_part, a);
}
#else
/* On a microcontroller the tables are constants, from ops/framed_audio.py. The clips are in `x`, or come from `readers`
 * into a ring of one frame. */
typedef struct {
    long clips, channels, samples, size, hop, bands, weight_count, frames;
    float epsilon;
    const float *x, *window, *turns, *weights;
    const int32_t *reversed, *bins; /* bins: where each band's begin and end */
    const uint8_t *readers;
    float *y, *ring, *work;
} FramedLogMel;

/* Sample i of the frame is samples[(start + i) % size]. */
static void compute_frame(const FramedLogMel *a, const float *samples, long start, float *y) {
    const long size = a->size;
    vec *z = (vec *)a->work, *powers = z + size;
    for (long i = 0; i < size; i += 2) {
        vec *pair = z + 2 * a->reversed[i / 2];
        pair[0] = splat(samples[(start + i) & (size - 1)] * a->window[i]);
        pair[1] = splat(samples[(start + i + 1) & (size - 1)] * a->window[i + 1]);
    }
    transform(size / 2, a->turns, z);
    find_powers(size / 2, a->turns, z, powers);
    const float *weight = a->weights;
    for (long band = 0; band < a->bands; band++) {
        float energy = 0;
        for (long k = a->bins[2 * band]; k < a->bins[2 * band + 1]; k++) energy += powers[k][0] * *weight++;
        y[band] = vlog(splat(energy + a->epsilon))[0];
    }
}

/* Reads a range of the clip's values, each to its index modulo the size of the ring. */
static bool fill_ring(const FramedLogMel *a, const ClipReader *reader, Range values) {
    for (long first = values.begin, count; first < values.end; first += count) {
        const long index = first & (a->size - 1);
        count = min(values.end - first, a->size - index);
        if (!reader->read(reader, first, count, a->ring + index)) return false;
    }
    return true;
}

BIND(framed_log_mel, FramedLogMel) {
    POSITIVE(clips); POSITIVE(channels); POSITIVE(samples); POSITIVE(size); POSITIVE(hop); POSITIVE(bands);
    INT(weight_count); REAL(epsilon);
    OPTIONAL_IN(x, a->clips * a->channels * a->samples); OPTIONAL_IN(readers, a->clips * CLIP_READER_BYTES);
    IN(window, a->size); IN(turns, a->size + 2); IN(reversed, a->size / 2);
    IN(bins, 2 * a->bands); IN(weights, a->weight_count);
    REQUIRE(a->size >= 4 && !(a->size & (a->size - 1)) && a->size <= a->samples && !a->x != !a->readers);
    a->frames = 1 + (a->samples - a->size) / a->hop;
    OUT(y, a->clips * a->channels * a->frames * a->bands);
    SCRATCH(ring, a->readers ? a->size : 0); SCRATCH(work, a->size + a->size / 2 + 1);
}
RUN(framed_log_mel, FramedLogMel) {
    float *y = a->y;
    for (long clip = 0; clip < a->clips; clip++) {
        ClipReader reader = {0};
        if (a->readers) memcpy(&reader, a->readers + clip * CLIP_READER_BYTES, sizeof reader);
        long read_count = 0;
        for (long frame = 0; frame < a->channels * a->frames; frame++, y += a->bands) {
            const long start = frame / a->frames * a->samples + frame % a->frames * a->hop;
            if (a->x) {
                compute_frame(a, a->x + clip * a->channels * a->samples + start, 0, y);
                continue;
            }
            if ((step_stopped = !fill_ring(a, &reader, (Range){read_count, start + a->size}))) return;
            read_count = start + a->size;
            compute_frame(a, a->ring, start, y);
        }
        /* The values after the last frame are read too, which validates them and keeps a stream aligned. */
        if (a->readers && (step_stopped = !fill_ring(a, &reader, (Range){read_count, a->channels * a->samples}))) return;
    }
}
#endif
