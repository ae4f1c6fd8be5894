"""Patterns that name several files, such as `logs/*.csv`."""

import glob
import os
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from nntrainer_cli.data.limits import MAX_FILES
from nntrainer_cli.data.suffixes import get_table_suffix
from nntrainer_cli.system.file_status import same_file


def matches(pattern: Path) -> tuple[Path, list[str]]:
    """A directory, and in it the file itself or those that match. What exists is never taken for a pattern."""
    if os.path.exists(pattern):
        return pattern.parent, [pattern.name]
    directory = next(parent for parent in pattern.parents if os.path.isdir(parent))
    found = glob.iglob(str(pattern.relative_to(directory)), root_dir=directory, recursive=True)
    return directory, sorted(islice(found, MAX_FILES + 1))


def list_tables(pattern: Path) -> tuple[Path, list[str]]:
    """As `matches`, but a directory stands for the tables in its subdirectories or, if there are none, in itself."""
    if not os.path.isdir(pattern):
        return matches(pattern)
    nested, own = (
        [name for name in matches(pattern / wildcards)[1] if get_table_suffix(Path(name))]
        for wildcards in ("*/*", "*")
    )
    return pattern, nested or own


def _fits(parts: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if pattern[:1] == ("**",):
        return any(_fits(parts[start:], pattern[1:]) for start in range(len(parts) + 1))
    if not (parts and pattern):
        return parts == pattern
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


def covers(pattern: Path, path: Path) -> bool:
    """Whether the file matches, or would if it existed."""
    directory, names = matches(pattern)
    if os.path.exists(path) or os.path.exists(pattern):
        return any(same_file(path, directory / name) for name in names)
    real, root = Path(os.path.realpath(path)), os.path.realpath(directory)
    return real.is_relative_to(root) and _fits(
        real.relative_to(root).parts, pattern.relative_to(directory).parts
    )
