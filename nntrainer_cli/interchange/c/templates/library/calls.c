/* Runs a schedule: gives each kernel its arguments from the tables, and calls it. */
#include "../kernels/kernel.h"
#include "plan.h"

typedef struct {
    Binder binder;
    /* Those of the next argument. */
    const char *kinds;
    const Word *words;
    model_arena *arena;
    long rows;
} Binding;

void bind_fail(Binder *binder, const char *subject, const char *fault) { binder->error[0] = '!'; }

/* Also reads an offset in the arena. */
long bind_next_long(Binder *binder) {
    Binding *binding = (Binding *)binder;
    const char kind = *binding->kinds++;
    if (kind == IS_ZERO) return 0;
    const Word word = *binding->words++;
    if (kind == IS_WHOLE || kind == IS_ARENA) return word.whole;
    if (kind != IS_WIDE) return word.whole + binding->words++->whole * binding->rows;
    const int64_t wide = *(const int64_t *)word.constant;
    if ((long)wide == wide) return wide;
    bind_fail(binder, NULL, NULL);
    return 1;
}

static const void *take_constant(Binding *binding) {
    binding->kinds++;
    return binding->words++->constant;
}

int64_t bind_next_integer(Binder *binder) {
    Binding *binding = (Binding *)binder;
    return *binding->kinds == IS_WIDE ? *(const int64_t *)take_constant(binding) : bind_next_long(binder);
}

double bind_next_real(Binder *binder) {
    Binding *binding = (Binding *)binder;
    if (*binding->kinds == IS_NUMBER) return *(const double *)take_constant(binding);
#if TRAINS
    return bind_next_long(binder);
#else
    return binding->kinds++, 0; /* nothing depends on the number of samples, so no conversion is linked */
#endif
}

void *bind_next_array(Binder *binder) {
    Binding *binding = (Binding *)binder;
    const char kind = *binding->kinds;
    if (kind == IS_CONSTANT) return (void *)(uintptr_t)take_constant(binding);
    const long offset = bind_next_long(binder);
    return kind == IS_ZERO ? NULL : model_at(binding->arena, offset);
}

/* A copy, which may overlap; or zeros, such as for the rows that a smaller batch lacks, before a call that only runs at full size. */
typedef struct { long bytes; const uint8_t *from; uint8_t *to; } Fill;

BIND(fill_bytes, Fill) { INT(bytes); OPTIONAL_IN(from, a->bytes); OUT(to, a->bytes); }
RUN(fill_bytes, Fill) { a->from ? memmove(a->to, a->from, a->bytes) : memset(a->to, 0, a->bytes); }

NOINLINE bool bind_call(model_arena *arena, const Call *call, long rows, void *arguments) {
    const Binder binder = {EXPORTED_THREADS, model_at(arena, call->scratch), call->scratch_bytes};
    Binding binding = {binder, call->kinds, call->words, arena, rows};
    memset(arguments, 0, call->kernel->arguments_bytes);
    call->kernel->bind(arguments, &binding.binder);
    return !binding.binder.error[0] && !*binding.kinds;
}

static Outcome run_calls(model_arena *arena, const Schedule *schedule, long rows, bool is_bound) {
    size_t used = 0;
    for (const Call *call = schedule->calls; call < schedule->calls + schedule->count; call++) {
        if (rows < call->minimum || rows > call->maximum) continue;
        void *arguments = model_at(arena, schedule->bound + used);
        const size_t bytes = round_up(call->kernel->arguments_bytes, 16);
        if (!is_bound && (used + bytes > schedule->bound_bytes || !bind_call(arena, call, rows, arguments)))
            return NOT_BOUND;
        step_stopped = false;
        call->kernel->run(arguments);
        if (step_stopped) return call->if_stopped ? (Outcome)call->if_stopped : STOPPED_BY_SAMPLE;
#if !PORTABLE
        used += bytes;
#endif
    }
    return COMPLETE;
}

#if PORTABLE
/* RAM is dearer than time here, so each call is bound just before it runs, in the same few bytes. */
Outcome model_run(model_arena *arena, const Schedule *schedule, long rows) {
    const Session session = pool_enter(EXPORTED_THREADS);
    const Outcome outcome = run_calls(arena, schedule, rows, false);
    pool_leave(session);
    return outcome;
}
#else
Outcome model_run(model_arena *arena, const Schedule *schedule, long rows) {
    Control *control = model_control(arena);
    if (control->address != (uintptr_t)arena) memset(control->bound_rows, 0, sizeof control->bound_rows);
    control->address = (uintptr_t)arena;
    uint32_t *bound_rows = &control->bound_rows[schedule->number];
    const Session session = pool_enter(EXPORTED_THREADS);
    const Outcome outcome = run_calls(arena, schedule, rows, *bound_rows == (uint32_t)rows);
    pool_leave(session);
    *bound_rows = outcome == COMPLETE ? rows : 0;
    return outcome;
}
#endif

model_status model_status_of(Outcome outcome) {
    switch (outcome) {
    case COMPLETE: return MODEL_OK;
#if STREAMS_CLIPS
    case STOPPED_BY_SAMPLE: return model_clip_status;
#else
    case STOPPED_BY_SAMPLE: return MODEL_BAD_SAMPLE;
#endif
    case NOT_BOUND: return MODEL_WRONG_BUILD;
    default: return MODEL_NOT_FINITE;
    }
}
