"""`type = text`: text for a language model, tokenised once to disk."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from nntrainer_cli.config.properties import prop
from nntrainer_cli.data.cells import Dialect, get_delimiters
from nntrainer_cli.data.dataset import Dataset, TextSettings
from nntrainer_cli.data.disk_arrays import CHUNK_BYTES, Origin, Spool
from nntrainer_cli.data.json_text import convert_to_json
from nntrainer_cli.data.keys.table import split_setting
from nntrainer_cli.data.keys.text import TextKeys
from nntrainer_cli.data.sections.registry import register_section
from nntrainer_cli.data.sections.section import DataSection
from nntrainer_cli.data.sources import estimate_format_bytes
from nntrainer_cli.data.sources.text import (
    CHUNK_CHARACTERS,
    DEFAULT_DIALECT,
    MAX_LINE_CHARACTERS,
    holds_records,
    list_text_files,
    read_records,
    read_text,
)
from nntrainer_cli.data.splitting.split import Splitter, get_indices_by_side
from nntrainer_cli.data.suffixes import JSON_LINES_SUFFIXES, JSON_SUFFIXES, get_content_suffix
from nntrainer_cli.data.text_columns import STANDARD_NAMES, ColumnMapping
from nntrainer_cli.data.text_records import EmptyRecordError, RecordParser
from nntrainer_cli.data.text_samples import Sample, Sampler
from nntrainer_cli.data.text_set import PairSet, TextSet
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.data.tokenizer_memory import estimate_tokenizer_bytes
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.system import overheads
from nntrainer_cli.system.heap import release_freed_memory

_OF_NUMBERS = ("classes", "scale", "mean", "std", "refit", "flip", "shift", "buffer_size")


@register_section("text")
class TextSection(TextKeys, DataSection):
    """For a [language model](../guides/language-data.md): JSON, a table, plain text or a directory of text files.

    A record is a chat, a prompt with its completion, a text, or a preference pair. A plain file is one text, which is
    split into samples of `max_length` tokens. Of the common keys it takes `valid_split` and `drop_last`.
    """

    import_bytes = overheads.TOKENIZER_IMPORT_BYTES
    accepts_records = True

    path: Path = prop(doc="The file, or a directory of text and Markdown files.")

    def check(self) -> None:
        for key in filter(self.given, _OF_NUMBERS):
            raise self.error(key, "has no meaning for text")

    @property
    def _text(self) -> TextSettings:
        assert self.signature.text is not None
        return self.signature.text

    def estimate_resident_bytes(self) -> int:
        path = self.find_path()
        is_table = holds_records(path) and get_content_suffix(path) not in JSON_SUFFIXES
        format_bytes = (
            estimate_format_bytes(path)
            + (overheads.TABLE_READER_BYTES + overheads.TABLE_BLOCK_BYTES) * is_table
        )
        return format_bytes + overheads.TEXT_READER_BYTES + 8 * CHUNK_BYTES + 64 * self._text.max_length

    def estimate_opening_bytes(self) -> int:
        """The vocabulary, a line as Python objects, and what the tokenizer keeps for each byte of a sample."""
        characters = max(CHUNK_CHARACTERS, Sampler.max_characters(self._text.max_length))
        return (
            sum(estimate_tokenizer_bytes(self._text.tokenizer))
            + 32 * MAX_LINE_CHARACTERS
            + overheads.BYTES_PER_SAMPLE_CHARACTER * characters
        )

    def get_keys(self) -> dict[str, Any]:
        return {"tokenizer": self.adopted.get_input("text").get("tokenizer") or self.tokenizer().checksum}

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._text.tokenizer, self._text.vocabulary)

    @property
    def declared_columns(self) -> ColumnMapping:
        values = {role: getattr(self, role) for role in STANDARD_NAMES}
        return {role: (each,) if isinstance(each, str) else each for role, each in values.items() if each}

    @property
    def dialect(self) -> Dialect:
        return replace(
            DEFAULT_DIALECT,
            delimiters=get_delimiters(self.delimiter, False),
            skip_rows=self.skip_rows,
            encoding=self.encoding,
            quoting=self.quoting,
            has_header=self.header,
            column_names=self.column_names,
            has_row_names=self.row_names,
            sheet=self.sheet,
        )

    def _locate_data(self) -> Path | None:
        """Return None for a Python caller's records."""
        return None if self.records else self.locate_path()

    def _read_records(self, path: Path | None, origin: Origin) -> Iterator[tuple[str, Any]]:
        """Yield each record after its location, such as `line 3`."""
        if path:
            known_names = [*chain(*self.declared_columns.values(), *STANDARD_NAMES.values())]
            records: Iterator[tuple[int, Any]] = read_records(path, origin, self.dialect, known_names)
        else:
            assert self.records is not None
            records = enumerate(map(convert_to_json, self.records.iterate_rows()), 1)
        unit = "line" if path and get_content_suffix(path) in JSON_LINES_SUFFIXES else "row"
        return ((f"{unit} {number}", record) for number, record in records)

    def _encode_records(
        self, sampler: Sampler, path: Path | None, origin: Origin
    ) -> Iterator[tuple[str, list[Sample]]]:
        for location, record in self._read_records(path, origin):
            try:
                yield (
                    location,
                    sampler.encode_pair(record) if self._text.has_pairs else [sampler.of_record(record)],
                )
            except EmptyRecordError as error:
                yield f"{location}, where {error}", []
            except (InputError, ValueError, RecursionError) as error:
                raise origin.error(f"{location}: {error}") from None

    def read_samples(
        self, tokenizer: Tokenizer, masks_chats: bool = True
    ) -> Iterator[tuple[str, list[Sample]]]:
        """Yield the location of each sample and its sequences: two for a pair, and none for an empty record."""
        path = self._locate_data()
        origin = self.get_origin(path or "")
        parser = RecordParser(self.declared_columns, self.ignore, dict(map(split_setting, self.roles)))
        sampler = Sampler(tokenizer, self._text.max_length, parser, masks_chats, self.apply_template)
        tokenizer.require(self.adopted.get_input("text").get("tokenizer"), self.adopted.origin)
        if not path or holds_records(path):
            yield from self._encode_records(sampler, path, origin)
        elif self._text.has_pairs:
            raise origin.error(
                "is plain text, but 'objective = dpo' needs records with 'chosen' and 'rejected'"
            )
        else:
            for file_path in list_text_files(path, self.get_origin):
                chunks = read_text(file_path, self.get_origin(file_path), self.encoding)
                yield from ((file_path.name, [sample]) for sample in sampler.of_stream(chunks))
        if sampler.unstopped:
            warn(
                origin.about(
                    f"the chat template ends an answer with {sampler.unstopped}, which is no stop token of this model. "
                    "A base model has not learnt it, and an adapter may not teach it; start from an Instruct model"
                )
            )

    def shown(self, index: int) -> list[dict[str, Any]]:
        """A sample, counted from 1, as its runs of supervised and of other tokens. A pair has the chosen ones first."""
        tokenizer = self.tokenizer()
        if (found := next(islice(self.read_samples(tokenizer), index - 1, None), None)) is None:
            raise self.error("path", f"has fewer than {index} samples")
        pairs = (pair for each in found[1] for pair in zip(each.supervised, each.tokens, strict=True))
        parts = (
            (supervised, [token for _, token in run]) for supervised, run in groupby(pairs, itemgetter(0))
        )
        return [
            {"supervised": s, "tokens": tokens, "text": tokenizer.decode(tokens, special=True)}
            for s, tokens in parts
        ]

    def open(self, files: ExitStack, labelled: bool) -> TextSet:
        origin, tokens, spans = self.get_origin(self._locate_data() or ""), Spool(files), Spool(files)
        checksum = longest = cut = lost = 0
        first_cut = first_lost = ""
        for location, sequences in self.read_samples(self.tokenizer()):
            if any(each.truncated for each in sequences):
                cut, first_cut = cut + 1, first_cut or location
            lengths = [len(each.tokens) for each in sequences]
            if min(lengths, default=0) < 2 or not (
                supervised := sum(sum(each.supervised) for each in sequences)
            ):
                lost, first_lost = lost + 1, first_lost or location
                continue
            span = tokens.size_bytes // 4, sum(lengths), lengths[0] if self._text.has_pairs else supervised
            spans.write(np.array(span, np.int64).data)
            for sequence in sequences:
                stored = np.array(sequence.tokens, np.int32)
                stored = np.where(sequence.supervised, stored, ~stored)
                tokens.write(stored.data)
                checksum = zlib.crc32(stored.data, checksum + 1 & 0xFFFFFFFF)
            longest = max(longest, *lengths)
        release_freed_memory()
        limit = f"max_length = {self._text.max_length} tokens"
        left_out = f"{lost} with nothing to learn from are left out, the first at {first_lost}"
        if not longest:
            cause = f"no sample has an answer within {limit}; raise it" if cut else "holds no text"
            raise origin.error(f"{cause}; {left_out}" if lost and not cut else cause)
        if cut:
            cause = f"{cut} sample(s) are cut to {limit}, the first at {first_cut}"
            warn(origin.about("; ".join([cause, *[left_out][:lost], "raise it to keep them whole"])))
        elif lost:
            warn(origin.about(left_out))
        return (PairSet if self._text.has_pairs else TextSet)(
            (),
            (),
            files,
            checksums={"tokens": checksum},
            tokens=tokens.array(origin, np.int32),
            spans=spans.array(origin, np.int64, (3,)),
            longest=longest,
            skipped_rows=lost,
        )

    def open_split(self, files: ExitStack, splitter: Splitter) -> tuple[Dataset, Dataset]:
        whole, parts = self.open(files, True), (Spool(files), Spool(files))
        if whole.samples < 2:
            raise whole.spans.origin.error("'valid_split' needs at least 2 samples")
        held_out = splitter.assign(
            lambda: (0 * spans[:, 0] for _, spans in whole.spans.chunks()), 1, whole.hash_inputs()
        )
        for indices, is_held_out in get_indices_by_side(held_out):
            if len(indices):
                parts[is_held_out].write(whole.spans.take(indices).data)
        train, valid = (
            replace(whole, spans=part.array(whole.spans.origin, np.int64, (3,))) for part in parts
        )
        return train, valid
