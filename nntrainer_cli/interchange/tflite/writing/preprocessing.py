"""The TFLite rule of each transform: operators before and after the model's own."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, assert_never

import numpy as np

from nntrainer_cli.compiler.layout import Layout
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
from nntrainer_cli.data.features.transforms import Destandardize, Reshape, Standardize, Transform
from nntrainer_cli.interchange.tflite.writing.node import (
    Node,
    cast,
    clip,
    combine,
    compare,
    concatenate,
    gather,
    reshape,
    select,
)
from nntrainer_cli.interchange.tflite.writing.writer import Placed
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.calibration.transform import Calibrate


def write_transforms(transforms: Iterable[Transform], x: Placed, dims: Dims) -> Placed:
    """Apply `transforms` to `x`, and return the result, whose sample has the shape `dims`."""
    for transform in transforms:
        match transform:
            case EncodeColumns():
                rows = _write_encode_columns(transform, reshape(x.node, (transform.window, -1)))
                x = Placed(rows, Layout.create(rows.shape))
            case Reshape(channels_last=True):
                channel, height, width = transform.dims
                x = Placed(
                    reshape(x.node, (1, height, width, channel)), Layout.create(transform.dims, (1, 2, 0))
                )
            case Reshape():
                pass
            case Standardize(scale=scale):
                mean, std = transform.operands
                x = _apply_constants(x, dims, MUL=np.array(scale), SUB=mean, DIV=std)
            case Destandardize(mean, std):
                x = _apply_constants(x, dims, MUL=np.resize(std, dims), ADD=np.resize(mean, dims))
            case _:
                assert_never(transform)
    return x


def write_calibration(calibration: Calibrate, x: Node) -> Node:
    """The last axis of `x` has the classes."""
    logits = (x + calibration.floor).apply("LOG")
    if not calibration.is_softmax:
        logits -= (combine("SUB", 1.0, x) + calibration.floor).apply("LOG")
    logits = logits * calibration.scale + np.array(calibration.offsets)
    return logits.apply("SOFTMAX", Beta=1.0) if calibration.is_softmax else logits.apply("LOGISTIC")


def _apply_constants(x: Placed, dims: Dims, **operands: Array | None) -> Placed:
    """Apply the operators that `operands` names, in order, except those that would change nothing."""
    for kind, values in operands.items():
        if values is not None and (values != (kind in ("MUL", "DIV"))).any():
            x = x.with_node(combine(kind, x.node, x.arrange_operand(values, dims)))
    return x


def _write_encode_columns(table: EncodeColumns, rows: Node) -> Node:
    """`rows` is [window, columns]. Transforms of one type share their operators, so a wide table needs no more."""
    imputed = _write_imputation(table, rows) if table.fill_values else rows
    owners = [transform for transform in table.transforms for _ in range(transform.width)]
    parts, output_indices = [], list[int]()
    for transform_type in dict.fromkeys(map(type, owners)):
        indices = [index for index, owner in enumerate(owners) if type(owner) is transform_type]
        source = rows if transform_type in BEFORE_IMPUTATION else imputed
        columns = gather(source, 1, [owners[index].column for index in indices])
        members = [transform for transform in table.transforms if type(transform) is transform_type]
        parts.append(_write_column_transforms(members, columns))
        output_indices += indices
    return gather(concatenate(parts, 1), 1, np.argsort(output_indices))


def _is_nan(x: Node) -> Node:
    return compare("NOT_EQUAL", x, x)


def _write_imputation(table: EncodeColumns, rows: Node) -> Node:
    """Forward fill in log2(window) steps, each of which doubles the distance that it covers."""
    for power in range((table.window - 1).bit_length()):
        rows = select(_is_nan(rows), gather(rows, 0, np.maximum(np.arange(table.window) - 2**power, 0)), rows)
    return select(_is_nan(rows), np.array(table.fill_values), rows)


def _write_column_transforms(transforms: Sequence[Any], x: Node) -> Node:
    """`transforms` have one type. `x` has a copy of a transform's column for each of its outputs."""
    first: ColumnTransform = transforms[0]
    match first:
        case Identity():
            return x
        case MissingIndicator():
            return cast(_is_nan(x))
        case OneHot():
            return cast(compare("EQUAL", x, np.concatenate([np.arange(each.width) for each in transforms])))
        case PiecewiseLinear():
            starts, lengths, is_used = np.transpose(
                [
                    (*each.intervals[index], 1) if index < len(each.intervals) else (0, 1, 0)
                    for each in transforms
                    for index in range(each.width)
                ]
            )
            return combine("MUL", clip((x - starts) / lengths, 0, 1) - 0.5, is_used)
        case Cyclic():
            periods = np.repeat([each.period for each in transforms], 2)
            angles = combine("FLOOR_MOD", x, periods) * (math.tau / periods)
            return (angles + np.tile([0, math.pi / 2], len(transforms))).apply("SIN")
    assert_never(first)
