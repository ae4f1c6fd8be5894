"""The pipeline of tagged texts, each of which gives a sample for each of its windows."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby

import numpy as np

from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.tag import TagFeature
from nntrainer_cli.data.features.words import TextWindow, TokenizedText, WordFeature
from nntrainer_cli.data.fields import ColumnStore, Field
from nntrainer_cli.data.hashing import hash_bytes
from nntrainer_cli.data.limits import MAX_BUDGETED_ENTITIES
from nntrainer_cli.data.locations import LocationColumns, SampleLocation
from nntrainer_cli.data.tags import TaggedText
from nntrainer_cli.errors import warn
from nntrainer_cli.ops.tensor import INDEX, Array

#: A split keeps whole documents together if there are at least this many. Else it keeps whole texts together.
_MIN_DOCUMENTS = 20


class TagStore:
    """The windows of labelled texts, on disk. They have one label for training, and one for evaluation."""

    def __init__(self, files: ExitStack, origin: Origin, words: WordFeature, tags: TagFeature) -> None:
        self._files, self._origin, self._words, self._tags = files, origin, words, tags
        #: `groups` has each window's text hash and its index in `documents`, which has each document's hash.
        self._stores = {
            name: ColumnStore(files, origin) for name in ("tokens", "parts", "words", "groups", "documents")
        }
        self._skipped_count = self._misaligned_count = 0
        self._first_misaligned = ""

    def add_texts(self, texts: Iterable[TaggedText | None]) -> None:
        """None is a text that is skipped, as one without a word is."""
        for _, document in groupby(texts, lambda text: text.document_index if text else 0):
            document_hash = 0
            for text in document:
                text_hash = hash_bytes(text.text.encode(errors="replace")) if text else 0
                document_hash = hash_bytes(b"%d %d" % (document_hash, text_hash))
                self._skipped_count += not (text and self._add_text(text, text_hash))
            self._stores["documents"].append(np.array([[document_hash]], np.int64))
        if not self._stores["tokens"].row_count:
            raise self._origin.error("has no tagged words")
        if self._misaligned_count:
            cause = f"{self._misaligned_count} span(s) do not start and end where a word does"
            hint = "each is extended to the words that it touches, unless an earlier span has them"
            warn(
                self._origin.about(
                    f"{cause}, such as {self._first_misaligned}; {hint} (see the key 'subwords')"
                )
            )

    def _add_text(self, source: TaggedText, text_hash: int) -> bool:
        """Return False if it has no word."""
        tags, spans, text = self._tags, self._tags.find_spans(source), self._words.tokenize(source)
        word_ids, misaligned = tags.assign_classes(spans, text.words)
        has_parts = len(text.parts.starts) > len(word_ids)
        part_ids = tags.assign_classes(spans, text.parts)[0] if has_parts else word_ids
        if misaligned and source.tags is None:
            start, end, _ = misaligned[0]
            self._first_misaligned = (
                self._first_misaligned or f"{text.text[start:end]!r:.60} in row {source.row}"
            )
            self._misaligned_count += len(misaligned)
        group = np.array([[text_hash, self._stores["documents"].row_count]], np.int64)
        for window in self._words.split_windows(text):
            if window.select_words(text.parts)[1].size:
                self._stores["tokens"].append(self._words.pad_window(text, window))
                self._stores["parts"].append(tags.pad_window(part_ids, text.parts, window))
                self._stores["words"].append(tags.pad_window(word_ids, text.words, window))
                self._stores["groups"].append(group)
        return bool(word_ids.size)

    def create_dataset(self, is_training: bool) -> Dataset:
        tokens, labels = self._stores["tokens"], self._stores["parts" if is_training else "words"]
        return Dataset(
            [Field(tokens.to_array(), self._words)],
            [Field(labels.to_array(), self._tags)],
            self._files,
            checksums={"tokens": tokens.checksum, "tags": labels.checksum},
            skipped_rows=self._skipped_count,
        )

    def read_hashes(self) -> Iterator[Array]:
        """Yield, in chunks, the content hash of each window's document, or else of its text."""
        documents = self._stores["documents"].to_array()
        for _, values in self._stores["groups"].to_array().chunks():
            yield documents.take(values[:, 1])[:, 0] if documents.samples >= _MIN_DOCUMENTS else values[:, 0]


def stream_text(
    words: WordFeature,
    text: TokenizedText,
    location: SampleLocation,
    target: InferenceBatch,
    is_budgeted: bool,
) -> None:
    """Pass each window of `text` to `target`, with a `TextWindow` as its metadata."""
    word_count = len(text.words.starts)
    class_ids, scores = np.zeros(word_count, INDEX), np.zeros(word_count, np.float32)
    max_entities = MAX_BUDGETED_ENTITIES if is_budgeted else None
    for window in words.split_windows(text):
        locations = LocationColumns.collect([location])
        locations.metadata = [TextWindow(text, window, class_ids, scores, max_entities)]
        target.add_samples([words], [words.pad_window(text, window)], locations)
