/* The thread pool. Each thread is dealt a share of a loop's tasks, and a thread that has finished its own takes tasks
 * from the others. Unlike with a barrier, nobody waits for a thread that a busy system has not let start. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "processor.h"

/* An idle thread spins this long before it sleeps: longer than the Python between two steps takes. */
enum { SPIN_NANOSECONDS = 400000, STACK_BYTES = 1 << 20, CACHE_LINE = 128 };
/* Nanoseconds before a waiting thread offers its core to others. The caller keeps its core longer, because the whole
 * step stalls without it. */
enum { WORKER_YIELD_TIMEOUT = 5000, CALLER_YIELD_TIMEOUT = 100000 };

typedef struct Pool Pool;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic uint64_t tasks; /* the next one in the low half, the end in the high half */
    Pool *pool;
} Share;

typedef struct {
    _Alignas(CACHE_LINE) atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} ConditionVariable;

struct Pool {
    int threads;
    atomic_bool taken;
    _Alignas(CACHE_LINE) Task *task;
    const void *arguments;
    atomic_long unfinished;
    ConditionVariable work, done;
    Share shares[];
};

static Pool *pools[MAX_THREADS + 1]; /* by thread count */
static pthread_mutex_t pools_mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local Pool *current;

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Spins for a while, then sleeps until the condition variable is notified with `ready` true. After `yield_timeout` nanoseconds it offers
 * its core to other threads, in case there are more of them than cores. */
static inline void await(ConditionVariable *variable, bool ready(void *), void *subject, int64_t yield_timeout) {
    int64_t since = 0;
    for (unsigned spins = 1; !ready(subject); spins++) {
        relax();
        if (spins % 64) continue;
        int64_t now = nanoseconds();
        since = since ? since : now;
        if (now - since > yield_timeout) sched_yield();
        if (now - since < SPIN_NANOSECONDS) continue;
        pthread_mutex_lock(&variable->mutex);
        variable->sleepers++;
        if (!ready(subject)) pthread_cond_wait(&variable->condition, &variable->mutex);
        variable->sleepers--;
        pthread_mutex_unlock(&variable->mutex);
        since = 0;
    }
}

static void notify_all(ConditionVariable *variable) {
    if (!variable->sleepers) return;
    pthread_mutex_lock(&variable->mutex);
    pthread_mutex_unlock(&variable->mutex); /* whoever was about to sleep now does */
    pthread_cond_broadcast(&variable->condition);
}

static bool is_open(uint64_t tasks) { return (uint32_t)tasks < tasks >> 32; }
static bool has_tasks(void *share) { return is_open(((Share *)share)->tasks); }
static bool is_finished(void *pool) { return ((Pool *)pool)->unfinished == 0; }

/* The owner takes tasks from the front and others from the back. -1 when there is none. */
static long claim(Share *share, bool owner) {
    uint64_t tasks = share->tasks;
    while (is_open(tasks))
        if (atomic_compare_exchange_weak(&share->tasks, &tasks, owner ? tasks + 1 : tasks - (1ull << 32)))
            return owner ? (long)(uint32_t)tasks : (long)(tasks >> 32) - 1;
    return -1;
}

static void work(Pool *pool, int worker) {
    long finished = 0;
    for (int step = 0; step < pool->threads; step++) {
        Share *share = &pool->shares[(worker + step) % pool->threads];
        /* A loop cannot end before its claimed tasks do, so `task` and `arguments` cannot be those of a later loop. */
        for (long task; (task = claim(share, step == 0)) >= 0; finished++)
            pool->task(pool->arguments, task, worker);
    }
    if (finished && atomic_fetch_sub(&pool->unfinished, finished) == finished) notify_all(&pool->done);
}

static void *serve(void *own) {
    Share *share = own;
    Pool *pool = share->pool;
    set_float_mode(get_float_mode() | FLUSH_DENORMALS);
    for (;;) {
        await(&pool->work, has_tasks, share, WORKER_YIELD_TIMEOUT);
        work(pool, (int)(share - pool->shares));
    }
    return NULL;
}

void parallel(long count, Task *task, const void *arguments) {
    Pool *pool = current;
    if (!pool || count <= 1) {
        for (long i = 0; i < count; i++) task(arguments, i, 0);
        return;
    }
    pool->task = task;
    pool->arguments = arguments;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (uint64_t threads = pool->threads, i = threads; i-- > 0;) {
        uint64_t begin = (count * i + threads - 1) / threads, end = (count * (i + 1) + threads - 1) / threads;
        atomic_store_explicit(&pool->shares[i].tasks, end << 32 | begin, memory_order_release);
    }
    atomic_thread_fence(memory_order_seq_cst);
    notify_all(&pool->work);
    work(pool, 0);
    await(&pool->done, is_finished, pool, CALLER_YIELD_TIMEOUT);
}

/* The workers inherit the caller's affinity. One that cannot be started leaves its share to the others. */
static Pool *start_pool(int threads) {
    size_t bytes = sizeof(Pool) + threads * sizeof(Share);
#ifdef EXPORTED /* which has one number of threads, and no heap */
    static _Alignas(CACHE_LINE) char storage[sizeof(Pool) + EXPORTED_THREADS * sizeof(Share)];
    Pool *pool = (Pool *)storage;
#else
    Pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) return NULL;
#endif
    memset(pool, 0, bytes);
    pool->threads = threads;
    pool->work = pool->done = (ConditionVariable){0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    sigset_t all, before; /* signals are for the interpreter's thread */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (int i = 1; i < threads; i++) {
        pthread_t thread;
        pool->shares[i].pool = pool;
        pthread_create(&thread, &attributes, serve, &pool->shares[i]);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return pool;
}

/* Threads do not survive a fork. */
static void forget_pools(void) {
    memset(pools, 0, sizeof pools);
    pthread_mutex_init(&pools_mutex, NULL);
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_pools); }

Session pool_enter(int threads) {
    if (threads > 1) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, watch_forks);
        pthread_mutex_lock(&pools_mutex);
        if (!pools[threads]) pools[threads] = start_pool(threads);
        Pool *pool = pools[threads];
        pthread_mutex_unlock(&pools_mutex);
        /* A second caller at the same time works alone, with the same results. */
        if (pool && !atomic_exchange(&pool->taken, true)) current = pool;
    }
    Session session = {get_float_mode()};
    set_float_mode(session.float_mode | FLUSH_DENORMALS);
    return session;
}

void pool_leave(Session session) {
    set_float_mode(session.float_mode);
    if (current) current->taken = false;
    current = NULL;
}
