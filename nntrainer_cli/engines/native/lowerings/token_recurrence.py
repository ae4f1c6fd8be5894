"""The short convolution and the gated delta rule of hybrid language models."""

from typing import Any

from nntrainer_cli.engines.native.routines import add_routine
from nntrainer_cli.ops.causal_convolution import (
    CausalConvolution,
    CausalConvolutionGradient,
    CausalConvolutionWeightGradient,
    StatefulCausalConvolution,
)
from nntrainer_cli.ops.delta_rule import DeltaRule, DeltaRuleGradient, StatefulDeltaRule
from nntrainer_cli.ops.kernel import Kernel


def _get_stateless_settings(kernel: Kernel) -> dict[str, Any]:
    """The routines infer `has_bias` from their operands."""
    return {name: value for name, value in vars(kernel).items() if name != "has_bias"} | {"slot_count": 0}


_CONVOLVED, _GATES = "x[rows,width] weight[_,taps] bias positions", "qkv[rows,_] log_decay beta positions"
for op_type, routine, operands in (
    (CausalConvolution, "causal_convolution", f"{_CONVOLVED} y"),
    (CausalConvolutionGradient, "causal_convolution_gradient", "dy[rows,width] weight[_,taps] positions dx"),
    (
        CausalConvolutionWeightGradient,
        "causal_convolution_weight_gradient",
        "dy[rows,width] x positions dweight dbias",
    ),
    (DeltaRule, "delta_rule", f"{_GATES} y"),
    (DeltaRuleGradient, "delta_rule_gradient", f"dy {_GATES} dqkv dlog_decay dbeta"),
):
    add_routine(op_type, routine, operands, _get_stateless_settings)
add_routine(
    StatefulCausalConvolution,
    "causal_convolution",
    f"{_CONVOLVED} slots states[slot_count,_,_] y",
    lambda kernel: {"steps": 1},
)
add_routine(StatefulDeltaRule, "delta_rule", f"{_GATES} slots states[slot_count,_,_,_] y")
