/* A model that `nntrainer export` wrote, for the target @target@.
 *
 * All of its memory is one arena, which the caller owns. Calls on one arena must not overlap.
#if PORTABLE
 * Nor may calls on different arenas of this model.
#endif
 * A function that fails leaves the weights as they were.
 */
#ifndef MODEL_H_INCLUDED
#define MODEL_H_INCLUDED

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MODEL_ARENA_BYTES @arena_bytes@
#define MODEL_STACK_BYTES @stack_bytes@ /* the most that any function here takes, when built with optimisation */

#if TOKENS
/* A sample's input is token numbers, as floats, filled up with -1. Its label has, for each of them, the token that
 * should follow, or -1 where nothing is to be learned. */
#define MODEL_VOCABULARY @vocabulary@
#else
/* Sizes count the floats of one sample. Several inputs, labels or outputs follow each other, in the order of their
 * shapes: {channels, height, width}. Values are in their own units: the library scales them as training did. */
#endif
#define MODEL_INPUT_SIZE @input_size@
#if PREDICTS
#define MODEL_INPUT_SHAPES @input_shapes@
#define MODEL_OUTPUT_SIZE @output_size@
#define MODEL_OUTPUT_SHAPES @output_shapes@
#endif
#if TRAINS
#if ANOMALIES
#define MODEL_LABEL_SIZE 0 /* it learns to give back its input, so `labels` may be NULL */
#else
#if TOKENS
#define MODEL_LABEL_SIZE @label_size@
#else
#if DETECTS
/* Rows of a class index, left, top, right, bottom and a flag: 0 for padding, 1 for an object, 2 for a region to ignore. */
#define MODEL_LABEL_SIZE @label_size@
#else
#define MODEL_LABEL_SIZE @label_size@ /* a class is a 1 among zeros */
#endif
#endif
#endif
#define MODEL_BATCH_SIZE @batch_size@
#define MODEL_STATE_BYTES @state_bytes@
#endif
#if ALARMS
#define MODEL_THRESHOLD @threshold@ /* the output is a score, and one above this is an anomaly */
#endif
#if CLASSES

/* In UTF-8, in the order of the outputs. A single output is the chance of the second of two classes. */
#define MODEL_CLASSES @class_count@
extern const char *const model_classes[MODEL_CLASSES];
#endif

typedef struct {
    unsigned char bytes[MODEL_ARENA_BYTES] __attribute__((aligned(@alignment@)));
} model_arena;

typedef enum {
    MODEL_OK,
    MODEL_BAD_ARGUMENT, /* such as a count out of range, or an arena that is misaligned or not initialised */
    MODEL_BAD_SAMPLE,   /* a value is not finite, or should be an index and is none */
    MODEL_NOT_FINITE,   /* the loss or a weight is a NaN or an infinity, or an output is a NaN */
    MODEL_DAMAGED,      /* the bytes do not match their checksum */
    MODEL_FOREIGN,      /* the state block is of another model, or of a later format */
    MODEL_READ_FAILED,  /* the caller's function returned false */
    MODEL_WRONG_BUILD   /* the kernels do not compute what they did on the exporting machine */
} model_status;

const char *model_explain(model_status status);

/* Gives `count` values of one sample, from value `first` on, where the label follows the input. */
typedef bool model_reader(void *context, size_t sample, size_t first, size_t count, float *values);

#if WEIGHT_FILE
/* Gives the next bytes of the file @weight_file@. */
typedef bool model_weight_reader(void *context, void *to, size_t bytes);

/* Starts from the exported weights. Call it first. */
model_status model_init(model_arena *arena, model_weight_reader *read, void *context);

/* Holds the build against numbers from the exporting machine, and then initialises the arena afresh.
 * It reads the file twice: `read` is called with `to` NULL to go back to the start. */
model_status model_self_test(model_arena *arena, model_weight_reader *read, void *context);
#else
/* Starts from the exported weights. Call it first. */
model_status model_init(model_arena *arena);

/* Holds the build against numbers from the exporting machine, and then initialises the arena afresh. */
model_status model_self_test(model_arena *arena);
#endif
#if TABLE

/* Makes an input of MODEL_WINDOW rows of readings, the oldest first, each with a value for each of the features.
 * A gap is a NaN, a date is in days since 1970, and a category is its place in model_categories, or -1. */
#define MODEL_WINDOW @window@
#define MODEL_FEATURES @feature_count@
extern const char *const model_features[MODEL_FEATURES];
extern const char *const *const model_categories[MODEL_FEATURES]; /* each NULL, or a list that ends with NULL */
void model_encode(const @reading@ *rows, float *input);
#endif
#if PREDICTS

model_status model_predict(model_arena *arena, const float *input, float *output);

/* The same without a copy of the input: `read` is called with `sample` 0. */
#if !ANOMALIES
/* It is asked for each value once, and for those of an input in order, so it may wait for a sensor or a microphone. */
#endif
model_status model_predict_from(model_arena *arena, model_reader *read, void *context, float *output);
#endif
#if AUDIO

/* The same for 16-bit samples at this rate, in hertz, where 32768 stands for 1. */
#define MODEL_SAMPLE_RATE @sample_rate@
model_status model_predict_pcm16(model_arena *arena, const int16_t *samples, float *output);
#endif
#if ONLY_CODES

/* The same in int8 codes, each of which stands for scale * (code - zero point). They are the network's own input and
 * output, so no scale, mean or std of the data is applied. An image is in TFLite's order: height, width, channel.
 * The constants are those of the first input and output, and the lists have those of all. */
#if ANOMALIES
/* The output is the reconstruction, of MODEL_INPUT_SIZE codes, and not the score. */
#endif
#define MODEL_INPUT_SCALE @input_scale@
#define MODEL_INPUT_ZERO_POINT (@input_zero_point@)
#define MODEL_OUTPUT_SCALE @output_scale@
#define MODEL_OUTPUT_ZERO_POINT (@output_zero_point@)
#define MODEL_INPUT_SCALES @input_scales@
#define MODEL_INPUT_ZERO_POINTS @input_zero_points@
#define MODEL_OUTPUT_SCALES @output_scales@
#define MODEL_OUTPUT_ZERO_POINTS @output_zero_points@
model_status model_predict_int8(model_arena *arena, const int8_t *input, int8_t *output);
#if CODES_IN_ARENA

/* The arena's own buffer for the input's codes. Fill it and pass it as `input`, and you need no buffer of your own.
 * Every other function overwrites it. */
int8_t *model_get_int8_input(model_arena *arena);
#endif
#endif
#if CALIBRATED

/* model_predict gives calibrated probabilities. This does the same, in place, to those of the network itself. */
#if ONLY_CODES
/* Call it on the values that the output codes of model_predict_int8 stand for. */
#endif
void model_calibrate(float *output);
#endif
#if THRESHOLDS

/* A label, or the positive of two classes, is predicted if its output reaches its threshold. Among more classes, the
 * highest ratio of output to threshold is. A suffix _AT_N marks a later head, whose outputs start at index N. */
@threshold_macros@
#endif
#if DECIDES
#if DECIDES_LABELS
bool model_has_label(const float *output, size_t label); /* of the first head, as `nntrainer infer` decides */
#else
size_t model_select_class(const float *output); /* of the first head, as `nntrainer infer` decides */
#endif
#endif
#if DETECTS

/* The corners are fractions of the input's width and height. */
#if !DETECTS_BOXES
/* This model finds only centres, so every box has the size of a grid cell. */
#endif
typedef struct {
    int32_t class_index;
    float left, top, right, bottom, score;
} model_detection;

/* Finds the objects in an `output` of model_predict that have a score of at least `threshold`. The `capacity` best go
 * through non-maximum suppression. Writes those that are left, by falling score, and returns their number.
 * With MODEL_THRESHOLD and a capacity of @max_detections@, they are those of `nntrainer infer`. */
#define MODEL_THRESHOLD @threshold@
size_t model_decode_detections(const float *output, float threshold, model_detection *detections, size_t capacity);
#if ONLY_CODES
size_t model_decode_detections_int8(const int8_t *output, float threshold, model_detection *detections, size_t capacity);
#endif
#endif
#if TRAINS

/* One update on 1 to MODEL_BATCH_SIZE samples. `loss`, unless NULL, gets their mean loss before it. */
#if GUARDED
/* Updates are guarded against forgetting: the rate follows the recent error, running statistics stay as they are, and
 * a batch is skipped if its labels only repeat the recent ones. For plain updates, export with
 * --set model.online_updates=plain. */
#endif
model_status model_train(model_arena *arena, const float *inputs, const float *labels, size_t count, float *loss);

/* The same without a copy of the batch. `read` may be asked for a value more than once. */
model_status model_train_from(model_arena *arena, model_reader *read, void *context, size_t count, float *loss);

#if EMBEDS
/* What the frozen int8 layers make of one input, and all that the layers which train need of it. It stays valid while
 * they learn, but only for this export. */
typedef struct {
    unsigned char bytes[@embedding_bytes@];
} model_embedding;

#if !ANOMALIES
/* To learn from a few samples in many epochs, embed each once. The update is that of model_train, without the cost of
 * the frozen layers. The inputs are as for model_predict and its variants. */
model_status model_embed(model_arena *arena, const float *input, model_embedding *embedding);
model_status model_embed_from(model_arena *arena, model_reader *read, void *context, model_embedding *embedding);
#if AUDIO
model_status model_embed_pcm16(model_arena *arena, const int16_t *samples, model_embedding *embedding);
#endif
model_status model_train_embeddings(model_arena *arena, const model_embedding *embeddings, const float *labels, size_t count,
                                    float *loss);

#endif
#endif
#if GUARDED
/* In place of the rate that the guard chooses. A negative rate goes back to that. */
#else
/* In place of the model file's rate and its schedule. A negative rate goes back to those. */
#endif
model_status model_set_learning_rate(model_arena *arena, double rate);

/* All that training changes is one block of MODEL_STATE_BYTES, with a version and a checksum. `save` points to it
 * inside the arena, where it is valid until the next call that changes it. */
model_status model_save(model_arena *arena, const void **block);
model_status model_load(model_arena *arena, const void *block, size_t bytes);
#endif

#ifdef __cplusplus
}
#endif
#endif
