/* Batch normalisation of (outer, channels, inner) tensors, as in ops/batch_norm.py: two sums for each channel,
 * and a linear map with coefficients for each channel. Vectors run along the channels where `inner` is 1. */
#include "conv.h"

typedef struct { long outer, channels, inner, size, tasks; } Extent;

static void bind_extent(Extent *a, Binder *binder) {
    POSITIVE(outer); POSITIVE(channels); POSITIVE(inner);
    a->size = a->outer * a->channels * a->inner;
    a->tasks = min(tasks_for(a->size), a->inner == 1 ? a->outer : a->outer * a->channels);
}

static double mean_of(const double *moments, long channels, long c) { return moments[channels + c] / moments[c]; }

static double variance_of(const double *moments, long channels, long c) {
    double mean = mean_of(moments, channels, c), variance = moments[2 * channels + c] / moments[c] - mean * mean;
    return variance < 0 ? 0 : variance;
}

/* The sums of u - u_centre and of (u - u_centre)(v - v_centre). Short runs of centred values lose little in
 * float32, and the runs are added in float64. */
typedef struct {
    Extent extent;
    const float *u, *v;
    float *u_centre, *v_centre;
    double *totals; /* [task][2][channels] */
    long stride;
    ThreadScratch thread_scratch;
} Sums;

enum { RUN_LENGTH = 64, CHAINS = 4 }; /* terms of a run, and vectors that are added side by side */

static void bind_sums(Sums *a, Binder *binder) {
    Extent *e = &a->extent;
    bind_extent(e, binder);
    e->tasks = min(e->tasks, 4 * THREADS);
    a->stride = round_up(e->channels, 16);
    SCRATCH(u_centre, a->stride); SCRATCH(v_centre, a->stride); SCRATCH(totals, e->tasks * 2 * a->stride);
    bind_thread_scratch(&a->thread_scratch, binder, e->tasks, 2 * a->stride);
}

INLINE void add_rows(const int rows, const Sums *a, long row, float *run) {
    const long channels = a->extent.channels;
    for (long c = 0; c < channels; c += LANES) {
        vec u_centre = load_part(a->u_centre + c, channels - c), v_centre = load_part(a->v_centre + c, channels - c);
        vec sum = splat(0), products = splat(0);
        UNROLL for (int i = 0; i < rows; i++) {
            vec u = load_part(a->u + (row + i) * channels + c, channels - c) - u_centre;
            sum += u;
            products += u * (load_part(a->v + (row + i) * channels + c, channels - c) - v_centre);
        }
        store(run + c, load(run + c) + sum);
        store(run + a->stride + c, load(run + a->stride + c) + products);
    }
}

static void sum_across(const Sums a, Range rows, float *run, double *totals) {
    for (long row = rows.begin; row < rows.end;) {
        long end = min(rows.end, row + RUN_LENGTH);
        fill_zeros(run, 2 * a.stride);
        for (; row + CHAINS <= end; row += CHAINS) add_rows(CHAINS, &a, row, run);
        for (; row < end; row++) add_rows(1, &a, row, run);
        for (long i = 0; i < 2 * a.stride; i++) totals[i] += run[i];
    }
}

static void sum_along(const Sums a, Range lines, double *totals) {
    for (long line = lines.begin, c = line % a.extent.channels; line < lines.end; line++) {
        const float u_centre = a.u_centre[c], v_centre = a.v_centre[c];
        for (long i = line * a.extent.inner, last = i + a.extent.inner; i < last;) {
            long end = min(last, i + CHAINS * RUN_LENGTH * LANES);
            vec sums[CHAINS] = {0}, products[CHAINS] = {0};
            for (; i + CHAINS * LANES <= end; i += CHAINS * LANES) {
                UNROLL for (int k = 0; k < CHAINS; k++) {
                    vec u = load(a.u + i + k * LANES) - u_centre;
                    sums[k] += u, products[k] += u * (load(a.v + i + k * LANES) - v_centre);
                }
            }
            for (; i < end; i += LANES) {
                vec u = keep(first_lanes(end - i), load_part(a.u + i, end - i) - u_centre);
                sums[0] += u, products[0] += u * (load_part(a.v + i, end - i) - v_centre);
            }
            UNROLL for (int k = 1; k < CHAINS; k++) sums[0] += sums[k], products[0] += products[k];
            totals[c] += sum_lanes(sums[0]), totals[a.stride + c] += sum_lanes(products[0]);
        }
        if (++c == a.extent.channels) c = 0;
    }
}

static void sums_task(const void *arguments, long task, int worker) {
    const Sums *a = arguments;
    const Extent *e = &a->extent;
    double *totals = memset(a->totals + task * 2 * a->stride, 0, 2 * a->stride * sizeof *totals);
    if (e->inner == 1) sum_across(*a, share(e->outer, 1, task, e->tasks), get_thread_scratch(&a->thread_scratch, task, worker), totals);
    else sum_along(*a, share(e->outer * e->channels, 1, task, e->tasks), totals);
}

/* Leaves the first sums at totals[c] and the second at totals[stride + c]. */
static const double *add_up(Sums a, const float *u, const float *v) {
    a.u = u, a.v = v;
    parallel(a.extent.tasks, sums_task, &a);
    for (long task = 1; task < a.extent.tasks; task++)
        for (long i = 0; i < 2 * a.stride; i++) a.totals[i] += a.totals[task * 2 * a.stride + i];
    return a.totals;
}

typedef struct { Sums sums; const float *x; float *total; double *moments; } Statistics;

BIND(channel_sum, Statistics) {
    bind_sums(&a->sums, binder);
    IN(x, a->sums.extent.size); OUT(total, a->sums.extent.channels);
}
RUN(channel_sum, Statistics) {
    fill_zeros(a->sums.u_centre, a->sums.stride), fill_zeros(a->sums.v_centre, a->sums.stride);
    const double *totals = add_up(a->sums, a->x, a->x);
    for (long c = 0; c < a->sums.extent.channels; c++) a->total[c] = totals[c];
}

BIND(moments, Statistics) {
    bind_sums(&a->sums, binder);
    IN(x, a->sums.extent.size); OUT(moments, 3 * a->sums.extent.channels);
}
RUN(moments, Statistics) {
    enum { PROBES = 8 }; /* their mean is near enough to the true one */
    const Extent *e = &a->sums.extent;
    const long count = e->outer * e->inner;
    fill_zeros(a->sums.u_centre, e->channels);
    for (long probe = 0; probe < PROBES; probe++) {
        long at = (long)(count * fmod(0.618034 * (probe + 1), 1));
        const float *x = a->x + at / e->inner * e->channels * e->inner + at % e->inner;
        for (long c = 0; c < e->channels; c++) a->sums.u_centre[c] += x[c * e->inner] * (1.0f / PROBES);
    }
    copy_floats(a->sums.v_centre, a->sums.u_centre, e->channels);
    const double *totals = add_up(a->sums, a->x, a->x);
    for (long c = 0; c < e->channels; c++) {
        double centre = a->sums.u_centre[c];
        a->moments[c] = count;
        a->moments[e->channels + c] = totals[c] + count * centre;
        a->moments[2 * e->channels + c] = totals[a->sums.stride + c] + centre * (2 * totals[c] + count * centre);
    }
}

typedef struct {
    Sums adder;
    double epsilon, *sums;
    const float *dy, *x;
    const double *moments;
    float *dgamma, *dbeta;
} NormalizeSums;

BIND(normalize_sums, NormalizeSums) {
    const Extent *e = &a->adder.extent;
    bind_sums(&a->adder, binder);
    REAL(epsilon); IN(dy, e->size); IN(x, e->size); IN(moments, 3 * e->channels);
    OUT(dgamma, e->channels); OUT(dbeta, e->channels); OUT(sums, 2 * e->channels);
}
RUN(normalize_sums, NormalizeSums) {
    const long channels = a->adder.extent.channels;
    fill_zeros(a->adder.u_centre, channels);
    for (long c = 0; c < channels; c++) a->adder.v_centre[c] = mean_of(a->moments, channels, c);
    const double *totals = add_up(a->adder, a->dy, a->x);
    for (long c = 0; c < channels; c++) {
        double rounding = mean_of(a->moments, channels, c) - a->adder.v_centre[c];
        double deviation = sqrt(variance_of(a->moments, channels, c) + a->epsilon);
        a->dgamma[c] = a->sums[c] = (totals[a->adder.stride + c] - rounding * totals[c]) / deviation;
        a->dbeta[c] = a->sums[channels + c] = totals[c];
    }
}

/* result = relu((x - centre) * slope + shift + other * weight). Either x or `other` may be absent. */
typedef struct {
    Extent extent;
    bool relu, capped;
    double epsilon;
    const float *x, *other, *gamma, *beta;
    const double *moments, *sums;
    float *result, *centre, *slope, *shift, *weight;
} Map;

INLINE void map_lanes(const Map *a, long at, long count, vec centre, vec slope, vec shift, vec weight) {
    vec value = shift;
    if (a->x) value += (load_part(a->x + at, count) - centre) * slope;
    if (a->other) value += load_part(a->other + at, count) * weight;
    if (a->capped) value = vmin(splat(6), value);
    store_part(a->result + at, a->relu ? vrelu(value) : value, count);
}

static void map_task(const void *arguments, long task, int worker) {
    const Map a = *(const Map *)arguments;
    const long channels = a.extent.channels, inner = a.extent.inner;
    Range lines = share(a.extent.outer * (inner == 1 ? 1 : channels), 1, task, a.extent.tasks);
    for (long line = lines.begin; line < lines.end; line++) {
        if (inner == 1) {
            for (long c = 0, count = channels; count > 0; c += LANES, count -= LANES)
                map_lanes(&a, line * channels + c, count, load_part(a.centre + c, count), load_part(a.slope + c, count),
                          load_part(a.shift + c, count), load_part(a.weight + c, count));
            continue;
        }
        long c = line % channels;
        vec centre = splat(a.centre[c]), slope = splat(a.slope[c]);
        vec shift = splat(a.shift[c]), weight = splat(a.weight[c]);
        for (long i = 0; i < inner; i += LANES)
            map_lanes(&a, line * inner + i, inner - i, centre, slope, shift, weight);
    }
}

static void bind_map(Map *a, Binder *binder) {
    const Extent *e = &a->extent;
    bind_extent(&a->extent, binder);
    REAL(epsilon); OPTIONAL_IN(x, e->size); OPTIONAL_IN(other, e->size); OUT(result, e->size);
    IN(moments, 3 * e->channels); IN(gamma, e->channels);
    SCRATCH(centre, e->channels); SCRATCH(slope, e->channels);
    SCRATCH(shift, e->channels); SCRATCH(weight, e->channels);
}

/* `other` is added to the normalised x. */
BIND(normalize, Map) {
    bind_map(a, binder);
    INT(relu); INT(capped); IN(beta, a->extent.channels);
}
RUN(normalize, Map) {
    for (long c = 0, channels = a->extent.channels; c < channels; c++) {
        a->centre[c] = mean_of(a->moments, channels, c);
        a->slope[c] = a->gamma[c] / sqrt(variance_of(a->moments, channels, c) + a->epsilon);
        a->shift[c] = a->beta[c], a->weight[c] = 1;
    }
    parallel(a->extent.tasks, map_task, a);
}

/* `other` is dy. With fixed moments there are neither x nor sums. */
BIND(normalize_gradient, Map) {
    bind_map(a, binder);
    OPTIONAL_IN(sums, 2 * a->extent.channels);
}
RUN(normalize_gradient, Map) {
    for (long c = 0, channels = a->extent.channels; c < channels; c++) {
        double deviation = sqrt(variance_of(a->moments, channels, c) + a->epsilon), weight = a->gamma[c] / deviation;
        a->centre[c] = mean_of(a->moments, channels, c), a->weight[c] = weight;
        a->slope[c] = a->sums ? -weight * a->sums[c] / (a->moments[c] * deviation) : 0;
        a->shift[c] = a->sums ? -weight * a->sums[channels + c] / a->moments[c] : 0;
    }
    parallel(a->extent.tasks, map_task, a);
}

typedef struct { long channels; const float *mean, *variance; double *moments; } StoredMoments;

BIND(stored_moments, StoredMoments) {
    POSITIVE(channels); IN(mean, a->channels); IN(variance, a->channels); OUT(moments, 3 * a->channels);
}
RUN(stored_moments, StoredMoments) {
    for (long c = 0; c < a->channels; c++) {
        double mean = a->mean[c];
        a->moments[c] = 1, a->moments[a->channels + c] = mean;
        a->moments[2 * a->channels + c] = a->variance[c] + mean * mean;
    }
}

typedef struct { long channels; double momentum; const double *moments; float *mean, *variance; } UpdateMoving;

BIND(update_moving, UpdateMoving) {
    POSITIVE(channels); REAL(momentum); IN(moments, 3 * a->channels);
    OUT(mean, a->channels); OUT(variance, a->channels);
}
RUN(update_moving, UpdateMoving) {
    for (long c = 0; c < a->channels; c++) {
        a->mean[c] = a->momentum * a->mean[c] + (1 - a->momentum) * mean_of(a->moments, a->channels, c);
        a->variance[c] = a->momentum * a->variance[c] + (1 - a->momentum) * variance_of(a->moments, a->channels, c);
    }
}

typedef struct {
    long channels;
    float epsilon;
    const float *mean, *variance, *gamma, *beta, *bias;
    float *scale, *shift;
} Fold;

BIND(fold_normalization, Fold) {
    POSITIVE(channels); REAL(epsilon);
    IN(mean, a->channels); IN(variance, a->channels); IN(gamma, a->channels); IN(beta, a->channels);
    OPTIONAL_IN(bias, a->channels); OUT(scale, a->channels); OUT(shift, a->channels);
}
RUN(fold_normalization, Fold) {
    EACH_VECTOR(c, left, a->channels) {
        const vec scale = load_part(a->gamma + c, left) / vsqrt(vrelu(load_part(a->variance + c, left)) + a->epsilon);
        const vec offset = channel_values(a->bias, c, left, 0) - load_part(a->mean + c, left);
        store_part(a->scale + c, scale, left);
        store_part(a->shift + c, load_part(a->beta + c, left) + offset * scale, left);
    }
}
