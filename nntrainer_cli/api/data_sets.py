"""From the arguments of `Model.train` and `Model.evaluate` to a data set."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from nntrainer_cli.api import arguments
from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data.caller_data import RecordBatches, is_frame, peek_first, to_table
from nntrainer_cli.errors import InputError
from nntrainer_cli.training.arrays import ArraySamples
from nntrainer_cli.training.batching import select_batcher
from nntrainer_cli.training.stream import BatchStream

_UNPAIRED = "pass both inputs and labels, or neither to use the model file's data sections"


def _to_columns(model: CompiledModel, inputs: Any) -> dict[Any, Any] | None:
    """Return `inputs` as columns by name, or None if they are arrays for the model's inputs."""
    section = model.data.training_section
    if not (section and section.accepts_records) or isinstance(inputs, np.ndarray):
        return None
    if isinstance(inputs, Mapping) and inputs.keys() == model.signature.inputs.keys():
        return None
    text_columns = getattr(section, "text", ())
    if text_columns and not (is_frame(inputs) or isinstance(inputs, Mapping)):
        items = list(inputs) if isinstance(inputs, Iterable) else []
        if items and isinstance(items[0], str) and len(text_columns) == 1:
            return {text_columns[0]: items}
        if items and isinstance(items[0], tuple | list) and isinstance(items[0][0], str):
            inputs = [dict(zip(text_columns, item, strict=False)) for item in items]
    if not (table := to_table(inputs)):
        return None
    if isinstance(table, Mapping):
        return dict(table)
    names = dict.fromkeys(name for row in table for name in row)
    return {name: [row.get(name) for row in table] for name in names}


def _add_label_columns(model: CompiledModel, columns: dict[Any, Any], labels: Any) -> dict[Any, Any]:
    names = getattr(model.data.training_section, "label", ())
    if is_frame(labels) or isinstance(labels, Mapping):
        added = dict(labels.items())
    elif len(names) == np.ndim(labels) == 1:
        added = dict.fromkeys(names, labels)
    elif np.ndim(labels) == 2 and np.size(labels, 1) == len(names):
        added = dict(zip(names, np.asarray(labels).T, strict=True))
    else:
        raise InputError(
            f"the labels have the shape {np.shape(labels)}; expected a value for each row and each label column "
            f"({', '.join(names) or 'the model has none'})"
        )
    row_count = len(next(iter(columns.values())))
    for values in (values for values in added.values() if len(values) != row_count):
        raise InputError(f"there are {row_count} rows, but {len(values)} labels")
    return columns | added


def _create_set(
    model: CompiledModel, inputs: Any, labels: Any, files: ExitStack
) -> ArraySamples | RecordBatches:
    """Arrays and batches of arrays are used as they are. Raw data is left to the model's data sections."""
    if inputs is None:
        raise InputError(_UNPAIRED)
    if labels is not None:
        if (columns := _to_columns(model, inputs)) is not None:
            return RecordBatches(_add_label_columns(model, columns, labels), files)
        select_batcher(model).check_input("arrays")
        return ArraySamples(model.signature, inputs, labels)
    if is_frame(inputs) or isinstance(inputs, Mapping):
        return RecordBatches(inputs, files)
    if isinstance(inputs, str | os.PathLike):
        raise InputError(f"name the file {inputs} in Model.load, as in {{'train_set.path': PATH}}")
    if isinstance(inputs, np.ndarray) or not isinstance(inputs, Iterable):
        raise InputError(_UNPAIRED)
    first, inputs = peek_first(inputs)
    if first is None:
        raise InputError("the data has no items")
    if model.graph.rows_are_tokens or is_frame(first) or isinstance(first, Mapping | str):
        return RecordBatches(inputs, files)
    return BatchStream(model.signature, inputs, first)


def create_scored_set(
    model: CompiledModel, inputs: Any, labels: Any, files: ExitStack
) -> ArraySamples | RecordBatches | None:
    """Return None if neither is given. The batches of an iterable are joined in memory."""
    if inputs is None and labels is None:
        return None
    data = _create_set(model, inputs, labels, files)
    return data.read_all() if isinstance(data, BatchStream) else data


def create_training_sets(
    model: CompiledModel, inputs: Any, labels: Any, valid: Any, files: ExitStack
) -> tuple[dict[str, ArraySamples], dict[str, RecordBatches]]:
    """Return the sets of arrays and those of raw data, by split name. At most one of the two has any."""
    has_valid = valid is not None and not (isinstance(valid, tuple | list) and not valid)
    if inputs is None and labels is None and not has_valid:
        return {}, {}
    is_pair = has_valid and (labels is not None or isinstance(valid, tuple))
    valid_inputs, valid_labels = (
        arguments.pair("valid", valid, "inputs and labels") if is_pair else (valid, None)
    )
    sets = {"train": _create_set(model, inputs, labels, files)}
    if has_valid and (valid_set := create_scored_set(model, valid_inputs, valid_labels, files)):
        sets["valid"] = valid_set
    arrays = {name: each for name, each in sets.items() if isinstance(each, ArraySamples)}
    records = {name: each for name, each in sets.items() if isinstance(each, RecordBatches)}
    if arrays and records:
        raise InputError("the training data and valid must both be arrays, or both be raw data")
    return arrays, records
