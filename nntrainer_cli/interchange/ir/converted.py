"""A whole external graph as layers: its inputs, its outputs, and what had to be rejected."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nntrainer_cli.config.limits import MAX_LAYERS
from nntrainer_cli.config.values import format_size
from nntrainer_cli.data.pixel_scale import UNKNOWN_SCALE, PixelScale, is_image_shape
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.ir.node import IrNode, Value, natural_dims, tidy
from nntrainer_cli.interchange.ir.sections import Written, in_order, without_repeats
from nntrainer_cli.ops.tensor import Shape

_MAX_WEIGHT_BYTES = 4 << 30


@dataclass(frozen=True)
class GraphInput:
    """An input of the external model."""

    shape: Shape  # of one sample
    dtype: np.dtype[Any]
    layer: IrNode
    #: The least and the greatest value that it can stand for, if it is quantised.
    bounds: tuple[float, float] | None = None

    @staticmethod
    def of(name: str, shape: Shape, dtype: np.dtype[Any], path: Path) -> GraphInput:
        try:
            dims = natural_dims(shape)
            return GraphInput(
                shape, dtype, IrNode(tidy(name) or "input", "input", (), dims, {"input_shape": dims})
            )
        except ValueError as error:
            raise InputError(f"the input '{name}' is too large: {error}", location=path) from None


@dataclass
class Converted:
    written: Written
    graph_inputs: dict[str, GraphInput]
    #: The layers that give the outputs, by the outputs' names.
    outputs: list[tuple[str, IrNode]]
    #: The only batch size that the external model takes, if there is one.
    batch_size: int | None
    preprocessing: Preprocessing | None = None
    #: What a user of the model file must know, in lines of a comment.
    notes: Sequence[str] = ()
    #: Of a quantized graph: the operators whose codes `compute_type = INT8` does not give, each with the reason.
    inexact_operators: Sequence[str] = ()

    def get_image_feed(self) -> GraphInput | None:
        """Return the input, if there is only one and the image readers can feed it."""
        feed, *others = self.graph_inputs.values()
        return feed if not others and is_image_shape(feed.shape) else None

    def record_pixel_scale(self, requested: PixelScale | None, stated: PixelScale | None, path: Path) -> None:
        """Store the scale that `--pixel-scale` requested, or else that the file states, or that neither is known."""
        feed = self.get_image_feed()
        if requested and not (feed and len(requested.mean) in (1, feed.shape[0])):
            shapes = ", ".join(str(each.layer.dims) for each in self.graph_inputs.values())
            channels = "3" if len(requested.mean) > 1 else "1 or 3"
            raise InputError(
                f"--pixel-scale needs one image input of {channels} channels, not {shapes}", location=path
            )
        keys = self.preprocessing.keys if self.preprocessing else {}
        if requested and keys and "pixel_scale" not in keys:
            raise InputError("the model's metadata has its preprocessing; omit --pixel-scale", location=path)
        if feed and (requested or not keys):
            if not stated and feed.dtype == np.uint8:
                stated = PixelScale.from_range(0, 255)
            self.preprocessing = Preprocessing.from_keys(
                {"pixel_scale": tuple(requested or stated or ()) or UNKNOWN_SCALE}
            )


class UnsupportedFeatures:
    """All that is unsupported in a model, to be listed at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._names: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, operator: str, reason: object, name: str) -> None:
        self._names[f"{operator}: {reason}" if str(reason) else operator].append(name)

    def format_lines(self) -> list[str]:
        return [
            f"{what} ({f'{len(names)} nodes, the first ' if len(names) > 1 else ''}'{names[0]}')"
            for what, names in self._names.items()
        ]

    def report(self) -> None:
        if self._names:
            raise InputError(
                "\n  ".join(["unsupported operators:", *self.format_lines()]), location=self._path
            )


def check_weights(shapes: Iterable[Shape], path: Path) -> None:
    """Before any is read or made. A small file can use one constant many times, and each use is a weight."""
    if (size_bytes := 4 * sum(map(math.prod, shapes))) > _MAX_WEIGHT_BYTES:
        raise InputError(
            f"the weights would take {format_size(size_bytes)}; the limit is 4 GiB", location=path
        )


def finished(
    outputs: Sequence[tuple[str, Value]], path: Path
) -> tuple[list[IrNode], list[tuple[str, IrNode]]]:
    """The layers that the outputs need, in order, and the one that gives each output.

    A model's outputs are the layers that nothing reads, so each of several gets a layer of its own.
    """
    ends = [value.layer_as(natural_dims(value.shape)) for _, value in outputs]
    if len(ends) > 1:
        ends = [
            IrNode(tidy(name) or "output", "identity", (end,), end.dims)
            for (name, _), end in zip(outputs, ends, strict=True)
        ]
    check_weights((each.shape for layer in in_order(ends) for each in layer.weights.values()), path)
    layers, ends = without_repeats(ends)
    if len(layers) > MAX_LAYERS:
        raise InputError(
            f"the model would have {len(layers)} layers; the limit is {MAX_LAYERS}", location=path
        )
    return layers, [(name, end) for (name, _), end in zip(outputs, ends, strict=True)]
