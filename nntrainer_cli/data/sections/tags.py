"""`type = tags`: texts with a tag for each word, or with the spans of their entities."""

import io
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.cells import DELIMITERS, Dialect
from nntrainer_cli.data.dataset import Dataset, SentenceSettings, Texts
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.tag import TagFeature
from nntrainer_cli.data.features.words import WordFeature
from nntrainer_cli.data.keys.stored import Part
from nntrainer_cli.data.keys.tags import TagKeys
from nntrainer_cli.data.limits import MAX_UNUSED_COLUMNS
from nntrainer_cli.data.locations import SampleLocation
from nntrainer_cli.data.pipelines.tagged_texts import TagStore, stream_text
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sections.section import DataSection
from nntrainer_cli.data.sources import estimate_format_bytes, open_table
from nntrainer_cli.data.sources.conll import ConllSource, is_conll
from nntrainer_cli.data.sources.tag_records import AnnotationFormat
from nntrainer_cli.data.sources.text import MAX_LINE_CHARACTERS, holds_records, read_records
from nntrainer_cli.data.splitting.split import Splitter, split_samples
from nntrainer_cli.data.suffixes import CONLL_SUFFIXES, JSON_SUFFIXES, get_content_suffix
from nntrainer_cli.data.tags import TagCounts, TaggedText, TagSet
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.system.heap import release_freed_memory


def _to_column_number(key: str | None) -> int | None:
    return int(key) if key and key.isdecimal() else None


def _to_json_key(key: str | None) -> str | None:
    return None if key and key.isdecimal() else key


@register_section("tags")
class TagSection(TagKeys, DataSection):
    """[Tagged texts](../guides/tagging.md): CoNLL columns, or JSON with tokens and tags or with character spans."""

    finds_classes: ClassVar[bool] = True

    # The files

    @property
    def annotation_format(self) -> AnnotationFormat:
        keys = _to_json_key(self.token_column), _to_json_key(self.tag_column)
        return AnnotationFormat(self.text[0], *keys, self.tag_names)

    def has_columns(self, path: Path) -> bool:
        """Whether labelled data at `path` is in CoNLL's format, as opposed to records."""
        return not holds_records(path) or get_content_suffix(path) == ".tsv"

    def open_columns(self, path: Path, origin: Origin, labelled: bool) -> ConllSource:
        numbers = _to_column_number(self.token_column), _to_column_number(self.tag_column)
        return ConllSource(path, origin, *numbers, labelled)

    def read_texts(self, path: Path, origin: Origin) -> Iterator[TaggedText | None]:
        """Yield the labelled texts, and None for each that the file marks as not to be used."""
        if self.has_columns(path):
            yield from self.open_columns(path, origin, True).read_texts()
            return
        annotations = self.annotation_format
        for row, record in read_records(path, origin):
            yield annotations.parse_record(record, origin, row, True)

    # Checks and preprocessing

    @property
    def _settings(self) -> SentenceSettings:
        signature = self.signature
        if not (signature.sentences and signature.token_labels):
            raise self.error(
                "type",
                "needs a model with a text_input layer, and 'tokenizer' and 'loss = cross_token' in [Model]",
            )
        return signature.sentences

    def check(self) -> None:
        self.require_single_input("tagged texts")
        if (self._settings.separate_text_count, *self.label_dims[:2]) != (0, 1, self.input_dims.width):
            raise self.error(
                "type",
                f"needs a row of tags for each token of one text, but the input is {self.input_dims} and the label "
                f"is {self.label_dims}; use a token_pooling with 'pooling = none'",
            )
        if len(self.text) != 1:
            raise self.error("text", "expected one name")
        for key in filter(self.given, ("scale", "mean", "std", "flip", "shift")):
            raise self.error(key, "has no meaning for text")
        super().check()

    def get_keys(self) -> dict[str, Any]:
        stored = self.adopted.get_input("text").get("tokenizer")
        return super().get_keys() | {"tokenizer": stored or Tokenizer(self._settings.tokenizer, 0).checksum}

    def get_unfitted_parts(self) -> set[Part]:
        return set() if self.classes else {"classes"}

    def fit_preprocessing(self, seed: int) -> None:
        if not self.classes and os.path.isfile(path := self.find_path()):
            self._fit_classes(path)

    def _fit_classes(self, path: Path) -> None:
        counts = TagCounts()
        for text in filter(None, self.read_texts(path, self.get_origin(path))):
            counts.add(text)
        self.plain_tags = self.plain_tags if self.given("plain_tags") else counts.are_plain
        classes = counts.create_classes(self.plain_tags)
        if len(classes) != self.label_dims.width:
            raise self.get_origin(path).error(
                f"has {len(classes)} classes ({', '.join(classes):.200}), but the model has {self.label_dims.width} "
                "outputs"
            )
        self.classes = classes

    # Memory

    @cached_property
    def _words(self) -> WordFeature:
        return WordFeature(self._settings, self.input_dims.width, self.overlap, self.subwords, self.adopted)

    def create_decoding_features(self) -> Collection[Feature]:
        return [self._words]

    def estimate_resident_bytes(self) -> int:
        """A path on the command line stands for all of them, and inference reads most as tables."""
        path = self.find_path()
        is_table = not self.split_name or not (
            self.has_columns(path) or get_content_suffix(path) in JSON_SUFFIXES
        )
        table_bytes = (overheads.TABLE_READER_BYTES + overheads.TABLE_BLOCK_BYTES) * is_table
        return super().estimate_resident_bytes() + estimate_format_bytes(path) + table_bytes

    def estimate_opening_bytes(self) -> int:
        return super().estimate_opening_bytes() + overheads.BYTES_PER_TAGGED_CHARACTER * MAX_LINE_CHARACTERS

    # Training and evaluation

    def _create_tags(self) -> TagFeature:
        return TagFeature(self.label_dims, TagSet(self.classes, self.plain_tags))

    def _store_texts(self, files: ExitStack) -> TagStore:
        path = self.locate_path()
        if not self.classes:
            self._fit_classes(path)
        store = TagStore(files, origin := self.get_origin(path), self._words, self._create_tags())
        store.add_texts(self.read_texts(path, origin))
        self._words.release_tokenizer()  # The arena may need its memory.
        release_freed_memory()
        return store

    def open(self, files: ExitStack, labelled: bool) -> Dataset:
        return self._store_texts(files).create_dataset(self.is_training)

    def open_split(self, files: ExitStack, splitter: Splitter) -> tuple[Dataset, Dataset]:
        store = self._store_texts(files)
        train, valid = split_samples(store.create_dataset(True), False, splitter, store.read_hashes())
        return train, replace(valid, labels=store.create_dataset(False).labels)

    # Inference

    def fill_batch(self, batch: InferenceBatch, labelled: bool | None) -> None:
        path, name = self.path, str(self.path)
        origin = self.get_origin("standard input" if name == "-" else path)
        is_file = os.path.isfile(path)
        if get_content_suffix(path) in CONLL_SUFFIXES or (
            is_file and is_conll(path, TagSet(self.classes, self.plain_tags).is_plain)
        ):
            for text in self.open_columns(path, origin, False).read_texts():
                location = SampleLocation(name, row=text.row)
                stream_text(self._words, self._words.tokenize(text), location, batch, self.is_budgeted)
        elif is_file and holds_records(path) and not self._has_text_column(path, origin):
            self._stream_records(read_records(path, origin), origin, name, batch)
        else:
            self._stream_records(self._read_table(origin, batch), origin, name, batch)

    def _has_text_column(self, path: Path, origin: Origin) -> bool:
        """Whether `path` is a table of texts that are not tokenized. If its first row is bad, the table reports it."""
        with suppress(InputError), closing(read_records(path, origin)) as records:
            _, record = next(records, (0, {}))
            if not isinstance(record, Mapping):
                return False
            text = self.annotation_format.find_text(record)
            return text is record.get(self.text[0]) and (
                text is not None or not self.annotation_format.find_words(record)
            )
        return True

    def _read_table(self, origin: Origin, batch: InferenceBatch) -> Iterator[tuple[int, Mapping[str, str]]]:
        """Any file but a table has a text on each line. So has standard input, unless the column is named."""
        from nntrainer_cli.data.pipelines.table_stream import LiveFile

        is_table = holds_records(self.path) or (str(self.path) == "-" and batch.piped_table)
        delimiters, (column,) = list(DELIMITERS.values()), self.text
        dialect = Dialect(
            delimiters, False, 0, MAX_LINE_CHARACTERS, MAX_UNUSED_COLUMNS, text_columns=self.text
        )
        options: dict[str, Any] = {
            "format_name": "" if is_table else "lines",
            "hint": "; --text-column names the column of texts",
            "on_bad_row": batch.skipped,
        }
        with (
            io.BufferedReader(LiveFile(self.path, origin, batch.flush)) as file,
            open_table(file, origin, dialect, self.text, **options) as table,
        ):
            table.select_columns(self.text)
            for rows in table.read_batches(64):
                for row, cell in zip(rows.row_numbers, rows[column], strict=True):
                    yield int(row), {column: cell}

    def _stream_records(
        self,
        records: Iterable[tuple[int, Any]],
        origin: Origin,
        name: str,
        batch: InferenceBatch,
        texts: Sequence[str] | None = None,
    ) -> None:
        """`name` is the file in each location. With `texts`, one for each row, the locations have them too."""
        annotations, text_count = self.annotation_format, 0
        for row, record in records:
            location = SampleLocation(name, row=row, text=texts[row - 1] if texts else None)
            try:
                text = annotations.parse_record(record, origin, row, False)
                assert text is not None
                tokenized = self._words.tokenize(text)
            except InputError as error:
                if not batch.skipped:
                    raise
                batch.skipped(error)
            else:
                stream_text(self._words, tokenized, location, batch, self.is_budgeted)
                text_count += 1
        if not text_count:
            raise origin.error("has no texts")

    def feed_texts(self, texts: Texts, batch: InferenceBatch) -> None:
        strings = [text for text in texts if isinstance(text, str)]
        if len(strings) < len(texts):
            raise InputError(
                "a tagger takes single texts, not pairs; pass a text's tokens as {'tokens': [...]}"
            )
        records = enumerate(({self.text[0]: text} for text in strings), 1)
        self._stream_records(records, Origin("the texts"), "the texts", batch, strings)

    def _list_records(self, table: Any) -> list[Any]:
        """`table` has rows, or columns by name, or is one row of tokens."""
        if not isinstance(table, Mapping):
            return list(table)
        key = _to_json_key(self.token_column) or "tokens"
        if self.annotation_format._replace(token_key=key).find_words(table):
            return [table]
        return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]

    def feed_records(self, table: Any, name: str, batch: InferenceBatch) -> None:
        """As `fill_batch`, for a table in memory. Messages call it `name`."""
        self._stream_records(enumerate(self._list_records(table), 1), Origin(name), name, batch)

    def encode_labels(self, table: Any, labels: Any, name: str) -> Array:
        """Return the training labels of the samples that `feed_records` gives, from the tags in the same `table`."""
        if table is None or labels is not None:
            example = [{"text": "Ada", "label": [[0, 3, "PER"]]}]
            raise InputError(f"a tagger learns from rows with their own labels, as in {example}")
        tags = self._create_tags()
        stored: list[Array] = []
        for row, record in enumerate(self._list_records(table), 1):
            if not (source := self.annotation_format.parse_record(record, Origin(name), row, True)):
                raise Origin(name).error(f"row {row} is marked as rejected or ignored; remove it")
            text = self._words.tokenize(source)
            class_ids, _ = tags.assign_classes(tags.find_spans(source), text.parts)
            stored += (
                tags.pad_window(class_ids, text.parts, each) for each in self._words.split_windows(text)
            )
        encoded = np.empty((len(stored), *tags.dims), np.float32)
        tags.encode(np.concatenate(stored), encoded)
        return encoded
