/* One sample's outputs. */
#include <float.h>

#include "plan.h"

model_status model_forward(model_arena *arena, const Source *source) {
    const model_status status = model_fill_input(arena, model_plan.inputs, model_plan.input_count, source, 0, 0);
    return status ? status : model_status_of(model_run(arena, &model_plan.predict, 1));
}

void model_read_output(const model_arena *arena, const Output *output, size_t first, size_t count, float *values) {
#if INT8
    if (output->codes.scale) {
        model_dequantize(&output->codes, model_address(arena, output->place), output->size, first, count, values);
        return;
    }
#endif
    memcpy(values, (const float *)model_address(arena, output->place) + first, count * sizeof *values);
}

#if ANOMALIES
/* The mean squared error of the reconstruction. The arena no longer has the input, so it is scaled again. */
static bool compute_score(model_arena *arena, const Source *source, float *score) {
#if PORTABLE
    typedef float Sum; /* doubles would be emulated */
#else
    typedef double Sum;
#endif
    Sum total = 0;
    for (size_t first = 0; first < MODEL_INPUT_SIZE; first += CHUNK_SIZE) {
        const size_t count = model_min(CHUNK_SIZE, MODEL_INPUT_SIZE - first);
        float chunk[CHUNK_SIZE], reconstruction[CHUNK_SIZE];
        const float *input = model_read_scaled(&model_plan.inputs[0], source, 0, first, count, chunk);
        if (!input) return false;
        model_read_output(arena, &model_plan.outputs[0], first, count, reconstruction);
        Sum squares = 0;
        for (size_t i = 0; i < count; i++) {
            const Sum error = (Sum)reconstruction[i] - input[i];
            squares += error * error;
        }
        total += squares / MODEL_INPUT_SIZE;
    }
    *score = total > FLT_MAX ? FLT_MAX : total;
    return true;
}

#endif
model_status model_predict_from(model_arena *arena, model_reader *read, void *context, float *output) {
    if (!model_is_ready(arena) || !read || !output) return MODEL_BAD_ARGUMENT;
    const Source source = {read, context};
    const model_status status = model_forward(arena, &source);
    if (status) return status;
#if ANOMALIES
    if (!compute_score(arena, &source, output)) return MODEL_READ_FAILED;
#else
    const Plan *plan = &model_plan;
    float *values = output;
    for (size_t index = 0; index < plan->output_count; values += plan->outputs[index++].size) {
        model_read_output(arena, &plan->outputs[index], 0, plan->outputs[index].size, values);
#if SCALED_LABELS
        for (size_t i = 0; index == plan->label_output && i < plan->label_statistics; i++)
            values[i] = values[i] * plan->label_std[i] + plan->label_mean[i];
#endif
    }
#endif
#if CALIBRATED
    model_calibrate(output);
#endif
    for (size_t i = 0; i < MODEL_OUTPUT_SIZE; i++)
        if (isnan(output[i])) return MODEL_NOT_FINITE;
    return MODEL_OK;
}

model_status model_predict(model_arena *arena, const float *input, float *output) {
    return input ? model_predict_from(arena, model_read_arrays, &(Arrays){input}, output) : MODEL_BAD_ARGUMENT;
}
