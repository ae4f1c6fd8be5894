/* The column transforms: from raw rows to an input. */
#include "plan.h"

/* NaN takes the previous value in the window or, if there is none, the column's fill value. */
static double impute_value(const @reading@ *rows, size_t row, size_t column) {
    const @reading@ *cell = rows + row * MODEL_FEATURES + column;
    if (!model_table.fill) return *cell;
    for (; row && isnan(*cell); row--) cell -= MODEL_FEATURES;
    return isnan(*cell) ? model_table.fill[column] : *cell;
}

static double encode_value(const Encoding *encoding, const @reading@ *rows, size_t row) {
    const @reading@ raw = rows[row * MODEL_FEATURES + encoding->column];
    const double value = impute_value(rows, row, encoding->column);
    switch (encoding->kind) {
    case IDENTITY: return value;
    case EQUALS: return raw == encoding->from;
    case IS_MISSING: return isnan(raw) != 0;
    case RAMP:
        if (value <= encoding->from) return -0.5;
        return value >= encoding->from + encoding->length ? 0.5 : (value - encoding->from) / encoding->length - 0.5;
#if CYCLIC
    case SINE: return sin(6.283185307179586 * fmod(value / encoding->length, 1));
    case COSINE: return cos(6.283185307179586 * fmod(value / encoding->length, 1));
#endif
    default: return 0;
    }
}

void model_encode(const @reading@ *rows, float *input) {
    const Table *table = &model_table;
    for (size_t row = 0; row < MODEL_WINDOW; row++)
        for (size_t i = 0; i < table->count; i++)
            input[table->channels_first ? i * MODEL_WINDOW + row : row * table->count + i] =
                encode_value(&table->encodings[i], rows, row);
}
