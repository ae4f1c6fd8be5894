"""Layers before they have their final names, and the tensors of the external graph that they give."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from nntrainer_cli.config.limits import MAX_ELEMENTS
from nntrainer_cli.config.values import Dims
from nntrainer_cli.ops.tensor import Array, Shape

#: The most elements of a constant that the import makes itself, as opposed to one that the file holds.
MAX_MADE_ELEMENTS = 1 << 24
#: The type of a node that rounds its input to int8 codes. It becomes a key of the layer before it.
ROUNDING = "quantization"
_FLOAT = np.dtype(np.float32)


class UnsupportedError(Exception):
    """A valid feature, such as a use of an operator, that the other format cannot express. The message names it."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def tidy(text: str) -> str:
    """As a layer may be named."""
    return re.sub(r"[^-a-z0-9_.]+", "_", text.lower()).strip("-_.")[:200]


class Unread(Protocol):
    """A weight that stays in its file until `np.asarray` asks for it."""

    @property
    def shape(self) -> Shape: ...

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array: ...


@dataclass(frozen=True, eq=False)
class IrNode:
    """A layer. It never changes: a fusion makes a new one, and what no output needs is dropped at the end."""

    name: str
    type: str
    inputs: tuple[IrNode, ...]
    dims: Dims
    keys: dict[str, object] = field(default_factory=dict)
    weights: dict[str, Array | Unread] = field(default_factory=dict)
    #: Which output of its inputs it reads.
    reads: int = 0
    #: The layer whose weights it uses, which one of its inputs must depend on.
    shares: IrNode | None = None
    #: Of a ROUNDING node after a layer with int8 weights: their scale for each output channel.
    weight_scales: Array | None = None

    def __post_init__(self) -> None:
        if min(self.dims) < 1 or self.dims.size > MAX_ELEMENTS:
            raise ValueError(f"a sample would have the shape {self.dims}")
        for values in self.weights.values():
            if isinstance(values, np.ndarray):
                require_fit(values)

    def weight(self, role: str) -> Array:
        return np.asarray(self.weights[role])

    @property
    def source(self) -> IrNode:
        """The layer that makes the values, if this one only gives them another shape."""
        return self.inputs[0].source if self.type in ("flatten", "reshape") else self


@dataclass(frozen=True)
class Value:
    """The output of `layer`, seen in another shape with the same order of elements.

    Reshaping so adds no layer until one needs the result.
    """

    layer: IrNode
    #: Its shape in the external graph for a batch of one sample.
    shape: Shape
    #: Its type in that graph, which the walk fills in. The layer gives float32 whatever this is.
    dtype: np.dtype[Any] = _FLOAT
    #: If this is an image with zeros around it: the image, and the amounts (top, bottom, left, right).
    unpadded: tuple[Value, Shape] | None = None
    #: If this only repeats another value along axes of size 1: that value.
    unexpanded: Value | None = None

    @staticmethod
    def of(layer: IrNode, shape: Sequence[int]) -> Value:
        assert math.prod(shape) == layer.dims.size
        return Value(layer, tuple(map(int, shape)))

    def view(self, shape: Sequence[int]) -> Value:
        return Value.of(self.layer, shape)

    def then(self, name: str, kind: str, **keys: object) -> Value:
        """After a layer that works on each element."""
        return Value.of(IrNode(name, kind, (self.layer,), self.layer.dims, keys), self.shape)

    def activated(self, name: str, function: str) -> Value:
        return self.then(name, "activation", activation=function)

    def sample(self, *ranks: int) -> Shape:
        """The shape of one sample. The whole must have one of `ranks`, if any are given."""
        require(self.shape[0] == 1, "its first axis is not the batch")
        require(not ranks or len(self.shape) in ranks, f"an input with {len(self.shape)} axes")
        return self.shape[1:]

    def around(self, first: int, last: int) -> Dims:
        """The sizes before, from and after a run of axes, both ends included."""
        parts = self.shape[:first], self.shape[first : last + 1], self.shape[last + 1 :]
        return Dims(*map(math.prod, parts))

    def place(self, axis: int) -> tuple[Dims, int]:
        """A shape in which an axis stands alone, and its number there. The layer's own, if that will do."""
        expected, own = self.around(axis, axis), self.layer.dims
        for number in (1, 2, 3):
            if (math.prod(own[: number - 1]), own[number - 1]) == expected[:2]:
                return own, number
        return expected, 2

    def layer_as(self, dims: Dims) -> IrNode:
        """A layer whose output is this value, in the shape `dims`."""
        layer = self.layer if dims == self.layer.dims else self.layer.source
        if dims == layer.dims:
            return layer
        assert dims.size == layer.dims.size
        if dims.size == dims.width:
            return IrNode(f"{layer.name}_flat", "flatten", (layer,), dims)
        return IrNode(f"{layer.name}_shaped", "reshape", (layer,), dims, {"target_shape": dims})


Operand = Value | Array


def natural_dims(shape: Shape) -> Dims:
    """Aligned to the right, as in a model file; further axes join the channels."""
    sizes = (1, 1, 1, *shape)
    return Dims(math.prod(sizes[:-2]), *sizes[-2:])


def grouped(own: Shape, shape: Shape, dims: Dims) -> Dims | None:
    """`own`, which broadcasts to `shape`, as three sizes that broadcast to `dims`, if there are such."""
    # Adjacent axes that are alike: their size together, and whether `own` has them.
    runs: list[list[int]] = []
    for size, has in zip(shape, own, strict=True):
        if size > 1 and runs and runs[-1][1] == (has > 1):
            runs[-1][0] *= size
        elif size > 1:
            runs.append([size, has > 1])
    sizes = []
    for size in dims:
        if size > 1 and (not runs or runs[0][0] % size):
            return None
        sizes.append(size if size > 1 and runs[0][1] else 1)
        if size > 1:
            runs[0][0] //= size
            runs = runs[runs[0][0] == 1 :]
    return Dims(*sizes)


def require_fit(values: Array) -> None:
    """That float32 holds a constant: whole numbers exactly, and others without overflow."""
    if values.dtype.kind in "iu":
        largest = max(-int(values.min(initial=0)), int(values.max(initial=0)))
        require(largest <= 1 << 24, "an integer beyond 2^24, which float32 cannot hold exactly")
    elif values.dtype == np.float64:
        fits = np.isinf(values.astype(np.float32)) == np.isinf(values)
        require(fits.all(), "a constant that is too large for float32")


def constant(owner: str, values: Array) -> IrNode:
    """A layer that gives `values` [channel, height, width] for every sample."""
    dims, name = Dims(*values.shape), f"{owner}_constant"
    if (infinite := np.isinf(values)).any():
        # In a weight file an infinity means damage, so it is made as 1 / 0. The rest is divided by 1.
        numerator = constant(f"{owner}_numerator", np.where(infinite, np.sign(values), values))
        return IrNode(name, "divide", (numerator, constant(f"{owner}_divisor", ~infinite)), dims)
    return IrNode(name, "weight", (), dims, {"dim": dims, "constant": True}, {"weight": values})


def layer_of(owner: str, operand: Operand, dims: Dims) -> IrNode:
    """A layer that gives the operand in the shape `dims`."""
    return operand.layer_as(dims) if isinstance(operand, Value) else constant(owner, operand.reshape(dims))


def constant_of(layer: IrNode) -> Array | None:
    """What `constant` was given, if it made this layer."""
    source = layer.source
    if source.type == "weight":
        return source.weight("weight").reshape(layer.dims)
    if source.type == "divide" and all(each.type == "weight" for each in source.inputs):
        numerator, divisor = (each.weight("weight") for each in source.inputs)
        with np.errstate(all="ignore"):
            return np.asarray(numerator / divisor).reshape(layer.dims)
    return None


def number_of(layer: IrNode) -> float:
    """A constant's only value; NaN for any other layer."""
    values = constant_of(layer) if layer.dims.size == 1 else None
    return math.nan if values is None else float(values.item())
