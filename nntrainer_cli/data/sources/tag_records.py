"""JSON records of tagged texts: tokens with tags, or a text with character spans, as labelling tools write them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.tags import Entity, TaggedText, locate_record
from nntrainer_cli.errors import InputError

#: The usual keys, in order of precedence.
_TEXT_KEYS = ("text", "data", "sentence", "content")
_TOKEN_KEYS = ("tokens", "words", "token", "text", "sentence")
TAG_KEYS = ("ner_tags", "tags", "labels", "label", "ner", "ner_labels", "upos", "pos_tags")
_SPAN_KEYS = ("entities", "spans", "ents", "label", "labels", "annotations")
_SPAN_FIELDS = (
    ("start", "start_offset", "start_char", "begin"),
    ("end", "end_offset", "end_char"),
    ("label", "type", "entity_group", "entity", "tag", "labels"),
)


def _get_first(record: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if key in record), None)


def _to_list(value: Any) -> list[Any] | None:
    """A table holds a list as JSON, and a data frame as an array."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else None


def _find_list(record: Mapping[str, Any], keys: Sequence[str], types: tuple[type, ...]) -> list[Any] | None:
    """Return the first list under one of `keys` that starts with an item of `types`, or else an empty one."""
    lists = [items for key in keys if (items := _to_list(record.get(key))) is not None]
    return next(
        (items for items in lists if items and isinstance(items[0], types)), [] if [] in lists else None
    )


def _to_object(record: Any) -> Mapping[str, Any]:
    """spaCy's examples are pairs of a text and its annotations."""
    match record:
        case Mapping():
            return record
        case [str(text), Mapping() as annotations]:
            return {**annotations, "text": text}
    raise InputError(f"expected an object, not {record!r:.60}")


def _parse_span(item: Any, text: str) -> Entity:
    """Whitespace at either end is not part of the entity."""
    is_object = isinstance(item, Mapping)
    match [_get_first(item, keys) for keys in _SPAN_FIELDS] if is_object else item:
        case [int(start), int(end), str(name) | [str(name)]] if name.strip():
            pass
        case _:
            raise InputError(
                f"the span {item!r:.100} must have an integer start and end, and a label as a string"
            )
    if not 0 <= start < end <= len(text):
        raise InputError(
            f"the span {start}..{end} must have 0 <= start < end <= {len(text)}, the text's length"
        )
    content = text[start:end]
    if is_object and isinstance(quoted := item.get("text"), str) and quoted.strip() != content.strip():
        raise InputError(
            f"the span {start}..{end} is {content!r:.60}, but its 'text' is {quoted!r:.60}; offsets count Unicode "
            "characters from 0, and the end is exclusive"
        )
    if content.isspace():
        raise InputError(f"the span {start}..{end} has only whitespace")
    return Entity(end - len(content.lstrip()), start + len(content.rstrip()), name.strip())


def _parse_spans(items: Sequence[Any], text: str) -> list[Entity]:
    accepted = (item for item in items if not isinstance(item, Mapping) or item.get("answer") != "reject")
    spans = sorted({_parse_span(item, text) for item in accepted})
    for first, second in pairwise(spans):
        if second.start < first.end:
            names = (f"{span.start}..{span.end} ({span.type:.40})" for span in (first, second))
            raise InputError(f"the spans {' and '.join(names)} overlap; a word can have only one tag")
    return spans


class AnnotationFormat(NamedTuple):
    """The keys of the records. Without a value, the usual ones are tried."""

    text_key: str = "text"
    token_key: str | None = None
    tag_key: str | None = None
    #: The name of each tag that is an integer.
    tag_names: Sequence[str] = ()

    def has_annotations(self, record: Any) -> bool:
        """Whether `record` has a tag for each token, or a span: neither is a table's row with a list of labels."""
        with suppress(InputError):
            record = _to_object(record)
            if (words := self.find_words(record)) and (tags := self._find_tags(record)):
                return len(words) == len(tags)
            return bool(self._find_spans(record)) and self.find_text(record) is not None
        return False

    def find_text(self, record: Mapping[str, Any]) -> str | None:
        texts = (record.get(key) for key in (self.text_key, *_TEXT_KEYS))
        return next((text for text in texts if isinstance(text, str)), None)

    def find_words(self, record: Mapping[str, Any]) -> list[Any] | None:
        return _find_list(record, [self.token_key] if self.token_key else _TOKEN_KEYS, (str,))

    def _find_tags(self, record: Mapping[str, Any]) -> list[Any] | None:
        return _find_list(record, [self.tag_key] if self.tag_key else TAG_KEYS, (str, int))

    def _find_spans(self, record: Mapping[str, Any]) -> list[Any] | None:
        return _find_list(record, [self.tag_key] if self.tag_key else _SPAN_KEYS, (Mapping, list, tuple))

    def parse_record(self, record: Any, origin: Origin, row: int, labelled: bool) -> TaggedText | None:
        """Return None for a labelled record that Prodigy marks as rejected or ignored."""
        try:
            record = _to_object(record)
            if labelled and record.get("answer") in ("reject", "ignore"):
                return None
            return self._parse_object(record, origin, row, labelled)
        except InputError as error:
            raise locate_record(origin, row).error(str(error)) from None

    def _parse_object(
        self, record: Mapping[str, Any], origin: Origin, row: int, labelled: bool
    ) -> TaggedText:
        text, words = self.find_text(record), self.find_words(record)
        tags = self._find_tags(record) if labelled else None
        if words is not None and (tags or text is None):
            for word in (word for word in words if not isinstance(word, str)):
                raise InputError(f"the token {word!r:.60} is not a string")
            if labelled and (tags is None or len(tags) != len(words)):
                found = (
                    f"no key {self.tag_key or 'tags'!r} with a list" if tags is None else f"{len(tags)} tags"
                )
                raise InputError(f"has {len(words)} tokens, and {found}")
            return TaggedText(" ".join(words), origin, row, words, tags and list(map(self._name_tag, tags)))
        keys = f"it has the keys {', '.join(map(str, record)):.200}"
        if text is None:
            raise InputError(f"expected '{self.text_key}' with a string, or 'tokens' with a list; {keys}")
        items = self._find_spans(record) if labelled else []
        if items is None and "answer" not in record:  # Prodigy omits an empty list.
            raise InputError(
                f"expected '{self.tag_key or 'entities'}' with a list of spans, or tokens and tags; {keys}"
            )
        return TaggedText(text, origin, row, spans=_parse_spans(items or (), text))

    def _name_tag(self, tag: Any) -> str:
        if isinstance(tag, str) and tag.strip():
            return tag.strip()
        if type(tag) is not int:
            raise InputError(f"the tag {tag!r:.60} is neither a name nor an integer")
        if not self.tag_names:
            raise InputError(
                "the tags are integers; list their names in order, as in --set train_set.tag_names=O,B-PER,I-PER"
            )
        if not 0 <= tag < len(self.tag_names):
            raise InputError(
                f"the tag {tag} is not from 0 to {len(self.tag_names) - 1}, as 'tag_names' requires"
            )
        return self.tag_names[tag]
