/* The form of the tables in plan.c, and what the files of the library share. */
#pragma once

#include <math.h>
#include <string.h>

#include "../include/model.h"
#include "../kernels/runtime/binder.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline size_t model_min(size_t a, size_t b) { return a < b ? a : b; }

/* A call's arguments are in the order in which the kernel's BIND takes them. Each has a letter for its kind, and up to
 * two words. The names are only for the reader. */
typedef union { long whole; const void *constant; } Word;

enum {
    IS_ZERO = '0', IS_WHOLE = 'i', IS_WHOLE_BY_ROWS = 'I', IS_WIDE = 'w', IS_NUMBER = 'n',
    IS_ARENA = 'a', IS_ARENA_BY_ROWS = 'A', IS_CONSTANT = 'c'
};

#define ZERO(name) /* also an absent array */
#define WHOLE(name, value) {value},
#define WHOLE_BY_ROWS(name, base, per_row) {base}, {per_row}, /* base + per_row * the number of samples */
#define WIDE(name, value) {.constant = &(const int64_t){value}},
#define NUMBER(name, value) {.constant = &(const double){value}},
#define ARENA(name, offset) {offset},
#define ARENA_BY_ROWS(name, base, per_row) {base}, {per_row},
#define CONSTANT(name, address) {.constant = address},

/* What it means if a kernel stops the step. No weight has changed by then. */
typedef enum { COMPLETE, STOPPED_BY_SAMPLE, STOPPED_BY_LOSS, STOPPED_BY_OVERFLOW, NOT_BOUND } Outcome;

/* A call takes part if the number of samples is from `minimum` to `maximum`. */
typedef struct {
    const Kernel *kernel;
    long minimum, maximum, scratch, scratch_bytes;
    const char *kinds;
    const Word *words;
    unsigned char if_stopped;
} Call;

#define LAYER(name)
#define ROWS(first, last) .minimum = first, .maximum = last
#define SCRATCH_AT(offset, bytes) .scratch = offset, .scratch_bytes = bytes
#define WITH(letters, ...) .kinds = letters, .words = (const Word[]){__VA_ARGS__}

/* The bound arguments of a schedule's calls are kept in the arena, each for one number of samples at a time. */
typedef struct {
    const Call *calls;
    size_t count, number, bound, bound_bytes;
} Schedule;

/* Element i of a sample has values[i / run % count]. */
typedef struct { const float *values; size_t count, run; } Spread;
typedef struct { size_t position; int32_t limit; } IndexAt;

/* How the arena holds an input or an output: as int8 codes, unless `scale` is 0. */
typedef struct {
    float scale;
    int32_t zero_point;
    size_t channel_count;
    bool is_transposed; /* whether the channels are the innermost axis, and not the outermost */
} Codes;

/* An input or a label: values `first` to `first + size` of a sample become (x * scale - mean) / std. */
typedef struct {
    size_t first, size, offset;
    float scale;
    Spread mean, std;
    bool may_mask;       /* whether minus infinity is a value like any other */
    int32_t index_limit; /* if not 0, the arena holds integers below it */
    const IndexAt *indices; /* the floats that must be whole numbers */
    size_t index_count;
    Codes codes;
    bool is_streamed; /* the arena holds no values, only a ClipReader */
    bool is_embedded; /* it is bytes `first` to `first + size` of the sample's embedding */
} InputBuffer;

static inline bool model_is_standardized(const InputBuffer *input_buffer) {
    return input_buffer->scale != 1 || input_buffer->mean.count || input_buffer->std.count;
}

/* In flash if `constant` is set, else in the arena. */
typedef struct { const void *constant; size_t offset, bytes; } Place;

static inline const void *model_address(const model_arena *arena, Place place) {
    return place.constant ? place.constant : arena->bytes + place.offset;
}

typedef struct { Place place; size_t size; Codes codes; } Output;

/* The front of the state block, and so of the arena. The checksum covers all that follows it. */
typedef struct {
    char magic[8];
    uint32_t checksum, version;
    uint64_t bytes;
    uint32_t fingerprint, good_updates;
    uint64_t iteration;
    double rate, loss_scale;
} StateHeader;

/* What the library itself keeps between calls. */
typedef struct {
    double step[STEP_SIZE];
    uint32_t ready;
    uint32_t bound_rows[5];
    uint64_t address; /* of the arena when its calls were bound */
} Control;

typedef struct { size_t output, position; float value; } Expected;

typedef struct {
    size_t control;
    double seed;
    const Place *initial; /* where the weights that are not all zero go, and without a file what they are */
    size_t initial_count;
    uint32_t file_checksum, fingerprint;

    Schedule predict;
    const InputBuffer *inputs;
    const Output *outputs;
    size_t input_count, output_count;
    const double *label_mean, *label_std;
    size_t label_statistics, label_output; /* the length of both, and the index in `outputs` that they apply to */

    Schedule train, apply; /* `apply` has calls if a batch is run in parts */
    const InputBuffer *input_buffers;
    size_t label_index; /* of the first label in `input_buffers` and in `score_feeds` */
    size_t input_buffer_count, micro_batch_size, loss, penalty, positions;
    const Place *early; /* what each part of a batch changes; an update first copies it to `backup` */
    size_t early_count, backup;
    uint64_t iteration;
    double loss_scale; /* 0 if gradients are not scaled */

    Schedule score; /* the loss and the first head's output for one sample, which a guarded update begins with */
    const InputBuffer *score_feeds;
    size_t scored, score_loss, score_penalty;
    size_t guard_state, guard_batch; /* the guard's state ends the state block */

#if EMBEDS
    Schedule body; /* from one sample to its embedding, which `train` and `score` start from */
    const InputBuffer *body_inputs;
    const Place *body_outputs;
    size_t embeddings; /* the offset of those of the current batch */

#endif
    const Expected *expected; /* of the self-test */
    size_t expected_count, test_samples;
    double tolerance, first_loss, second_loss;
} Plan;

extern const Plan model_plan;
double model_scheduled_rate(double iteration);

static inline StateHeader *model_header(model_arena *arena) { return (StateHeader *)(void *)arena; }
static inline void *model_at(model_arena *arena, size_t offset) { return arena->bytes + offset; }
static inline Control *model_control(model_arena *arena) { return model_at(arena, model_plan.control); }
static inline double model_get_result(model_arena *arena, size_t offset) {
    return offset ? *(double *)model_at(arena, offset) : 0;
}
bool model_is_ready(model_arena *arena);

Outcome model_run(model_arena *arena, const Schedule *schedule, long rows);
model_status model_status_of(Outcome outcome);

/* Where samples come from. Those of the self-test are `scaled` already, and bypass the guard. */
typedef struct {
    bool (*read)(void *context, size_t sample, size_t first, size_t count, float *values);
    void *context;
    bool scaled;
#if EMBEDS
    const model_embedding *embeddings; /* of the samples, once the body has run */
#endif
} Source;

/* Samples in the caller's memory, as the context of model_read_arrays. */
typedef struct { const float *inputs, *labels; } Arrays;
bool model_read_arrays(void *arrays, size_t sample, size_t first, size_t count, float *values);

enum { CHUNK_SIZE = 64 }; /* the floats that are converted at once on the stack */

/* Returns `count` standardized values of an input, from value `first` on; or NULL if reading fails. They are in
 * `values` or, if they need no change, in the caller's array. */
const float *model_read_scaled(const InputBuffer *input_buffer, const Source *source, size_t sample, size_t first, size_t count,
                               float *values);
#if INT8
model_status model_quantize_input(const InputBuffer *input_buffer, const Source *source, size_t sample, int8_t *to);
/* Converts `count` of the `size` codes at `from`, from value `first` on in declared order. */
void model_dequantize(const Codes *codes, const int8_t *from, size_t size, size_t first, size_t count, float *values);
#endif
void model_read_output(const model_arena *arena, const Output *output, size_t first, size_t count, float *values);

#if STREAMS_CLIPS
/* Makes `log_mel` read row `row` of a streamed input from `source`, which must outlive the schedule's run. */
void model_attach_clip(model_arena *arena, const InputBuffer *input_buffer, const Source *source, size_t sample, size_t row);
extern model_status model_clip_status; /* what it means if a sample stops that run */
#endif
#if AUDIO
bool model_read_pcm16(void *samples, size_t sample, size_t first, size_t count, float *values);
#endif

/* Puts one sample into row `row` of the input buffers. */
model_status model_fill_input(model_arena *arena, const InputBuffer *input_buffers, size_t count, const Source *source, size_t sample,
                        size_t row);
/* Puts one text into the input buffers of a language model, and counts the rows to run and the tokens to learn. */
model_status model_fill_tokens(model_arena *arena, const Source *source, size_t sample, long *rows, size_t *learned);

model_status model_forward(model_arena *arena, const Source *source);
#if EMBEDS
/* Runs the body on `count` samples, and points `source` to their embeddings. */
model_status model_embed_batch(model_arena *arena, Source *source, size_t count);
#endif
model_status model_train_source(model_arena *arena, Source source, size_t count, float *loss);
model_status model_update(model_arena *arena, const Source *source, size_t count, double rate, double *loss);

#if GUARDED
/* Scores a batch and changes no state. Gives its mean loss, and its learning rate or -1 if it must be skipped. */
model_status model_guard_observe(model_arena *arena, const Source *source, size_t count, double *loss, double *rate);
/* Turns the label of sample `index` of that batch into the one to train on. */
void model_guard_relabel(model_arena *arena, size_t index, float *label);
/* Records that batch in the guard's state. */
void model_guard_commit(model_arena *arena);

#endif
#if TABLE
/* One output of a column transform. */
typedef struct {
    enum { ALWAYS_ZERO, IDENTITY, EQUALS, RAMP, SINE, COSINE, IS_MISSING } kind;
    size_t column;
    double from, length; /* the index to match; the start and the length of a ramp; the period */
} Encoding;

typedef struct {
    const Encoding *encodings;
    size_t count;
    const double *fill; /* for each column, or NULL */
    bool channels_first;
} Table;

extern const Table model_table;
#endif
