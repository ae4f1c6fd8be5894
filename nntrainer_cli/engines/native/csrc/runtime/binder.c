#include "binder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static Kernel *kernels;

void register_kernel(Kernel *kernel) {
    kernel->next = kernels;
    kernels = kernel;
}

const Kernel *first_kernel(void) { return kernels; }

const Kernel *find_kernel(const char *name) {
    const Kernel *kernel = kernels;
    while (kernel && strcmp(kernel->name, name)) kernel = kernel->next;
    return kernel;
}

void bind_fail(Binder *binder, const char *subject, const char *fault) {
    if (!binder->error[0]) snprintf(binder->error, sizeof binder->error, "%s %s", subject, fault);
}

static const Value *take(Binder *binder, const char *name, const char *type) {
    static const Value absent = {.kind = ABSENT};
    if (binder->observe) binder->observe(binder->observer, name, type);
    for (Value *value = binder->values; value < binder->values + binder->count; value++) {
        if (strcmp(value->name, name) == 0) {
            value->used = true;
            return value;
        }
    }
    return &absent;
}

int64_t bind_integer(Binder *binder, const char *name, int64_t minimum) {
    const Value *value = take(binder, name, "integer");
    if (value->kind == INTEGER && value->integer >= minimum) return value->integer;
    bind_fail(binder, name, value->kind == INTEGER ? "is too small" : "must be an integer");
    return 1;
}

double bind_real(Binder *binder, const char *name) {
    const Value *value = take(binder, name, "real");
    if (value->kind == INTEGER) return (double)value->integer;
    if (value->kind != FRACTION) bind_fail(binder, name, "must be a number");
    return value->real;
}

void *bind_array(Binder *binder, const char *name, Element element, long count, int flags) {
    const Value *value = take(binder, name, "array");
    if (value->kind == ABSENT && (flags & MAY_BE_ABSENT)) return NULL;
    if (value->kind == PLANNED) return placeholder;
    if (value->kind != MEMORY) {
        bind_fail(binder, name, "must be an array");
    } else if (value->element != element) {
        bind_fail(binder, name, "has the wrong element type");
    } else if (value->count != count) {
        char fault[80];
        snprintf(fault, sizeof fault, "has %ld elements, not %ld", value->count, count);
        bind_fail(binder, name, fault);
    } else if ((flags & WRITTEN) && !value->writable) {
        bind_fail(binder, name, "is read-only");
    }
    return value->data;
}

void *bind_kernel(const Kernel *kernel, Binder *binder) {
    void *arguments = calloc(1, kernel->arguments_bytes);
    if (!arguments) {
        bind_fail(binder, "memory", "is exhausted");
        return NULL;
    }
    kernel->bind(arguments, binder);
    for (int i = 0; i < binder->count; i++)
        if (!binder->values[i].used) bind_fail(binder, binder->values[i].name, "is not an argument");
    if (!binder->error[0]) return arguments;
    free(arguments);
    return NULL;
}
