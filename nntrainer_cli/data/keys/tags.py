"""The keys of tagged texts."""

from typing import ClassVar

from nntrainer_cli.config.properties import prop
from nntrainer_cli.data.keys.stored import HEAD
from nntrainer_cli.data.keys.table_inputs import TextColumnKeys


class TagKeys(TextColumnKeys):
    format_keys: ClassVar[tuple[str, ...]] = ("token_column", "tag_column", "tag_names", "overlap")

    text: tuple[str, ...] = prop(("text",), doc="The JSON key or the column of a text that is not tokenized.")
    token_column: str | None = prop(
        None, doc="The JSON key of the tokens, or their CoNLL column, counting from 1. By default the first."
    )
    tag_column: str | None = prop(
        None,
        doc="The JSON key of the tags or the spans, or the CoNLL column of the tags. By default the last.",
    )
    tag_names: tuple[str, ...] = prop((), doc="The names of tags that are given as the integers 0, 1, 2...")
    overlap: int | None = prop(
        None, min=4, doc="The tokens that consecutive windows of a long text share. By default a quarter."
    )
    plain_tags: bool = HEAD.prop(
        False, doc="Each word has a tag of its own, such as a part of speech, even if one of the tags is `O`."
    )
    subwords: bool = HEAD.prop(
        False, doc="Tag each subword token, not each word, so that an entity may start or end inside a word."
    )
