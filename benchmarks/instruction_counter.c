/* Unicorn's hook for each basic block of Thumb code. In Python it would take a hundred times as long. */
#include <stdint.h>

/* Both arrays have an element for each halfword of flash. */
typedef struct { const uint16_t *flash; uint64_t *counts; } Counter;

void count_block(void *emulator, uint64_t address, uint32_t size, const Counter *counter) {
    enum { FIRST_WIDE_OPCODE = 0xE800 };
    for (uint64_t i = address / 2; i < (address + size) / 2; i += counter->flash[i] >= FIRST_WIDE_OPCODE ? 2 : 1)
        counter->counts[i]++;
}
