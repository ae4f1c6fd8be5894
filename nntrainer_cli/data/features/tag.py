"""The labels of a tagger: a class for the first token of each word."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.disk_arrays import samples_per_chunk
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.words import Window, Words
from nntrainer_cli.data.tags import Entity, TaggedText, TagSet, find_entities, parse_tag
from nntrainer_cli.errors import suggest
from nntrainer_cli.ops.tensor import INDEX, Array

#: The stored value of a token without a label.
_UNLABELLED = -1


class TagFeature(Feature):
    """For a label `1:T:classes`. It stores a class id for each token, and encodes no label as a row of zeros."""

    def __init__(self, dims: Dims, tag_set: TagSet) -> None:
        super().__init__(dims)
        self._tag_set = tag_set

    def find_spans(self, text: TaggedText) -> Sequence[Entity]:
        """Return the entities of `text` as ranges of characters. Raises InputError for a type that is no class."""
        tag_set, entities = self._tag_set, text.spans
        if text.tags is not None:
            entities = list(find_entities(parse_tag(name, tag_set.is_plain) for name in text.tags))
        for start, _, name in entities:
            if name not in tag_set.types:
                subject = f"label {name!r:.60}" if text.tags is None else f"tag {text.tags[start]!r:.60}"
                raise text.locate(start).error(
                    f"the {subject} is not among the model's classes; {suggest(name, tag_set.types)}"
                )
        if text.words is None:
            return entities
        offsets = [0, *accumulate(len(word) + 1 for word in text.words)]
        return [Entity(offsets[start], offsets[end] - 1, name) for start, end, name in entities]

    def assign_classes(self, spans: Sequence[Entity], words: Words) -> tuple[Array, list[Entity]]:
        """Return the class id of each of `words`, and the `spans` that do not start and end where a word does.

        Such a span covers every word that it touches, unless an earlier span has that word.
        """
        class_ids = np.full(len(words.starts), self._tag_set.outside_id, INDEX)
        misaligned: list[Entity] = []
        find_id, previous_stop = self._tag_set.find_id, 0
        for span in spans:
            first = max(previous_stop, int(words.ends.searchsorted(span.start, "right")))
            stop = previous_stop = int(words.starts.searchsorted(span.end))
            if first >= stop or words.starts[first] < span.start or words.ends[stop - 1] > span.end:
                misaligned.append(span)
            if first < stop:
                class_ids[first:stop] = find_id(span.type, False, False)
                class_ids[stop - 1] = find_id(span.type, False, True)
                class_ids[first] = find_id(span.type, True, first == stop - 1)
        return class_ids, misaligned

    def pad_window(self, class_ids: Array, words: Words, window: Window) -> Array:
        """Return the stored value of `window`, as [1, T]."""
        own, positions = window.select_words(words)
        values = np.full((1, self.dims.height), _UNLABELLED, INDEX)
        values[0, positions] = class_ids[own]
        return values

    def get_chunk_size(self, stored_bytes: int = 0) -> int:
        return samples_per_chunk(self.dims.size)

    def encode(self, values: Array, out: Array, augmentation: Sequence[Any] | None = None) -> None:
        out[...] = values.reshape(*out.shape[:3], 1) == np.arange(self.dims.width, dtype=INDEX)
