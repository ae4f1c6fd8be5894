/* Trains and predicts on files of raw float32 samples. It is also the example of the library's use. */
#define _DEFAULT_SOURCE
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "files.h"

static const char USAGE[] =
    "usage:\n"
#if TRAINS
    "  model train DATA.dat -o TRAINED [--epochs N] [--weights FILE]\n"
    "  model convert FILE -o TRAINED\n"
#endif
#if PREDICTS
    "  model infer INPUTS.dat -o OUTPUTS.dat [--weights FILE]\n"
#endif
#if TRAINS
    "  model test\n"
    "A sample of DATA.dat is its input and then its label. TRAINED and FILE end in .safetensors, for nntrainer,\n"
    "or in .state, for the library's state block.";
#else
    "  model test";
#endif

typedef struct { const char *command, *data, *output, *weights, *epochs; } Request;

static model_arena *new_arena(void) {
    void *memory = mmap(NULL, sizeof(model_arena), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) fail(RUN_FAILED, "the system refuses %zu bytes for the arena", sizeof(model_arena));
#ifdef MADV_HUGEPAGE
    madvise(memory, sizeof(model_arena), MADV_HUGEPAGE);
#endif
    return memory;
}

#if WEIGHT_FILE
static char weight_path[4096 + sizeof "@weight_file@"];

static bool read_weights(void *file, void *to, size_t bytes) {
    return to ? fread(to, 1, bytes, file) == bytes : fseeko(file, 0, SEEK_SET) == 0;
}

/* The exported weights lie beside the program. */
static model_status start(model_arena *arena, bool tests, const char *program) {
    if (readlink("/proc/self/exe", weight_path, 4095) < 0) snprintf(weight_path, 4096, "%s", program);
    char *slash = strrchr(weight_path, '/');
    strcpy(slash ? slash + 1 : weight_path, "@weight_file@");
    uint64_t bytes;
    FILE *file = open_input(weight_path, &bytes);
    const model_status status = (tests ? model_self_test : model_init)(arena, read_weights, file);
    if (status == MODEL_DAMAGED || status == MODEL_READ_FAILED)
        fail(BAD_INPUT, "%s: is corrupt, or of another export", weight_path);
    fclose(file);
    return status;
}
#else
static model_status start(model_arena *arena, bool tests, const char *program) {
    (void)program;
    return tests ? model_self_test(arena) : model_init(arena);
}
#endif

typedef struct {
    FILE *file;
    const char *path;
    uint64_t count, size;    /* the samples, and the floats in each */
    uint64_t start, at, last; /* the first sample of the batch, the file's position in floats, the sample last read */
} Samples;

static Samples open_samples(const char *path, size_t input_size, size_t label_size) {
    static char buffer[1 << 16];
    uint64_t bytes;
    Samples samples = {.file = open_input(path, &bytes), .path = path, .size = input_size + label_size};
    setvbuf(samples.file, buffer, _IOFBF, sizeof buffer);
    const uint64_t sample_bytes = samples.size * sizeof(float);
    samples.count = bytes / sample_bytes;
    if (!samples.count || bytes % sample_bytes)
        fail(BAD_INPUT,
             "%s: its %" PRIu64 " bytes are %" PRIu64 " samples of %" PRIu64 " bytes and %" PRIu64 " left over "
             "(float32 values in a sample: %zu of input, %zu of label)",
             path, bytes, samples.count, sample_bytes, bytes % sample_bytes, input_size, label_size);
    return samples;
}

static bool read_sample(void *context, size_t sample, size_t first, size_t count, float *values) {
    Samples *samples = context;
    samples->last = samples->start + sample;
    const uint64_t at = samples->last * samples->size + first;
    if (at != samples->at && fseeko(samples->file, at * sizeof(float), SEEK_SET)) return false;
    samples->at = at + count;
    return fread(values, sizeof(float), count, samples->file) == count;
}

static void check_sample(const Samples *samples, model_status status) {
    if (status)
        fail(status == MODEL_BAD_SAMPLE ? BAD_INPUT : RUN_FAILED, "%s: at sample %" PRIu64 " (counting from 0): %s",
             samples->path, samples->last, model_explain(status));
}

#if TRAINS
static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void train(model_arena *arena, const char *path, uint64_t epochs) {
    Samples samples = open_samples(path, MODEL_INPUT_SIZE, MODEL_LABEL_SIZE);
#if DROPS_LAST
    samples.count -= samples.count % MODEL_BATCH_SIZE;
    if (!samples.count) fail(BAD_INPUT, "%s: has less than one batch, and the model has drop_last", path);
#endif
    for (uint64_t epoch = 1; epoch <= epochs; epoch++) {
        const double began = seconds();
        double total = 0;
        for (samples.start = 0; samples.start < samples.count; samples.start += MODEL_BATCH_SIZE) {
            const uint64_t left = samples.count - samples.start;
            const size_t count = left < MODEL_BATCH_SIZE ? left : MODEL_BATCH_SIZE;
            float loss;
            check_sample(&samples, model_train_from(arena, read_sample, &samples, count, &loss));
            total += (double)loss * count;
        }
        printf("epoch %" PRIu64 ": loss %.6g in %.4f s\n", epoch, total / samples.count, seconds() - began);
        fflush(stdout);
    }
    fclose(samples.file);
}

static uint64_t parse_epochs(const char *text) {
    if (!text) return @epochs@;
    const size_t digits = strspn(text, "0123456789");
    if (text[digits] || digits > 9 || atol(text) < 1) fail(BAD_INPUT, "--epochs %s: expected a whole number from 1 on", text);
    return atol(text);
}

#endif
#if PREDICTS
static void infer(model_arena *arena, const char *path, FILE *results) {
    static float input[MODEL_INPUT_SIZE], output[MODEL_OUTPUT_SIZE];
    Samples samples = open_samples(path, MODEL_INPUT_SIZE, 0);
    for (; samples.start < samples.count; samples.start++) {
        const bool is_read = read_sample(&samples, 0, 0, MODEL_INPUT_SIZE, input);
        check_sample(&samples, is_read ? model_predict(arena, input, output) : MODEL_READ_FAILED);
        fwrite(output, sizeof output, 1, results);
    }
    fclose(samples.file);
}

#endif
static Request parse(int count, char **words) {
    Request request = {.command = count > 1 ? words[1] : ""};
    for (int i = 1; i < count; i++)
        if (!strcmp(words[i], "--help") || !strcmp(words[i], "-h")) exit(puts(USAGE) < 0);
    for (int i = 2; i < count; i++) {
        const char *word = words[i];
        const char **place = !strcmp(word, "-o") || !strcmp(word, "--output") ? &request.output
                             : !strcmp(word, "--weights")                     ? &request.weights
                             : !strcmp(word, "--epochs")                      ? &request.epochs
                             : word[0] != '-'                                 ? &request.data
                                                                              : NULL;
        if (!place || *place) fail(BAD_INPUT, "%s was not expected\n%s", word, USAGE);
        if (place != &request.data && ++i == count) fail(BAD_INPUT, "%s needs a value", word);
        *place = words[i];
    }
    return request;
}

static void protect(const char *input, const char *output) {
    struct stat a, b;
    if (input && !stat(input, &a) && !stat(output, &b) && a.st_dev == b.st_dev && a.st_ino == b.st_ino)
        fail(BAD_INPUT, "%s is an input of this command; choose another name", output);
}

int main(int count, char **words) {
    const Request request = parse(count, words);
    model_arena *arena = new_arena();
    const bool tests = !strcmp(request.command, "test") && count == 2, has_files = request.data && request.output;
    bool trains = false, converts = false, infers = false;
#if TRAINS
    trains = has_files && !strcmp(request.command, "train");
    converts = has_files && !strcmp(request.command, "convert") && !request.weights && !request.epochs;
    const uint64_t epochs = trains ? parse_epochs(request.epochs) : 0;
#endif
#if PREDICTS
    infers = has_files && !strcmp(request.command, "infer") && !request.epochs;
#endif
    if (!(tests || trains || converts || infers)) fail(BAD_INPUT, "%s", USAGE);
    if ((trains || converts) && !ends_with(request.output, ".safetensors") && !ends_with(request.output, ".state"))
        fail(BAD_INPUT, "%s: expected a name that ends in .safetensors or .state", request.output);

    const model_status status = start(arena, tests, words[0]);
    if (status) fail(RUN_FAILED, "%s", model_explain(status));
    if (tests) return puts("the self-test passed") < 0;
    protect(request.data, request.output);
#if WEIGHT_FILE
    protect(weight_path, request.output);
#endif
    if (infers) protect(request.weights, request.output);
    if (request.weights || converts) load_weights(arena, converts ? request.data : request.weights);

    FILE *output = begin_output(request.output);
#if TRAINS
    if (trains) train(arena, request.data, epochs);
    if (trains || converts) save_weights(arena, output, request.output, epochs);
#endif
#if PREDICTS
    if (infers) infer(arena, request.data, output);
#endif
    finish_output(output, request.output);
    return 0;
}
