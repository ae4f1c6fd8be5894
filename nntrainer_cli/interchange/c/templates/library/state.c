/* Setting up an arena, and the state block at its front. */
#include <float.h>

#include "plan.h"

enum { READY = 0x6e6e7421, STATE_VERSION = 2 }; /* version 1 ends before the guard's state */

_Static_assert(sizeof(StateHeader) <= @header_bytes@ && sizeof(Control) <= @control_bytes@, "the plan has room for them");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "weights and state blocks are little-endian");

#if CHECKSUMS
/* CRC-32, as zlib has it. The entry of a byte is the exclusive or of those of its bits. */
#define CRC_1(b) (((b) & 1 ? 0x77073096u : 0) ^ ((b) & 2 ? 0xee0e612cu : 0) ^ ((b) & 4 ? 0x076dc419u : 0) ^   \
                  ((b) & 8 ? 0x0edb8832u : 0) ^ ((b) & 16 ? 0x1db71064u : 0) ^ ((b) & 32 ? 0x3b6e20c8u : 0) ^ \
                  ((b) & 64 ? 0x76dc4190u : 0) ^ ((b) & 128 ? 0xedb88320u : 0))
#define CRC_4(b) CRC_1(b), CRC_1(b + 1), CRC_1(b + 2), CRC_1(b + 3)
#define CRC_16(b) CRC_4(b), CRC_4(b + 4), CRC_4(b + 8), CRC_4(b + 12)
#define CRC_HIGH_4(b) CRC_1(b), CRC_1(b + 16), CRC_1(b + 32), CRC_1(b + 48)
#define CRC_64(b) CRC_16(b), CRC_16(b + 16), CRC_16(b + 32), CRC_16(b + 48)

static uint32_t checksum(uint32_t so_far, const void *data, size_t bytes) {
    const unsigned char *next = data;
#if PORTABLE
    /* The entries of the low and of the high four bits, in an eighth of the flash. */
    static const uint32_t low[16] = {CRC_16(0)}, high[16] = {CRC_HIGH_4(0), CRC_HIGH_4(64), CRC_HIGH_4(128), CRC_HIGH_4(192)};
    for (so_far = ~so_far; bytes; bytes--) {
        so_far ^= *next++;
        so_far = low[so_far & 15] ^ high[so_far >> 4 & 15] ^ so_far >> 8;
    }
#else
    static const uint32_t table[256] = {CRC_64(0), CRC_64(64), CRC_64(128), CRC_64(192)};
    for (so_far = ~so_far; bytes; bytes--) so_far = table[(so_far ^ *next++) & 255] ^ so_far >> 8;
#endif
    return ~so_far;
}

#endif
#if TRAINS
static const StateHeader BLANK = {{'N', 'N', 'T', 'S', 'T', 'A', 'T', 'E'}, 0, STATE_VERSION, MODEL_STATE_BYTES, .rate = -1};

#endif
static bool is_aligned(const model_arena *arena) {
    const volatile uintptr_t address = (uintptr_t)arena; /* or the compiler would take the type's word for it */
    return address && address % _Alignof(model_arena) == 0;
}

bool model_is_ready(model_arena *arena) { return is_aligned(arena) && model_control(arena)->ready == READY; }

#if WEIGHT_FILE
model_status model_init(model_arena *arena, model_weight_reader *read, void *context) {
    if (!is_aligned(arena) || !read) return MODEL_BAD_ARGUMENT;
    uint32_t sum = 0;
#else
model_status model_init(model_arena *arena) {
    if (!is_aligned(arena)) return MODEL_BAD_ARGUMENT;
#endif
    const Plan *plan = &model_plan;
    memset(arena, 0, plan->control + sizeof(Control));
    for (size_t i = 0; i < plan->initial_count; i++) {
        const Place *place = &plan->initial[i];
#if WEIGHT_FILE
        if (!read(context, model_at(arena, place->offset), place->bytes)) return MODEL_READ_FAILED;
        sum = checksum(sum, model_at(arena, place->offset), place->bytes);
#else
        memcpy(model_at(arena, place->offset), place->constant, place->bytes);
#endif
    }
#if WEIGHT_FILE
    if (sum != plan->file_checksum) return MODEL_DAMAGED;
#endif
#if TRAINS
    StateHeader *state = model_header(arena);
    *state = BLANK;
    state->fingerprint = plan->fingerprint, state->iteration = plan->iteration, state->loss_scale = plan->loss_scale;
#endif
    Control *control = model_control(arena);
    control->step[STEP_SAMPLES] = control->step[STEP_LOSS_SCALE] = control->step[STEP_FIRST_PART] = 1;
    control->step[STEP_SEED] = plan->seed;
    control->ready = READY;
    return MODEL_OK;
}
#if TRAINS

static uint32_t checksum_of(const void *block, size_t bytes) {
    return checksum(0, (const char *)block + offsetof(StateHeader, version), bytes - offsetof(StateHeader, version));
}

model_status model_save(model_arena *arena, const void **block) {
    if (!model_is_ready(arena) || !block) return MODEL_BAD_ARGUMENT;
    const float *values = model_at(arena, 0);
    int finite = 1;
    for (size_t i = @header_bytes@ / sizeof(float); i < MODEL_STATE_BYTES / sizeof(float); i++)
        finite &= fabsf(values[i]) <= FLT_MAX;
    if (!finite) return MODEL_NOT_FINITE;
    model_header(arena)->checksum = checksum_of(arena, MODEL_STATE_BYTES);
    *block = arena;
    return MODEL_OK;
}

/* The block may be misaligned, and may have bytes after it, as in a page of flash. */
model_status model_load(model_arena *arena, const void *block, size_t bytes) {
    if (!model_is_ready(arena) || !block) return MODEL_BAD_ARGUMENT;
    StateHeader header;
    if (bytes < sizeof header) return MODEL_DAMAGED;
    memcpy(&header, block, sizeof header);
    if (memcmp(header.magic, BLANK.magic, sizeof header.magic) || header.bytes < sizeof header || header.bytes > bytes ||
        header.checksum != checksum_of(block, header.bytes))
        return MODEL_DAMAGED;
    const size_t expected_bytes = header.version == 1 ? model_plan.guard_state : MODEL_STATE_BYTES;
    if (header.version < 1 || header.version > STATE_VERSION || header.fingerprint != model_plan.fingerprint ||
        header.bytes != expected_bytes)
        return MODEL_FOREIGN;
    memmove(arena, block, expected_bytes);
    memset(model_at(arena, expected_bytes), 0, MODEL_STATE_BYTES - expected_bytes);
    model_header(arena)->version = STATE_VERSION, model_header(arena)->bytes = MODEL_STATE_BYTES;
    if (!header.loss_scale) model_header(arena)->loss_scale = model_plan.loss_scale;
    return MODEL_OK;
}
#endif

const char *model_explain(model_status status) {
    switch (status) {
    case MODEL_OK: return "no fault";
    case MODEL_BAD_ARGUMENT: return "an argument is out of range, or the arena is not initialised";
    case MODEL_BAD_SAMPLE: return "a value is not finite, or is not the index that it should be";
    case MODEL_NOT_FINITE: return "the loss, an output or a weight is not finite";
    case MODEL_DAMAGED: return "the bytes are incomplete, or do not match their checksum";
    case MODEL_FOREIGN: return "the state is of another model, or of a later format";
    case MODEL_READ_FAILED: return "reading failed";
    default: return "the build does not compute what the exporting machine did";
    }
}
