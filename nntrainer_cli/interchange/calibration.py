"""Folding a classifier's calibration into its last dense layer, so that an exported or int8 model needs no operator."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data.preprocessing import CALIBRATION_KEYS, Preprocessing
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.calibration.transform import Calibrate


def _can_absorb(node: LayerNode) -> bool:
    """A layer with several readers feeds them through a `multiout`, so this one's only reader is the head."""
    is_own_float = all(
        len(weight.users) == 1 and not weight.has_int8_codes for weight in node.weights.values()
    )
    return node.layer.is_dense and "bias" in node.weights and is_own_float and not node.quantization


def _read_folded(source: WeightSource, calibration: Calibrate, role: str, start: int, count: int) -> Array:
    offsets = calibration.offsets[start : start + count] if role == "bias" else 0.0
    return np.asarray(np.ravel(source(start, count)) * calibration.scale + offsets, np.float32)


def fold_calibrations(
    model: CompiledModel, stored: Preprocessing, sources: Mapping[str, WeightSource]
) -> tuple[dict[str, WeightSource], dict[int, Calibrate]]:
    """Return the new `sources`, and by the index of their outputs the calibrations that no layer can absorb."""
    folded, remaining = dict(sources), {}
    tasks = (task for task in model.bind_output_tasks(stored) for _ in task.head.node.output_dims)
    for index, task in enumerate(tasks):
        if not (task.decision_rule and (calibration := task.decision_rule.calibration)):
            continue
        inputs = task.head.node.inputs
        if not (inputs and _can_absorb(node := model.graph.by_name[inputs[0].name])):
            remaining[index] = calibration
            continue
        for role, weight in node.weights.items():
            if role != "loraA":  # Scaling one factor scales the adapter.
                folded[weight.name] = partial(_read_folded, sources[weight.name], calibration, role)
    return folded, remaining


def drop_calibrations(stored: Preprocessing) -> Preprocessing:
    heads = {
        name: {key: value for key, value in state.items() if key not in CALIBRATION_KEYS}
        for name, state in stored.heads.items()
    }
    return replace(stored, heads=heads)
