/* Audio clips: 16-bit samples, and reading a clip while `log_mel` runs. */
#include "plan.h"
#if STREAMS_CLIPS

#include "../kernels/clip_reader.h"

model_status model_clip_status;

static bool read_clip(const ClipReader *reader, size_t first, size_t count, float *values) {
    const float *scaled = model_read_scaled(reader->input_buffer, reader->source, reader->sample, first, count, values);
    if (!scaled) return model_clip_status = MODEL_READ_FAILED, false;
    for (size_t i = 0; i < count; i++)
        if (!isfinite(values[i] = scaled[i])) return false;
    return true;
}

void model_attach_clip(model_arena *arena, const InputBuffer *input_buffer, const Source *source, size_t sample, size_t row) {
    const ClipReader reader = {read_clip, source, input_buffer, sample};
    memcpy(model_at(arena, input_buffer->offset + row * CLIP_READER_BYTES), &reader, sizeof reader);
    model_clip_status = MODEL_BAD_SAMPLE;
}
#endif
#if AUDIO

bool model_read_pcm16(void *samples, size_t sample, size_t first, size_t count, float *values) {
    (void)sample;
    for (size_t i = 0; i < count; i++) values[i] = ((const int16_t *)samples)[first + i] * 0x1p-15f;
    return true;
}

model_status model_predict_pcm16(model_arena *arena, const int16_t *samples, float *output) {
    return samples ? model_predict_from(arena, model_read_pcm16, (void *)samples, output) : MODEL_BAD_ARGUMENT;
}
#endif
