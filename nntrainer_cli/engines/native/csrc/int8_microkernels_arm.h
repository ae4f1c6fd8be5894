/* The functions of int8_microkernels.h, which describes them, for Arm's DSP instructions in Thumb-2 or ARM state.
 *
 * The three products need 13 or 14 registers. Compilers spill some of those, so they are whole functions in assembly.
 */
#pragma once

INLINE int32_t multiply_add_high(int32_t a, int32_t b, int32_t addend) {
    int32_t sum;
    __asm__("smmlar %0, %1, %2, %3" : "=r"(sum) : "r"(a), "r"(b), "r"(addend));
    return sum;
}

INLINE int32_t halve_to_code(int32_t half_steps, int32_t offset) {
    int32_t code;
    __asm__("qadd %0, %1, %2\n ssat %0, #8, %0, asr #1" : "=r"(code) : "r"(half_steps), "r"(offset));
    return code;
}

/* The last word may overlap the one before. */
INLINE void copy_codes(int8_t *to, const int8_t *from, long count) {
    if (count < 4) {
        while (count--) to[count] = from[count];
        return;
    }
    while ((count -= 4) > 0) *(unaligned_word *)(to + count) = *(const unaligned_word *)(from + count);
    *(unaligned_word *)to = *(const unaligned_word *)from;
}

INLINE void clamp_codes(int8_t *codes, long count, int32_t low, int32_t high) {
    for (; count >= 4; count -= 4, codes += 4)
        *(unaligned_word *)codes = min_quads(max_quads(*(unaligned_word *)codes, splat_quad(low)), splat_quad(high));
    while (count--) codes[count] = clamp_code(codes[count], low, high);
}

INLINE void expand_quad(TileQuad *tile, long pixel, const int8_t *codes) {
    const uint32_t word = *(const unaligned_word *)codes;
    __asm__("sxtb16 %0, %1" : "=r"(tile->words[0][pixel]) : "r"(word));
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(tile->words[1][pixel]) : "r"(word));
}

/* A loop from label 2 to label 3 is unrolled four times. For the number of steps in `count`, this sets lr to the
 * address at which to enter it, so that it ends on its last step. It changes `count` and r12. */
#define FIND_LOOP_ENTRY(count) \
    "rsb " count ", " count ", #0\n and " count ", " count ", #3\n" \
    "adr lr, 2f\n mov r12, #(3f - 2f) / 4\n mla lr, " count ", r12, lr\n"
/* ADR rounds pc down to a word, and the assembler takes it for granted that its section is aligned to one. */
#define NAKED_NOINLINE static __attribute__((naked, noinline, unused, aligned(4)))
/* Functions begin with this, and so find their fifth argument at [sp, #36]. */
#define SAVE_REGISTERS ".syntax unified\n push {r4-r11, lr}\n"

/* r4 to r11 are the sums. On the stack: the tile, the loop's entry, the tile's end, `sums` and its end. */
NAKED_NOINLINE void multiply_tile(const FilterPair *filters, const TileQuad *tile, Sums *sums,
                                  long pair_count, long quad_count) {
    __asm__(SAVE_REGISTERS
            "ldr r4, [sp, #36]\n"
            "add r5, r1, r4, lsl #5\n"
            "add r3, r2, r3, lsl #5\n"
            FIND_LOOP_ENTRY("r4")
            "mov r4, lr\n"
            "push {r2, r3}\n"
            "push {r1, r4, r5}\n"
            "1: ldm r0!, {r4, r8}\n"
            "mov r5, r4\n mov r6, r4\n mov r7, r4\n mov r9, r8\n mov r10, r8\n mov r11, r8\n"
            "ldm sp, {r1, r2}\n"
            "mov pc, r2\n"
            "2: .rept 8\n"
            "ldr lr, [r0], #4\n sxtb16 r12, lr\n sxtb16 lr, lr, ror #8\n"
            "ldm r1!, {r2, r3}\n"
            "smlad r4, r2, r12, r4\n smlad r5, r3, r12, r5\n smlad r8, r2, lr, r8\n smlad r9, r3, lr, r9\n"
            "ldm r1!, {r2, r3}\n"
            "smlad r6, r2, r12, r6\n smlad r7, r3, r12, r7\n smlad r10, r2, lr, r10\n smlad r11, r3, lr, r11\n"
            ".endr\n"
            "3: ldr r2, [sp, #8]\n cmp r1, r2\n bne 2b\n"
            "ldrd r2, r3, [sp, #12]\n"
            "stm r2!, {r4-r11}\n"
            "str r2, [sp, #12]\n cmp r2, r3\n bne 1b\n"
            "add sp, sp, #20\n"
            "pop {r4-r11, pc}");
}

/* Adds a quad of the patch, in r10 and r11, times that of the pair at `filters`. */
#define MULTIPLY_QUAD(filters, first_sum, second_sum)                           \
    "ldm " filters "!, {r8, r9}\n"                                              \
    "sxtb16 r12, r8\n smlad " first_sum ", r12, r10, " first_sum "\n"           \
    "sxtb16 r12, r8, ror #8\n smlad " second_sum ", r12, r10, " second_sum "\n" \
    "sxtb16 r12, r9\n smlad " first_sum ", r12, r11, " first_sum "\n"           \
    "sxtb16 r12, r9, ror #8\n smlad " second_sum ", r12, r11, " second_sum "\n"

/* r4 to r7 are the sums. Inside the loop, lr is the patch's end. */
NAKED_NOINLINE void multiply_patch(const FilterPair *first, const FilterPair *second,
                                   const int8_t *patch, Sums *sums, long quad_count) {
    __asm__(SAVE_REGISTERS
            "ldr r4, [sp, #36]\n"
            "add r8, r2, r4, lsl #2\n"
            FIND_LOOP_ENTRY("r4")
            "ldm r0!, {r4, r5}\n ldm r1!, {r6, r7}\n"
            "mov r12, lr\n mov lr, r8\n"
            "mov pc, r12\n"
            "2: .rept 4\n"
            "ldr r11, [r2], #4\n sxtb16 r10, r11\n sxtb16 r11, r11, ror #8\n"
            MULTIPLY_QUAD("r0", "r4", "r5")
            MULTIPLY_QUAD("r1", "r6", "r7")
            ".endr\n"
            "3: cmp r2, lr\n bne 2b\n"
            "str r4, [r3]\n str r5, [r3, #16]\n str r6, [r3, #32]\n str r7, [r3, #48]\n"
            "pop {r4-r11, pc}");
}

/* r4 to r7 are the sums, and r8 to r11 weights. On the stack: `taps`, the loop's entry, the end of `taps`, the address
 * of the next sum and the end of those. */
NAKED_NOINLINE void multiply_taps(const FilterQuad *filters, const int8_t *const *taps, long offset,
                                  Sums *sums, long pixel, long quad_count, long tap_pair_count) {
    __asm__(SAVE_REGISTERS
            "add r4, sp, #36\n ldm r4, {r4, r5, r6}\n"
            "add r8, r3, r4, lsl #2\n"
            "add r9, r8, r5, lsl #6\n"
            "add r7, r1, r6, lsl #3\n add r7, r7, #4\n"
            FIND_LOOP_ENTRY("r6")
            "mov r6, lr\n"
            "push {r1, r6, r7, r8, r9}\n"
            "1: ldm sp, {r1, lr}\n"
            "ldm r0!, {r4-r9}\n"
            "ldr r3, [r1], #4\n ldr r3, [r3, r2]\n"
            "sxtb16 r12, r3\n sxtb16 r3, r3, ror #8\n"
            "smlabb r4, r12, r8, r4\n smlabt r5, r3, r8, r5\n smlatb r6, r12, r9, r6\n smlatt r7, r3, r9, r7\n"
            "mov pc, lr\n"
            "2: .rept 4\n"
            "ldm r1!, {r3, r12}\n ldr r3, [r3, r2]\n ldr r12, [r12, r2]\n"
            "ldm r0!, {r8-r11}\n"
            "pkhbt lr, r3, r12, lsl #16\n pkhtb r12, r12, r3, asr #16\n"
            "sxtb16 r3, lr\n smlad r4, r3, r8, r4\n sxtb16 r3, lr, ror #8\n smlad r5, r3, r9, r5\n"
            "sxtb16 r3, r12\n smlad r6, r3, r10, r6\n sxtb16 r3, r12, ror #8\n smlad r7, r3, r11, r7\n"
            ".endr\n"
            "3: ldr r3, [sp, #8]\n cmp r1, r3\n bne 2b\n"
            "ldrd r8, r9, [sp, #12]\n"
            "str r5, [r8, #16]\n str r6, [r8, #32]\n str r7, [r8, #48]\n str r4, [r8], #64\n"
            "add r2, r2, #4\n"
            "str r8, [sp, #12]\n cmp r8, r9\n bne 1b\n"
            "add sp, sp, #20\n"
            "pop {r4-r11, pc}");
}
