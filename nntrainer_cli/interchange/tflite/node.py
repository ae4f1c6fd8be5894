"""One operator of the graph, as the rule that converts it sees it.

TFLite has its images as [1, height, width, channels], and layers have the channels first. So each tensor of four
axes is *held* with its channels first, and only a rule that depends on the order of the elements turns it back.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tflite

from nntrainer_cli.interchange.ir.int8 import round_layer
from nntrainer_cli.interchange.ir.node import (
    Operand,
    UnsupportedError,
    Value,
    constant,
    natural_dims,
    require,
    tidy,
)
from nntrainer_cli.interchange.ir.shapes import transpose
from nntrainer_cli.interchange.rules import RuleTable
from nntrainer_cli.interchange.tflite.file import Operator, Stored, Tensor
from nntrainer_cli.interchange.tflite.int8 import get_data_tensors, get_quantization, get_weight_scales
from nntrainer_cli.ops.tensor import Array, Shape

Bounds = tuple[float, float]
ANY: Bounds = (-math.inf, math.inf)
#: The activations that only set bounds, by the names that they have as operators and as options.
CLAMPS: dict[str, Bounds] = {
    "NONE": ANY,
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}
CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_FUSED = {number: name for name, number in vars(tflite.ActivationFunctionType).items() if name.isupper()}
#: The operations whose module is the best name for what the converter has fused with them.
_WEIGHTED = re.compile(r"(conv2d|convolution|depthwise|matmul)[_\d]*", re.IGNORECASE)


def held(name: str, x: Value) -> Value:
    return transpose(f"{name}_channels_first", x, CHANNELS_FIRST) if len(x.shape) == 4 else x


def plain(x: Value) -> Value:
    return transpose(f"{x.layer.name}_channels_last", x, CHANNELS_LAST) if len(x.shape) == 4 else x


def plain_shape(shape: Shape) -> Shape:
    return tuple(shape[axis] for axis in CHANNELS_LAST) if len(shape) == 4 else shape


def held_order(items: Sequence[int]) -> list[int]:
    """Of something for each axis."""
    return [items[axis] for axis in CHANNELS_FIRST] if len(items) == 4 else list(items)


@dataclass
class Node:
    operator: Operator
    #: Values are held.
    inputs: list[Value | Stored | None]
    #: Whether its layers must round as the operator does, under `compute_type = INT8`.
    is_int8: bool = False
    #: What the rule leaves to be clamped to, and what its result is known to lie within before that.
    clamp: Bounds = ANY
    bounds: Bounds = ANY
    #: Whether each value of its result lies between two of its inputs' values.
    stays_within: bool = False

    @property
    def kind(self) -> str:
        return self.operator.kind

    @cached_property
    def name(self) -> str:
        """The Keras layer's. A tensor is named `model/layer/operation`, or by a list of those that were fused."""
        paths = [each.split("/") for each in self.operator.outputs[0].name.split(";")]
        weight = self.operator.inputs[1:2] if "CONV" in self.kind or self.kind == "FULLY_CONNECTED" else []
        others = [each.name.split(";")[0].split("/") for each in weight if each]
        # Its own comes last: before it may stand another layer's, with which it shared a constant.
        own = (path for path in paths[::-1] + others if weight and _WEIGHTED.fullmatch(path[-1]))
        path = next(own, paths[0])
        return tidy(".".join(path[len(path) > 2 : -1])) or self.kind.lower()

    def options(self, kind: str) -> Any:
        table = self.operator.table
        if table.BuiltinOptionsType() != getattr(tflite.BuiltinOptions, kind) or not table.BuiltinOptions():
            raise ValueError(f"it lacks its {kind}")
        options, place = getattr(tflite, kind)(), table.BuiltinOptions()
        options.Init(place.Bytes, place.Pos)
        return options

    @property
    def has_options(self) -> bool:
        return bool(self.operator.table.BuiltinOptionsType())

    def fuse(self, options: Any) -> None:
        """Note the activation among its options."""
        name = _FUSED.get(options.FusedActivationFunction(), "that the schema does not have")
        require(name in CLAMPS, f"the fused activation {name}")
        self.clamp = CLAMPS[name]

    def _given(self, position: int) -> Value | Stored:
        operand = self.inputs[position] if position < len(self.inputs) else None
        if operand is None:
            raise ValueError(f"its input {position + 1} is missing")
        return operand

    def value(self, position: int = 0) -> Value:
        if not isinstance(operand := self._given(position), Value):
            raise UnsupportedError(f"its input {position + 1} is a constant")
        return operand

    def image(self, position: int = 0) -> Value:
        self.value(position).sample(4)
        return self.value(position)

    def stored(self, position: int) -> Stored:
        if not isinstance(operand := self._given(position), Stored):
            raise UnsupportedError(f"its input {position + 1} is not a constant")
        return operand

    def weight(self, position: int, *order: int) -> Stored:
        stored = self.stored(position)
        require(
            stored.dtype.kind == "f" or stored.scale is not None, f"{stored.dtype} weights without a scale"
        )
        return stored.transposed(*order)

    def bias(self, position: int) -> Array | None:
        """An int8 operator's is in float64, and at the scale of its sums, whatever scale the file gives it."""
        if position >= len(self.inputs) or self.inputs[position] is None:
            return None
        if not self.is_int8:
            return np.asarray(self.weight(position, 0))
        scales = get_weight_scales(self.operator).astype(np.float64)
        input_scale, _ = get_data_tensors(self.operator)[0].grid()
        return np.asarray(self.stored(position).transposed(0).codes() * (input_scale * scales))

    def round_constant(self, values: Array, tensor: Tensor | None) -> Operand:
        """Return a constant operand, which for an int8 operator has the quantization of `tensor`."""
        quantization = get_quantization(tensor) if self.is_int8 and tensor and values.size else None
        if not quantization:
            return values
        layer = constant(self.name, values.reshape(natural_dims(values.shape)))
        return Value.of(round_layer(layer, quantization), values.shape)

    def get_rounded_operands(self) -> list[Operand]:
        """As `operands`, for layers that have an int8 form."""
        return [
            operand if isinstance(operand, Value) else self.round_constant(operand, tensor)
            for operand, tensor in zip(self.operands(), self.operator.inputs, strict=True)
        ]

    def integers(self, position: int) -> list[int]:
        stored = self.stored(position)
        if stored.dtype.kind != "i" or math.prod(stored.shape) > 1024:
            raise ValueError(f"its input {position + 1} is no short list of integers")
        return [int(each) for each in stored.codes().flat]

    def operands(self) -> list[Operand]:
        """All inputs, held so that they broadcast as they did."""
        given = [self._given(position) for position in range(len(self.inputs))]
        rank = max(len(each.shape) for each in given)
        require(rank <= 4, "over four axes")
        operands: list[Operand] = []
        for each in given:
            shape = (1,) * (rank - len(each.shape)) + each.shape
            if isinstance(each, Value):
                operands.append(each if shape == each.shape else held(self.name, each.view(shape)))
            else:
                array = np.asarray(each).reshape(shape)
                operands.append(array.transpose(CHANNELS_FIRST) if rank == 4 else array)
        return operands

    def axis(self, index: int, position: int = 0) -> int:
        """Of an input, as it is held."""
        rank = len(self._given(position).shape)
        axis = range(rank)[index]
        return CHANNELS_FIRST.index(axis) if rank == 4 else axis


RULES = RuleTable[str, Callable[[Node], Value | Sequence[Value]]]()
converts = RULES.register
