"""The keys of a table's columns that each feed an input of their own: file names, and texts."""

from typing import ClassVar

from nntrainer_cli.config.properties import prop
from nntrainer_cli.data.keys.media import AudioKeys, ImageKeys
from nntrainer_cli.data.keys.stored import Stored, are_positive

_PIXELS, _TEXT = Stored("image", "statistics"), Stored("text", "columns")


class FileColumnKeys(AudioKeys, ImageKeys):
    format_keys: ClassVar[tuple[str, ...]] = ("folder",)

    features: tuple[str, ...] = prop(
        (), doc="The columns that together feed one more input, if there is one."
    )
    pictures: tuple[str, ...] = Stored("image", "columns").prop((), doc="Columns that name an image file.")
    sounds: tuple[str, ...] = Stored("audio", "columns").prop((), doc="Columns that name an audio file.")
    folder: str = prop(".", doc="Where the files' names start from, seen from the table's own directory.")
    picture_mean: tuple[float, ...] = _PIXELS.prop((), doc="Subtracted from pixels, which run from 0 to 1.")
    picture_std: tuple[float, ...] = _PIXELS.prop(
        (), are_positive, min=1e-30, doc="Then divides them. One, or one per channel."
    )


class TokenizerState:
    #: The checksum of tokenizer.json.
    tokenizer: str = _TEXT.field()


class TextColumnKeys:
    text: tuple[str, ...] = _TEXT.prop(
        ("text",), doc="The column of the text. Several, such as a title and a body, are joined in order."
    )
    pair: bool = _TEXT.prop(
        False,
        doc="Encode the two columns of `text` as a [text pair](../guides/text-pairs.md), and do not join them.",
    )
