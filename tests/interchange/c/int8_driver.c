/* Runs one scalar int8 routine on an emulated microcontroller, with its arguments in the order of its BIND. */
#include "kernel.h"

static const long *next_argument;

long bind_next_long(Binder *binder) { return *next_argument++; }
int64_t bind_next_integer(Binder *binder) { return *next_argument++; }
void *bind_next_array(Binder *binder) { return (void *)*next_argument++; }
void bind_fail(Binder *binder, const char *subject, const char *fault) { binder->error[0] = '!'; }

void parallel(long count, Task *task, const void *arguments) {
    for (long i = 0; i < count; i++) task(arguments, i, 0);
}

/* Returns 0, or 1 if the scratch is too small. */
int run_routine(const Kernel *kernel, const long *arguments, char *scratch, size_t scratch_bytes) {
    Binder binder = {.threads = 1, .scratch = scratch, .scratch_capacity = scratch_bytes};
    int64_t bound[64] = {0};
    next_argument = arguments;
    kernel->bind(bound, &binder);
    if (binder.error[0]) return 1;
    kernel->run(bound);
    return 0;
}
