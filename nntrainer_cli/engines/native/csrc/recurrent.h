/* What the sweep over a sequence (recurrent.c) shares with the cells (recurrent_cells.c and
 * recurrent_softmax.c). */
#pragma once

#include "inner_dropout.h"
#include "gemm.h"

/* lowerings/sequence.py lists the cells of ops/recurrent_cells.py in this order. */
typedef enum { CELL_RNN, CELL_LSTM, CELL_GRU, CELL_EARLY_RESET_GRU, CELL_COUNT } Cell;

/* A cell's activation may also be the softmax over its units. Its step then takes SPARE_BLOCKS * units floats. */
#define SOFTMAX ACTIVATION_COUNT
enum { SPARE_BLOCKS = 5 };

/* One sample at one time. */
typedef struct {
    long units;
    Activation hidden, gate;
    /* Rows of the tensors; NULL where there is none. Forward, `given` is a and `made` the sums; backward they
     * are the sums and da. The two may be the same memory. */
    const float *given, *bias, *kept, *c_before, *h_before;
    float *made, *inner, *extra;
    /* Rows of the scratch, which lead from step to step: h and c, or their gradients; the gates' side of the
     * matmul with the weight; and the state's side of an early-reset GRU's second matmul. */
    float *state, *cell, *wide, *reset;
    float *spare; /* only with a softmax */
} Step;

typedef void Gates(const Step *step);

/* The element-wise work that follows matmul `stage` of a step, or goes before it in the backward direction. */
Gates *gates_of(Cell cell, int stage, bool backward, Activation hidden, Activation gate);
Gates *softmax_gates_of(Cell cell, int stage, bool backward);
