#include "epilogue.h"

/* Adds up the `splits` of a matmul of `rows` x `width` sums, and ends it. `subgroup_size` threads share each vec4. */
ROUTINE(finish) {
    LOCAL_ARRAY float4 shared[THREADS];
    int places = THREADS / subgroup_size, member = THREAD / places;
    int row = GROUP * places + THREAD % places, column = 4 * take_digit(&row, divide_up(width, 4));
    int at = row * width + column, left = width - column;
    float4 sums = 0;
    if (row < rows)
        for (int split = member; split < splits; split += subgroup_size)
            sums += load_vec4(parts + split * rows * width + at, left, WHOLE_Y);
    shared[THREAD] = sums;
    LOCAL_BARRIER();
    if (row < rows && member == 0) {
        for (int other = 1; other < subgroup_size; other++) sums += shared[THREAD + other * places];
        apply_epilogue(GIVEN_EPILOGUE, at, column, left, sums);
    }
}
