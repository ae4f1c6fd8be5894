/* A classifier's calibration and decision thresholds, which training fitted on the validation set. */
#include "plan.h"

#if CALIBRATED
typedef struct {
    size_t first, width; /* of the head among the outputs */
    bool is_softmax;
    float scale, floor;
    const float *offsets;
} Calibration;

static const Calibration calibrations[] = {
    @calibrations@
};

static void calibrate_head(const Calibration *head, float *values) {
    float largest = -INFINITY, sum = 0;
    for (size_t i = 0; i < head->width; i++) {
        float logit = logf(values[i] + head->floor);
        if (!head->is_softmax) logit -= logf(1 - values[i] + head->floor);
        values[i] = logit * head->scale + head->offsets[i];
        if (values[i] > largest) largest = values[i];
    }
    for (size_t i = 0; i < head->width; i++) {
        values[i] = head->is_softmax ? expf(values[i] - largest) : 1 / (1 + expf(-values[i]));
        sum += values[i];
    }
    for (size_t i = 0; head->is_softmax && i < head->width; i++) values[i] /= sum;
}

void model_calibrate(float *output) {
    for (size_t i = 0; i < COUNT(calibrations); i++) calibrate_head(&calibrations[i], output + calibrations[i].first);
}

#endif
#if DECIDES
#if DECIDES_TWO_CLASSES
size_t model_select_class(const float *output) {
#if SINGLE_PROBABILITY
    const float probability = MODEL_POSITIVE_CLASS ? output[0] : 1 - output[0];
#else
    const float probability = output[MODEL_POSITIVE_CLASS];
#endif
    return probability >= MODEL_THRESHOLD ? MODEL_POSITIVE_CLASS : 1 - MODEL_POSITIVE_CLASS;
}
#else
static const float thresholds[] = MODEL_THRESHOLDS;

#if DECIDES_LABELS
bool model_has_label(const float *output, size_t label) {
    return label < COUNT(thresholds) && output[label] >= thresholds[label];
}
#else
size_t model_select_class(const float *output) {
    size_t best = 0;
    for (size_t i = 1; i < COUNT(thresholds); i++)
        if (output[i] / thresholds[i] > output[best] / thresholds[best]) best = i;
    return best;
}
#endif
#endif
#endif
