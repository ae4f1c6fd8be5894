/* The ways in which `product` computes a result that is too thin for its tiles. */
#pragma once

#include "gemm.h"

enum { ROW_COLUMNS = 4096 }; /* of a single row, whose sums then stay in the first-level cache */

/* Where `takes_dots` holds. */
void multiply_by_dots(const Gemm *p);

/* A single row, by a b that lies in rows or in panels. `scratch` holds the sums of up to ROW_COLUMNS columns. */
void multiply_row(const Gemm *p, float *scratch);

/* A single row, by a packed b. Returns the columns that are done: those of the whole panels. */
long multiply_row_by_packed(const Gemm *p);
