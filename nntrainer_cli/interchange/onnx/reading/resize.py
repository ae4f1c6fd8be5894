"""Resize, and Upsample, which came before it."""

from collections.abc import Callable

import numpy as np

from nntrainer_cli.interchange.ir import resize
from nntrainer_cli.interchange.ir.node import Operand, Value, require
from nntrainer_cli.interchange.ir.shapes import resized
from nntrainer_cli.interchange.onnx.reading.folding import require_makeable
from nntrainer_cli.interchange.onnx.reading.node import Node, converts, folds
from nntrainer_cli.ops.tensor import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def _word(node: Node, attribute: str, otherwise: str) -> str:
    return str(node.get(attribute, otherwise.encode()).decode(errors="replace"))


def _targets(node: Node) -> dict[int, tuple[int, float]]:
    """The new size and the scale of each axis that is named."""
    shape = node.full_shape()
    axes = [range(len(shape))[axis] for axis in node.get("axes", range(len(shape)))]
    scales, sizes = node.optional(2 if node.opset >= 11 else 1, "scales"), node.integers(3)
    if bool(sizes) == (scales is not None and scales.size > 0) or len(set(axes)) < len(axes):
        raise ValueError("expected either scales or sizes, one for each axis")
    if sizes:
        return {axis: (size, size / shape[axis]) for axis, size in zip(axes, sizes, strict=True)}
    assert scales is not None
    pairs = zip(axes, scales.astype(np.float32), strict=True)
    return {axis: (int(np.float32(shape[axis]) * scale), float(scale)) for axis, scale in pairs}


def _places(node: Node, pixels: int, outputs: int, scale: float) -> Array:
    """In float32, as runtimes have it: that decides to which side an output goes that lies between two pixels."""
    steps, factor = np.arange(outputs, dtype=np.float32), np.float32(scale)
    mode = _word(node, "coordinate_transformation_mode", "asymmetric")
    if mode == "asymmetric":
        return steps / factor
    if mode == "tf_half_pixel_for_nn":
        return (steps + 0.5) / factor
    if mode == "align_corners":
        # The specification divides by the size before it is rounded down, and runtimes by the one after.
        require(np.isclose(scale * pixels, outputs), "align_corners with a scale that gives no whole size")
        return steps * (pixels - 1) / max(1, outputs - 1)
    if mode == "pytorch_half_pixel" and outputs == 1:
        return steps
    require(
        mode in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"),
        f"coordinate_transformation_mode = {mode}",
    )
    offset = pixels / 2 * (1 - outputs / (scale * pixels)) if mode == "half_pixel_symmetric" else 0
    return (steps + 0.5) / factor - 0.5 + offset


def _shares(node: Node, pixels: int, outputs: int, scale: float) -> Array:
    resize.require_resizable(pixels, outputs)
    mode, places = _word(node, "mode", ""), _places(node, pixels, outputs, scale)
    if mode == "nearest":
        require(node.opset >= 11 or scale >= 1, "shrinking by nearest before opset 11")
        rounding = _word(node, "nearest_mode", "floor")
        require(rounding in _ROUNDINGS, f"nearest_mode = {rounding}")
        return resize.nearest_shares(_ROUNDINGS[rounding](places), pixels)
    require(mode in ("linear", "cubic"), f"mode = {mode}")
    if mode == "linear":
        return resize.linear_shares(places.astype(float), pixels)
    return resize.cubic_shares(
        places.astype(float), pixels, node.get("cubic_coeff_a"), node.get("exclude_outside")
    )


# On constants, it fits a table of positions to the image's size.
@folds("Resize", "Upsample")
@converts("Resize", "Upsample")
def _resize(node: Node) -> Operand:
    x, shape = node.operand(), node.full_shape()
    require(node.opset >= 7, "its form before opset 7")
    require(x.dtype.kind == "f", f"of {x.dtype}")
    # Each of these matters only in a mode that asks for it.
    node.accept("mode", "coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a", "exclude_outside")
    node.accept("extrapolation_value")
    for axis, (size, scale) in _targets(node).items():
        if (size, scale) == (shape[axis], 1):
            continue
        shares = _shares(node, shape[node.axis(axis)], size, scale)
        if isinstance(x, Value):
            x = resize.resample(node.name, x, axis, shares)
        else:
            require_makeable(resized(x.shape, axis, size))
            x = np.moveaxis(np.tensordot(shares, x, (1, axis)), 0, axis).astype(x.dtype)
    return x
