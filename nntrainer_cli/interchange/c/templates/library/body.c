/* The frozen int8 body: it turns one sample into the embedding that the layers which train start from. */
#include "plan.h"

static model_status embed_sample(model_arena *arena, const Source *source, size_t sample, model_embedding *embedding) {
    const Plan *plan = &model_plan;
    model_status status = model_fill_input(arena, plan->body_inputs, plan->input_count, source, sample, 0);
    if (status || (status = model_status_of(model_run(arena, &plan->body, 1)))) return status;
    unsigned char *to = embedding->bytes;
    for (const Place *part = plan->body_outputs; part < plan->body_outputs + plan->label_index; to += part++->bytes)
        memcpy(to, model_address(arena, *part), part->bytes);
    return MODEL_OK;
}

model_status model_embed_batch(model_arena *arena, Source *source, size_t count) {
    model_embedding *embeddings = model_at(arena, model_plan.embeddings);
    model_status status = MODEL_OK;
    for (size_t sample = 0; sample < count && !status; sample++) status = embed_sample(arena, source, sample, embeddings + sample);
    source->embeddings = embeddings;
    return status;
}
#if !ANOMALIES

model_status model_embed_from(model_arena *arena, model_reader *read, void *context, model_embedding *embedding) {
    if (!model_is_ready(arena) || !read || !embedding) return MODEL_BAD_ARGUMENT;
    return embed_sample(arena, &(Source){read, context}, 0, embedding);
}

model_status model_embed(model_arena *arena, const float *input, model_embedding *embedding) {
    return input ? model_embed_from(arena, model_read_arrays, &(Arrays){input}, embedding) : MODEL_BAD_ARGUMENT;
}
#if AUDIO

model_status model_embed_pcm16(model_arena *arena, const int16_t *samples, model_embedding *embedding) {
    return samples ? model_embed_from(arena, model_read_pcm16, (void *)samples, embedding) : MODEL_BAD_ARGUMENT;
}
#endif

model_status model_train_embeddings(model_arena *arena, const model_embedding *embeddings, const float *labels, size_t count,
                                    float *loss) {
    if (!embeddings || !labels) return MODEL_BAD_ARGUMENT;
    return model_train_source(arena, (Source){model_read_arrays, &(Arrays){NULL, labels}, .embeddings = embeddings}, count, loss);
}
#endif
