"""Turns a batch's outputs into the columns that `infer` and `Model.predict` report."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, chain, repeat
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import LocationColumns, Preprocessing
from nntrainer_cli.data.columns import Column, ColumnBatch
from nntrainer_cli.data.locations import list_location_fields
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.float_text import format_floats
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.outputs import LazyColumn, NamedValues, OutputColumn, OutputOptions
from nntrainer_cli.tasks.task import Task

#: The values that are ranked or formatted together. Several samples are decoded together only if theirs fit.
MAX_CHUNK_VALUES = 2048


@dataclass
class Predictions(ColumnBatch):
    """The tasks' columns. They refer to the converted `outputs`, and are valid as long as those are."""

    locations: LocationColumns
    outputs: Sequence[Array]


class OutputSchema(NamedTuple):
    """All that a writer knows of a model."""

    columns: Sequence[OutputColumn]
    #: The numbers in a sample's outputs.
    value_count: int
    #: Whether those are reported.
    has_values: bool
    #: The tasks' columns that JSON has.
    json_names: Sequence[str]
    #: Yields the name of the first head and of each further one with columns, and its line of text for each sample.
    #: None for the first head stands for its ranking or its values.
    format_lines: Callable[[Predictions], Iterator[tuple[str, list[str | None]]]]
    #: Yields the indices and the scores [samples * positions, ranks] of the best classes, a few positions at a time.
    rank_classes: Callable[[Predictions], Iterator[tuple[Array, Array]]]
    #: Maps indices to names.
    get_class_names: Callable[[list[int]], list[str]]
    #: The names of a table's columns that are passed on.
    kept: Sequence[str]
    #: The fields of `SampleLocation` that CSV has after `file` and `row`.
    location_fields: Sequence[str]
    #: Whether a prediction may be made of several samples. A batch then has the `outputs` of only the last.
    joins_samples: bool = False

    def find_column(self, kind: str) -> OutputColumn | None:
        return next((column for column in self.columns if column.kind == kind), None)


def _select_decoding_task(task: Task, output_index: int, decodes_heads: bool) -> Task:
    head = task.head
    if not (task.decodes_first_head_only and (output_index or head.label_index)):
        return task
    if not decodes_heads or head.dims.size > head.dims.width:
        return Task(head, Preprocessing())
    if task.has_exclusive_classes:
        from nntrainer_cli.tasks.best_class import BestClass

        return BestClass(task)
    return task


def _name_by_columns(task: Task) -> Task:
    """Return `task` with the label columns of a later head as the names of its outputs."""
    if not (task.head.label_index and (columns := task.state.get("columns"))):
        return task
    return type(task)(task.head, task.store_state(task.preprocessing, label=columns))


class Decoder:
    """Each output is decoded by its own task. Those after the first name their columns `head:name`."""

    def __init__(self, model: CompiledModel, preprocessing: Preprocessing, options: OutputOptions) -> None:
        graph = model.graph
        tasks = model.bind_output_tasks(Preprocessing() if options.embeddings else preprocessing)
        if model.settings.decode_heads:
            tasks = list(map(_name_by_columns, tasks))
        self._converters: list[Task | None] = []
        decoding_tasks: dict[int, Task] = {}
        sizes: list[int] = []
        for task in tasks:
            decoding_tasks[len(sizes)] = _select_decoding_task(task, len(sizes), model.settings.decode_heads)
            further_dims = task.head.node.output_dims[1:]
            self._converters += [task, *(None for _ in further_dims)]
            sizes += [dims.size for dims in (task.get_prediction_dims(), *further_dims)]
        self.task = task = decoding_tasks.pop(0)
        #: By the index of the output.
        self._further_tasks = {n: each for n, each in decoding_tasks.items() if each.get_output_columns()}
        head = task.head
        task.check_options(options)
        self._width = head.dims.width
        if options.top and self._width == 1 and not task.has_exclusive_classes:
            raise InputError(f"--top: the model's output, {head.dims}, has no classes to rank")
        self._rank_count = min(options.top or int(task.has_exclusive_classes), max(2, self._width))
        self._classes = task.get_class_names()
        later_tasks = tasks[1:] if graph.labels == graph.outputs else []
        later_classes = [
            f"{each.head.name}:{name}" for each in later_tasks for name in each.get_class_names()
        ]
        #: The classes of all outputs; those after the first as `head:class`.
        self.class_names = [*self._classes, *later_classes] if self._classes else []
        self._output_names = self.class_names
        if model.settings.decode_heads and not self._classes:
            self._output_names = [*task.get_value_names(), *later_classes]

        columns = list(task.get_output_columns())
        for other in self._further_tasks.values():
            columns += (
                each._replace(name=f"{other.head.name}:{each.name}") for each in other.get_output_columns()
            )
        self._position_count, self._top = sizes[0] // self._width, options.top
        if self._rank_count:
            columns.append(OutputColumn("ranking", "ranking", (self._position_count, self._rank_count)))
        if task.reports_values and not options.top:
            columns.append(OutputColumn("outputs", "values", headers=self._get_headers(sum(sizes))))
        self.schema = OutputSchema(
            columns,
            sum(sizes),
            task.reports_values and not options.top,
            [column.name for column in columns if column.kind in ("scalar", "list", "object", "records")],
            self._format_lines,
            self._rank_classes,
            self._get_class_names,
            model.data.kept_columns(),
            list_location_fields(preprocessing),
            task.joins_samples,
        )

    def _get_headers(self, value_count: int) -> Sequence[str]:
        names = self.task.get_value_names()
        suffixes = self._output_names if len(self._output_names) == value_count else range(value_count)
        return LazyColumn(
            lambda n: names[n] if n < len(names) else f"output_{suffixes[n]}", range(value_count)
        )

    def _format_lines(self, batch: Predictions) -> Iterator[tuple[str, list[str | None]]]:
        task = self.task
        has_lines = batch.columns or type(task).format_prediction is not Task.format_prediction
        if has_lines and not self._top:
            yield (
                task.head.name,
                list(map(task.format_prediction, _iterate_rows(batch.columns, batch.row_count))),
            )
        else:
            yield task.head.name, [None] * batch.row_count
        for task in self._further_tasks.values():
            own = {each.name: batch[f"{task.head.name}:{each.name}"] for each in task.get_output_columns()}
            rows = _iterate_rows({**batch.columns, **own})
            yield task.head.name, list(map(task.format_prediction, rows))

    def convert_outputs(self, outputs: Sequence[Array], first_input: Array) -> list[Array]:
        """Return the values to report, such as a regression's in the units of its labels."""
        return [
            task.convert_outputs(outputs[index], first_input) if task else outputs[index]
            for index, task in enumerate(self._converters)
        ]

    def decode_outputs(self, locations: LocationColumns, outputs: Sequence[Array]) -> Predictions:
        """Return the columns for the converted `outputs`."""
        columns = self.task.decode_samples(outputs[0], locations.metadata)
        for index, task in self._further_tasks.items():
            decoded = task.decode_samples(outputs[index], locations.metadata)
            columns = {**columns, **{f"{task.head.name}:{name}": column for name, column in decoded.items()}}
        if self.task.joins_samples:
            indices = list(self.task.select_final_samples(locations.metadata))
            locations, outputs = locations.select_samples(indices), [each[indices] for each in outputs]
        return Predictions(columns, len(outputs[0]), locations, outputs)

    def _rank_classes(self, batch: Predictions) -> Iterator[tuple[Array, Array]]:
        """Each row of a sample's first output is ranked on its own, as the steps of a sequence are."""
        output, width, step = batch.outputs[0], self._width, MAX_CHUNK_VALUES // self._width or 1
        for start in range(0, self._position_count if self._rank_count else 0, step):
            scores = output
            if self._position_count > step:
                scores = output.reshape(batch.row_count, -1, width)[:, start : start + step]
            scores = scores.reshape(-1, width)
            if width == 1:  # The probability of the second of two classes.
                scores = np.hstack([1 - scores, scores])
            rule = self.task.decision_rule if self.task.has_exclusive_classes else None
            merits = rule.compute_decisions(scores) if rule else scores
            if self._rank_count == 1:
                indices = merits.argmax(axis=1, keepdims=True)
            else:
                indices = np.argsort(-merits, kind="stable")[:, : self._rank_count]
            offsets = np.arange(0, scores.size, scores.shape[1])[:, None] if len(scores) > 1 else None
            yield indices, scores.take(indices if offsets is None else indices + offsets)

    def _get_class_names(self, indices: list[int]) -> list[str]:
        return list(map(self._classes.__getitem__ if self._classes else repr, indices))


def _create_dicts(names: Sequence[str], rows: Iterable[Iterable[Any]]) -> Iterator[dict[str, Any]]:
    return map(dict, map(zip, repeat(names), rows, strict=False))


def _iterate_rows(columns: Mapping[str, Column], row_count: int = 0) -> Iterator[dict[str, Any]]:
    """`row_count` is needed only if there may be no `columns`."""
    return _create_dicts(tuple(columns), zip(*columns.values(), strict=True) if columns else [()] * row_count)


def to_json_value(value: Any) -> Any:
    """A float32 gets the fewest digits that give it again. JSON has no infinity, so that becomes None."""
    if isinstance(value, dict):
        return {name: to_json_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(to_json_value, value))
    if isinstance(value, float | np.floating):
        return float(str(value)) if math.isfinite(value) else None
    return value.item() if isinstance(value, np.generic) else value


def _to_json_floats(values: Array) -> list[Any]:
    """Return `to_json_value` of each of the float32 `values`, as a flat list."""
    if values.size > MAX_CHUNK_VALUES:
        chunks = np.split(values.ravel(), range(MAX_CHUNK_VALUES, values.size, MAX_CHUNK_VALUES))
        return list(chain.from_iterable(map(_to_json_floats, chunks)))
    numbers = [*map(float, format_floats(values))]
    return numbers if math.isfinite(sum(numbers)) else list(map(to_json_value, numbers))


def _split_rows(items: list[Any], row_count: int) -> list[list[Any]]:
    return (
        [items] if row_count == 1 else list(map(list, batched(items, len(items) // row_count, strict=True)))
    )


def _to_json_column(column: Column) -> list[Any]:
    if isinstance(column, NamedValues):
        rows = _split_rows(_to_json_floats(column.values), len(column))
        return list(_create_dicts(column.names, rows))
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == np.float32:
        return _to_json_floats(column)
    return list(map(to_json_value, column))


def _rank_best_classes(schema: OutputSchema, batch: Predictions) -> dict[str, list[Any]]:
    """Return the JSON columns of each sample's best class, or of that of each of its positions."""
    if not (blocks := list(schema.rank_classes(batch))):
        return {}
    count, (indices, scores) = batch.row_count, blocks[0]
    if len(blocks) > 1:
        indices, scores = (
            np.hstack([each.reshape(count, -1) for each in own]) for own in zip(*blocks, strict=True)
        )
    flat_indices = indices.ravel().tolist()
    best = {
        "class": schema.get_class_names(flat_indices),
        "index": flat_indices,
        "score": _to_json_floats(scores),
    }
    return (
        best if len(flat_indices) == count else {"positions": _split_rows(list(_iterate_rows(best)), count)}
    )


def create_records(schema: OutputSchema, batch: Predictions) -> list[dict[str, Any]]:
    """Return each sample's JSON object, with its best class. The samples of `batch` are from one source."""
    locations, count = batch.locations, batch.row_count
    columns = locations.get_present_fields()
    if locations.kept:
        columns["kept"] = list(_iterate_rows(locations.kept))
    for name in schema.json_names:
        columns[name] = _to_json_column(batch[name])
    columns |= _rank_best_classes(schema, batch)
    if schema.has_values:
        outputs = batch.outputs
        values = np.hstack([each.reshape(count, -1) for each in outputs]) if len(outputs) > 1 else outputs[0]
        columns["outputs"] = _split_rows(_to_json_floats(values), count)
    if count == 1:
        return [{name: column[0] for name, column in columns.items()}]
    return list(_iterate_rows(columns))
