/* What a kernel file needs: named arguments, declared scratch, and parallel loops.
 *
 *     typedef struct { long count; float factor; const float *x; float *y; } Scale;
 *
 *     static void scale_part(const void *arguments, long task, int worker) { ... }
 *
 *     BIND(scale, Scale) { INT(count); REAL(factor); IN(x, a->count); OUT(y, a->count); }
 *     RUN(scale, Scale) { parallel(tasks_for(a->count), scale_part, a); }
 *
 * BIND runs once for a call and fills the zeroed struct `a`; it is also the place to choose block sizes. While
 * planning it runs without memory, to measure the scratch, so it may test a pointer but never follow one.
 *
 * An exported project stores the arguments without names, in the order in which BIND took them while planning. So that
 * order may depend only on the arguments' values, and no expression takes two of them.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "runtime/binder.h"
#include "runtime/pool.h"
#include "vector.h"

#ifdef ONLY_MEASURES
#define RUNNER(function) NULL /* so that the compiler drops the code */
#else
#define RUNNER(function) function
#endif

/* An exported plan names its kernels, so the linker can drop the others. */
#ifdef EXPORTED
#define PUBLISH(symbol, name, ...) const Kernel PREFIXED(symbol) = {__VA_ARGS__};
#else
#define PUBLISH(symbol, name, ...)                              \
    __attribute__((constructor)) static void symbol(void) {     \
        static Kernel kernel = {__VA_ARGS__, name, __FILE__};   \
        register_kernel(&kernel);                               \
    }
#endif

#define BIND(name, Type)                                                                        \
    static void name##_bind(Type *a, Binder *binder);                                           \
    static void name##_run(const Type *a);                                                      \
    static void name##_bind_any(void *a, Binder *binder) { name##_bind(a, binder); }            \
    static void name##_run_any(const void *a) { name##_run(a); }                                \
    PUBLISH(name##_kernel, #name, sizeof(Type), name##_bind_any, RUNNER(name##_run_any))        \
    static void name##_bind(Type *a, Binder *binder)
#define RUN(name, Type) static void name##_run(const Type *a)

/* Inside BIND. Each takes the argument that is named like the field. Counts are in elements and must match. */
#define INT(field) INTEGER_FROM(field, #field, 0) /* not negative; also for a bool or an enum */
#define POSITIVE(field) INTEGER_FROM(field, #field, 1)
#define SIGNED(field) INTEGER_FROM(field, #field, INT64_MIN)
#define IN(field, count) ARRAY(field, #field, count, 0)
#define OUT(field, count) ARRAY(field, #field, count, WRITTEN)
#define OPTIONAL_IN(field, count) ARRAY(field, #field, count, MAY_BE_ABSENT) /* NULL if None or left out */
#define OPTIONAL_OUT(field, count) ARRAY(field, #field, count, WRITTEN | MAY_BE_ABSENT)
/* Work space from the arena, aligned to 64 bytes (16 if PORTABLE) and undefined on entry. */
#define SCRATCH(field, count) (a->field = bind_scratch(binder, (count), sizeof *a->field))
/* The number of workers, for sizing what each of them owns. */
#define THREADS (binder->threads)

#ifdef EXPORTED
/* The export has checked the arguments, except that a long may have fewer bits here. */
#define INTEGER_FROM(field, name, minimum) \
    (a->field = _Generic(a->field, long: bind_next_long, default: bind_next_integer)(binder))
#define REAL(field) (a->field = bind_next_real(binder))
#define ARRAY(field, name, count, flags) ((void)(count), (void)(flags), (void)(a->field = bind_next_array(binder)))
#define REQUIRE(condition) ((void)(condition))
#else
#define REAL(field) (a->field = bind_real(binder, #field))
#define REQUIRE(condition) \
    do { if (!(condition)) { bind_fail(binder, "requires", #condition); return; } } while (0)
/* Rejects what the field cannot hold: a long may have 32 bits. */
#define INTEGER_FROM(field, name, minimum)                                                      \
    ({                                                                                          \
        int64_t whole_ = bind_integer(binder, name, minimum);                                   \
        a->field = whole_;                                                                      \
        if ((int64_t)a->field != whole_) a->field = 1, bind_fail(binder, name, "is too large"); \
        a->field;                                                                               \
    })
/* Stops at the first bad argument, so that later lines may divide by what POSITIVE accepted. */
#define ARRAY(field, name, count, flags)                                           \
    do {                                                                           \
        if (binder->error[0]) return;                                              \
        a->field = bind_array(binder, name, ELEMENT(*a->field), (count), (flags)); \
    } while (0)
#endif
#define ELEMENT(value)                                                                                     \
    _Generic((value), float: FLOAT32, double: FLOAT64, half: FLOAT16, int8_t: INT8, uint8_t: UINT8,        \
             int16_t: INT16, uint16_t: UINT16, int32_t: INT32, uint32_t: UINT32, int64_t: INT64,           \
             uint64_t: UINT64)

/* The bits of an IEEE half-precision number. */
typedef struct { uint16_t bits; } half;

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }
INLINE long ceil_div(long a, long b) { return (a + b - 1) / b; }
INLINE long round_up(long a, long b) { return ceil_div(a, b) * b; }

/* The length of the fewest equal pieces of at most `limit` that cover `count`, as a multiple of `unit`. */
INLINE long even_piece(long count, long limit, long unit) {
    return round_up(ceil_div(count, ceil_div(count, limit)), unit);
}

enum { LINE = 16 }; /* floats in a cache line */
/* The columns that a matmul keeps in registers, and so the width of the panels in which it reads its right factor. */
enum { PANEL = REGISTERS / 8 * LANES };

/* A loop over 0..count, a vector at a time, where `left` is for load_part and store_part. */
#define EACH_VECTOR(i, left, count) for (long i = 0, left = (count); left > 0; i += LANES, left -= LANES)

typedef struct { long begin, end; } Range; /* without its end */
INLINE long length(Range range) { return range.end - range.begin; }

/* count * part / parts, for `part` up to `parts`. The product can exceed 32 bits, and a microcontroller divides 64 bits
 * with a large library routine, so it splits `count` instead: no loop there has 2^16 parts. */
INLINE long scale_count(long count, long part, long parts) {
    return IF_PORTABLE(count / parts * part + (long)((unsigned long)(count % parts) * part / parts), (int64_t)count * part / parts);
}

/* Part `part` of `parts` nearly equal parts of 0..count, cut at multiples of `unit`. It may be empty. */
INLINE Range share(long count, long unit, long part, long parts) {
    const long units = ceil_div(count, unit);
    return (Range){min(count, scale_count(units, part, parts) * unit), min(count, scale_count(units, part + 1, parts) * unit)};
}

/* Which of min(tasks, threads) pieces of scratch is a task's.
 * With many cores, a small loop needs fewer than one for each. */
INLINE long slot_of(long task, int worker, long tasks, long slots) { return tasks == slots ? task : worker; }

/* How many tasks a sweep over so many elements is worth. It does not depend on the number of threads. */
enum { MAX_SWEEP_TASKS = 64 };
INLINE long tasks_for(int64_t elements) { return max(1, min(elements / 8192, MAX_SWEEP_TASKS)); }
