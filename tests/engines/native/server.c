/* Runs kernels for remote.py, which describes the messages. It needs no Python, so it can be cross-compiled, and
 * each array is a heap block of its exact size, so that the address sanitizer sees any access outside it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"
#include "runtime/binder.h"
#include "runtime/pool.h"

enum { MAX_ARGUMENTS = 64, NAME_BYTES = 64 };

static void expect(bool condition) {
    if (!condition) abort();
}

/* Returns the bytes of the block that the value owns. */
static size_t read_value(Value *value, char *name, const Value *earlier) {
    int kind, element, same_as;
    size_t bytes;
    *value = (Value){.name = name, .writable = true};
    expect(scanf("%63s %d %" SCNd64 " %lf %d %ld %zu %d", name, &kind, &value->integer, &value->real, &element,
                 &value->count, &bytes, &same_as) == 8 && getchar() == '\n');
    value->kind = kind;
    value->element = element;
    if (same_as >= 0) value->data = earlier[same_as].data;
    if (bytes) expect((value->data = malloc(bytes)) && fread(value->data, 1, bytes, stdin) == bytes);
    return bytes;
}

static void serve(const Kernel *kernel, int threads, int count, long scratch_bytes) {
    static char names[MAX_ARGUMENTS][NAME_BYTES];
    Value values[MAX_ARGUMENTS];
    size_t bytes[MAX_ARGUMENTS];
    for (int i = 0; i < count; i++) bytes[i] = read_value(&values[i], names[i], values);
    Binder binder = {.values = values, .count = count, .threads = threads};
    if (scratch_bytes >= 0) {
        binder.scratch = memset(malloc(scratch_bytes + 1), 0xff, scratch_bytes);
        binder.scratch_capacity = scratch_bytes;
    }
    void *arguments = bind_kernel(kernel, &binder);
    step_stopped = false;
    if (arguments && binder.scratch) {
        Session session = pool_enter(threads);
        kernel->run(arguments);
        pool_leave(session);
    }
    printf("%zu,%d,%s\n", binder.scratch_bytes, step_stopped, binder.error);
    for (int i = 0; i < count; i++) {
        if (!bytes[i]) continue;
        fwrite(values[i].data, 1, bytes[i], stdout);
        free(values[i].data);
    }
    free(arguments);
    free(binder.scratch);
}

int main(void) {
    printf("%d %d\n", PANEL, LANES);
    for (const Kernel *kernel = first_kernel(); kernel; kernel = kernel->next) printf("%s ", kernel->name);
    putchar('\n');
    char name[NAME_BYTES];
    int threads, count;
    long scratch_bytes;
    while (fflush(stdout), scanf("%63s %d %d %ld", name, &threads, &count, &scratch_bytes) == 4) {
        expect(find_kernel(name) && count <= MAX_ARGUMENTS);
        serve(find_kernel(name), threads, count, scratch_bytes);
    }
}
