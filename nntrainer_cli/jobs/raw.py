"""A Python caller's raw data, treated as the commands treat a file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nntrainer_cli.data import DataSections, InferenceBatch, LocationColumns, Preprocessing
from nntrainer_cli.data.caller_data import ROWS_NAME, Table, is_row, to_table
from nntrainer_cli.data.cells import Dialect, column_key
from nntrainer_cli.data.classes import NameIndex, unknown_class
from nntrainer_cli.data.dataset import Texts
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.array import ArrayFeature
from nntrainer_cli.data.sections.model_features import get_label_columns, has_file_columns
from nntrainer_cli.data.sections.section import create_scaling
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import INDEX, Array
from nntrainer_cli.training.arrays import fits, join_batches, listed
from nntrainer_cli.training.numbers import usable_numbers

if TYPE_CHECKING:
    from nntrainer_cli.data.pipelines.table_row import RowEncoder
    from nntrainer_cli.data.sections.table import TableSection

#: Takes the model's inputs for some samples, and their locations.
type Receiver = Callable[[list[Array], LocationColumns], None]

#: The orders of keys for which a `RowEncoder` is kept.
_MAX_ROW_ENCODERS = 8


def _split_tables(data: Any, features: tuple[str, ...]) -> Iterable[Table]:
    """An array has the features as its last axis. With three axes, each of its windows is a table of its own."""
    if (table := to_table(data)) is not None:
        return [table]
    array = data if isinstance(data, np.ndarray) else np.array(data, object)
    if not 0 < array.ndim <= 3 or array.shape[-1] != len(features) or not array.size:
        raise InputError(
            f"expected rows as dicts, or an array whose last axis has the {len(features)} features "
            f"({', '.join(features):.200}), not the shape {array.shape}"
        )
    tables = array.reshape(len(array) if array.ndim == 3 else 1, -1, len(features))
    return (dict(zip(features, table.T, strict=True)) for table in tables)


def _pairs_of(items: Sequence[Any]) -> list[tuple[str, str]] | None:
    """None unless the first of `items` is a list or tuple of two strings."""
    for index, item in enumerate(items):
        if not (isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(x, str) for x in item)):
            if not index:
                return None
            raise InputError(f"pair {index} (counting from 0) is {item!r:.60}; expected two strings")
    return list(map(tuple, items)) or None


def _texts_of(sections: DataSections, data: Any) -> Texts | None:
    """For a model of texts: from a sentence, or from a list, an array or a data frame's column of them or of pairs."""
    if isinstance(data, str):
        return [data] if sections.is_sentence(data) else None
    has_names = hasattr(data, "keys") and any(isinstance(key, str) for key in data.keys())  # noqa: SIM118
    if not sections.accepts_texts or has_names:
        return None
    items = data.tolist() if hasattr(data, "tolist") and data.dtype.kind not in "iuf" else data
    if not isinstance(items, list | tuple):
        return None
    if not any(isinstance(item, str) for item in items):
        return _pairs_of(items)
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise InputError(f"text {index} (counting from 0) is {item!r:.60}; expected a string")
    return list(items)


def _decode_audio(array: Array, preprocessing: Preprocessing) -> Array:
    from nntrainer_cli.data.decoders.amplitude import check_amplitude, get_max_amplitude
    from nntrainer_cli.data.features.audio import decode_pcm

    samples, keys = decode_pcm(array), preprocessing.keys
    max_amplitude = get_max_amplitude(keys.get("max_amplitude"), keys.get("scale", ()))
    check_amplitude(samples, max_amplitude, Origin("the array"))
    return samples


class RawReader:
    """Turns raw data into a model's inputs, in batches of `batch_size`. It keeps what does not depend on the data."""

    def __init__(self, sections: DataSections, preprocessing: Preprocessing, batch_size: int) -> None:
        self._sections, self._preprocessing, self._batch_size = sections, preprocessing, batch_size
        self._reads_table = bool(
            preprocessing.get_input("table").get("features") or has_file_columns(preprocessing)
        )
        self._row_encoders: dict[tuple[Any, ...], RowEncoder | None] = {}
        self._array_features: dict[tuple[str, bool], ArrayFeature] = {}

    @cached_property
    def _table_section(self) -> TableSection:
        return cast("TableSection", self._sections.create_section_for(Path("-"), self._preprocessing))

    def read_samples(self, data: Any) -> tuple[list[Array], LocationColumns]:
        """Return the model's inputs for all samples, and their locations."""
        parts: list[list[Array]] = []
        locations = LocationColumns()

        def receive(inputs: list[Array], added: LocationColumns) -> None:
            parts.append(inputs)
            locations.extend(added)

        self.read_batches(data, receive)
        return join_batches(parts), locations

    def read_batches(self, data: Any, receive: Receiver) -> None:
        """Pass each batch to `receive`, which may keep it. The samples of an array are passed all at once."""
        sections = self._sections
        if (texts := _texts_of(sections, data)) is not None:
            self._gather(partial(self._table_section.feed_texts, texts), receive)
        elif isinstance(data, str | os.PathLike):
            if not os.path.exists(data):
                hint = "; if it is a text, pass it in a list" * sections.accepts_texts
                raise InputError(f"{data}: no such file or directory{hint}")
            section = sections.create_section_for(Path(data), self._preprocessing)
            self._gather(lambda batch: section.fill_batch(batch, None), receive)
        elif sections.accepts_texts and (table := to_table(data)) is not None:
            self._gather(partial(self._table_section.feed_records, table, ROWS_NAME), receive)
        elif self._reads_table:
            self._gather(partial(self._feed_tables, data), receive)
        else:
            provided = listed(data, sections.signature.inputs, "input")
            if self._preprocessing.get_input("audio"):
                provided[0] = _decode_audio(provided[0], self._preprocessing)
            arrays = list(map(self._encode_array, provided, sections.signature.inputs, strict=True))
            receive(arrays, LocationColumns.number_samples("the array", range(len(arrays[0]))))

    def read_labels(self, labels: Any, data: Any, sources: LocationColumns) -> Any:
        """Return the labels of the samples that `read_samples` found at `sources` in `data`."""
        if self._sections.accepts_texts:
            encoded = self._table_section.encode_labels(to_table(data), labels, ROWS_NAME)
            if encoded is not None:
                return encoded
        return prepare_labels(self._sections, self._preprocessing, labels, data, sources)

    def encode_row(self, data: Any) -> tuple[list[Array], LocationColumns] | None:
        """As `read_samples`, in a fraction of its time, if `data` is a single row that needs no message. Else None."""
        row = data[0] if type(data) is list and len(data) == 1 else data
        encoder = self.find_row_encoder(row)
        if encoder and (parsed := encoder.parse_row(list(row.values()))):
            return [encoder.encode_rows(parsed[0])], parsed[1]
        return None

    def find_row_encoder(self, row: Any) -> RowEncoder | None:
        """Return None unless `row` is a dict of plain values, which is a sample on its own."""
        if not (self._reads_table and type(row) is dict and is_row(row)):
            return None
        if (keys := tuple(row)) not in self._row_encoders:
            if len(self._row_encoders) == _MAX_ROW_ENCODERS:
                self._row_encoders.clear()
            self._row_encoders[keys] = self._table_section.create_row_encoder(row, ROWS_NAME)
        return self._row_encoders[keys]

    def _gather(self, fill_batch: Callable[[InferenceBatch], None], receive: Receiver) -> None:
        signature = self._sections.signature
        inputs: list[Array] = [
            np.empty((self._batch_size, *dims), INDEX if name in signature.indices else np.float32)
            for name, dims in signature.inputs.items()
        ]

        def pass_on(locations: LocationColumns) -> None:
            receive([array[: len(locations)].copy() for array in inputs], locations)

        batch = InferenceBatch(inputs, pass_on)
        fill_batch(batch)
        batch.flush()

    def _feed_tables(self, data: Any, batch: InferenceBatch) -> None:
        section = self._table_section
        for table in _split_tables(data, (*section.features, *section.pictures, *section.sounds)):
            section.feed_records(table, ROWS_NAME, batch)

    def _encode_array(self, array: Array, name: str) -> Array:
        """Return the input `name` from samples as an array file would hold them, or from one sample."""
        signature, preprocessing = self._sections.signature, self._preprocessing
        dims = signature.inputs[name]
        last = (dims.height, dims.width, dims.channel)
        if array.size == dims.size and (fits(array.shape, dims) or fits(array.shape, last)):
            array = array[None]
        is_nhwc = preprocessing.source.get("layout") == "NHWC"
        channels_last = fits(array.shape[1:], last) and (is_nhwc or not fits(array.shape[1:], dims))
        if not (channels_last or fits(array.shape[1:], dims)):
            raise InputError(f"'{name}' takes samples of shape {dims}, not {array.shape[1:]}")
        if (name, channels_last) not in self._array_features:
            scaling = create_scaling(signature, name, preprocessing.get_input("array"))
            self._array_features[name, channels_last] = ArrayFeature(
                dims, scaling, channels_last=channels_last
            )
        out = np.empty((len(array), *dims), np.float32)
        self._array_features[name, channels_last].encode(array.copy(), out)
        return out


def _label_cells(columns: tuple[str, ...], data: Any, sources: LocationColumns) -> list[list[Any]]:
    records = to_table(data) if columns else None
    if isinstance(records, Mapping):
        records = [dict(zip(records, row, strict=True)) for row in zip(*records.values(), strict=True)]
    if not records:
        raise InputError("pass the labels too")
    rows = [
        {column_key(str(key)): cell for key, cell in records[(each.row or 1) - 1].items()} for each in sources
    ]
    for name in columns:
        if not all(column_key(name) in row for row in rows):
            raise InputError(
                f"{ROWS_NAME}: each needs its label '{name}', unless the labels are passed apart"
            )
    return [[row[column_key(name)] for name in columns] for row in rows]


def _parse_formatted_labels(labels: Array, columns: Sequence[str], dialect: Dialect) -> None:
    """Replace each text such as `$1,200` in the object array `labels` [samples, columns] by its number."""
    for cells, column in zip(labels.T, columns, strict=False):
        if number_format := dialect.get_number_format(column):
            for index, cell in enumerate(cells):
                if isinstance(cell, str) and (number := number_format.parse(cell)) is not None:
                    cells[index] = number


def prepare_labels(
    sections: DataSections,
    preprocessing: Preprocessing,
    labels: Any,
    data: Any,
    sources: LocationColumns,
) -> Any:
    """Names become class ids, and values are scaled. Without `labels`, they are in the rows of `data`."""
    if len(sections.signature.labels) > 1:
        return labels
    head = preprocessing.get_head()
    classes, std = head.get("classes"), head.get("label_std")
    dims, count = next(iter(sections.signature.labels.values())), len(sources)
    if labels is None:
        labels = _label_cells(get_label_columns(preprocessing), data, sources)
    given = np.array(labels, object)
    if given.size not in (count * dims.size, count * dims.size // dims.width):
        raise InputError(f"{count} sample(s) with a label of {dims} each, but {given.size} label value(s)")
    if classes and given.size * dims.width == count * dims.size:
        names, index = list(map(str, given.flat)), NameIndex(classes)
        numbers = {name: index.find_class(name) for name in dict.fromkeys(names)}
        for name in (name for name in numbers if numbers[name] is None):
            raise InputError(f"the label {name!r} is {unknown_class(name, classes, False)}")
        return np.array([numbers[name] for name in names]).reshape(count, -1)
    if dialect := getattr(sections.training_section, "dialect", None):
        _parse_formatted_labels(given.reshape(count, -1), head.get("label", ()), dialect)
    try:
        values = usable_numbers("the labels", given.astype(np.float64)).reshape(count, -1)
    except (TypeError, ValueError) as error:
        raise InputError(f"the labels must be numbers: {error}") from None
    return (values - head.get("label_mean", 0)) / std if std else values
