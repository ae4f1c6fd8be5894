"""The ONNX rule of each transform: nodes before and after the model's own."""

import math
from collections.abc import Iterable
from typing import assert_never

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.features.column_transforms import (
    BEFORE_IMPUTATION,
    ColumnTransform,
    Cyclic,
    EncodeColumns,
    Identity,
    MissingIndicator,
    OneHot,
    PiecewiseLinear,
)
from nntrainer_cli.data.features.transforms import (
    Destandardize,
    Reshape,
    Standardize,
    Transform,
)
from nntrainer_cli.interchange.onnx.writing.writer import Writer
from nntrainer_cli.tasks.calibration.transform import Calibrate


def write_transforms(writer: Writer, transforms: Iterable[Transform], x: str, dims: Dims) -> str:
    """Apply `transforms` to the value `x`, and return the name of the result, whose samples have shape `dims`."""
    for transform in transforms:
        match transform:
            case EncodeColumns():
                x = _write_encode_columns(writer, transform, x)
            case Reshape(channels_last=False):
                x = writer.reshape(x, (-1, *transform.dims))
            case Reshape((channel, height, width)):
                x = writer.op("Transpose", writer.reshape(x, (-1, height, width, channel)), perm=[0, 3, 1, 2])
            case Standardize(scale=scale):
                operands = (None if scale == 1 else scale, *transform.operands)
                for operator, operand in zip(("Mul", "Sub", "Div"), operands, strict=True):
                    x = x if operand is None else writer.op(operator, x, writer.constant(operand))
            case Destandardize(mean, std):
                x = writer.op("Mul", x, writer.constant(np.resize(std, dims)))
                x = writer.op("Add", x, writer.constant(np.resize(mean, dims)))
    return x


def write_calibration(writer: Writer, calibration: Calibrate, x: str) -> str:
    op, floor = writer.op, calibration.floor
    logits = op("Log", op("Add", x, floor))
    if (
        not calibration.is_softmax
    ):  # Relu keeps a runtime from adding `floor` to 1, where it would be rounded away.
        logits = op("Sub", logits, op("Log", op("Add", op("Relu", op("Sub", 1.0, x)), floor)))
    logits = op("Add", op("Mul", logits, calibration.scale), writer.constant(calibration.offsets))
    return op("Softmax", logits, axis=-1) if calibration.is_softmax else op("Sigmoid", logits)


def _write_encode_columns(writer: Writer, table: EncodeColumns, rows: str) -> str:
    """`rows` is [batch, 1, window, columns]."""
    imputed = _write_imputation(writer, table, rows) if table.fill_values else rows
    outputs = []
    for transform in table.transforms:
        source = rows if isinstance(transform, BEFORE_IMPUTATION) else imputed
        column = writer.op("Gather", source, writer.integers(transform.column), axis=3)
        outputs.append(_write_column_transform(writer, transform, column))
    return writer.op("Concat", *outputs, axis=3)


def _write_imputation(writer: Writer, table: EncodeColumns, rows: str) -> str:
    """Forward fill in log2(window) steps, each of which doubles the distance that it covers."""
    for power in range((table.window - 1).bit_length()):
        indices = writer.integers(*(max(0, row - 2**power) for row in range(table.window)))
        rows = writer.op("Where", writer.op("IsNaN", rows), writer.op("Gather", rows, indices, axis=2), rows)
    return writer.op("Where", writer.op("IsNaN", rows), writer.constant(table.fill_values), rows)


def _write_column_transform(writer: Writer, transform: ColumnTransform, x: str) -> str:
    op, constant = writer.op, writer.constant
    match transform:
        case Identity():
            return x
        case MissingIndicator():
            return writer.cast(op("IsNaN", x))
        case OneHot(width=width):
            return writer.cast(op("Equal", x, constant(np.arange(width))))
        case PiecewiseLinear(width=width, intervals=intervals):
            starts, lengths = zip(*intervals, *[(0, 1)] * (width - len(intervals)), strict=True)
            fractions = op("Clip", op("Div", op("Sub", x, constant(starts)), constant(lengths)), 0.0, 1.0)
            return op("Mul", op("Sub", fractions, 0.5), constant(np.arange(width) < len(intervals)))
        case Cyclic(period=period):
            angle = op("Mul", op("Div", op("Mod", x, period, fmod=1), period), math.tau)
            return op("Sin", op("Add", angle, constant([0, math.pi / 2])))
    assert_never(transform)
