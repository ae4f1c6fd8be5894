/* The part of binding that an exported project shares with the engine, so that both place scratch alike. */
#include "binder.h"

enum { ALIGNMENT = IF_PORTABLE(16, 64) };

THREAD_LOCAL bool step_stopped;

_Alignas(ALIGNMENT) char placeholder[ALIGNMENT];

void *bind_scratch(Binder *binder, long count, size_t element_bytes) {
    if (count < 0) bind_fail(binder, "scratch", "has a negative size");
    if (count <= 0) return placeholder;
    /* The first piece brings the slack with which any address can be aligned. */
    size_t offset = binder->scratch_bytes ? binder->scratch_bytes : ALIGNMENT;
    binder->scratch_bytes = offset + (count * element_bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    if (!binder->scratch) return placeholder;
    if (binder->scratch_bytes > binder->scratch_capacity) {
        bind_fail(binder, "scratch", "is too small");
        return placeholder;
    }
    return binder->scratch + offset - (uintptr_t)binder->scratch % ALIGNMENT;
}
