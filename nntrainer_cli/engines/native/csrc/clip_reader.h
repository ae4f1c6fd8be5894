/* How an exported library gives a clip to `framed_log_mel`, in place of its samples. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* `read` gives `count` values of the clip from value `first` on, or returns false. The other fields are its own. */
typedef struct ClipReader {
    bool (*read)(const struct ClipReader *reader, size_t first, size_t count, float *values);
    const void *source, *input_buffer;
    size_t sample;
} ClipReader;

enum { CLIP_READER_BYTES = 32 }; /* of each reader in their tensor, as in ops/framed_audio.py */
_Static_assert(sizeof(ClipReader) <= CLIP_READER_BYTES, "the plan has room for it");
