/* Guarded updates: the labels and the learning rate that keep a stream of samples from erasing what the model knows.
 * The arithmetic is that of training/guard.py in nntrainer, whose manual describes it under "Online learning".
 */
#include "plan.h"

#define PEAK_RATE @guard_peak_rate@
#define PEAK_ERROR @guard_peak_error@
enum { AVERAGING_SAMPLES = @guard_averaging_samples@, HALF_RATE_BATCH_SIZE = @guard_half_rate_batch_size@ };

static float clamp(float value, float low, float high) { return value < low ? low : value > high ? high : value; }

static float update_average(float average, float batch_mean, size_t count) {
    return average + (batch_mean - average) * count / (count + AVERAGING_SAMPLES);
}

static float scale_rate(float relative_error, size_t count) {
    const float level = clamp(relative_error, 0, 1);
    return PEAK_RATE * level * level * count / (count + HALF_RATE_BATCH_SIZE);
}

#if GUARDS_CLASSES
enum { CLASS_COUNT = @guard_class_count@, MAX_LEAD = @guard_max_lead@, MAX_FLOW = @guard_max_flow@ };

/* For classes c > d: by how many samples c leads d, and the net probability mass that updates moved from d to c. */
typedef struct { float lead, flow; } Pair;
typedef struct { float error; Pair pairs[CLASS_COUNT * (CLASS_COUNT - 1) / 2]; } State;

/* `excess` is the output minus the label, and 0 for the sample's own class. */
typedef struct { int32_t class_index; float excess[CLASS_COUNT]; } Sample;
typedef struct { uint32_t count; float error; Sample samples[MODEL_BATCH_SIZE]; } Batch;
#else
enum { WATCHED_COUNT = @guard_watched_count@, WATCHED_STRIDE = @guard_watched_stride@ };

typedef struct { float sample_count, error, variance, means[WATCHED_COUNT]; } State;
typedef State Batch; /* the state after the batch */
#endif

_Static_assert(sizeof(State) <= @guard_state_bytes@ && sizeof(Batch) <= @guard_batch_bytes@, "the plan has room for them");

static State *get_state(model_arena *arena) { return model_at(arena, model_plan.guard_state); }
static Batch *get_batch(model_arena *arena) { return model_at(arena, model_plan.guard_batch); }

#if GUARDS_CLASSES
static Pair *get_pair(model_arena *arena, int c, int d) {
    return &get_state(arena)->pairs[c > d ? c * (c - 1) / 2 + d : d * (d - 1) / 2 + c];
}

/* Returns the share of the mass from class d that the batch's samples of class c may move to c. `next`, unless NULL,
 * gets the pair's state after the batch. */
static float balance_pair(model_arena *arena, int c, int d, Pair *next) {
    const Batch *batch = get_batch(arena);
    const int sign = c > d ? 1 : -1;
    const float lead = sign * get_pair(arena, c, d)->lead;
    float flow = sign * get_pair(arena, c, d)->flow, counts[2] = {0}, masses[2] = {0}, shares[2];
    for (const Sample *sample = batch->samples; sample < batch->samples + batch->count; sample++) {
        if (sample->class_index != c && sample->class_index != d) continue;
        const int side = sample->class_index == d;
        counts[side] += 1;
        masses[side] += clamp(sample->excess[side ? c : d], 0, INFINITY);
    }
    shares[0] = clamp((MAX_LEAD - lead + counts[1]) / counts[0], 0, 1);
    shares[1] = counts[1] ? clamp((MAX_LEAD + lead + counts[0]) / counts[1], 0, 1) : 0;
    flow += shares[0] * masses[0] - shares[1] * masses[1];
    /* A class that leads may still take back the mass that was moved away from it. That preserves the priors. */
    const float returned = clamp(-flow, 0, (1 - shares[0]) * masses[0]);
    flow += returned - clamp(flow, 0, (1 - shares[1]) * masses[1]);
    if (next) {
        next->lead = sign * clamp(lead + counts[0] - counts[1], -MAX_LEAD, MAX_LEAD);
        next->flow = sign * clamp(flow, -MAX_FLOW, MAX_FLOW);
    }
    return shares[0] + (returned ? returned / masses[0] : 0);
}

/* A single sigmoid gives the probability of the second of two classes. */
static float get_probability(const float *values, int class_index) {
    return MODEL_LABEL_SIZE > 1 ? values[class_index] : class_index ? values[0] : 1 - values[0];
}

static void observe_sample(model_arena *arena, size_t index, const float *output, const float *label) {
    Sample *sample = &get_batch(arena)->samples[index];
    sample->class_index = 0;
    for (int d = 0; d < CLASS_COUNT; d++) {
        sample->excess[d] = get_probability(output, d) - get_probability(label, d);
        if (get_probability(label, d) > get_probability(label, sample->class_index)) sample->class_index = d;
    }
    sample->excess[sample->class_index] = 0;
}

static double choose_rate(model_arena *arena, size_t count) {
    Batch *batch = get_batch(arena);
    batch->count = count;
    float moved = 0;
    bool trains = false;
    for (const Sample *sample = batch->samples; sample < batch->samples + count; sample++)
        for (int d = 0; d < CLASS_COUNT; d++) {
            const float share = d == sample->class_index ? 0 : balance_pair(arena, sample->class_index, d, NULL);
            moved += share * clamp(sample->excess[d], 0, INFINITY);
            trains |= share > 0;
        }
    batch->error = update_average(get_state(arena)->error, moved / count, count);
    return trains ? scale_rate(batch->error / PEAK_ERROR, count) : -1;
}

void model_guard_relabel(model_arena *arena, size_t index, float *label) {
    const Sample *sample = &get_batch(arena)->samples[index];
    const int c = sample->class_index;
    for (int d = 0; d < CLASS_COUNT; d++) {
        const float removed = d == c ? 0 : (1 - balance_pair(arena, c, d, NULL)) * sample->excess[d];
        if (MODEL_LABEL_SIZE > 1) label[d] += removed, label[c] -= removed;
        else label[0] += d ? removed : -removed;
    }
}

static bool has_class(const Batch *batch, size_t count, int class_index) {
    while (count--)
        if (batch->samples[count].class_index == class_index) return true;
    return false;
}

/* Each pair changes once: at the first sample that has one of its classes. */
void model_guard_commit(model_arena *arena) {
    const Batch *batch = get_batch(arena);
    for (size_t index = 0; index < batch->count; index++) {
        const int c = batch->samples[index].class_index;
        if (has_class(batch, index, c)) continue;
        for (int d = 0; d < CLASS_COUNT; d++)
            if (!has_class(batch, index + 1, d)) balance_pair(arena, c, d, get_pair(arena, c, d));
    }
    get_state(arena)->error = batch->error;
}
#else
static void observe_sample(model_arena *arena, size_t index, const float *output, const float *label) {
    State *next = get_batch(arena);
    if (!index) *next = *get_state(arena);
    next->sample_count = clamp(next->sample_count + 1, 1, AVERAGING_SAMPLES);
    const float weight = 1 / next->sample_count;
    float squared_deviation = 0, squared_error = 0;
    for (size_t i = 0; i < WATCHED_COUNT; i++) {
        const float value = label[i * WATCHED_STRIDE], deviation = value - next->means[i];
        const float error = output[i * WATCHED_STRIDE] - value;
        next->means[i] += weight * deviation;
        squared_deviation += deviation * deviation / WATCHED_COUNT;
        squared_error += error * error / WATCHED_COUNT;
    }
    next->variance = (1 - weight) * (next->variance + weight * clamp(squared_deviation, 0, 1e37f));
    next->error = update_average(next->error, clamp(squared_error, 0, 1e37f), 1);
}

static double choose_rate(model_arena *arena, size_t count) {
    const State *next = get_batch(arena);
    const bool is_standardized = model_plan.score_feeds[model_plan.label_index].std.count;
    const float reference = is_standardized ? 1 : next->variance + next->error + 1e-30f;
    float coverage = clamp(2 * next->variance / reference, 0, 1);
#if !ANOMALIES
    if (is_standardized) {
        float squared_mean = 0;
        for (size_t i = 0; i < WATCHED_COUNT; i++) squared_mean += next->means[i] * next->means[i] / WATCHED_COUNT;
        const float centering = clamp(1 - squared_mean, 0, 1);
        coverage *= coverage * centering * centering;
    }
#endif
    return coverage * scale_rate(next->error / reference / PEAK_ERROR, count);
}

void model_guard_commit(model_arena *arena) { *get_state(arena) = *get_batch(arena); }
#endif

model_status model_guard_observe(model_arena *arena, const Source *source, size_t count, double *loss, double *rate) {
    const Plan *plan = &model_plan;
    const float *label = model_at(arena, plan->score_feeds[plan->label_index].offset);
    *loss = 0;
    for (size_t index = 0; index < count; index++) {
        model_status status = model_fill_input(arena, plan->score_feeds, plan->input_buffer_count, source, index, 0);
        if (status) return status;
        if ((status = model_status_of(model_run(arena, &plan->score, 1)))) return status;
        *loss += (model_get_result(arena, plan->score_loss) + model_get_result(arena, plan->score_penalty)) / count;
        if (!isfinite(*loss)) return MODEL_NOT_FINITE;
        observe_sample(arena, index, model_at(arena, plan->scored), label);
    }
    *rate = choose_rate(arena, count);
    return MODEL_OK;
}
