"""Finding the tables that `init` was given: files, a directory of logs, or a directory of recordings for each class."""

from collections.abc import Iterable
from pathlib import Path

from nntrainer_cli.data.suffixes import AUDIO_SUFFIXES, IMAGE_SUFFIXES, TABLE_SUFFIXES, get_table_suffix
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold.request import Request

#: These also lie beside data as its metadata or its download, so any other table takes precedence.
_AMBIGUOUS_SUFFIXES = (".zip", ".json", ".xls", ".xlsm", ".xlsx")


def find_table_sets(request: Request) -> dict[str, Path]:
    """Return the file or the directory of each split."""
    sets = request.sets(*(suffix for suffix in TABLE_SUFFIXES if suffix not in _AMBIGUOUS_SUFFIXES))
    return request.sets(*TABLE_SUFFIXES) if sets["train"] == request.data else sets


def _find_suffix(directory: Path, paths: Iterable[Path]) -> str:
    """Return the suffix of the tables among `paths`, or an empty string if there are none."""
    found = sorted(set(filter(None, map(get_table_suffix, paths))))
    suffixes = [suffix for suffix in found if suffix.lower() not in _AMBIGUOUS_SUFFIXES] or found
    if len(suffixes) > 1:
        raise InputError(f"{directory}: its tables end in {' and '.join(suffixes)}; give them all one suffix")
    return "".join(suffixes)


def find_pattern(path: Path) -> Path | None:
    """Return a file itself, or the pattern of the tables in a directory."""
    if not path.is_dir():
        return path
    suffix = _find_suffix(path, path.iterdir())
    return path / f"*{suffix}" if suffix else None


def find_partition_key(path: Path) -> str | None:
    """Return the column by which `path` is partitioned, if its subdirectories are named as by Hive: `column=value`."""
    partitions = [each for each in path.glob("?*=*") if each.is_dir()]
    if len(keys := {each.name.partition("=")[0] for each in partitions}) != 1:
        return None
    if nested := next((each for each in partitions[0].glob("?*=*") if each.is_dir()), None):
        raise InputError(
            f"{path}: is a table that is partitioned by several columns ({nested.relative_to(path)}); "
            "save it as one file, or partition it by one column"
        )
    return keys.pop()


def find_recordings(path: Path, min_directories: int = 1) -> Path | None:
    """Return the pattern of the tables in the subdirectories of `path`, unless those hold images or audio too."""
    tables = []
    for each in path.glob("[!.]*/[!.]*"):
        if each.suffix.lower() in (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES) or each.is_dir():
            return None
        if get_table_suffix(each):
            tables.append(each)
    if len({table.parent for table in tables}) < min_directories:
        return None
    return path / "*" / f"*{_find_suffix(path, tables)}"
