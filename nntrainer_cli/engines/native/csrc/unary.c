/* Functions of one element that are not activations: roots, the circular functions, exp, powers and clipping. */
#include "kernel.h"

typedef enum { SQRT, SIN, COS, TAN, EXP, FUNCTION_COUNT } Function;

typedef struct {
    long count, tasks;
    Function function;
    float exponent, low, high;
    const float *x, *dy;
    float *y;
    uint8_t *within;
} Unary;

static void bind_unary(Unary *a, Binder *binder) {
    INT(count); IN(x, a->count); OUT(y, a->count);
    a->tasks = tasks_for(4 * (int64_t)a->count);
}

#define EACH_ELEMENT(i, part) for (long i = (part).begin; i < (part).end; i++)

static void function_part(const void *arguments, long task, int worker) {
    const Unary *a = arguments;
    const Range part = share(a->count, LINE, task, a->tasks);
    const float *x = a->x;
    float *y = a->y;
    switch (a->function) {
    case SQRT: EACH_ELEMENT(i, part) y[i] = sqrtf(x[i]); break;
    case SIN: EACH_ELEMENT(i, part) y[i] = sinf(x[i]); break;
    case COS: EACH_ELEMENT(i, part) y[i] = cosf(x[i]); break;
    case EXP: EACH_ELEMENT(i, part) y[i] = expf(x[i]); break;
    default: EACH_ELEMENT(i, part) y[i] = tanf(x[i]);
    }
}

INLINE float square(float x) { return x * x; }

static void derivative_part(const void *arguments, long task, int worker) {
    const Unary *a = arguments;
    const Range part = share(a->count, LINE, task, a->tasks);
    const float *x = a->x, *dy = a->dy;
    float *dx = a->y;
    switch (a->function) {
    case SQRT: EACH_ELEMENT(i, part) dx[i] = dy[i] * (0.5f / sqrtf(x[i])); break;
    case SIN: EACH_ELEMENT(i, part) dx[i] = dy[i] * cosf(x[i]); break;
    case COS: EACH_ELEMENT(i, part) dx[i] = dy[i] * -sinf(x[i]); break;
    case EXP: EACH_ELEMENT(i, part) dx[i] = dy[i] * expf(x[i]); break;
    default: EACH_ELEMENT(i, part) dx[i] = dy[i] * (1 / square(cosf(x[i])));
    }
}

/* y = function(x) or, with dy, y = dy * derivative(x). */
BIND(unary, Unary) {
    bind_unary(a, binder);
    INT(function); OPTIONAL_IN(dy, a->count);
    REQUIRE(a->function < FUNCTION_COUNT);
}
RUN(unary, Unary) { parallel(a->tasks, a->dy ? derivative_part : function_part, a); }

/* The usual exponents take one exactly rounded operation, which the compiler can also do a vector at a time. */
static void power_part(const void *arguments, long task, int worker) {
    const Unary *a = arguments;
    const Range part = share(a->count, LINE, task, a->tasks);
    const float *x = a->x, exponent = a->exponent;
    float *y = a->y;
    if (exponent == 2) EACH_ELEMENT(i, part) y[i] = square(x[i]);
    else if (exponent == 1) EACH_ELEMENT(i, part) y[i] = x[i];
    else if (exponent == 0.5f) EACH_ELEMENT(i, part) y[i] = sqrtf(x[i]);
    else if (exponent == -1) EACH_ELEMENT(i, part) y[i] = 1 / x[i];
    else EACH_ELEMENT(i, part) y[i] = powf(x[i], exponent);
}

BIND(power, Unary) { bind_unary(a, binder); REAL(exponent); }
RUN(power, Unary) { parallel(a->tasks, power_part, a); }

static void clip_part(const void *arguments, long task, int worker) {
    const Unary *a = arguments;
    const Range part = share(a->count, 4 * LINE, task, a->tasks);
    const float *x = a->x + part.begin, low = a->low, high = a->high;
    float *y = a->y + part.begin;
    uint8_t *within = a->within + part.begin;
    for (const float *end = x + length(part); LANES == 1; x++) { /* one pass, with one comparison for each bound */
        if (x == end) return;
        const float value = *x;
        if (value >= low && value <= high) *within++ = 1, *y++ = value;
        else *within++ = 0, *y++ = value < low ? low : value > high ? high : value;
    }
    for (long i = 0; i < part.end - part.begin; i++) within[i] = (low <= x[i]) & (x[i] <= high);
    EACH_VECTOR(i, left, part.end - part.begin)
        store_part(y + i, vmin(splat(high), vmax(splat(low), load_part(x + i, left))), left);
}

BIND(clip, Unary) { bind_unary(a, binder); REAL(low); REAL(high); OUT(within, a->count); }
RUN(clip, Unary) { parallel(a->tasks, clip_part, a); }
