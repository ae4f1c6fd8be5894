// Two models in one C++ program, and what each function does with what it must refuse.
#include <cassert>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <vector>

#include "first.h"
#include "second.h"

static first_arena arena, moved;
static second_arena other;

static std::vector<char> state(first_arena *of) {
    const void *block;
    assert(first_save(of, &block) == FIRST_OK);
    return std::vector<char>((const char *)block, (const char *)block + FIRST_STATE_BYTES);
}

int main() {
    float inputs[4][FIRST_INPUT_SIZE] = {{1, 2}, {0, -1, 3}, {2}, {0, 1}};
    float labels[4][FIRST_LABEL_SIZE] = {{1}, {0, 1}, {1}, {0, 1}};
    float scores[FIRST_OUTPUT_SIZE], loss, later;
    assert(first_predict(&arena, inputs[0], scores) == FIRST_BAD_ARGUMENT);
    assert(first_init((first_arena *)(arena.bytes + 4)) == FIRST_BAD_ARGUMENT);
    std::memset(&arena, 0xff, sizeof arena);
    assert(first_init(&arena) == FIRST_OK && second_self_test(&other) == SECOND_OK);
    const std::vector<char> fresh = state(&arena);
    assert(first_self_test(&arena) == FIRST_OK && state(&arena) == fresh);

    assert(first_train(&arena, inputs[0], labels[0], 2, &loss) == FIRST_OK);
    assert(first_train(&arena, inputs[0], labels[0], 2, &later) == FIRST_OK && later < loss);
    const std::vector<char> trained = state(&arena);

    assert(first_train(&arena, inputs[0], labels[0], 0, nullptr) == FIRST_BAD_ARGUMENT);
    assert(first_train(&arena, inputs[0], labels[0], FIRST_BATCH_SIZE + 1, nullptr) == FIRST_BAD_ARGUMENT);
    assert(first_set_learning_rate(&arena, NAN) == FIRST_BAD_ARGUMENT);
    // The last sample is in the batch's second part, so the first has already moved the statistics.
    inputs[3][0] = INFINITY;
    assert(first_train(&arena, inputs[0], labels[0], 4, &loss) == FIRST_BAD_SAMPLE && std::isnan(loss));
    inputs[3][0] = 0, labels[3][0] = labels[3][1] = labels[3][2] = 3e38f;
    assert(first_train(&arena, inputs[0], labels[0], 4, &loss) == FIRST_NOT_FINITE);
    for (size_t i = 0; i < fresh.size(); i++) {
        std::vector<char> damaged = fresh;
        damaged[i] ^= 1 << i % 8;
        assert(first_load(&arena, damaged.data(), damaged.size()) == FIRST_DAMAGED);
        assert(first_load(&arena, fresh.data(), i) == FIRST_DAMAGED);
    }
    assert(second_load(&other, fresh.data(), fresh.size()) == SECOND_FOREIGN);
    assert(state(&arena) == trained);

    // A state goes on in another arena as it does in its own.
    assert(first_init(&moved) == FIRST_OK && first_load(&moved, trained.data(), trained.size()) == FIRST_OK);
    for (first_arena *each : {&arena, &moved}) assert(first_train(each, inputs[0], labels[0], 1, nullptr) == FIRST_OK);
    assert(state(&arena) == state(&moved) && state(&arena) != trained);

    assert(first_load(&arena, fresh.data(), fresh.size()) == FIRST_OK && first_set_learning_rate(&arena, 0) == FIRST_OK);
    assert(first_train(&arena, inputs[0], labels[0], 2, &loss) == FIRST_OK && first_set_learning_rate(&arena, -1) == FIRST_OK);
    assert(first_train(&arena, inputs[0], labels[0], 2, &later) == FIRST_OK && later == loss);
    assert(first_train(&arena, inputs[0], labels[0], 2, &later) == FIRST_OK && later < loss);
    assert(first_predict(&arena, inputs[0], scores) == FIRST_OK && std::fabs(scores[0] + scores[1] + scores[2] - 1) < 1e-5);

    for (const char *name : first_classes) std::fwrite(name, 1, std::strlen(name) + 1, stdout);
}
