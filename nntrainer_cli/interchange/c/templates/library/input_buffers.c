/* From a sample's raw values to what the first kernels read. */
#include <float.h>

#include "plan.h"

static const float *locate_value(const Arrays *arrays, size_t sample, size_t first) {
#if TRAINS
    return first < MODEL_INPUT_SIZE ? arrays->inputs + sample * MODEL_INPUT_SIZE + first
                                    : arrays->labels + sample * MODEL_LABEL_SIZE + (first - MODEL_INPUT_SIZE);
#else
    return arrays->inputs + first;
#endif
}

bool model_read_arrays(void *arrays, size_t sample, size_t first, size_t count, float *values) {
    memcpy(values, locate_value(arrays, sample, first), count * sizeof *values);
    return true;
}

static bool is_index(float value, int32_t limit) { return value >= 0 && value < limit && value == (int32_t)value; }

/* In place. The bytes are copied, because the same memory changes its type. */
static void make_integer(float *value) {
    const int32_t whole = *value;
    memcpy(value, &whole, sizeof whole);
}

#if TOKENS
model_status model_fill_tokens(model_arena *arena, const Source *source, size_t sample, long *rows, size_t *learned) {
    float *tokens = model_at(arena, model_plan.input_buffers[0].offset), *labels = model_at(arena, model_plan.input_buffers[1].offset);
    int32_t *positions = model_at(arena, model_plan.positions);
    if (!source->read(source->context, sample, 0, MODEL_INPUT_SIZE, tokens) ||
        !source->read(source->context, sample, MODEL_INPUT_SIZE, MODEL_LABEL_SIZE, labels))
        return MODEL_READ_FAILED;
    long length = 0;
    *learned = 0;
    for (long i = 0; i < MODEL_INPUT_SIZE; i++) {
        const bool is_token = i == length && is_index(tokens[i], MODEL_VOCABULARY);
        const bool is_label = is_token && is_index(labels[i], MODEL_VOCABULARY);
        if ((!is_token && tokens[i] != -1) || (!is_label && labels[i] != -1)) return MODEL_BAD_SAMPLE;
        if (!is_token) tokens[i] = 0;
        positions[i] = is_token ? i : -1;
        length += is_token, *learned += is_label;
        make_integer(&tokens[i]), make_integer(&labels[i]);
    }
    for (*rows = @fewest_tokens@; *rows < length;) *rows *= 2; /* the sizes that the plan has */
    *rows = model_min(*rows, MODEL_INPUT_SIZE);
    return MODEL_OK;
}
#else
/* Each step is a loop of its own, and so is rounded as it is in `nntrainer`. `from` is value `first` of the input. */
__attribute__((noinline)) static const float *apply(const Spread *spread, bool divides, const float *from, size_t first,
                                                    size_t count, float *values) {
    if (!spread->count) return from;
    size_t next = first / spread->run % spread->count, run = spread->run - first % spread->run;
    for (float *to = values; count;) {
        const bool is_constant = spread->run > 1 || spread->count == 1;
        const size_t length = spread->count == 1 ? count : model_min(count, is_constant ? run : spread->count - next);
        const float *operands = spread->values + next, operand = *operands, *end = to + length;
        if (is_constant && divides) do *to++ = *from++ / operand; while (to != end);
        else if (is_constant) do *to++ = *from++ - operand; while (to != end);
        else if (divides) do *to++ = *from++ / *operands++; while (to != end);
        else do *to++ = *from++ - *operands++; while (to != end);
        count -= length, run = spread->run, next += is_constant ? 1 : length;
        if (next == spread->count) next = 0;
    }
    return values;
}

const float *model_read_scaled(const InputBuffer *input_buffer, const Source *source, size_t sample, size_t first, size_t count,
                               float *values) {
    const float *from = values, scale = input_buffer->scale;
    if (source->read == model_read_arrays) from = locate_value(source->context, sample, input_buffer->first + first);
    else if (!source->read(source->context, sample, input_buffer->first + first, count, values)) return NULL;
    if (source->scaled) return from;
    if (scale != 1) {
        for (float *to = values; to != values + count;) *to++ = *from++ * scale;
        from = values;
    }
    from = apply(&input_buffer->mean, false, from, first, count, values);
    return apply(&input_buffer->std, true, from, first, count, values);
}

static bool are_usable(const InputBuffer *input_buffer, const float *values) {
    const float lowest = input_buffer->may_mask ? -INFINITY : -FLT_MAX;
    int usable = 1;
    for (size_t i = 0; i < input_buffer->size; i++) usable &= (values[i] >= lowest) & (values[i] <= FLT_MAX);
    for (size_t i = 0; i < input_buffer->index_count; i++)
        usable &= is_index(values[input_buffer->indices[i].position], input_buffer->indices[i].limit);
    for (size_t i = 0; i < input_buffer->size && input_buffer->index_limit; i++) usable &= is_index(values[i], input_buffer->index_limit);
    return usable;
}

model_status model_fill_input(model_arena *arena, const InputBuffer *input_buffers, size_t count, const Source *source, size_t sample,
                        size_t row) {
    for (const InputBuffer *input_buffer = input_buffers; input_buffer < input_buffers + count; input_buffer++) {
        const size_t size = input_buffer->size;
#if EMBEDS
        if (input_buffer->is_embedded) {
            memcpy(model_at(arena, input_buffer->offset + row * size), source->embeddings[sample].bytes + input_buffer->first, size);
            continue;
        }
#endif
#if STREAMS_CLIPS
        if (input_buffer->is_streamed) {
            model_attach_clip(arena, input_buffer, source, sample, row);
            continue;
        }
#endif
#if INT8
        if (input_buffer->codes.scale) {
            int8_t *codes = model_at(arena, input_buffer->offset + row * size);
            const model_status status = model_quantize_input(input_buffer, source, sample, codes);
            if (status) return status;
            continue;
        }
#endif
        float *values = model_at(arena, input_buffer->offset + row * size * sizeof(float));
        const float *scaled = model_read_scaled(input_buffer, source, sample, 0, size, values);
        if (!scaled) return MODEL_READ_FAILED;
        if (scaled != values) memcpy(values, scaled, size * sizeof *values);
        if (!are_usable(input_buffer, values)) return MODEL_BAD_SAMPLE;
        if (input_buffer->index_limit) for (size_t i = 0; i < size; i++) make_integer(&values[i]);
    }
    return MODEL_OK;
}
#endif
