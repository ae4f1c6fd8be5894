/* Boxes from a detector's output, as nntrainer's tasks/box_decoding.py finds them. */
#include "plan.h"

enum { CLASS_COUNT = @grid_classes@, HEIGHT = @grid_height@, WIDTH = @grid_width@, CHANNEL_COUNT = @grid_channels@ };
static const float SUPPRESSION_IOU = @suppression_iou@;

typedef float ValueReader(const void *output, int32_t channel, int32_t row, int32_t column);

/* Whether no neighbour has a higher score. Of two equal ones, the first in row-major order is the peak. */
static bool is_peak(ValueReader *read, const void *output, int32_t class_index, int32_t row, int32_t column, float score) {
    for (int32_t y = row ? row - 1 : 0; y <= row + 1 && y < HEIGHT; y++)
        for (int32_t x = column ? column - 1 : 0; x <= column + 1 && x < WIDTH; x++) {
            const float neighbour = read(output, class_index, y, x);
            if (neighbour > score || (neighbour == score && y * WIDTH + x < row * WIDTH + column)) return false;
        }
    return true;
}

static float clip_coordinate(float value) { return value < 0 ? 0 : value > 1 ? 1 : value; }

#if !DETECTS_BOXES
static float compute_centroid_offset(float before, float peak, float after) {
    return peak > 0 ? (after - before) / (before + peak + after) : 0;
}

#endif
/* Sets the corners of `detection`, which has its class and its score, from the cell of its peak. */
static void decode_box(ValueReader *read, const void *output, int32_t row, int32_t column, model_detection *detection) {
    float x = column + 0.5f, y = row + 0.5f;
#if DETECTS_BOXES
    x += @offset_range@ * (read(output, CLASS_COUNT, row, column) - 0.5f);
    y += @offset_range@ * (read(output, CLASS_COUNT + 1, row, column) - 0.5f);
    float width = read(output, CLASS_COUNT + 2, row, column), height = read(output, CLASS_COUNT + 3, row, column);
    width *= width, height *= height;
#else
    const int32_t channel = detection->class_index;
    x += compute_centroid_offset(column ? read(output, channel, row, column - 1) : 0, detection->score,
                                 column + 1 < WIDTH ? read(output, channel, row, column + 1) : 0);
    y += compute_centroid_offset(row ? read(output, channel, row - 1, column) : 0, detection->score,
                                 row + 1 < HEIGHT ? read(output, channel, row + 1, column) : 0);
    const float width = 1.0f / WIDTH, height = 1.0f / HEIGHT;
#endif
    detection->left = clip_coordinate(x / WIDTH - width / 2);
    detection->top = clip_coordinate(y / HEIGHT - height / 2);
    detection->right = clip_coordinate(x / WIDTH + width / 2);
    detection->bottom = clip_coordinate(y / HEIGHT + height / 2);
}

static float measure_overlap(float low, float high, float other_low, float other_high) {
    const float length = (high < other_high ? high : other_high) - (low > other_low ? low : other_low);
    return length > 0 ? length : 0;
}

static float compute_area(const model_detection *box) { return (box->right - box->left) * (box->bottom - box->top); }

static bool is_duplicate(const model_detection *a, const model_detection *b) {
    const float intersection =
        measure_overlap(a->left, a->right, b->left, b->right) * measure_overlap(a->top, a->bottom, b->top, b->bottom);
    return a->class_index == b->class_index && intersection > 0 &&
           intersection / (compute_area(a) + compute_area(b) - intersection) > SUPPRESSION_IOU;
}

/* Greedy non-maximum suppression, in place. Returns the number of detections that are left. */
static size_t suppress_overlaps(model_detection *detections, size_t count) {
    size_t kept_count = 0;
    for (size_t index = 0; index < count; index++) {
        size_t other = 0;
        while (other < kept_count && !is_duplicate(&detections[other], &detections[index])) other++;
        if (other == kept_count) detections[kept_count++] = detections[index];
    }
    return kept_count;
}

/* An insertion sort keeps the `capacity` best peaks, so it needs no memory but `detections`. */
static size_t decode_output(ValueReader *read, const void *output, float threshold, model_detection *detections, size_t capacity) {
    if (!output || !detections || !capacity) return 0;
    size_t count = 0;
    for (int32_t class_index = 0; class_index < CLASS_COUNT; class_index++)
        for (int32_t row = 0; row < HEIGHT; row++)
            for (int32_t column = 0; column < WIDTH; column++) {
                const float score = read(output, class_index, row, column);
                if (!(score >= threshold) || (count == capacity && score <= detections[count - 1].score)) continue;
                if (!is_peak(read, output, class_index, row, column, score)) continue;
                size_t index = count < capacity ? count++ : count - 1;
                for (; index && detections[index - 1].score < score; index--) detections[index] = detections[index - 1];
                detections[index].class_index = class_index;
                detections[index].score = score;
                decode_box(read, output, row, column, &detections[index]);
            }
    return suppress_overlaps(detections, count);
}

static float read_float(const void *output, int32_t channel, int32_t row, int32_t column) {
    return ((const float *)output)[(channel * HEIGHT + row) * WIDTH + column];
}

size_t model_decode_detections(const float *output, float threshold, model_detection *detections, size_t capacity) {
    return decode_output(read_float, output, threshold, detections, capacity);
}
#if ONLY_CODES

static float read_code(const void *output, int32_t channel, int32_t row, int32_t column) {
    const int8_t code = ((const int8_t *)output)[(row * WIDTH + column) * CHANNEL_COUNT + channel];
    return (code - MODEL_OUTPUT_ZERO_POINT) * MODEL_OUTPUT_SCALE;
}

size_t model_decode_detections_int8(const int8_t *output, float threshold, model_detection *detections, size_t capacity) {
    return decode_output(read_code, output, threshold, detections, capacity);
}
#endif
