"""Texts whose words are tagged: their tokens, the first token of each word, and the windows of a long text.

The tokenizer gives no offsets, so a text is split into words first, at whitespace and punctuation as BERT splits it,
and each word is tokenized alone.
"""

import unicodedata
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.dataset import SentenceSettings
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.feature import Feature, FeatureMemory
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.data.tags import MIN_CONTEXT_TOKENS, TaggedText
from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.data.tokenizer_memory import estimate_tokenizer_bytes
from nntrainer_cli.data.wordpiece import get_word_pattern
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import INDEX, Array
from nntrainer_cli.system import overheads

#: The words whose tokens are cached, and the most characters that such a word has.
_CACHED_WORDS, _MAX_CACHED_CHARACTERS = 2048, 24

#: A word's token ids and, for each of its tagged parts, the range of characters and the index of the first token.
type EncodedWord = tuple[list[int], list[tuple[int, int, int]]]


class Words(NamedTuple):
    """The tagged units of a text: the range of characters of each, and the index of its first token."""

    starts: Array
    ends: Array
    token_indices: Array


class TokenizedText(NamedTuple):
    text: str
    origin: Origin
    #: Without the special tokens.
    token_ids: Array
    #: As any text is split. Training tags these, so that the model also learns the parts of a word such as `U.S.`.
    parts: Words
    #: The data's own words if it is tokenized, else `parts`. Evaluation and inference tag these.
    words: Words


class Window(NamedTuple):
    """Ranges of a text's tokens: those of one sample, and those that it tags. The others are only context."""

    tokens: range
    tagged: range
    #: Added to the index of a token in the text, it gives the token's position in the sample.
    shift: int

    def select_words(self, words: Words) -> tuple[slice, Array]:
        """Return the range of the `words` that the window tags, and their positions in the sample."""
        own = slice(*words.token_indices.searchsorted([self.tagged.start, self.tagged.stop]).tolist())
        return own, words.token_indices[own] + self.shift


class TextWindow(NamedTuple):
    """The metadata of a sample in inference. The windows of a text fill the same `class_ids` and `scores`."""

    source: TokenizedText
    window: Window
    class_ids: Array
    scores: Array
    #: How many of the text's entities the memory estimate covers. None without a budget.
    max_entities: int | None

    @property
    def is_last(self) -> bool:
        return self.window.tagged.stop == len(self.source.token_ids)


def _split_subwords(tokenizer: Tokenizer, word: str, token_ids: list[int]) -> list[tuple[int, int, int]]:
    """A word stays whole if its tokens do not spell as many characters, as an unknown token does not."""
    prefixes = (tokenizer.decode(token_ids[:count]).replace(" ", "") for count in range(len(token_ids) + 1))
    lengths = [
        -1 if text.endswith("\ufffd") else len(unicodedata.normalize("NFC", text)) for text in prefixes
    ]
    if lengths[-1] != len(word):
        return [(0, len(word), 0)]
    # A part starts with the last token before which the prefix has its length.
    indices = {length: index for index, length in enumerate(lengths) if length >= 0} | {0: 0}
    return [(start, end, indices[start]) for start, end in pairwise(sorted(indices))]


def _encode_word(tokenizer: Tokenizer, subwords: bool, word: str, follows_space: bool) -> EncodedWord:
    token_ids = (
        tokenizer.encode(f" {word}", False) if follows_space else tokenizer.encode_continuation(word, ".")
    )
    if subwords and len(token_ids) > 1:
        return token_ids, _split_subwords(tokenizer, word, token_ids)
    return token_ids, [(0, len(word), 0)] if token_ids else []


def _group_parts(parts: Words, words: Sequence[str]) -> Words:
    """Return those of `words`, which the text joins with spaces, that have one of `parts`."""
    lengths = np.fromiter(map(len, words), INDEX, len(words))
    ends = (lengths + 1).cumsum() - 1
    first_parts = parts.starts.searchsorted(ends - lengths)
    has_part = parts.starts.searchsorted(ends) > first_parts
    return Words((ends - lengths)[has_part], ends[has_part], parts.token_indices[first_parts[has_part]])


class WordFeature(Feature):
    """The stored value of a window is its token ids, padded to `length`."""

    def __init__(
        self,
        settings: SentenceSettings,
        length: int,
        overlap: int | None,
        subwords: bool,
        stored: Preprocessing,
    ) -> None:
        """`stored` has the checksum of the tokenizer that the weights were trained with."""
        super().__init__(Dims(1, 1, length))
        self._settings, self._subwords, self._stored = settings, subwords, stored
        self._overlap = overlap or max(2 * MIN_CONTEXT_TOKENS, length // 4)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(self._settings.tokenizer, self._settings.vocabulary)
        tokenizer.require(self._stored.get_input("text").get("tokenizer"), self._stored.origin)
        prefix_ids, suffix_ids = tokenizer.special_affixes
        if len(prefix_ids) >= MIN_CONTEXT_TOKENS or suffix_ids[-1:] == [self._settings.padding]:
            raise InputError(
                f"{tokenizer.directory}: expected a tokenizer that adds at most one token before a text, and does "
                f"not end it with the 'padding_token' of [{self._settings.input}]"
            )
        if self._overlap >= (capacity := self.dims.width - len(prefix_ids) - len(suffix_ids)):
            raise InputError(
                f"a window holds {capacity} tokens of text, and 'overlap' is {self._overlap}; lower that, or raise "
                "'max_length' in [Model]"
            )
        return tokenizer

    @cached_property
    def _encode_cached(self) -> Callable[[str, bool], EncodedWord]:
        return lru_cache(_CACHED_WORDS)(partial(_encode_word, self._tokenizer, self._subwords))

    def release_tokenizer(self) -> None:
        for name in ("_tokenizer", "_encode_cached"):
            vars(self).pop(name, None)

    def tokenize(self, source: TaggedText) -> TokenizedText:
        text, token_ids, values = source.text, array("i"), array("i")
        encode_cached = self._encode_cached
        encode_long = partial(_encode_word, self._tokenizer, self._subwords)
        try:
            for match in get_word_pattern(text).finditer(text):
                word, start, first = match[0], match.start(), len(token_ids)
                encode = encode_cached if len(word) <= _MAX_CACHED_CHARACTERS else encode_long
                word_ids, word_parts = encode(word, not start or text[start - 1].isspace())
                token_ids.extend(word_ids)
                for part_start, part_end, index in word_parts:
                    values.extend((start + part_start, start + part_end, first + index))
        except InputError as error:
            raise source.locate().error(str(error)) from None
        parts = Words(*np.array(values, INDEX).reshape(-1, 3).T.copy())
        words = parts if source.words is None else _group_parts(parts, source.words)
        return TokenizedText(text, source.locate(), np.array(token_ids, INDEX), parts, words)

    def split_windows(self, text: TokenizedText) -> Iterator[Window]:
        """Each token is tagged by one window, and the boundary between two is the middle of their overlap."""
        prefix_count, suffix_count = map(len, self._tokenizer.special_affixes)
        token_count, capacity = len(text.token_ids), self.dims.width - prefix_count - suffix_count
        last_start = max(0, token_count - capacity)
        starts = [*range(0, last_start, capacity - self._overlap), last_start]
        bounds = [0, *((first + capacity + second) // 2 for first, second in pairwise(starts)), token_count]
        for start, tagged in zip(starts, pairwise(bounds), strict=True):
            yield Window(
                range(start, min(start + capacity, token_count)), range(*tagged), prefix_count - start
            )

    def pad_window(self, text: TokenizedText, window: Window) -> Array:
        """Return the stored value of `window`, as [1, length]."""
        prefix_ids, suffix_ids = self._tokenizer.special_affixes
        token_ids = [
            *prefix_ids,
            *text.token_ids[window.tokens.start : window.tokens.stop].tolist(),
            *suffix_ids,
        ]
        values = np.full((1, self.dims.width), self._settings.padding, INDEX)
        values[0, : len(token_ids)] = token_ids
        return values

    def estimate_memory(self) -> FeatureMemory:
        parsing_bytes = sum(estimate_tokenizer_bytes(self._settings.tokenizer))
        return FeatureMemory(overheads.TOKENIZER_IMPORT_BYTES, 2 * overheads.TEXT_READER_BYTES, parsing_bytes)
