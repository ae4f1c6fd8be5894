/* Predicts and learns on made-up samples, and compares with what the exporting machine got for the same. */
#include "plan.h"

static uint32_t draw(uint32_t sample, uint32_t position) {
    uint32_t bits = (sample * 40503u + position + 1) * 2654435761u;
    return (bits ^ bits >> 15) * 2246822519u >> 8;
}

/* Fractions from 0 to 1, whole numbers where the model wants indices, and the values of all codes where it quantizes.
 * `context` is the list of input buffers. */
static bool make_up(void *context, size_t sample, size_t first, size_t count, float *values) {
    const InputBuffer *input_buffer = context;
    while (first >= input_buffer->first + input_buffer->size) input_buffer++;
    for (size_t i = 0; i < count; i++) {
        const uint32_t bits = draw(sample, first + i);
        values[i] = input_buffer->index_limit ? (float)(bits % input_buffer->index_limit) : bits * 0x1p-24f;
#if INT8
        const Codes *codes = &input_buffer->codes;
        if (codes->scale) values[i] = ((int32_t)(bits >> 16) + INT8_MIN - codes->zero_point) * codes->scale;
#endif
#if TOKENS
        if (i >= @fewest_tokens@) values[i] = -1;
#endif
    }
    for (size_t i = 0; i < input_buffer->index_count; i++) values[input_buffer->indices[i].position] = 0;
    return true;
}

static bool is_near(double found, double expected, double slack) { return fabs(found - expected) <= slack; }

static model_status compare(model_arena *arena) {
    const Plan *plan = &model_plan;
#if PREDICTS
    if (plan->expected_count && model_forward(arena, &(Source){make_up, (void *)plan->inputs, true})) return MODEL_WRONG_BUILD;
    double largest = 1e-3;
    for (size_t i = 0; i < plan->expected_count; i++)
        if (fabsf(plan->expected[i].value) > largest) largest = fabsf(plan->expected[i].value);
    for (size_t i = 0; i < plan->expected_count; i++) {
        const Expected *expected = &plan->expected[i];
        float value;
        model_read_output(arena, &plan->outputs[expected->output], expected->position, 1, &value);
        if (!is_near(value, expected->value, plan->tolerance * largest)) return MODEL_WRONG_BUILD;
    }
#endif
#if TRAINS
    if (!plan->test_samples) return MODEL_OK;
#if EMBEDS
    Source source = {make_up, (void *)plan->body_inputs, true};
    if (model_embed_batch(arena, &source, plan->test_samples)) return MODEL_WRONG_BUILD;
    source.context = (void *)(plan->input_buffers + plan->label_index);
#else
    const Source source = {make_up, (void *)plan->input_buffers, true};
#endif
    /* The second loss shows what the first update did. */
    double losses[2];
    for (int i = 0; i < 2; i++) {
        const double rate = model_scheduled_rate(model_header(arena)->iteration);
        if (model_update(arena, &source, plan->test_samples, rate, &losses[i])) return MODEL_WRONG_BUILD;
    }
    const double first = losses[0], second = losses[1];
    const double slack = plan->tolerance * (fabs(plan->first_loss) + 1e-3), fall = plan->first_loss - plan->second_loss;
    if (!is_near(first, plan->first_loss, slack) || !is_near(first - second, fall, 0.05 * fabs(fall) + slack / 10))
        return MODEL_WRONG_BUILD;
#endif
    return MODEL_OK;
}

#if WEIGHT_FILE
model_status model_self_test(model_arena *arena, model_weight_reader *read, void *context) {
    model_status status = model_init(arena, read, context);
    if (status) return status;
    const model_status verdict = compare(arena);
    status = read(context, NULL, 0) ? model_init(arena, read, context) : MODEL_READ_FAILED;
    return status ? status : verdict;
}
#else
model_status model_self_test(model_arena *arena) {
    const model_status status = model_init(arena);
    if (status) return status;
    const model_status verdict = compare(arena);
    model_init(arena);
    return verdict;
}
#endif
