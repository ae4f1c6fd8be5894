/* The cells of ops/recurrent_cells.py over a whole sequence. Samples never meet, so each has one group, which goes
 * through all the steps in a single launch. One of RNN, LSTM, GRU and EARLY_RESET is set. */
#include "activation.h"
#include "dropout.h"

#define GATES (RNN ? 1 : LSTM ? 4 : 3)
#define EACH_UNIT(u) for (int u = THREAD; u < units; u += THREADS)
#define GLOBAL_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

/* result = vector @ matrix, whose rows are `stride` apart. Few columns leave threads over to share the depth. */
INLINE void times(__global float *result, const __global float *vector, const __global float *matrix, int depth,
                  int columns, int stride, __local float4 *shared) {
    int vec4_count = divide_up(columns, 4), lanes = min(vec4_count, THREADS), members = min(THREADS / lanes, 16), member = THREAD / lanes;
    int first = 0;
    do {
        int column = 4 * (first + THREAD % lanes), left = member < members ? columns - column : 0;
        float4 sums = 0;
        GLOBAL_BARRIER();
        if (left > 0) {
#pragma unroll 8
            for (int k = member; k < depth; k += members) sums += vector[k] * load_vec4(matrix + k * stride + column, left, WHOLE);
        }
        shared[THREAD] = sums;
        LOCAL_BARRIER();
        if (member == 0 && left > 0) {
            for (int other = 1; other < members; other++) sums += shared[THREAD + other * lanes];
            store_vec4(result + column, left, WHOLE, sums);
        }
    } while ((first += lanes) < vec4_count);
    GLOBAL_BARRIER();
}

/* Each sample has (GATES + 2) * units of `work`. */
ROUTINE(forward) {
    LOCAL_ARRAY float4 shared[THREADS];
    int width = GATES * units;
    __global float *b = work + GROUP * (width + 2 * units), *state = b + width, *other = state + units;
    Dropout dropout = GIVEN_DROPOUT;
    EACH_UNIT(u) state[u] = h0 ? h0[GROUP * units + u] : 0, other[u] = c0 ? c0[GROUP * units + u] : 0;
    int turn = 0;
    do {
        int row = GROUP * steps + (reverse ? steps - 1 - turn : turn);
        const __global float *a = given + row * width;
        __global float *s = sums + row * width;
        times(b, state, w, units, EARLY_RESET ? 2 * units : width, width, shared);
        if (EARLY_RESET) {
            EACH_UNIT(u) other[u] = GATE(a[units + u] + b[units + u]) * state[u];
            times(b + 2 * units, other, w + 2 * units, units, units, width, shared);
        }
        EACH_UNIT(u) {
            float own[4], recurrent[4], next, kept;
            UNROLL for (int i = 0; i < GATES; i++) {
                recurrent[i] = b[i * units + u] + (bias ? bias[i * units + u] : 0);
                own[i] = a[i * units + u] + (GRU && i == 2 ? GATE(own[1]) : 1) * recurrent[i];
            }
            UNROLL for (int i = 0; i < GATES; i++) s[i * units + u] = own[i];
            if (RNN) {
                next = HIDDEN(own[0]);
            } else if (LSTM) {
                other[u] = kept = GATE(own[1]) * other[u] + GATE(own[0]) * HIDDEN(own[2]);
                next = GATE(own[3]) * HIDDEN(kept);
            } else {
                next = GATE(own[0]) * state[u] + (1 - GATE(own[0])) * HIDDEN(own[2]);
                kept = recurrent[2];
            }
            h[row * units + u] = state[u] = next * dropout_factor(dropout, row * units + u);
            if (LSTM || GRU) inner[row * units + u] = kept;
        }
    } while (++turn < steps);
}

/* `w` is transposed: [width, units]. Each sample has 3 * units of `work`: the gradient of the state through w, that
 * which passes beside w, and one more vector. */
ROUTINE(backward) {
    LOCAL_ARRAY float4 shared[THREADS];
    int width = GATES * units;
    __global float *through = work + GROUP * 3 * units, *beside = through + units, *other = beside + units;
    Dropout dropout = GIVEN_DROPOUT;
    EACH_UNIT(u) through[u] = beside[u] = other[u] = 0;
    int turn = steps - 1;
    do {
        int row = GROUP * steps + (reverse ? steps - 1 - turn : turn), at = row * units;
        const __global float *s = sums + row * width;
        __global float *d = da + row * width;
        EACH_UNIT(u) {
            float own[4], dstate = (through[u] + beside[u] + (dh ? dh[at + u] : 0)) * dropout_factor(dropout, at + u);
            UNROLL for (int i = 0; i < GATES; i++) own[i] = s[i * units + u];
            if (RNN) {
                d[u] = dstate * HIDDEN_DERIVATIVE(own[0]);
            } else if (LSTM) {
                float c = inner[at + u], earlier = turn ? inner[at + u + (reverse ? units : -units)] : c0 ? c0[GROUP * units + u] : 0;
                float dcell = other[u] + (dc ? dc[at + u] : 0) + dstate * GATE(own[3]) * HIDDEN_DERIVATIVE(c);
                d[u] = dcell * HIDDEN(own[2]) * GATE_DERIVATIVE(own[0]);
                d[units + u] = dcell * earlier * GATE_DERIVATIVE(own[1]);
                d[2 * units + u] = dcell * GATE(own[0]) * HIDDEN_DERIVATIVE(own[2]);
                d[3 * units + u] = dstate * HIDDEN(c) * GATE_DERIVATIVE(own[3]);
                other[u] = dcell * GATE(own[1]);
            } else {
                float dz = dstate * (before[at + u] - HIDDEN(own[2])) * GATE_DERIVATIVE(own[0]);
                float dg = dstate * (1 - GATE(own[0])) * HIDDEN_DERIVATIVE(own[2]);
                d[u] = dz, d[2 * units + u] = dg;
                beside[u] = dstate * GATE(own[0]);
                if (GRU) {
                    __global float *db = extra + row * width + u;
                    d[units + u] = db[units] = dg * inner[at + u] * GATE_DERIVATIVE(own[1]);
                    db[0] = dz, db[2 * units] = dg * GATE(own[1]);
                }
            }
        }
        if (EARLY_RESET) {
            times(other, d + 2 * units, w + 2 * units * units, units, units, units, shared);
            EACH_UNIT(u) {
                float r = s[units + u];
                d[units + u] = other[u] * before[at + u] * GATE_DERIVATIVE(r);
                beside[u] += other[u] * GATE(r);
                extra[at + u] = GATE(r) * before[at + u];
            }
        }
        times(through, GRU ? extra + row * width : d, w, EARLY_RESET ? 2 * units : width, units, units, shared);
    } while (turn--);
    EACH_UNIT(u) {
        if (dh0) dh0[GROUP * units + u] = through[u] + beside[u];
        if (dc0) dc0[GROUP * units + u] = other[u];
    }
}
