"""`type = csv`, and what the other sections of tables share with it: their keys build a `TablePipeline`."""

import zlib
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data import limits
from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.cells import Dialect, column_key, get_delimiters, map_settings
from nntrainer_cli.data.classes import are_numbers
from nntrainer_cli.data.columns import Column
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import Origin, open_regular
from nntrainer_cli.data.features import create_feature
from nntrainer_cli.data.features.class_name import DistinctSpellingsError
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.keys.stored import Part
from nntrainer_cli.data.keys.table import (
    DEFAULT_GROUND_TRUTHS,
    TableKeys,
    split_count,
    split_date,
    split_setting,
)
from nntrainer_cli.data.pipelines.table import Sampling, TablePipeline
from nntrainer_cli.data.preprocessing import Preprocessing, split_head_items
from nntrainer_cli.data.sections.inheritance import warn_overruled
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sections.section import DataSection
from nntrainer_cli.data.sections.table_checks import check_table_keys
from nntrainer_cli.data.sections.table_features import (
    create_clock,
    create_labels,
    create_table_feature,
    require_fitted,
)
from nntrainer_cli.data.sections.table_memory import estimate_read_ahead_bytes, estimate_table_bytes
from nntrainer_cli.data.sources import open_table
from nntrainer_cli.data.sources.patterns import covers, list_tables, matches
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.data.splitting.split import Splitter
from nntrainer_cli.system import overheads

if TYPE_CHECKING:
    from nntrainer_cli.data.pipelines.table_row import RowEncoder


def _compute_checksum(classes: tuple[str, ...]) -> int:
    """Return that of `ascii(classes)`, without building that string."""
    checksum = zlib.crc32(b"(")
    for index, name in enumerate(classes):
        checksum = zlib.crc32((", " * bool(index) + ascii(name)).encode(), checksum)
    return zlib.crc32(b")", checksum)


class TableSection(TableKeys, DataSection):
    finds_classes = covers_duplicate_search = accepts_records = True
    import_bytes = overheads.TABLE_READER_BYTES
    #: The limit on a row's characters, apart from those of the cells that are used.
    max_row_characters = limits.MAX_ROW_CHARACTERS

    # Keys that only some types declare.
    text: tuple[str, ...] = ()
    pictures: tuple[str, ...] = ()
    sounds: tuple[str, ...] = ()

    #: Shared by all `RowEncoder`s, so that there is one copy of its vocabularies and caches.
    _row_pipeline: TablePipeline | None = None

    # The model's inputs

    def get_table_input(self) -> str | None:
        """Return the name of the input that `features` feed, if there is one."""
        return next(iter(self.signature.inputs))

    def create_inputs(self) -> dict[str, Feature]:
        """Return each input's feature, in the order of `TablePipeline.inputs`. `features` must be known."""
        name = self.get_table_input()
        return {name: create_table_feature(self, name)} if name else {}

    @property
    def input_columns(self) -> tuple[str, ...]:
        return (*self.features, *self.text, *self.pictures, *self.sounds)

    @property
    def head_columns(self) -> tuple[str, ...]:
        return tuple(chain.from_iterable(split_head_items(self.head_labels).values()))

    @property
    def table_dims(self) -> Dims:
        name = self.get_table_input()
        return self.signature.inputs[name] if name else Dims(1, 1, 1)

    @property
    def first_label(self) -> list[Dims]:
        """The shape of the first label; empty if the model has none."""
        return list(self.signature.labels.values())[:1]

    @property
    def step_count(self) -> int:
        """The rows that a sample's label is from."""
        return self.horizon - (self.first_step or self.horizon) + 1

    @property
    def has_classes(self) -> bool:
        """Whether the first label is a column of classes, as opposed to numbers that are used as they are."""
        return len(self.label) == self.step_count == 1 and any(
            dims.size == dims.width and (self.signature.classifies or dims.width > 1)
            for dims in self.first_label
        )

    @property
    def is_regression(self) -> bool:
        return bool(self.signature.labels and self.label) and not (
            self.has_classes or self.signature.classifies
        )

    @property
    def ground_truths(self) -> tuple[str, ...]:
        """The names of the column that may say which rows are anomalies."""
        if self.truth or not self.false_alarm_rate:
            return (self.truth,) if self.truth else ()
        return tuple(name for name in DEFAULT_GROUND_TRUTHS if name not in map(column_key, self.features))

    def get_column_hint(self) -> str:
        """Return the end of an error about a missing column."""
        hint = ". The weights were trained on those features; for others, set 'refit = columns, statistics'"
        return hint if self.inherits("features") else ""

    # Checks and preprocessing

    def check(self) -> None:
        check_table_keys(self)

    def adopt(self, preprocessing: Preprocessing) -> None:
        scaling, head, origin = (
            preprocessing.get_input("array"),
            preprocessing.get_head(),
            self.adopted.origin,
        )
        if self.is_training and "mean" in scaling:
            if self.normalize != "false" and not scaling["mean"]:
                warn_overruled(self, "normalize", "no such statistics", "statistics", origin)
            self.normalize = "false"
        if self.is_training and self.normalize_labels and head.get("label") and not head.get("label_std"):
            warn_overruled(self, "normalize_labels", "the labels as they are", "classes", origin)
            self.normalize_labels = False
        listed = self.features
        super().adopt(preprocessing)
        if (
            not self.is_training
            and listed not in ((), self.features)
            and any(map(self.given, ("mean", "std")))
        ):
            cause = f"with 'mean' or 'std', list them as in training: {', '.join(self.features):.200}"
            raise self.error("features", cause)
        if {len(self.label_mean), len(self.label_std)} not in ({0}, {len(self.label)}):
            raise self.error("label", "the weights were trained on other labels; set 'refit = classes'")

    @property
    def _needs_statistics(self) -> bool:
        return self.normalize != "false" or any(
            (self.normalize_labels, self.fill_missing, self.categories, self.bins)
        )

    def get_unfitted_parts(self) -> set[Part]:
        is_unfitted: dict[Part, bool] = {
            "columns": not self.input_columns and self.input_dims.size > self.window,
            "statistics": self._needs_statistics,
            "classes": self.has_classes and not self.classes,
        }
        return {part for part in is_unfitted if is_unfitted[part]}

    def fit_preprocessing(self, seed: int) -> None:
        if self.is_training and (self._needs_statistics or matches(self.path)[1]):
            with ExitStack() as files:
                splitter = Splitter(self.valid_split, seed) if self.valid_split else None
                self._open_sets(files, bool(self.signature.labels), splitter)

    def get_dense_labels(self) -> Collection[str]:
        if self.false_alarm_rate:
            return self.signature.labels
        pairs = zip(self.signature.labels, create_labels(self), strict=True)
        return [name for name, label in pairs if not label.gives_class_ids]

    @property
    def category_count(self) -> int:
        return sum(split_count(spec)[1] for spec in self.categories)

    def create_dialect(self, max_row_characters: int, max_columns: int, **fields: Any) -> Dialect:
        """Return the dialect with the keys that apply before the columns are known, and the other `fields`."""
        return Dialect(
            get_delimiters(self.delimiter, self.decimal == "comma"),
            self.decimal == "comma",
            self.skip_rows,
            max_row_characters,
            max_columns,
            self.encoding,
            missing_values=self.missing_values,
            quoting=self.quoting,
            has_header=self.header,
            column_names=self.column_names,
            has_row_names=self.row_names,
            sheet=self.sheet,
            directory_column=self.directory_column,
            file_column=self.file_column,
            **fields,
        )

    @property
    def dialect(self) -> Dialect:
        value_count = self.table_dims.size // self.window
        used_count = max(1, value_count - self.category_count + len(self.categories)) + len(self.label)
        return self.create_dialect(
            self.max_row_characters + limits.MAX_CELL_CHARACTERS * used_count,
            used_count + limits.MAX_UNUSED_COLUMNS,
            allows_missing=self.fill_missing or bool(self.fill),
            optional=self.keep,
            text_columns=self.text,
            label_columns=self.label,
            thousands=map_settings(map(split_setting, self.thousands)),
            units=map_settings(map(split_setting, self.units)),
        )

    def estimate_resident_bytes(self) -> int:
        return estimate_table_bytes(self)

    # Reading

    def reads_file(self, path: Path) -> bool:
        patterns = self.get_candidate_paths()
        return covers(next((pattern for pattern in patterns if matches(pattern)[1]), patterns[0]), path)

    def _infer_features(self, source: TableSource) -> None:
        """Without `features`, they are the first table's columns that no other key takes."""
        if self.is_training:
            source.require_columns(self.ignore)
        labels = () if self.horizon else self.label
        others = (*labels, *filter(None, [self.group]), *self.ignore, *self.keep, *self.ground_truths)
        dates = {column_key(split_date(spec)[0]) for spec in self.dates}
        others += tuple(name for name in self.time if column_key(name) not in dates)
        taken, names = source.find_columns(others, optional=True).values(), source.read_schema().names
        self.features = tuple(name for position, name in enumerate(names) if name and position not in taken)
        if are_numbers(names):
            cause = (
                "its first row is all numbers; expected a header with the columns' names, or 'header = false'"
            )
            raise source.origin.error(cause, "header")

    def create_pipeline(self, source: TableSource, labelled: bool) -> TablePipeline:
        if not self.input_columns:
            self._infer_features(source)
        sampling = Sampling(
            self.window,
            self.stride,
            label_offset=self.horizon,
            step_count=self.step_count,
            group=self.group,
            split="latest" if self.horizon else self.split,
            drops_unlabelled=self.skip_unlabelled,
            drops_flagged=self.split_name in ("train", "valid"),
        )
        pipeline = TablePipeline(
            self.create_inputs(), list(self.signature.inputs), [], sampling, reserved_columns=self.label
        )
        if self.worker_count and not source.on_bad_row:  # Bad rows are reported in the order of the output.
            pipeline.reads_ahead = 0 < self.estimate_read_ahead_bytes() <= self.worker_bytes
        if pipeline.table:
            pipeline.table.block_factor = pipeline.block_factor
        pipeline.clock = create_clock(self, sampling.is_sequential)
        if not self.date_order:
            pipeline.columns_without_order = (*(split_date(spec)[0] for spec in self.dates), *self.time)
        if labelled and self.false_alarm_rate:
            pipeline.flags = create_feature("flag", self.ground_truths, self.normal, self.dialect)
        elif labelled:
            pipeline.labels = create_labels(self)
        return pipeline

    def list_files(self, pattern: Path) -> tuple[Path, list[str]]:
        return list_tables(pattern) if self.directory_column else matches(pattern)

    def _list_required_columns(self, labelled: bool) -> tuple[str, ...]:
        labels = (*self.head_columns, *self.label) if labelled else ()
        return tuple(dict.fromkeys((*self.input_columns, *labels, *filter(None, [self.group]))))

    def _open_sources(self, labelled: bool) -> Generator[TableSource]:
        if self.records:
            required = self._list_required_columns(labelled)
            yield self.records.open_source(self.get_origin(self.path), self.dialect, required)
            return
        pattern = self.locate_path(exists=lambda path: bool(matches(path)[1]))
        directory, names = self.list_files(pattern)
        if not names:
            raise self.get_origin(pattern).error("no such file, and none matches it as a pattern")
        if len(names) > limits.MAX_FILES:
            raise self.get_origin(pattern).error(
                f"matches more than {limits.MAX_FILES} files, which is the limit"
            )
        for path in map(directory.joinpath, names):
            origin, required = self.get_origin(path), self._list_required_columns(labelled)
            with (
                open_regular(path, origin) as file,
                open_table(file, origin, self.dialect, required, hint=self.get_column_hint()) as source,
            ):
                if self.is_training:
                    formatted = [split_setting(spec)[0] for spec in (*self.thousands, *self.units)]
                    source.require_columns((*self.keep, *self.time))
                    for name in filter(None, (*self.exact_spelling, *formatted)):
                        source.require_columns([name])
                yield source

    def _open_sets(self, files: ExitStack, labelled: bool, splitter: Splitter | None = None) -> list[Dataset]:
        from nntrainer_cli.data.pipelines.table_sets import open_table_sets

        with closing(self._open_sources(labelled)) as sources:
            first = next(sources)
            pipeline = self.create_pipeline(first, labelled)
            require_fitted(self, labelled)
            try:
                sets = open_table_sets(
                    pipeline, chain([first], sources), files, self.get_origin(self.path), splitter
                )
            except DistinctSpellingsError as error:
                self.exact_spelling += (error.column,)
                return self._open_sets(files, labelled, splitter)
        for feature in filter(None, (pipeline.table, *pipeline.labels[:1])):
            self.keep_state(feature)
        heads = zip(self.signature.head_names()[1:], pipeline.labels[1:], strict=False)
        self.head_classes = self.head_classes or tuple(
            f"{head}:{name}" for head, label in heads for name in label.get_state().get("classes", ())
        )
        for dataset in sets:
            dataset.checksums["classes"] = _compute_checksum(self.classes)
        return sets

    def open(self, files: ExitStack, labelled: bool) -> Dataset:
        return self._open_sets(files, labelled)[0]

    def open_split(self, files: ExitStack, splitter: Splitter) -> tuple[Dataset, Dataset]:
        train, valid = self._open_sets(files, True, splitter)
        return train, valid

    def get_format(self, batch: InferenceBatch) -> str:
        """Return the name of the table format of `path`; empty to detect it."""
        return ""

    def fill_batch(self, batch: InferenceBatch, labelled: bool | None) -> None:
        from nntrainer_cli.data.sections.table_streams import stream_files

        stream_files(self, [self.path], batch)

    def feed_records(
        self,
        records: Iterable[Mapping[Any, Any]] | Mapping[Any, Column],
        name: str,
        batch: InferenceBatch,
        texts: Sequence[str] | None = None,
    ) -> None:
        """As `fill_batch`, for rows or columns in memory. Messages call them `name`."""
        from nntrainer_cli.data.pipelines.table_stream import TableStream
        from nntrainer_cli.data.sources.memory import ColumnSource, RowSource

        source_class, stream = (
            (ColumnSource, [records]) if isinstance(records, Mapping) else (RowSource, records)
        )
        source = source_class(stream, Origin(name), self.dialect, self.input_columns)
        TableStream(self.create_pipeline(source, False), source, batch, name, texts).run()

    def create_row_encoder(self, row: Mapping[Any, Any], name: str) -> RowEncoder | None:
        """Return an encoder for single rows with the keys of `row`, or None if they need `feed_records`."""
        from nntrainer_cli.data.pipelines.table_row import RowEncoder
        from nntrainer_cli.data.sources.records import RecordSource

        source = RecordSource([row], Origin(name), self.dialect, self.input_columns)
        self._row_pipeline = self._row_pipeline or self.create_pipeline(source, False)
        return RowEncoder.create(self._row_pipeline, source, len(row))


@register_section("csv")
class CsvSection(TableSection):
    """Delimited text, JSON, Parquet or Excel. A sample is a row, or a window with its last row's label."""

    def estimate_read_ahead_bytes(self) -> int:
        return estimate_read_ahead_bytes(self)

    def check(self) -> None:
        if len(self.signature.inputs) > 1:
            self.require_single_input("tables")
        super().check()
        if self.head_labels or len(self.signature.labels) > 1:
            create_labels(self)
