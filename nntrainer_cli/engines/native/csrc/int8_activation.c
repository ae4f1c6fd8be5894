/* Activation functions and softmax on int8 codes, by the tables of ops/int8_activation.py. */
#include "int8.h"

enum { TABLE_SIZE = 256 };

typedef struct {
    long count, tasks;
    const int8_t *x, *table;
    int8_t *y;
} Int8Lookup;

/* Translates LOOKUP_WIDTH codes. A shuffle on x86 reads 16 entries, and gives 0 for an index from 128 on. */
#if defined(__AVX2__) && !defined(ONLY_MEASURES) && LANES > 1
enum { LOOKUP_WIDTH = 32 };
INLINE void translate_codes(const int8_t *table, const int8_t *x, int8_t *y) {
    __m256i indices = _mm256_loadu_si256((const void *)x), result = _mm256_setzero_si256();
    UNROLL for (int first = 0; first < TABLE_SIZE; first += 16) {
        const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)(table + first)));
        result |= _mm256_shuffle_epi8(entries, _mm256_adds_epu8(indices, _mm256_set1_epi8(128 - 16)));
        indices = _mm256_sub_epi8(indices, _mm256_set1_epi8(16));
    }
    _mm256_storeu_si256((void *)y, result);
}
#elif defined(__aarch64__) && LANES > 1
enum { LOOKUP_WIDTH = 16 };
INLINE void translate_codes(const int8_t *table, const int8_t *x, int8_t *y) {
    const uint8x16_t indices = vld1q_u8((const uint8_t *)x);
    int8x16_t result = vdupq_n_s8(0);
    UNROLL for (int first = 0; first < TABLE_SIZE; first += 64)
        result = vqtbx4q_s8(result, vld1q_s8_x4(table + first), vsubq_u8(indices, vdupq_n_u8(first)));
    vst1q_s8(y, result);
}
#else
enum { LOOKUP_WIDTH = 1 };
INLINE void translate_codes(const int8_t *table, const int8_t *x, int8_t *y) { *y = table[(uint8_t)*x]; }
#endif

static void lookup_part(const void *arguments, long task, int worker) {
    const Int8Lookup a = *(const Int8Lookup *)arguments;
    const Range part = share(a.count, 4 * LINE, task, a.tasks);
    long i = part.begin;
    for (; i + LOOKUP_WIDTH <= part.end; i += LOOKUP_WIDTH) translate_codes(a.table, a.x + i, a.y + i);
    for (; i < part.end; i++) a.y[i] = a.table[(uint8_t)a.x[i]];
}

BIND(int8_lookup, Int8Lookup) {
    INT(count); IN(x, a->count); IN(table, TABLE_SIZE); OUT(y, a->count);
    a->tasks = tasks_for(a->count);
}
RUN(int8_lookup, Int8Lookup) { parallel(a->tasks, lookup_part, a); }

/* Entry i of `table` is the exponential, in Q0, of a code that is i below its row's maximum. Qn has n integer bits. */
typedef struct {
    long rows, width, tasks;
    const int8_t *x;
    const int32_t *table;
    int8_t *y;
} Int8Softmax;

/* A sum of exponentials is in Q12. From 512 on, every result is the lowest code. */
enum { SUM_INTEGER_BITS = 12, MAX_SUM = 512 << (31 - SUM_INTEGER_BITS) };

/* 1 / (2 `denominator`) in Q0, for a denominator from 1/2 to 1 in Q0, by Newton's method in Q2. */
INLINE int32_t invert_doubled(int32_t denominator) {
    const int32_t one = 1 << 29, intercept = ((int64_t)48 << 29) / 17, slope = -(((int64_t)32 << 29) + 8) / 17;
    int32_t estimate = intercept + multiply_high(denominator, slope);
    UNROLL for (int step = 0; step < 3; step++)
        estimate += 4 * multiply_high(estimate, one - multiply_high(denominator, estimate));
    return estimate >= 2 * one ? INT32_MAX : 2 * estimate;
}

/* Rows are taken ROW_BLOCK at a time, so that the compiler uses vectors across them. */
enum { ROW_BLOCK = LANES == 1 ? 1 : 16 };
#define EACH_ROW(row) _Pragma("GCC unroll 1") for (int row = 0; row < row_count; row++)

INLINE void normalize_rows(const int32_t *table, const int8_t *x, int8_t *y, long width, const int row_count) {
    int8_t highest[ROW_BLOCK];
    uint32_t denominators[ROW_BLOCK], shifts[ROW_BLOCK];
    int32_t reciprocals[ROW_BLOCK];
    EACH_ROW(row) {
        const int8_t *codes = x + row * width;
        int8_t best = INT8_MIN;
        uint64_t sum = 0;
        for (long i = 0; i < width; i++) best = codes[i] > best ? codes[i] : best;
        for (long i = 0; i < width; i++)
            sum += ((uint32_t)table[best - codes[i]] + (1 << (SUM_INTEGER_BITS - 1))) >> SUM_INTEGER_BITS;
        if (sum == 0 || sum > MAX_SUM) sum = MAX_SUM; /* it is 0 only before the table is filled */
        const int bit_length = 32 - __builtin_clz(sum);
        highest[row] = best;
        denominators[row] = (uint32_t)sum << (31 - bit_length);
        shifts[row] = bit_length + 2; /* one bit is left for rounding */
    }
    EACH_ROW(row) reciprocals[row] = invert_doubled(denominators[row]);
    EACH_ROW(row)
        for (long i = row * width; i < (row + 1) * width; i++) {
            const int32_t half_steps = multiply_high(table[highest[row] - x[i]], reciprocals[row]) >> shifts[row];
            const int32_t code = (half_steps + 1 + 2 * INT8_MIN) >> 1;
            y[i] = code < INT8_MAX ? code : INT8_MAX;
        }
}

/* With a constant `width`, the loops along a row are unrolled. */
INLINE long normalize_blocks(const Int8Softmax *a, Range part, const long width) {
    long row = part.begin;
    for (; row + ROW_BLOCK <= part.end; row += ROW_BLOCK)
        normalize_rows(a->table, a->x + row * width, a->y + row * width, width, ROW_BLOCK);
    return row;
}

static void softmax_part(const void *arguments, long task, int worker) {
    const Int8Softmax *a = arguments;
    const Range part = share(a->rows, 1, task, a->tasks);
    long row = part.begin;
    UNROLL for (int width = 2; ROW_BLOCK > 1 && width <= 4; width++)
        if (a->width == width) row = normalize_blocks(a, part, width);
    if (ROW_BLOCK > 1 && a->width > 4) row = normalize_blocks(a, part, a->width);
    for (; row < part.end; row++) normalize_rows(a->table, a->x + row * a->width, a->y + row * a->width, a->width, 1);
}

BIND(int8_softmax, Int8Softmax) {
    POSITIVE(rows); POSITIVE(width);
    IN(x, a->rows * a->width); IN(table, TABLE_SIZE); OUT(y, a->rows * a->width);
    a->tasks = tasks_for(a->rows * a->width);
}
RUN(int8_softmax, Int8Softmax) { parallel(a->tasks, softmax_part, a); }
