"""Copying a tokenizer into the directory of a derived model."""

from pathlib import Path

from nntrainer_cli.formats.atomic import copy_file, remove_file


def list_tokenizer_copies(tokenizer: Path | None, directory: Path) -> list[Path]:
    """Return each file that a copy of `tokenizer` may have in `directory`."""
    if not tokenizer or tokenizer.resolve() == directory.resolve():
        return []
    from nntrainer_cli.data.tokenizer import TOKENIZER_FILES

    return [directory / name for name in TOKENIZER_FILES]


def copy_tokenizer(tokenizer: Path | None, directory: Path) -> None:
    """Copy the files of `tokenizer` in the enclosing transaction, and remove those of an earlier one."""
    for destination in list_tokenizer_copies(tokenizer, directory):
        if tokenizer and (source := tokenizer / destination.name).is_file():
            copy_file(source, destination)
        else:
            remove_file(destination)
