"""Starting from a classifier whose classes have been added to or reduced."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.classes import NameIndex
from nntrainer_cli.errors import warn
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.formats.weight_file import WeightFile
from nntrainer_cli.formats.weights import matches_pattern
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.ops.tensor import Array


def _find_class_axis(old: Sequence[int], new: Sequence[int], counts: tuple[int, int]) -> int | None:
    """Return the only axis on which the shapes differ, if its sizes are the old and the new class `counts`."""
    if len(old) != len(new):
        return None
    axes = [axis for axis, sizes in enumerate(zip(old, new, strict=True)) if sizes[0] != sizes[1]]
    return axes[0] if len(axes) == 1 and (old[axes[0]], new[axes[0]]) == counts else None


def _read_resized(
    file: WeightFile, name: str, axis: int, old_indices: Array, start: int, count: int
) -> Array:
    """A `WeightSource` whose class i is the file's class `old_indices[i]`, or the mean of the kept ones for -1."""
    shape = file.tensors[name].shape
    old_count, new_count, inner_size = shape[axis], len(old_indices), int(np.prod(shape[axis + 1 :]))
    group_size = new_count * inner_size
    first, stop = start // group_size, (start + count - 1) // group_size + 1
    old = file.read(name, first * old_count * inner_size, (stop - first) * old_count * inner_size)
    new = old.reshape(-1, old_count, inner_size)[:, old_indices].astype(np.float32)
    new[:, old_indices < 0] = new[:, old_indices >= 0].mean(axis=1, keepdims=True)
    return new.reshape(-1)[start - first * group_size :][:count]


def resize_head(
    model: CompiledModel,
    file: WeightFile,
    stored: Preprocessing,
    weights: Mapping[str, Weight],
    skip: Collection[str],
) -> dict[str, WeightSource]:
    """Return sources for those `weights` that have a slice for each class, if the model's class count is not `file`'s.

    Classes are matched by name. A new one starts as the mean of the kept ones, so its logit is never the only maximum,
    and the model predicts what it did until it trains.
    """
    old_names, new_names = (
        stored.get_head().get("classes", ()),
        getattr(model.data.training_section, "classes", ()),
    )
    counts = len(old_names), len(new_names)
    if counts[0] == counts[1] or not all(counts):
        return {}
    old_indices = [
        -1 if index is None else index for index in map(NameIndex(old_names).find_index, new_names)
    ]
    if max(old_indices) < 0:
        return {}
    sources: dict[str, WeightSource] = {}
    for name, weight in weights.items():
        if name in file.tensors and not any(matches_pattern(name, pattern) for pattern in skip):
            axis = _find_class_axis(file.tensors[name].shape, weight.shape, counts)
            if axis is not None:
                sources[name] = partial(_read_resized, file, name, axis, np.array(old_indices))
    if sources:
        added_count = old_indices.count(-1)
        warn(
            f"{file.path}: the head keeps {counts[1] - added_count} of its {counts[0]} classes, and gains {added_count}"
        )
    return sources
