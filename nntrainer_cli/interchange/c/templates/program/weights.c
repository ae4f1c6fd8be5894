/* Weight files, which nntrainer reads and writes too, and state blocks. */
#define _DEFAULT_SOURCE
#define _FILE_OFFSET_BITS 64
#include <inttypes.h>
#include <stdlib.h>

#include "files.h"
#include "tensors.h"

enum { CHUNK = 4096, MAX_HEADER_BYTES = 100000000 };

static const char AGAIN[] = "export again with --weights";

static float cast_from_half(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? INFINITY : exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    return bits >> 15 ? -size : size;
}

/* Walks the floats of a tensor in the file's order. */
typedef struct { size_t counters[4], position; } Walk;

static size_t advance(Walk *walk, const StoredTensor *tensor) {
    const size_t position = walk->position;
    for (int axis = 3; axis >= 0; axis--) {
        walk->position += tensor->strides[axis];
        if (++walk->counters[axis] < tensor->sizes[axis]) break;
        walk->position -= tensor->sizes[axis] * tensor->strides[axis];
        walk->counters[axis] = 0;
    }
    return position;
}

typedef struct { char *begin, *end; } Text;

static char *after_spaces(char *at) { return at + strspn(at, " \t\r\n"); }

/* Of a JSON value. It stops at the end of the header. */
static char *end_of(char *at) {
    for (int depth = 0; *at; at++) {
        if (*at == '"') {
            for (at++; *at && *at != '"'; at++) at += *at == '\\' && at[1];
            if (!*at || !depth) return at + !!*at;
        } else if (strchr("[{", *at)) {
            depth++;
        } else if (strchr("]},", *at) && (!depth || (*at != ',' && !--depth))) {
            return at + (depth == 0 && *at != ',');
        }
    }
    return at;
}

/* The next member of an object. `at` starts on its brace. */
static bool next_member(char **at, Text *key, Text *value) {
    *at = after_spaces(*at);
    if (**at != '{' && **at != ',') return false;
    key->begin = after_spaces(*at + 1);
    if (*key->begin != '"') return false;
    key->end = end_of(key->begin);
    char *colon = after_spaces(key->end);
    if (*colon != ':') return false;
    value->begin = after_spaces(colon + 1);
    *at = value->end = end_of(value->begin);
    return true;
}

static bool is(Text text, const char *expected) {
    return (size_t)(text.end - text.begin) == strlen(expected) && memcmp(text.begin, expected, strlen(expected)) == 0;
}

static bool is_without_spaces(Text text, const char *expected) {
    for (char *at = after_spaces(text.begin); at < text.end; at = after_spaces(at + 1))
        if (*at != *expected++) return false;
    return !*expected;
}

/* Whether the key is that of the optimizer's state for this tensor, such as "fc:weight:m". */
static bool extends(Text key, const char *name) {
    const size_t length = strlen(name) - 1;
    return (size_t)(key.end - key.begin) > length && memcmp(key.begin, name, length) == 0 && key.begin[length] == ':';
}

static void load_tensor(model_arena *arena, const StoredTensor *tensor, Text entry, FILE *file, uint64_t start,
                        const char *path) {
    Text key, value, none = {entry.end, entry.end}, dtype = none, shape = none;
    uint64_t first = 0, end = 0;
    for (char *at = entry.begin; next_member(&at, &key, &value);) {
        if (is(key, "\"dtype\"")) dtype = value;
        if (is(key, "\"shape\"")) shape = value;
        if (is(key, "\"data_offsets\"") && sscanf(value.begin, "[ %" SCNu64 " , %" SCNu64, &first, &end) != 2) end = first;
    }
    const bool floats = tensor->kind != FIXED_BYTES, halves = floats && is(dtype, "\"F16\"");
    const size_t bytes = tensor->place.bytes / (halves ? 2 : 1);
    if (!is_without_spaces(shape, tensor->shape) || end - first != bytes || first > end || first >> 62 ||
        !(halves || is(dtype, floats ? "\"F32\"" : tensor->dtype)))
        fail(BAD_INPUT, "%s: expected %s to be %s of shape %s; %s", path, tensor->key, tensor->dtype, tensor->shape, AGAIN);
    const unsigned char *held = model_address(arena, tensor->place);
    static union { unsigned char bytes[CHUNK]; uint16_t halves[CHUNK / 2]; float floats[CHUNK / 4]; } chunk;
    Walk walk = {{0}, 0};
    bool same = true;
    if (fseeko(file, start + first, SEEK_SET)) fail(BAD_INPUT, "%s: ends before %s", path, tensor->key);
    for (size_t done = 0, count; done < bytes; done += count) {
        count = bytes - done < CHUNK ? bytes - done : CHUNK;
        if (fread(&chunk, 1, count, file) != count) fail(BAD_INPUT, "%s: ends inside %s", path, tensor->key);
        if (!floats) same &= memcmp(&chunk, held + done, count) == 0;
        for (size_t i = 0; floats && i < count / (halves ? 2 : 4); i++) {
            const float number = halves ? cast_from_half(chunk.halves[i]) : chunk.floats[i];
            const size_t position = advance(&walk, tensor);
            if (!isfinite(number)) fail(BAD_INPUT, "%s: %s holds a NaN or an infinity", path, tensor->key);
            if (tensor->kind == FIXED_FLOATS) same &= number == ((const float *)(const void *)held)[position];
            else ((float *)model_at(arena, tensor->place.offset))[position] = number;
        }
    }
    if (!same) fail(BAD_INPUT, "%s: %s is fixed in this export, and the file has other values; %s", path, tensor->key, AGAIN);
}

/* Weights that were trained with other scaling or other classes would give wrong answers without a sign of it. */
static void read_record(model_arena *arena, Text metadata, const char *path) {
    const char after = *metadata.end, *counter = "\\\"iteration\\\": ";
    *metadata.end = 0;
    const bool has_preprocessing = strstr(metadata.begin, "\\\"preprocessing\\\": {\\\"");
    for (size_t i = 0; has_preprocessing && i < contents.preprocessing_count; i++) {
        const Recorded *own = &contents.preprocessing[i];
        const char *found = strstr(metadata.begin, own->key);
        if (strncmp(found ? found + strlen(own->key) : "[]", own->value, strlen(own->value)))
            fail(BAD_INPUT, "%s: was trained with another '%s' than this export has; %s", path, own->name, AGAIN);
    }
    const char *iteration = strstr(metadata.begin, counter);
    if (contents.continues) model_header(arena)->iteration = iteration ? strtoull(iteration + strlen(counter), NULL, 10) : 0;
    *metadata.end = after;
}

static void load_safetensors(model_arena *arena, FILE *file, uint64_t size, const char *path) {
    static char *header, *loaded;
    uint64_t length;
    if (fread(&length, sizeof length, 1, file) != 1 || length > size - sizeof length || length > MAX_HEADER_BYTES)
        fail(BAD_INPUT, "%s: is not a safetensors file", path);
    header = allocate(length + 1), loaded = memset(allocate(contents.tensor_count), 0, contents.tensor_count);
    header[fread(header, 1, length, file)] = 0;
    Text key, value;
    char *at = header;
    while (next_member(&at, &key, &value)) {
        bool known = is(key, "\"__metadata__\"");
        if (known) read_record(arena, value, path);
        for (size_t i = 0; i < contents.tensor_count; i++) {
            const StoredTensor *tensor = &contents.tensors[i];
            const bool matches = is(key, tensor->key) || is(key, tensor->plain_key);
            if (matches) load_tensor(arena, tensor, value, file, sizeof length + length, path), loaded[i] = true;
            known |= matches || extends(key, tensor->key) || extends(key, tensor->plain_key);
        }
        if (!known) fail(BAD_INPUT, "%s: this export has no place for %.*s; %s", path, (int)model_min(key.end - key.begin, 200), key.begin, AGAIN);
    }
    if (*at != '}' && *at != '{') fail(BAD_INPUT, "%s: is not a safetensors file", path);
    for (size_t i = 0; i < contents.tensor_count; i++) {
        const StoredTensor *tensor = &contents.tensors[i];
        if (loaded[i]) continue;
        if (tensor->kind != OPTIMIZER_STATE) fail(BAD_INPUT, "%s: has no tensor %s", path, tensor->key);
        memset(model_at(arena, tensor->place.offset), 0, tensor->place.bytes);
    }
    free(header), free(loaded);
}

void load_weights(model_arena *arena, const char *path) {
    uint64_t size;
    FILE *file = open_input(path, &size);
    if (ends_with(path, ".safetensors")) {
        load_safetensors(arena, file, size, path);
    } else {
#if TRAINS
        /* Straight into its place, which spares a copy: if it is rejected, the program ends. */
        const size_t count = fread(arena, 1, MODEL_STATE_BYTES, file);
        const bool is_longer = count == MODEL_STATE_BYTES && model_header(arena)->bytes > count && model_header(arena)->bytes <= size;
        const model_status status = is_longer ? MODEL_FOREIGN : model_load(arena, arena, count);
        if (status) fail(BAD_INPUT, "%s: is no .safetensors file, and as a state block: %s", path, model_explain(status));
#else
        fail(BAD_INPUT, "%s: expected a .safetensors file; an export for inference alone has no state", path);
#endif
    }
    fclose(file);
}
#if TRAINS

/* To the nearest, ties to even. A carry out of the fraction raises the exponent, as it should. */
static uint16_t cast_to_half(float number) {
    const int exponent = fabsf(number) < 0x1p-14f ? -14 : ilogbf(number);
    return (signbit(number) ? 0x8000 : 0) + ((exponent + 14) << 10) + lrintf(ldexpf(fabsf(number), 10 - exponent));
}

static void save_tensor(model_arena *arena, const StoredTensor *tensor, FILE *file, const char *path) {
    const float *held = model_address(arena, tensor->place);
    if (tensor->kind == FIXED_BYTES) return (void)fwrite(held, 1, tensor->place.bytes, file);
    const bool halves = strcmp(tensor->dtype, "\"F16\"") == 0;
    static union { uint16_t halves[CHUNK]; float floats[CHUNK]; } chunk;
    Walk walk = {{0}, 0};
    for (size_t left = tensor->place.bytes / sizeof(float), count; left; left -= count) {
        count = left < CHUNK ? left : CHUNK;
        for (size_t i = 0; i < count; i++) {
            const float number = held[advance(&walk, tensor)];
            if (halves && fabsf(number) > 65504) fail(RUN_FAILED, "%s is past the range of FP16, so %s is left as it was", tensor->key, path);
            if (halves) chunk.halves[i] = cast_to_half(number);
            else chunk.floats[i] = number;
        }
        fwrite(&chunk, halves ? 2 : 4, count, file);
    }
}

void save_weights(model_arena *arena, FILE *file, const char *path, uint64_t epochs) {
    const void *block;
    const model_status status = model_save(arena, &block);
    if (status) fail(RUN_FAILED, "%s, so %s is left as it was", model_explain(status), path);
    if (!ends_with(path, ".safetensors")) return (void)fwrite(block, 1, MODEL_STATE_BYTES, file);
    const char *const *pieces = contents.header;
    const uint64_t epoch = contents.epoch + epochs, iteration = model_header(arena)->iteration;
    const uint64_t length = strlen(pieces[0]) + strlen(pieces[1]) + strlen(pieces[2]) +
                            snprintf(NULL, 0, "%" PRIu64 "%" PRIu64, epoch, iteration);
    const uint64_t padded = (length + 7) / 8 * 8;
    fwrite(&padded, sizeof padded, 1, file);
    fprintf(file, "%s%" PRIu64 "%s%" PRIu64 "%s%*s", pieces[0], epoch, pieces[1], iteration, pieces[2], (int)(padded - length), "");
    for (size_t i = 0; i < contents.tensor_count; i++) save_tensor(arena, &contents.tensors[i], file, path);
}
#endif
