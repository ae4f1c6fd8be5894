/* The losses of a detector, as in ops/detection.py. A task is one sample, and the samples' sums are added in order. */
#include "activation.h"

enum { LABEL_WIDTH = 6, BOX_CHANNEL_COUNT = 4, OFFSET_RANGE = 8, MIN_IGNORED_FLAG = 2, IGNORED_TARGET = -1 };
static const float RADIUS_FRACTION = 0.3f, MIN_RADIUS = 1, MAX_RADIUS = 3.5f;

typedef struct {
    long samples, channels, height, width, max_boxes, slots;
    const float *x, *label;
    const double *dtotal;
    double *total, *partials;
    float *dx, *targets;
} DetectionLoss;

/* Axis 0 is x, and axis 1 is y. */
typedef struct {
    float class_index, low[2], high[2];
    bool is_object;
} Box;

/* An object's peak along one axis. `weights` starts at cell `begin`, and `centre` is in cells. */
typedef struct {
    long begin, end;
    float centre, weight_sum, weights[OFFSET_RANGE + 1];
} Profile;

/* Keeps NaN. */
INLINE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

/* Returns false for padding, and for a box that has no area inside the input. */
static bool read_box(const DetectionLoss *a, long sample, long index, Box *box) {
    const float *row = a->label + (sample * a->max_boxes + index) * LABEL_WIDTH;
    if (!(row[5] > 0)) return false;
    *box = (Box){row[0], {clamp(row[1], 0, 1), clamp(row[2], 0, 1)}, {clamp(row[3], 0, 1), clamp(row[4], 0, 1)},
                 row[5] < MIN_IGNORED_FLAG};
    return box->high[0] > box->low[0] && box->high[1] > box->low[1];
}

static Profile compute_profile(const Box *box, int axis, long cell_count) {
    const float centre = (box->low[axis] + box->high[axis]) / 2 * cell_count;
    const float radius = clamp(RADIUS_FRACTION * (box->high[axis] - box->low[axis]) * cell_count, MIN_RADIUS, MAX_RADIUS);
    const long nearest = min((long)centre, cell_count - 1);
    const float nearest_offset = centre - (nearest + 0.5f);
    Profile profile = {max(nearest - OFFSET_RANGE / 2, 0), min(nearest + OFFSET_RANGE / 2 + 1, cell_count), centre, 0, {0}};
    for (long cell = profile.begin; cell < profile.end; cell++) {
        const float offset = centre - (cell + 0.5f);
        const float root = 1 - (offset * offset - nearest_offset * nearest_offset) / (radius * radius);
        profile.weight_sum += profile.weights[cell - profile.begin] = root > 0 ? root * root : 0;
    }
    return profile;
}

static void add_peak(const DetectionLoss *a, const Box *box, float *targets) {
    const Profile columns = compute_profile(box, 0, a->width), rows = compute_profile(box, 1, a->height);
    for (long row = rows.begin; row < rows.end; row++)
        for (long column = columns.begin; column < columns.end; column++) {
            const float peak = rows.weights[row - rows.begin] * columns.weights[column - columns.begin];
            float *target = targets + row * a->width + column;
            if (peak > 0 && peak > *target) *target = peak;
        }
}

static void mark_ignored(const DetectionLoss *a, const Box *box, float *targets) {
    for (long row = (long)(box->low[1] * a->height); row < a->height && row < box->high[1] * a->height; row++)
        for (long column = (long)(box->low[0] * a->width); column < a->width && column < box->high[0] * a->width; column++)
            if (targets[row * a->width + column] == 0) targets[row * a->width + column] = IGNORED_TARGET;
}

/* The sample's sum or, where there is a dx, its derivative. */
static void compute_score_part(const void *arguments, long sample, int worker) {
    const DetectionLoss *a = arguments;
    const long cell_count = a->height * a->width;
    const float factor = a->dx ? (float)*a->dtotal : 1;
    float *targets = a->targets + slot_of(sample, worker, a->samples, a->slots) * cell_count;
    double total = 0;
    for (long class_index = 0; class_index < a->channels; class_index++) {
        memset(targets, 0, cell_count * sizeof *targets);
        Box box;
        for (long index = 0; index < a->max_boxes; index++)
            if (read_box(a, sample, index, &box) && box.class_index >= class_index && box.class_index < class_index + 1)
                (box.is_object ? add_peak : mark_ignored)(a, &box, targets);
        const long start = (sample * a->channels + class_index) * cell_count;
        EACH_VECTOR(i, left, cell_count) {
            const vec x = load_part(a->x + start + i, left), t = load_part(targets + i, left);
            const vec p = vsigmoid(x), error = p - t, entropy = vsoftplus(x) - x * t;
            const ivec has_loss = first_lanes(left) & (t >= 0);
            if (a->dx) {
                const vec derivative = error * (2 * p * (1 - p) * entropy + error * error);
                store_part(a->dx + start + i, keep(has_loss, factor * derivative), left);
            } else {
                total += sum_lanes(keep(has_loss, error * error * entropy));
            }
        }
    }
    if (!a->dx) a->partials[sample] = total;
}

/* Returns the object's loss or, where there is a dx, adds its derivative. A vector is a run of cells in a row. */
static float compare_box(const DetectionLoss *a, long sample, const Box *box) {
    const Profile columns = compute_profile(box, 0, a->width), rows = compute_profile(box, 1, a->height);
    const float factor = (a->dx ? (float)*a->dtotal : 1) / (rows.weight_sum * columns.weight_sum);
    vec sums = {0};
    for (int channel = 0; channel < BOX_CHANNEL_COUNT; channel++) {
        const int axis = channel % 2;
        const float side = box->high[axis] - box->low[axis], side_in_cells = side * (axis ? a->height : a->width);
        const float scale = 2 / (side_in_cells > 1 ? side_in_cells : 1);
        const vec log_side = vlog(splat(side));
        for (long row = rows.begin; row < rows.end; row++) {
            const long start = ((sample * BOX_CHANNEL_COUNT + channel) * a->height + row) * a->width + columns.begin;
            EACH_VECTOR(i, left, columns.end - columns.begin) {
                const vec x = load_part(a->x + start + i, left);
                const vec weights = factor * rows.weights[row - rows.begin] * load_part(columns.weights + i, left);
                vec errors, derivatives;
                if (channel < 2) {
                    const vec cells = axis ? splat(row) : to_float(lane_numbers() + (int32_t)(columns.begin + i));
                    const vec offsets = (axis ? rows.centre : columns.centre) - (cells + 0.5f), p = vsigmoid(x);
                    errors = scale * ((float)OFFSET_RANGE * (p - 0.5f) - offsets);
                    derivatives = scale * OFFSET_RANGE * p * (1 - p);
                } else {
                    errors = -2 * vsoftplus(-x) - log_side;
                    derivatives = 2 * vsigmoid(-x);
                }
                if (a->dx) {
                    const vec signs = choose(errors > 0, splat(1), choose(errors < 0, splat(-1), errors));
                    store_part(a->dx + start + i, load_part(a->dx + start + i, left) + weights * signs * derivatives, left);
                } else {
                    sums += weights * vabs(errors);
                }
            }
        }
    }
    return sum_lanes(sums);
}

static void compute_box_part(const void *arguments, long sample, int worker) {
    const DetectionLoss *a = arguments;
    const long sample_size = BOX_CHANNEL_COUNT * a->height * a->width;
    if (a->dx) memset(a->dx + sample * sample_size, 0, sample_size * sizeof *a->dx);
    double total = 0;
    Box box;
    for (long index = 0; index < a->max_boxes; index++)
        if (read_box(a, sample, index, &box) && box.is_object) total += compare_box(a, sample, &box);
    if (!a->dx) a->partials[sample] = total;
}

static void add_sample_sums(const DetectionLoss *a) {
    *a->total = 0;
    for (long sample = 0; sample < a->samples; sample++) *a->total += a->partials[sample];
}

/* Whether every box has a class with a channel. If not, the step stops after this kernel. */
static bool accept_classes(const DetectionLoss *a) {
    bool is_outside = false;
    for (const float *row = a->label; row < a->label + a->samples * a->max_boxes * LABEL_WIDTH; row += LABEL_WIDTH)
        is_outside |= row[5] > 0 && !(row[0] >= 0 && row[0] < a->channels);
    step_stopped = is_outside;
    return !is_outside;
}

static void bind_inputs(DetectionLoss *a, Binder *binder) {
    POSITIVE(samples); POSITIVE(channels); POSITIVE(height); POSITIVE(width); POSITIVE(max_boxes);
    IN(x, a->samples * a->channels * a->height * a->width); IN(label, a->samples * a->max_boxes * LABEL_WIDTH);
}

static void bind_total(DetectionLoss *a, Binder *binder) {
    bind_inputs(a, binder); OUT(total, 1); SCRATCH(partials, a->samples);
}

static void bind_gradient(DetectionLoss *a, Binder *binder) {
    bind_inputs(a, binder); IN(dtotal, 1); OUT(dx, a->samples * a->channels * a->height * a->width);
}

static void bind_targets(DetectionLoss *a, Binder *binder) {
    a->slots = min(a->samples, THREADS);
    SCRATCH(targets, a->slots * a->height * a->width);
}

BIND(score_loss, DetectionLoss) { bind_total(a, binder); bind_targets(a, binder); }
RUN(score_loss, DetectionLoss) {
    if (!accept_classes(a)) return;
    parallel(a->samples, compute_score_part, a);
    add_sample_sums(a);
}

BIND(score_loss_gradient, DetectionLoss) { bind_gradient(a, binder); bind_targets(a, binder); }
RUN(score_loss_gradient, DetectionLoss) { parallel(a->samples, compute_score_part, a); }

BIND(box_loss, DetectionLoss) { bind_total(a, binder); REQUIRE(a->channels == BOX_CHANNEL_COUNT); }
RUN(box_loss, DetectionLoss) { parallel(a->samples, compute_box_part, a); add_sample_sums(a); }

BIND(box_loss_gradient, DetectionLoss) { bind_gradient(a, binder); REQUIRE(a->channels == BOX_CHANNEL_COUNT); }
RUN(box_loss_gradient, DetectionLoss) { parallel(a->samples, compute_box_part, a); }
