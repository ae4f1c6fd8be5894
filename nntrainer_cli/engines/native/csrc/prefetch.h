/* Fetching the memory that a matmul reads next, a little at each step of the tiles that run meanwhile. */
#pragma once

#include "gemm.h"

enum { MAX_FETCHING_TILES = 96 }; /* that fetch the next block of b, so that the others can fetch a */

INLINE void prefetch_line(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

/* Memory that a tile asks for while it computes. At each step along k it asks for `lines` cache lines from `address`
 * on, and then adds `step` to that. */
typedef struct { uintptr_t address; long step, lines; } Prefetch;

/* A queue of prefetches that is handed out to tiles: `count` of them get one Prefetch each. From one to the next its
 * address moves on by `advance`, and after every `round` of them by `jump` as well. */
typedef struct { Prefetch next; long advance, count, round, jump, taken; } PrefetchQueue;

/* The address of an element that may lie past the end of its matrix. */
INLINE uintptr_t address_of(Matrix x, long i, long j) { return (uintptr_t)x.data + 4 * (i * x.row + j * x.column); }

/* Asks for `runs` runs of `length` bytes, `stride` bytes apart, during at most `tiles` tiles of `depth` steps.
 * Runs that touch are fetched in order and at an even pace. Otherwise a tile takes one of a few runs, or a piece
 * of each of many. */
static inline PrefetchQueue queue_prefetch(uintptr_t start, long runs, long length, long stride, long tiles, long depth) {
    enum { LINE_BYTES = 4 * LINE, MAX_LINES = 4 };
    const long max_lines = tiles < TILE_ROWS && runs > 1 ? 1 : MAX_LINES;
    if (stride < length + LINE_BYTES) {
        long step = min(max_lines * LINE_BYTES, ceil_div(runs * stride, tiles * depth));
        return (PrefetchQueue){{start, step, ceil_div(step, LINE_BYTES)}, step * depth, ceil_div(runs * stride, step * depth)};
    }
    if (length <= 8 * depth && runs <= TILE_ROWS) return (PrefetchQueue){{start, length <= 4 * depth ? 4 : 8, 1}, stride, runs};
    const long in_run = ceil_div(start % LINE_BYTES + length, LINE_BYTES), rounds = ceil_div(runs, depth);
    const long lines = min(max_lines, ceil_div(in_run * rounds, tiles)), round = ceil_div(in_run, lines);
    const long advance = lines * LINE_BYTES, jump = (rounds > 1 ? (runs - depth) / (rounds - 1) : 0) * stride;
    return (PrefetchQueue){{start, stride, lines}, advance, round * rounds, round, jump - round * advance};
}

/* As `queue_prefetch`, for a few long runs: they are fetched one after another, each in order. */
INLINE PrefetchQueue queue_runs(uintptr_t start, long runs, long length, long stride, long tiles, long depth) {
    PrefetchQueue queue = queue_prefetch(start, 1, length, length, max(1, tiles / runs), depth);
    queue.round = queue.count, queue.jump = stride - queue.round * queue.advance, queue.count *= runs;
    return queue;
}

/* From the first queue that is not empty. */
INLINE Prefetch take(PrefetchQueue *urgent, PrefetchQueue *other, const float *idle) {
    PrefetchQueue *queue = urgent->count > 0 ? urgent : other;
    if (queue->count <= 0) return (Prefetch){(uintptr_t)idle, 0, 1};
    Prefetch prefetch = queue->next;
    queue->next.address += queue->advance;
    queue->count--;
    if (++queue->taken == queue->round) queue->next.address += queue->jump, queue->taken = 0;
    return prefetch;
}

/* As `queue_prefetch`, but counted in values, from number `start` on, of a matrix of floats or of one that is `encoded`. */
INLINE PrefetchQueue queue_values(const float *floats, const Encoded *encoded, int64_t start, long runs, int64_t length,
                          int64_t stride, long tiles, long depth) {
    const int64_t size = encoded ? encoded->bytes_per_256 : 4 * 256;
    const uintptr_t origin = encoded ? (uintptr_t)encoded->bytes : (uintptr_t)floats;
    return queue_prefetch(origin + start * size / 256, runs, length * size / 256, max(1, stride * size / 256), tiles, depth);
}
