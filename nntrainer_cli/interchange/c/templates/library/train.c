/* One update, whatever the parts that its batch is run in. */
#include "plan.h"

enum { GROWTH_UPDATES = @growth_updates@ }; /* without an overflow, after which the loss scale doubles */

/* Runs the part that lies in the input buffers. It stands for `share` of the batch's samples. */
static Outcome run_micro_batch(model_arena *arena, size_t first_row, long rows, size_t share, double *loss) {
    double *step = model_control(arena)->step;
    step[STEP_FIRST_SAMPLE] = first_row, step[STEP_FIRST_PART] = !first_row;
    const Outcome outcome = model_run(arena, &model_plan.train, rows);
    if (!outcome)
        *loss += (model_get_result(arena, model_plan.loss) + share * model_get_result(arena, model_plan.penalty)) /
                 step[STEP_SAMPLES];
    return outcome;
}

#if TOKENS
/* The loss is the mean over the labelled tokens of the whole batch, so those are counted first. */
static model_status attempt(model_arena *arena, const Source *source, size_t count, double *loss, Outcome *outcome) {
    model_status status = MODEL_OK;
    size_t learned = 0, total = 0;
    long rows = 0;
    for (size_t sample = 0; sample < count; sample++, total += learned)
        if ((status = model_fill_tokens(arena, source, sample, &rows, &learned))) return status;
    if (!total) return MODEL_BAD_SAMPLE;
    model_control(arena)->step[STEP_SAMPLES] = total;
    for (size_t sample = 0; sample < count && !*outcome; sample++) {
        if ((status = model_fill_tokens(arena, source, sample, &rows, &learned))) return status;
        *outcome = run_micro_batch(arena, sample * MODEL_INPUT_SIZE, rows, learned, loss);
    }
    return MODEL_OK;
}
#else
static model_status attempt(model_arena *arena, const Source *source, size_t count, double *loss, Outcome *outcome) {
    const Plan *plan = &model_plan;
    model_control(arena)->step[STEP_SAMPLES] = count;
    for (size_t first = 0; first < count && !*outcome; first += plan->micro_batch_size) {
        const size_t rows = model_min(plan->micro_batch_size, count - first);
        for (size_t row = 0; row < rows; row++) {
            const model_status status = model_fill_input(arena, plan->input_buffers, plan->input_buffer_count, source, first + row, row);
            if (status) return status;
#if GUARDS_CLASSES
            float *labels = model_at(arena, plan->input_buffers[plan->label_index].offset);
            if (!source->scaled) model_guard_relabel(arena, first + row, labels + row * MODEL_LABEL_SIZE);
#endif
        }
        *outcome = run_micro_batch(arena, first, rows, rows, loss);
    }
    return MODEL_OK;
}
#endif

/* An overflow of scaled gradients ends a step before anything has changed, so it is redone at half the scale. */
static model_status update(model_arena *arena, const Source *source, size_t count, double rate, double *loss) {
    StateHeader *state = model_header(arena);
    double *step = model_control(arena)->step, scale = state->loss_scale;
    step[STEP_ITERATION] = state->iteration;
    step[STEP_LEARNING_RATE] = rate;
    for (;; scale = scale > 2 ? scale / 2 : 1) {
        Outcome outcome = COMPLETE;
        step[STEP_LOSS_SCALE] = model_plan.loss_scale ? scale : 1, *loss = 0;
        const model_status status = attempt(arena, source, count, loss, &outcome);
        if (status) return status;
        if (!outcome && model_plan.apply.count) outcome = model_run(arena, &model_plan.apply, 1);
        if (!outcome) break;
        if (outcome != STOPPED_BY_OVERFLOW || scale <= 1) return model_status_of(outcome);
    }
    state->iteration++;
    if (!model_plan.loss_scale) return MODEL_OK;
    state->good_updates = scale < state->loss_scale ? 1 : state->good_updates + 1;
    state->loss_scale = scale;
    if (state->good_updates >= GROWTH_UPDATES) state->loss_scale = scale < 0x1p63 ? 2 * scale : 0x1p64, state->good_updates = 0;
    return MODEL_OK;
}

static void copy_early(model_arena *arena, bool back) {
    char *copy = model_at(arena, model_plan.backup);
    for (size_t i = 0; i < model_plan.early_count; copy += model_plan.early[i++].bytes) {
        char *own = model_at(arena, model_plan.early[i].offset);
        memcpy(back ? own : copy, back ? copy : own, model_plan.early[i].bytes);
    }
}

model_status model_update(model_arena *arena, const Source *source, size_t count, double rate, double *loss) {
    copy_early(arena, false);
    const model_status status = update(arena, source, count, rate, loss);
    if (status) copy_early(arena, true);
    return status;
}

model_status model_train_source(model_arena *arena, Source source, size_t count, float *loss) {
    if (!model_is_ready(arena) || count < 1 || count > MODEL_BATCH_SIZE) return MODEL_BAD_ARGUMENT;
    const StateHeader *state = model_header(arena);
    double mean = 0;
    model_status status = MODEL_OK;
#if EMBEDS
    if (!source.embeddings) status = model_embed_batch(arena, &source, count);
#endif
#if GUARDED
    double rate = -1, relabeled_loss;
    if (!status) status = model_guard_observe(arena, &source, count, &mean, &rate);
    if (!status && rate >= 0)
        status = model_update(arena, &source, count, state->rate < 0 ? rate : state->rate, &relabeled_loss);
    if (!status) model_guard_commit(arena);
#else
    const double rate = state->rate < 0 ? model_scheduled_rate(state->iteration) : state->rate;
    if (!status) status = model_update(arena, &source, count, rate, &mean);
#endif
    if (loss) *loss = status ? NAN : mean;
    return status;
}

model_status model_train_from(model_arena *arena, model_reader *read, void *context, size_t count, float *loss) {
    return read ? model_train_source(arena, (Source){read, context}, count, loss) : MODEL_BAD_ARGUMENT;
}

model_status model_train(model_arena *arena, const float *inputs, const float *labels, size_t count, float *loss) {
    if (!inputs || (!labels && MODEL_LABEL_SIZE != 0)) return MODEL_BAD_ARGUMENT;
    return model_train_from(arena, model_read_arrays, &(Arrays){inputs, labels}, count, loss);
}

model_status model_set_learning_rate(model_arena *arena, double rate) {
    if (!model_is_ready(arena) || !isfinite(rate)) return MODEL_BAD_ARGUMENT;
    model_header(arena)->rate = rate;
    return MODEL_OK;
}
