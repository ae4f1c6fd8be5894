"""Telling normal files from anomalies by their paths, as published data sets are laid out."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from nntrainer_cli.data.sources.directory import DirectoryListing

NORMAL, ANOMALY, UNKNOWN = 0, 1, -1
_ANOMALY_WORDS = frozenset({"abnormal", "anomaly", "anomalous"})
_ANOMALY_DIRECTORIES = _ANOMALY_WORDS | {"anomalies", "bad", "defect", "defective", "defects", "faulty"}


def flag_files(listing: DirectoryListing, root: Path, normal: Iterable[str]) -> Iterator[tuple[Path, int]]:
    """Yield each file under `root` with its flag.

    The outermost directory with a name in `normal`, or one such as `abnormal`, decides. If `root` has a normal
    directory, its other directories hold anomalies. Otherwise a word of the file's name may decide.
    """
    names = {name.casefold() for name in normal}
    has_normal_directory = os.path.isdir(root) and any(
        entry.name.casefold() in names and os.path.isdir(entry) for entry in listing.entries(root)
    )

    def find_flag(path: Path) -> int:
        directories = [name.casefold() for name in path.relative_to(root).parts[:-1]]
        for name in directories:
            if name in names or name in _ANOMALY_DIRECTORIES:
                return NORMAL if name in names else ANOMALY
        if directories and has_normal_directory:
            return ANOMALY
        words = set(re.findall(r"[^\W\d_]+", path.stem.casefold()))
        return NORMAL if "normal" in words else ANOMALY if words & _ANOMALY_WORDS else UNKNOWN

    return ((path, find_flag(path)) for path in listing.files(root))
