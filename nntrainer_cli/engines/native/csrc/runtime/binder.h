/* The table of kernels, and the checking of their arguments. Nothing here knows about Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../build.h"

typedef enum {
    FLOAT32, FLOAT64, FLOAT16, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64, ELEMENT_TYPES
} Element;

/* Positions in the float64 `step` tensor, as in ops/kernel.py. */
enum {
    STEP_LEARNING_RATE, STEP_ITERATION, STEP_SAMPLES, STEP_FIRST_SAMPLE, STEP_SEED, STEP_LOSS_SCALE,
    STEP_FIRST_PART, STEP_SIZE
};

/* One named argument. A PLANNED one stands for an array that has no memory yet. */
typedef struct {
    const char *name;
    enum { ABSENT, INTEGER, FRACTION, MEMORY, PLANNED } kind;
    int64_t integer;
    double real;
    void *data;
    long count;
    Element element;
    bool writable, used;
} Value;

typedef struct {
#ifndef EXPORTED
    Value *values;
    int count;
    /* Unless NULL, it is called for each argument that BIND takes. `type` is "integer", "real" or "array". */
    void (*observe)(void *observer, const char *name, const char *type);
    void *observer;
#endif
    int threads;
    char *scratch; /* NULL while only measuring */
    size_t scratch_capacity, scratch_bytes;
#ifdef EXPORTED
    char error[1];
#else
    char error[200]; /* the first fault, or empty */
#endif
} Binder;

typedef struct Kernel {
    size_t arguments_bytes;
    void (*bind)(void *arguments, Binder *binder);
    void (*run)(const void *arguments);
#ifndef EXPORTED
    const char *name, *file;
    struct Kernel *next;
#endif
} Kernel;

void register_kernel(Kernel *kernel);
const Kernel *first_kernel(void);
const Kernel *find_kernel(const char *name);

/* The arguments for kernel->run, which the caller frees; or NULL, with the reason in binder->error. */
void *bind_kernel(const Kernel *kernel, Binder *binder);

/* A kernel sets it, outside any task, so that the calls after it do not run. Whoever runs them clears it. */
extern THREAD_LOCAL bool step_stopped;

extern char placeholder[]; /* what pointers point at while measuring */

enum { WRITTEN = 1, MAY_BE_ABSENT = 2 };
int64_t bind_integer(Binder *binder, const char *name, int64_t minimum);
double bind_real(Binder *binder, const char *name);
void *bind_array(Binder *binder, const char *name, Element element, long count, int flags);
/* What an exported project has in their place. */
int64_t bind_next_integer(Binder *binder);
long bind_next_long(Binder *binder);
double bind_next_real(Binder *binder);
void *bind_next_array(Binder *binder);

void *bind_scratch(Binder *binder, long count, size_t element_bytes);
void bind_fail(Binder *binder, const char *subject, const char *fault);
