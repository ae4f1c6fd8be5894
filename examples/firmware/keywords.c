/* Keyword spotting that adapts to a new voice. It suits a classifier of audio clips that went through
 * `nntrainer quantize --float-head` and is exported with --prefix model.
 *
 * A clip with a known class is enrolled: the frozen int8 layers run once, and only their output, the embedding, is kept.
 * At the next clip without a class, the head trains on the embeddings, and the state goes to flash.
 */
#include "board.h"
#include "model.h"

enum { CLIPS_PER_CLASS = 3, CAPACITY = CLIPS_PER_CLASS * MODEL_CLASSES, EPOCHS = 200 };

static model_arena arena;
static int16_t clip[MODEL_INPUT_SIZE];
static model_embedding embeddings[CAPACITY];
static float labels[CAPACITY][MODEL_LABEL_SIZE];

static void check(model_status status) {
    if (status != MODEL_OK) board_stop(model_explain(status));
}

/* With two classes, the single output and label are the probability of the second. */
static int predict_class(void) {
    float scores[MODEL_OUTPUT_SIZE];
    check(model_predict_pcm16(&arena, clip, scores));
    int best = MODEL_OUTPUT_SIZE == 1 && scores[0] > 0.5f;
    for (int i = 1; i < MODEL_OUTPUT_SIZE; i++)
        if (scores[i] > scores[best]) best = i;
    return best;
}

static void enroll_clip(int index, int class_index) {
    check(model_embed_pcm16(&arena, clip, &embeddings[index]));
    for (int i = 0; i < MODEL_LABEL_SIZE; i++) labels[index][i] = i + (MODEL_LABEL_SIZE == 1) == class_index;
}

/* The guard lowers the rate as the error falls, so the last epochs change little. */
static void train_head(int count) {
    for (int epoch = 0; epoch < EPOCHS; epoch++) {
        for (int first = 0; first < count; first += MODEL_BATCH_SIZE) {
            const int batch_size = count - first < MODEL_BATCH_SIZE ? count - first : MODEL_BATCH_SIZE;
            check(model_train_embeddings(&arena, &embeddings[first], labels[first], batch_size, NULL));
        }
    }
    const void *block;
    check(model_save(&arena, &block));
    board_store(block, MODEL_STATE_BYTES);
    board_report("clips learned", count);
}

int main(void) {
    check(model_self_test(&arena));
    if (model_load(&arena, board_stored(), MODEL_STATE_BYTES) == MODEL_OK) board_say("going on from the stored state\n");

    int class_index, enrolled_count = 0;
    while (board_measure(clip, sizeof clip, &class_index)) {
        if (class_index >= 0) enroll_clip(enrolled_count++, class_index);
        if (enrolled_count == CAPACITY || (enrolled_count && class_index < 0)) train_head(enrolled_count), enrolled_count = 0;
        if (class_index < 0) board_say("heard: "), board_say(model_classes[predict_class()]), board_say("\n");
    }
    if (enrolled_count) train_head(enrolled_count);
    return 0;
}
