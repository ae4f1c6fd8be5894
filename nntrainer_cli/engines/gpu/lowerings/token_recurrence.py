"""The short convolution and the gated delta rule of hybrid language models."""

from typing import Any

from nntrainer_cli.engines.gpu.routines import divide_up, for_each, group_size, implements
from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.causal_convolution import (
    CausalConvolution,
    CausalConvolutionGradient,
    CausalConvolutionWeightGradient,
    StatefulCausalConvolution,
)
from nntrainer_cli.ops.delta_rule import DeltaRule, DeltaRuleGradient, StatefulDeltaRule
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor

_STATELESS = {"slots": None, "slot_count": 0, "states": None}
_CONVOLVED = "x[rows,width] weight[_,taps] bias positions"
_GATED = "qkv[rows,_] log_decay beta positions"
#: The gradient of the delta rule stores a state for so many tokens.
_ANCHOR_INTERVAL = 64


def _convolve(device: Device, routine: str, item_count: int, arguments: dict[str, Any]) -> Launch:
    return for_each(device, item_count, f"causal_convolution.{routine}", **_STATELESS | arguments)


@implements(CausalConvolution)
def _lower_convolution(device: Device, kernel: CausalConvolution, *tensors: Any) -> Launch:
    return _convolve(device, "forward", tensors[0].size, named(f"{_CONVOLVED} y", tensors) | vars(kernel))


@implements(StatefulCausalConvolution)
def _lower_stateful_convolution(device: Device, _: StatefulCausalConvolution, *tensors: Any) -> list[Launch]:
    arguments = named(f"{_CONVOLVED} slots states[slot_count,_,_] y", tensors) | {"steps": 1}
    return [
        _convolve(device, routine, tensors[0].size, arguments) for routine in ("forward", "update_history")
    ]


@implements(CausalConvolutionGradient)
def _lower_convolution_gradient(device: Device, kernel: CausalConvolutionGradient, *tensors: Any) -> Launch:
    arguments = named("dy[rows,width] weight[_,taps] positions dx", tensors) | vars(kernel)
    return _convolve(device, "gradient", tensors[0].size, arguments)


@implements(CausalConvolutionWeightGradient)
def _lower_weight_gradient(device: Device, kernel: CausalConvolutionWeightGradient, *tensors: Any) -> Launch:
    arguments = named("dy[rows,width] x positions dweight[_,taps] dbias", tensors)
    arguments["steps"] = kernel.steps
    return _convolve(device, "weight_gradient", arguments["dweight"].size, arguments)


class _DeltaRuleLaunches:
    """Creates the launches of one call, which all get the same arguments."""

    def __init__(
        self, device: Device, kernel: DeltaRule | DeltaRuleGradient, arguments: dict[str, Any]
    ) -> None:
        # Few threads in a group, since each holds a column of the state in registers.
        self._thread_count = group_size(device, 32)
        scaled = temporary(arguments["rows"], 2 * kernel.key_heads * kernel.key_depth)
        sizes = {"KEY_DEPTH": kernel.key_depth, "VALUE_DEPTH": kernel.value_depth, "steps": kernel.steps}
        heads = {"key_heads": kernel.key_heads, "value_heads": kernel.value_heads}
        self._arguments: dict[str, Any] = _STATELESS | sizes | heads | {"scaled": scaled} | arguments

    def create_launch(self, routine: str, threads_per_row: int, **arguments: Any) -> Launch:
        grid = {
            "groups": divide_up(self._arguments["rows"] * threads_per_row, self._thread_count),
            "THREADS": self._thread_count,
        }
        return Launch(f"delta_rule.{routine}", **grid | self._arguments | arguments)


@implements(DeltaRule, StatefulDeltaRule)
def _lower_delta_rule(device: Device, kernel: DeltaRule, *tensors: Any) -> list[Launch]:
    state_names = "slots states[slot_count,_,_,_]" if kernel.mutates else ""
    launches = _DeltaRuleLaunches(device, kernel, named(f"{_GATED} {state_names} y", tensors))
    return [
        launches.create_launch("scale_lengths", 2 * kernel.key_heads),
        launches.create_launch("forward", tensors[-1].shape[1], gives_errors=False),
    ]


@implements(DeltaRuleGradient)
def _lower_delta_rule_gradient(
    device: Device, kernel: DeltaRuleGradient, dy: Tensor, *tensors: Any
) -> list[Launch]:
    (row_count, value_columns), key_columns = dy.shape, kernel.value_heads * kernel.key_depth
    arguments = named(f"{_GATED} dqkv dlog_decay dbeta", tensors) | {"dy": dy}
    arguments |= {name: temporary(*dy.shape) for name in ("errors", "dupdates")}
    arguments |= {name: temporary(row_count, key_columns) for name in ("dq", "dk", "dlog_decays")}
    anchors = temporary(divide_up(row_count, _ANCHOR_INTERVAL), *kernel.state_shape)
    launches = _DeltaRuleLaunches(device, kernel, arguments)
    return [
        launches.create_launch("scale_lengths", 2 * kernel.key_heads),
        launches.create_launch("forward", value_columns, y=arguments["errors"], gives_errors=True),
        launches.create_launch("backpropagate_values", value_columns),
        launches.create_launch(
            "backpropagate_keys", key_columns, anchors=anchors, ANCHOR_INTERVAL=_ANCHOR_INTERVAL
        ),
        launches.create_launch("sum_gate_gradients", kernel.value_heads),
        launches.create_launch("backpropagate_lengths", 2 * kernel.key_heads),
    ]
