/* What the firmware needs of its board. board.c has it for an emulated one; write your own for a real one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The next window of readings or audio clip, and the index of its true class, or -1. False when there are no more. */
bool board_measure(void *readings, size_t bytes, int *truth);

/* A page of flash, and writing to it. */
const void *board_stored(void);
void board_store(const void *block, size_t bytes);

void board_say(const char *text);
void board_report(const char *what, unsigned number);
_Noreturn void board_stop(const char *fault);
