/* The tiled matmul behind every matmul and convolution.
 *
 * A group makes TILE_M x TILE_N sums, and each of its threads OWN_M x OWN_N of those. It goes through the depth in
 * slabs of TILE_K, which pass through local memory: the next slab is fetched while this one is multiplied.
 *
 * An operand is never unfolded. Each of its two axes turns an index into coordinates, and the sum of both is an
 * element's offset together with the pixel that it lies on. Outside the image, and past an axis's end, it is 0. */
#include "encoding.h"
#include "epilogue.h"

#define ACROSS (TILE_N / OWN_N)
#define DOWN (TILE_M / OWN_M)

/* offset, row, column */
typedef int3 Coordinates;

/* An index is three digits (outer, middle, inner), or only the outer if `flat`. */
typedef struct {
    bool flat;
    int count;
    uint middle_size, inner_size;
    Coordinates start, outer, middle, inner;
} Axis;

typedef struct {
    const __global float *values;
    /* The rows of a, or the columns of b; and the axis that is summed. */
    Axis lines, depth;
    int height, width;
    /* Whether neighbours in memory lie along the depth; whether every four of those can be fetched as one. */
    bool along_depth, whole;
    /* For a matrix in STORAGE, the length of its rows; else 0. */
    int packed_width;
} Operand;

INLINE Axis flat_axis(int count, int start, int stride) {
    return LITERAL(Axis){true, count, 1, 1, make_int3(start, 0, 0), make_int3(stride, 0, 0), (Coordinates)0, (Coordinates)0};
}

INLINE Operand matrix(const __global float *values, Axis lines, Axis depth, bool along_depth, bool whole) {
    return LITERAL(Operand){values, lines, depth, 1, 1, along_depth, whole, 0};
}

/* The same as take_digit. The one real division depends on the radix alone, so it is done once. */
INLINE int take_digit_quickly(uint *number, uint radix) {
    uint quotient = mul_hi(*number, 0xFFFFFFFFu / max(radix, 1u)), digit = *number - quotient * radix;
    *number = digit >= radix ? quotient + 1 : quotient;
    return digit >= radix ? digit - radix : digit;
}

INLINE Coordinates locate(Axis axis, int index) {
    uint rest = index;
    Coordinates coordinates = axis.start;
    if (!axis.flat) {
        coordinates += take_digit_quickly(&rest, axis.inner_size) * axis.inner;
        coordinates += take_digit_quickly(&rest, axis.middle_size) * axis.middle;
    }
    coordinates += (int)rest * axis.outer;
    if (index >= axis.count) coordinates.y = -(1 << 29);
    return coordinates;
}

INLINE bool is_inside(Operand operand, Coordinates coordinates) { return (uint)coordinates.y < operand.height && (uint)coordinates.z < operand.width; }

INLINE float fetch_one(Operand operand, int line, int k) {
    Coordinates coordinates = locate(operand.lines, line) + locate(operand.depth, k);
    if (!is_inside(operand, coordinates)) return 0;
#ifdef STORAGE
    if (operand.packed_width) return DECODED(STORAGE)((const __global uchar *)operand.values, operand.packed_width, coordinates.x);
#endif
    return operand.values[coordinates.x];
}

INLINE float4 fetch_vec4(Operand operand, int line, int k) {
    if (operand.whole) {
        Coordinates coordinates = locate(operand.lines, line) + locate(operand.depth, k);
        if (!is_inside(operand, coordinates)) return 0;
#ifdef STORAGE
#define DECODE_NEXT(i) DECODED(STORAGE)((const __global uchar *)operand.values, operand.packed_width, (coordinates.x & ~3) + i)
        if (operand.packed_width) return make_float4(DECODE_NEXT(0), DECODE_NEXT(1), DECODE_NEXT(2), DECODE_NEXT(3));
#endif
        return *(const __global float4 *)(operand.values + coordinates.x);
    }
    int down = operand.along_depth, across = !down;
    return make_float4(fetch_one(operand, line, k), fetch_one(operand, line + across, k + down),
                    fetch_one(operand, line + 2 * across, k + 2 * down), fetch_one(operand, line + 3 * across, k + 3 * down));
}

/* A slab in local memory is [TILE_K][lines + 4]; the spare vec4 spreads a row's elements over the banks. */
#define SLAB(lines) (TILE_K * ((lines) + 4))
#define VEC4_COUNT(lines) (((lines) * TILE_K / 4 + THREADS - 1) / THREADS)
#define GEMM_SPACE (2 * SLAB(TILE_M) + 2 * SLAB(TILE_N))

/* The line and the depth, within a slab, of a thread's vec4. False if the slab has no such vec4. */
INLINE bool place_vec4(Operand operand, int lines, int number, int *line, int *k) {
    uint vec4 = get_local_id(0) + number * THREADS;
    /* Along the depth, threads move to the next line after 16 values, so that their stores go to different banks. */
    *line = operand.along_depth ? vec4 / 4 % lines : vec4 % (lines / 4) * 4;
    *k = operand.along_depth ? vec4 % 4 * 4 + vec4 / (4 * lines) * 16 : vec4 / (lines / 4);
    return lines * TILE_K / 4 % THREADS == 0 || vec4 < lines * TILE_K / 4;
}

INLINE void fetch_slab(Operand operand, int lines, int first_line, int first_k, float4 *vec4s) {
    UNROLL for (int number = 0; number < VEC4_COUNT(lines); number++) {
        int line, k;
        if (place_vec4(operand, lines, number, &line, &k)) vec4s[number] = fetch_vec4(operand, first_line + line, first_k + k);
    }
}

INLINE void share_slab(Operand operand, int lines, const float4 *vec4s, __local float *slab) {
    UNROLL for (int number = 0; number < VEC4_COUNT(lines); number++) {
        int line, k, stride = lines + 4;
        if (!place_vec4(operand, lines, number, &line, &k)) continue;
        __local float *at = slab + k * stride + line;
        float4 vec4 = EACH_OF_FOUR(round_operand, vec4s[number]);
        if (operand.along_depth)
            at[0] = vec4.x, at[stride] = vec4.y, at[2 * stride] = vec4.z, at[3 * stride] = vec4.w;
        else
            LOCAL_VEC4(at) = vec4;
    }
}

/* Which tile a group makes: of which of several matmuls, and over which split of the depth. */
typedef struct {
    int first_row, first_column, matmul_index, split;
} Tile;

INLINE Tile tile_of_group(int m, int n, int splits) {
    int rest = GROUP;
    Tile tile;
    tile.first_column = take_digit(&rest, divide_up(n, TILE_N)) * TILE_N;
    tile.first_row = take_digit(&rest, divide_up(m, TILE_M)) * TILE_M;
    tile.split = take_digit(&rest, splits);
    tile.matmul_index = rest;
    return tile;
}

/* sums += TILE_K levels of the slabs. */
INLINE void multiply_slice(float4 sums[OWN_M][OWN_N / 4], const __local float *slab_a, const __local float *slab_b, int down, int across) {
    UNROLL for (int level = 0; level < TILE_K; level++) {
        float4 right[OWN_N / 4];
        UNROLL for (int j = 0; j < OWN_N / 4; j++) right[j] = LOCAL_VEC4(slab_b + level * (TILE_N + 4) + 4 * (j * ACROSS + across));
        UNROLL for (int i = 0; i < OWN_M / 4; i++) {
            float4 left = LOCAL_VEC4(slab_a + level * (TILE_M + 4) + 4 * (i * DOWN + down));
            UNROLL for (int j = 0; j < OWN_N / 4; j++) {
                sums[4 * i][j] += left.x * right[j];
                sums[4 * i + 1][j] += left.y * right[j];
                sums[4 * i + 2][j] += left.z * right[j];
                sums[4 * i + 3][j] += left.w * right[j];
            }
        }
    }
}

/* `rows` places the rows of y, and this matmul's columns start at `first_column` of those rows. With several
 * `splits` of the depth, each writes a y of its own, `y_size` further on, for the routine `finish` to add up. */
INLINE void multiply(Tile tile, Operand a, Operand b, float factor, Epilogue epilogue, Axis rows, int first_column,
                     int splits, int y_size, __local float *space) {
    /* 32 neighbouring threads form a block of 4 x 8, which reads fewer values of the slabs than a row would. */
    uint thread = get_local_id(0);
    int across = ACROSS > 8 ? thread % 8 + thread / 32 % (ACROSS / 8) * 8 : thread % ACROSS;
    int down = ACROSS > 8 ? thread / 8 % 4 + thread / (4 * ACROSS) * 4 : thread / ACROSS;
    int span = divide_up(divide_up(a.depth.count, TILE_K), splits) * TILE_K;
    int first_k = tile.split * span, end = min(first_k + span, a.depth.count);

    float4 sums[OWN_M][OWN_N / 4], next_a[VEC4_COUNT(TILE_M)], next_b[VEC4_COUNT(TILE_N)];
    UNROLL for (int i = 0; i < OWN_M; i++) UNROLL for (int j = 0; j < OWN_N / 4; j++) sums[i][j] = 0;
    fetch_slab(a, TILE_M, tile.first_row, first_k, next_a);
    fetch_slab(b, TILE_N, tile.first_column, first_k, next_b);
    int k = first_k, turn = 0;
    do {
        __local float *slab_a = space + turn * (GEMM_SPACE / 2), *slab_b = slab_a + SLAB(TILE_M);
        share_slab(a, TILE_M, next_a, slab_a);
        share_slab(b, TILE_N, next_b, slab_b);
        LOCAL_BARRIER();
        if (k + TILE_K < end) {
            fetch_slab(a, TILE_M, tile.first_row, k + TILE_K, next_a);
            fetch_slab(b, TILE_N, tile.first_column, k + TILE_K, next_b);
        }
        multiply_slice(sums, slab_a, slab_b, down, across);
        turn ^= 1;
    } while ((k += TILE_K) < end);
#define END_VEC4(tile_row, tile_column, values)                                                                   \
    {                                                                                                             \
        int row = tile.first_row + tile_row, column = tile.first_column + tile_column, left = b.lines.count - column; \
        int start = locate(rows, row).x + tile.split * y_size + first_column;                                     \
        if (row < rows.count && left > 0) apply_epilogue(epilogue, start + column, first_column + column, left, factor * values); \
    }
    UNROLL for (int i = 0; i < OWN_M; i++) UNROLL for (int j = 0; j < OWN_N / 4; j++)
        END_VEC4(4 * (i / 4 * DOWN + down) + i % 4, 4 * (j * ACROSS + across), sums[i][j])
}
