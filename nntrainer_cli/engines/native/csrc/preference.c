/* The loss of direct preference optimization. ops/preference.py describes the operands. */
#include <math.h>

#include "kernel.h"

typedef struct {
    long m;
    double beta;
    const float *scores;
    const int32_t *members;
    const double *offsets, *dtotal;
    double *total, *correct, *margin_sum;
    float *dscores;
} PreferenceLoss;

static double compute_softplus(double x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }

/* Returns the margin of the pair that starts at row `start`, and sets `stop` to the row after it. */
static double compute_margin(const PreferenceLoss *a, long start, long *stop) {
    double ratio = 0;
    long i = start;
    for (; i < a->m && a->members[i] >> 1 == a->members[start] >> 1; i++) {
        double log_probability = (double)a->scores[2 * i + 1] - a->scores[2 * i];
        ratio += a->members[i] & 1 ? -log_probability : log_probability;
    }
    *stop = i;
    return a->beta * (ratio + a->offsets[start]);
}

static void bind_inputs(PreferenceLoss *a, Binder *binder) {
    POSITIVE(m);
    REAL(beta);
    IN(scores, 2 * a->m);
    IN(members, a->m);
    IN(offsets, a->m);
}

BIND(preference_loss, PreferenceLoss) { bind_inputs(a, binder); OUT(total, 1); OUT(correct, 1); OUT(margin_sum, 1); }
RUN(preference_loss, PreferenceLoss) {
    *a->total = *a->correct = *a->margin_sum = 0;
    for (long start = 0, stop; start < a->m; start = stop) {
        double margin = compute_margin(a, start, &stop);
        if (a->members[start] < 0) continue;
        *a->total += compute_softplus(-margin);
        *a->correct += margin > 0;
        *a->margin_sum += margin;
    }
}

BIND(preference_loss_gradient, PreferenceLoss) { bind_inputs(a, binder); IN(dtotal, 1); OUT(dscores, 2 * a->m); }
RUN(preference_loss_gradient, PreferenceLoss) {
    for (long start = 0, stop; start < a->m; start = stop) {
        double margin = compute_margin(a, start, &stop);
        float weight = a->members[start] < 0 ? 0 : *a->dtotal * a->beta * exp(-compute_softplus(margin));
        for (long i = start; i < stop; i++) {
            a->dscores[2 * i] = a->members[i] & 1 ? -weight : weight;
            a->dscores[2 * i + 1] = -a->dscores[2 * i];
        }
    }
}
