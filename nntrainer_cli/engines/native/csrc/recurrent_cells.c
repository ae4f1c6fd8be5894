/* The gates of each cell, as in ops/recurrent_cells.py. Each is compiled for tanh and sigmoid, which then stay in
 * registers, and once more for any pair of activations. */
#include "recurrent.h"

/* An activation's value and derivative. */
typedef struct { vec y, derivative; } Point;

NOINLINE Point any_activation(Activation function, vec x) {
    float input[LANES], output[LANES], derivative[LANES];
    store(input, x);
    store(derivative, splat(1));
    activate(function, LANES, input, output);
    activate_gradient(function, LANES, derivative, function <= ACTIVATION_TANH ? output : input, derivative);
    return (Point){load(output), load(derivative)};
}

INLINE Point hidden(const Step *s, bool usual, vec x) {
    if (!usual) return any_activation(s->hidden, x);
    vec y = vtanh(x);
    return (Point){y, 1 - y * y};
}

INLINE Point gate(const Step *s, bool usual, vec x) {
    if (!usual) return any_activation(s->gate, x);
    vec y = vsigmoid(x);
    return (Point){y, y * (1 - y)};
}

/* The body of a CELL sees one vector of units, and reads and writes it in a row's block for gate number `block`. */
#define GET(row, block) load_part(s->row + (block) * s->units + unit, left)
#define PUT(row, block, value) store_part(s->row + (block) * s->units + unit, value, left)
#define HIDDEN(x) hidden(s, usual, x)
#define GATE(x) gate(s, usual, x)
#define CELL(name)                                                                       \
    INLINE void name(const Step *s, bool usual, long unit, long left);                   \
    static void name##_usual(const Step *step) {                                         \
        const Step s = *step; /* which no store can change */                            \
        long unit = 0;                                                                   \
        for (; unit + LANES <= s.units; unit += LANES) name(&s, true, unit, LANES);      \
        if (unit < s.units) name(&s, true, unit, s.units - unit);                        \
    }                                                                                    \
    static void name##_any(const Step *s) {                                              \
        EACH_VECTOR(unit, left, s->units) name(s, false, unit, left);                    \
    }                                                                                    \
    INLINE void name(const Step *s, bool usual, long unit, long left)

CELL(rnn) {
    vec sum = GET(given, 0) + GET(wide, 0);
    PUT(made, 0, sum);
    PUT(state, 0, HIDDEN(sum).y);
}

CELL(rnn_gradient) {
    vec dsum = GET(state, 0) * HIDDEN(GET(given, 0)).derivative;
    PUT(made, 0, dsum);
    PUT(wide, 0, dsum);
}

CELL(lstm) {
    vec sums[4];
    UNROLL for (int block = 0; block < 4; block++) sums[block] = GET(given, block) + GET(wide, block);
    vec c = GATE(sums[1]).y * GET(cell, 0) + GATE(sums[0]).y * HIDDEN(sums[2]).y;
    UNROLL for (int block = 0; block < 4; block++) PUT(made, block, sums[block]);
    PUT(cell, 0, c);
    PUT(inner, 0, c);
    PUT(state, 0, GATE(sums[3]).y * HIDDEN(c).y);
}

CELL(lstm_gradient) {
    Point i = GATE(GET(given, 0)), f = GATE(GET(given, 1)), g = HIDDEN(GET(given, 2)), o = GATE(GET(given, 3));
    Point c = HIDDEN(GET(kept, 0));
    vec dh = GET(state, 0), dc = GET(cell, 0) + dh * o.y * c.derivative;
    vec before = s->c_before ? GET(c_before, 0) : splat(0);
    vec dsums[4] = {dc * g.y * i.derivative, dc * before * f.derivative, dc * i.y * g.derivative, dh * c.y * o.derivative};
    UNROLL for (int block = 0; block < 4; block++) {
        PUT(made, block, dsums[block]);
        PUT(wide, block, dsums[block]);
    }
    PUT(cell, 0, dc * f.y);
}

/* The end of a step of either GRU. */
INLINE void blend(const Step *s, bool usual, long unit, long left, vec z, vec g) {
    vec update = GATE(z).y;
    PUT(made, 2, g);
    PUT(state, 0, update * GET(state, 0) + (1 - update) * HIDDEN(g).y);
}

/* Writes the gradient of z, leaves in the state the part of dh that bypasses the weight, and returns that of g. */
INLINE vec blend_gradient(const Step *s, bool usual, long unit, long left) {
    Point z = GATE(GET(given, 0)), g = HIDDEN(GET(given, 2));
    vec dh = GET(state, 0), dz = dh * (GET(h_before, 0) - g.y) * z.derivative, dg = dh * (1 - z.y) * g.derivative;
    PUT(made, 0, dz);
    PUT(wide, 0, dz);
    PUT(made, 2, dg);
    PUT(state, 0, dh * z.y);
    return dg;
}

CELL(gru) {
    vec b[3];
    UNROLL for (int block = 0; block < 3; block++)
        b[block] = GET(wide, block) + (s->bias ? GET(bias, block) : splat(0));
    vec z = GET(given, 0) + b[0], r = GET(given, 1) + b[1], g = GET(given, 2) + GATE(r).y * b[2];
    PUT(made, 0, z);
    PUT(made, 1, r);
    PUT(inner, 0, b[2]);
    blend(s, usual, unit, left, z, g);
}

CELL(gru_gradient) {
    Point r = GATE(GET(given, 1));
    vec dg = blend_gradient(s, usual, unit, left), dr = dg * GET(kept, 0) * r.derivative;
    PUT(made, 1, dr);
    PUT(wide, 1, dr);
    PUT(wide, 2, dg * r.y);
    UNROLL for (int block = 0; block < 3; block++) PUT(extra, block, GET(wide, block));
}

CELL(early_reset) {
    vec z = GET(given, 0) + GET(wide, 0), r = GET(given, 1) + GET(wide, 1);
    PUT(made, 0, z);
    PUT(made, 1, r);
    PUT(reset, 0, GATE(r).y * GET(state, 0));
}

CELL(early_reset_gradient) {
    Point r = GATE(GET(given, 1));
    vec h = GET(h_before, 0), dr = GET(reset, 0) * h * r.derivative;
    PUT(made, 1, dr);
    PUT(wide, 1, dr);
    PUT(extra, 0, r.y * h);
    PUT(state, 0, GET(state, 0) + GET(reset, 0) * r.y);
}

CELL(late_blend) { blend(s, usual, unit, left, GET(made, 0), GET(given, 2) + GET(wide, 2)); }

CELL(late_blend_gradient) { PUT(wide, 2, blend_gradient(s, usual, unit, left)); }

#define VARIANTS(name) {{name##_any, name##_usual}, {name##_gradient_any, name##_gradient_usual}}

Gates *gates_of(Cell cell, int stage, bool backward, Activation hidden, Activation gate) {
    static Gates *const table[CELL_COUNT][2][2][2] = {
        [CELL_RNN] = {VARIANTS(rnn)},
        [CELL_LSTM] = {VARIANTS(lstm)},
        [CELL_GRU] = {VARIANTS(gru)},
        [CELL_EARLY_RESET_GRU] = {VARIANTS(early_reset), VARIANTS(late_blend)},
    };
    return table[cell][stage][backward][hidden == ACTIVATION_TANH && gate == ACTIVATION_SIGMOID];
}
