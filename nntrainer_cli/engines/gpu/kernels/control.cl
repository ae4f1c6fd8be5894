/* The scalars that steer a step, each on one thread. Setting `stopped` ends the step: see source.py. */
#include "wide.h"

ROUTINE(add_term) {
    Wide sum = wide_product(GIVEN_WIDE(factor), from_bits(*term));
    if (!is_first) sum = wide_sum(sum, from_bits(*total));
    *total = to_bits(sum);
    if (guards && !is_finite(sum) && !*stopped) *stopped = stop_code;
}

ROUTINE(require_finite) {
    if (!is_finite(from_bits(*value)) && !*stopped) *stopped = stop_code;
}

ROUTINE(loss_seed) {
    *seed = bits_of(float_of(step[STEP_LOSS_SCALE]) / (divisor * float_of(step[STEP_SAMPLES])));
}

/* The sum of squares may lie beyond a float's range. */
ROUTINE(gradient_factor) {
    Wide squares = has_squares ? from_bits(*factor) : to_wide(0);
    int halved = is_finite(squares) ? max(squares.exponent + 62, 0) / 2 : 0;
    float scale = float_of(step[STEP_LOSS_SCALE]), root = sqrt(to_float_scaled(squares, -2 * halved));
    float norm = root / scale + ldexp(1e-6f, -halved);
    bool clips = limit > 0 && ldexp(limit, -halved) < norm;
    *factor = to_bits(clips ? wide_product(to_wide(limit / norm / scale), wide_scaled(1, -halved)) : to_wide(1 / scale));
}

ROUTINE(constant_loss) {
    *total = to_bits(wide_scaled(samples, 0));
}
