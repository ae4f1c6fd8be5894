/* QEMU's Cortex-M4 board mps2-an386. Files of the host stand in for the sensor and for the page of flash. */
#include "board.h"

#include <stdint.h>
#include <string.h>

extern uint32_t data_in_flash[], data_start[], data_end[], bss_end[], stack_bottom[], stack_top[], stored_page[];
int main(void);

/* Requests to the emulator, by Arm's semihosting. */
enum { OPEN = 1, CLOSE = 2, SAY = 4, WRITE = 5, READ = 6, LENGTH = 12, EXIT = 0x20 };
enum { TO_READ = 1, TO_WRITE = 5, APPLICATION_EXIT = 0x20026 };

static int request(int operation, const void *arguments) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

#define REQUEST(operation, ...) request(operation, (const uintptr_t[]){__VA_ARGS__})

static int open_file(const char *name, int mode) { return REQUEST(OPEN, (uintptr_t)name, mode, strlen(name)); }
static bool move(int operation, int file, const void *data, size_t bytes) {
    return file >= 0 && REQUEST(operation, file, (uintptr_t)data, bytes) == 0;
}

bool board_measure(void *readings, size_t bytes, int *truth) {
    static int file = -1;
    if (file < 0 && (file = open_file("readings.dat", TO_READ)) < 0) board_stop("there is no readings.dat");
    float number = 0;
    const bool is_whole = move(READ, file, readings, bytes) && move(READ, file, &number, sizeof number);
    *truth = number;
    return is_whole;
}

const void *board_stored(void) {
    const int file = open_file("learned.state", TO_READ);
    if (file >= 0) move(READ, file, stored_page, REQUEST(LENGTH, file)), REQUEST(CLOSE, file);
    return stored_page;
}

void board_store(const void *block, size_t bytes) {
    const int file = open_file("learned.state", TO_WRITE);
    if (!move(WRITE, file, block, bytes)) board_stop("cannot write learned.state");
    REQUEST(CLOSE, file);
}

void board_say(const char *text) { request(SAY, text); }

void board_report(const char *what, unsigned number) {
    char text[16] = {[14] = '\n'}, *first = text + 14;
    do *--first = '0' + number % 10;
    while (number /= 10);
    board_say(what), board_say(": "), board_say(first);
}

static _Noreturn void leave(int status) {
    for (;;) REQUEST(EXIT, APPLICATION_EXIT, status);
}

void board_stop(const char *fault) {
    board_say("error: "), board_say(fault), board_say("\n");
    leave(1);
}

static void crashed(void) { board_stop("the processor faulted"); }

/* It paints the stack, and afterwards looks how much of the paint is gone. No constructor is run. */
void reset(void) {
    const uint32_t paint = 0x5ca1ab1e;
    *(volatile uint32_t *)0xe000ed88 |= 0xf << 20; /* turns the floating-point unit on */
    __asm__ volatile("dsb\n isb");
    memcpy(data_start, data_in_flash, (char *)data_end - (char *)data_start);
    memset(data_end, 0, (char *)bss_end - (char *)data_end);
    volatile uint32_t *word = stack_bottom, *in_use;
    __asm__ volatile("mov %0, sp" : "=r"(in_use));
    while (word < in_use) *word++ = paint;
    const int status = main();
    for (word = stack_bottom; *word == paint;) word++;
    board_report("bytes of stack used", (char *)stack_top - (char *)word);
    leave(status);
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[3])(void);
} VECTORS = {stack_top, {reset, crashed, crashed}};
