"""Tags and entities: the schemes IO, IOB1, IOB2, BIOES, BILOU and BMES, and plain tags such as parts of speech."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.limits import MAX_CLASS_NAME_CHARACTERS, MAX_TAGS
from nntrainer_cli.data.suffixes import JSON_LINES_SUFFIXES, get_content_suffix

OUTSIDE = "O"
#: A window that continues a text has at least this many tokens before its first word. A first window has fewer.
MIN_CONTEXT_TOKENS = 2
#: The type of the tags `B` and `I`, which name none.
_DEFAULT_TYPE = "ENTITY"
_PREFIXED_TAG = re.compile(r"([BIMELSU])(?:[-_](.+))?", re.DOTALL)


class Tag(NamedTuple):
    #: None outside any entity.
    type: str | None
    #: Whether the word is the first of its entity, and whether it is the last, whatever its neighbours are.
    is_first: bool = False
    is_last: bool = False


class Entity(NamedTuple):
    """A range of characters or of words. `end` is exclusive."""

    start: int
    end: int
    type: str


class TaggedText(NamedTuple):
    """A text with a tag for each of its `words`, or with `spans`, or unlabelled."""

    text: str
    origin: Origin
    #: The line or the row on which it starts, counting from 1.
    row: int
    #: If the data is tokenized: its words, which `text` joins with spaces.
    words: Sequence[str] | None = None
    tags: Sequence[str] | None = None
    #: Ranges of characters, in order and disjoint.
    spans: Sequence[Entity] = ()
    #: The line of each word, if each has its own.
    word_lines: Sequence[int] = ()
    #: The number of `-DOCSTART-` lines before it.
    document_index: int = 0

    def locate(self, word_index: int = 0) -> Origin:
        if self.word_lines:
            return self.origin.within(f"line {self.word_lines[word_index]}")
        return locate_record(self.origin, self.row)


def locate_record(origin: Origin, row: int) -> Origin:
    is_line = get_content_suffix(PurePath(origin.name)) in JSON_LINES_SUFFIXES
    return origin.within(f"{'line' if is_line else 'row'} {row}")


def has_prefix(name: str) -> bool:
    """Whether the tag `name` starts with its position in an entity, as `B-PER` does."""
    return len(name) > 2 and bool(_PREFIXED_TAG.fullmatch(name))


@lru_cache(maxsize=1024)
def parse_tag(name: str, is_plain: bool) -> Tag:
    """A plain tag makes each word an entity. Otherwise a tag without a prefix continues its entity, as `I-` does."""
    if is_plain:
        return Tag(name, True, True)
    if match := _PREFIXED_TAG.fullmatch(name):
        return Tag(match[2] or _DEFAULT_TYPE, match[1] in "BSU", match[1] in "ELSU")
    return Tag(None if name == OUTSIDE else name)


def find_entities(tags: Iterable[Tag]) -> Iterator[Entity]:
    """Yield ranges of words, by the rules of conlleval and seqeval: `I-X` after another type starts an entity."""
    start, index, previous = 0, -1, Tag(None)
    for index, tag in enumerate(tags):
        if tag.type != previous.type or tag.is_first or previous.is_last:
            if previous.type is not None:
                yield Entity(start, index, previous.type)
            start = index
        previous = tag
    if previous.type is not None:
        yield Entity(start, index + 1, previous.type)


class TagSet:
    """The classes of a model, as tags. They are plain if `is_plain`, or if they have neither `O` nor prefixes."""

    def __init__(self, classes: Sequence[str], is_plain: bool = False) -> None:
        self.is_plain = is_plain or not any(name == OUTSIDE or has_prefix(name) for name in classes)
        self.tags = [parse_tag(name, self.is_plain) for name in classes]
        self._ids = {tag: index for index, tag in enumerate(self.tags)}
        #: The id of `O`, or -1.
        self.outside_id = self._ids.get(Tag(None), -1)
        #: By type: the id of any of its tags.
        self.types = {tag.type: index for tag, index in self._ids.items() if tag.type is not None}

    def find_id(self, type_name: str, is_first: bool, is_last: bool) -> int:
        """Return the class of a word at this position in an entity: the most specific that the scheme has."""
        positions = (is_first, is_last), (is_first, False), (False, False)
        ids = (self._ids.get(Tag(type_name, *position)) for position in positions)
        return next((index for index in ids if index is not None), self.types[type_name])

    def decode_ids(self, class_ids: Iterable[int]) -> Iterator[Entity]:
        return find_entities(map(self.tags.__getitem__, class_ids))


class TagCounts:
    """Collects the tags and the types of spans in a data set, from which its classes follow."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._origins: dict[str, Origin] = {}

    def add(self, text: TaggedText) -> None:
        names = [f"B-{span.type}" for span in text.spans] if text.tags is None else text.tags
        self._counts.update(names)
        for name in [name for name in dict.fromkeys(names) if name not in self._origins]:
            origin = self._origins[name] = text.locate(names.index(name))
            if len(name) > MAX_CLASS_NAME_CHARACTERS or len(self._origins) > MAX_TAGS:
                raise origin.error(
                    f"{name!r:.60} is past the limit of {MAX_TAGS} different tags of {MAX_CLASS_NAME_CHARACTERS} "
                    "characters; check 'tag_column'"
                )

    @property
    def are_plain(self) -> bool:
        """A set of parts of speech may have `O`, but not as its commonest tag."""
        names = self._counts.keys() - {OUTSIDE}
        if 2 * sum(map(has_prefix, names)) >= len(names) or all(map(_PREFIXED_TAG.fullmatch, names)):
            return False
        return self._counts.most_common(1)[0][0] != OUTSIDE

    def create_classes(self, is_plain: bool) -> tuple[str, ...]:
        """Return the plain tags in order, or else the tags of IOB2, whichever scheme the data has."""
        if is_plain:
            return tuple(sorted(self._counts))
        if example := next(filter(has_prefix, self._counts), None):
            for name, origin in self._origins.items():
                if name != OUTSIDE and not has_prefix(name):
                    raise origin.error(f"the tag {name!r} is neither O nor has a prefix, as {example!r} has")
        types = sorted(set(filter(None, (parse_tag(name, False).type for name in self._counts))))
        return OUTSIDE, *(f"{prefix}-{name}" for name in types for prefix in "BI")
