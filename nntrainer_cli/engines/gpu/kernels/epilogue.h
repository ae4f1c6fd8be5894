/* What becomes of a matmul's sums: FUNCTION(sum * scale + shift + residual) where gate > 0 or, in a routine that is
 * given a rule, the update of y with the sum as its gradient. Scale and shift have a value for each column. */
#include "activation.h"
#include "rule.h"

typedef struct {
    __global float *y;
    const __global float *scale, *shift, *residual, *gate;
#ifdef ADAM
    Rule rule;
#endif
} Epilogue;

#ifdef ADAM
#define GIVEN_EPILOGUE LITERAL(Epilogue){y, 0, 0, 0, 0, GIVEN_RULE}
#else
#define GIVEN_EPILOGUE LITERAL(Epilogue){y, scale, shift, residual, gate}
#endif

/* For up to four elements of a row of y, from `at` on. */
INLINE void apply_epilogue(Epilogue epilogue, int at, int column, int count, float4 sums) {
#ifdef ADAM
    apply_rule(epilogue.rule, epilogue.y, at, count, WHOLE_Y, sums);
#else
    if (epilogue.scale) sums *= load_vec4(epilogue.scale + column, count, WHOLE_Y);
    if (epilogue.shift) sums += load_vec4(epilogue.shift + column, count, WHOLE_Y);
    if (epilogue.residual) sums += load_vec4(epilogue.residual + at, count, WHOLE_Y);
    sums = EACH_OF_FOUR(FUNCTION, sums);
    if (epilogue.gate) sums *= select((float4)0, (float4)1, load_vec4(epilogue.gate + at, count, WHOLE_Y) > 0);
#ifdef GATE_LIMIT
    if (epilogue.gate) sums *= select((float4)0, (float4)1, load_vec4(epilogue.gate + at, count, WHOLE_Y) < GATE_LIMIT);
#endif
    store_vec4(epilogue.y + at, count, WHOLE_Y, sums);
#endif
}
