/* Firmware that goes on learning: it names the class of each window of readings, learns from it once it is told the
 * true one, and keeps what it has learned. It suits any classifier of a table that is exported with --prefix model.
 */
#include "board.h"
#include "model.h"

enum { REPORT_EVERY = 200 };

static model_arena arena;
static float inputs[MODEL_BATCH_SIZE][MODEL_INPUT_SIZE], labels[MODEL_BATCH_SIZE][MODEL_LABEL_SIZE];

static void check(model_status status) {
    if (status != MODEL_OK) board_stop(model_explain(status));
}

static int predicted_class(const float *input) {
    float scores[MODEL_OUTPUT_SIZE];
    check(model_predict(&arena, input, scores));
    int best = 0;
    for (int i = 1; i < MODEL_OUTPUT_SIZE; i++)
        if (scores[i] > scores[best]) best = i;
    return best;
}

int main(void) {
    check(model_self_test(&arena));

    /* A block that is missing or corrupt is rejected, and the exported weights stay. */
    if (model_load(&arena, board_stored(), MODEL_STATE_BYTES) == MODEL_OK) board_say("going on from the stored state\n");

    static float readings[MODEL_WINDOW][MODEL_FEATURES];
    int truth, waiting = 0, seen = 0, right = 0;
    while (board_measure(readings[0], sizeof readings, &truth)) {
        model_encode(readings[0], inputs[waiting]);
        right += predicted_class(inputs[waiting]) == truth;
        for (int i = 0; i < MODEL_LABEL_SIZE; i++) labels[waiting][i] = i == truth;
        if (++waiting == MODEL_BATCH_SIZE) {
            check(model_train(&arena, inputs[0], labels[0], waiting, NULL));
            waiting = 0;
        }
        if (++seen % REPORT_EVERY == 0) {
            board_report("right, of the last 200", right);
            right = 0;
        }
    }

    const void *block;
    check(model_save(&arena, &block));
    board_store(block, MODEL_STATE_BYTES);
    return 0;
}
