/* Between the caller's values and the int8 codes in the arena. */
#include "../kernels/int8.h"
#include "plan.h"

/* Consecutive values in declared order that are `stride` apart in the arena, from position `start` on. */
typedef struct { size_t start, stride, count; } Span;

/* Returns the span that begins at value `first` of `size`, and has at most `count`. */
static Span find_span(const Codes *codes, size_t size, size_t first, size_t count) {
    if (!codes->is_transposed) return (Span){first, 1, count};
    const size_t pixel_count = size / codes->channel_count, pixel = first % pixel_count;
    return (Span){pixel * codes->channel_count + first / pixel_count, codes->channel_count, model_min(count, pixel_count - pixel)};
}

/* Returns whether all values are finite: zero times any other is a NaN. */
NOINLINE bool quantize_span(const float *values, int8_t *to, size_t stride, size_t count, float scale, int32_t zero_point) {
    float check = 0;
#define QUANTIZE(x) (check += (x) * 0.0f, *to = quantize_value(x, scale, zero_point), to += stride)
    for (const float *end = values + count / 4 * 4; values != end; values += 4) {
        const float a = values[0], b = values[1], c = values[2], d = values[3];
        QUANTIZE(a), QUANTIZE(b), QUANTIZE(c), QUANTIZE(d);
    }
    for (count %= 4; count; count--, values++) QUANTIZE(*values);
    return check == 0;
}

model_status model_quantize_input(const InputBuffer *input_buffer, const Source *source, size_t sample, int8_t *to) {
    const Codes *codes = &input_buffer->codes;
    const bool is_in_place = source->read == model_read_arrays && !model_is_standardized(input_buffer);
    for (size_t first = 0, size = input_buffer->size; first < size;) {
        const Span span = find_span(codes, size, first, model_min(size - first, is_in_place ? size : CHUNK_SIZE));
        float chunk[CHUNK_SIZE];
        const float *values = model_read_scaled(input_buffer, source, sample, first, span.count, chunk);
        if (!values) return MODEL_READ_FAILED;
        if (!quantize_span(values, to + span.start, span.stride, span.count, codes->scale, codes->zero_point))
            return MODEL_BAD_SAMPLE;
        first += span.count;
    }
    return MODEL_OK;
}

void model_dequantize(const Codes *codes, const int8_t *from, size_t size, size_t first, size_t count, float *values) {
    const float scale = codes->scale;
    const int32_t zero_point = codes->zero_point;
    while (count) {
        const Span span = find_span(codes, size, first, count);
        const int8_t *code = from + span.start;
        for (const float *end = values + span.count; values != end; code += span.stride) *values++ = (*code - zero_point) * scale;
        first += span.count, count -= span.count;
    }
}
#if ONLY_CODES

/* `from` is a matrix of `row_count` rows, which `to` gets transposed. */
static void copy_codes(int8_t *to, const int8_t *from, size_t size, size_t row_count) {
    if (row_count == 1 || row_count == size) {
        if (to != from) memmove(to, from, size);
        return;
    }
    for (size_t row = 0; row < row_count; row++)
        for (size_t i = row; i < size; i += row_count) to[i] = *from++;
}

#if CODES_IN_ARENA
int8_t *model_get_int8_input(model_arena *arena) { return model_at(arena, model_plan.inputs[0].offset); }

#endif
model_status model_predict_int8(model_arena *arena, const int8_t *input, int8_t *output) {
    if (!model_is_ready(arena) || !input || !output) return MODEL_BAD_ARGUMENT;
    const Plan *plan = &model_plan;
    for (const InputBuffer *each = plan->inputs; each < plan->inputs + plan->input_count; input += each++->size) {
        const size_t row_count = each->codes.is_transposed ? 1 : each->size / each->codes.channel_count;
        copy_codes(model_at(arena, each->offset), input, each->size, row_count);
    }
    const model_status status = model_status_of(model_run(arena, &plan->predict, 1));
    if (status) return status;
    for (const Output *each = plan->outputs; each < plan->outputs + plan->output_count; output += each++->size) {
        const size_t row_count = each->codes.is_transposed ? 1 : each->codes.channel_count;
        copy_codes(output, model_address(arena, each->place), each->size, row_count);
    }
    return MODEL_OK;
}
#endif
