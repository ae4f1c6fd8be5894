"""Whether the names of a directory's files tell that several come from one recording, as `speaker3_take2.wav` does."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path

from nntrainer_cli.data.sources.directory import DirectoryListing
from nntrainer_cli.data.splitting.name_prefixes import split_name
from nntrainer_cli.scaffold.template import ModelTemplate, Noted
from nntrainer_cli.scaffold.training import VALID_SHARE

_MAX_FILES = 50_000
#: The fewest prefixes in all, and in each class.
_MIN_PREFIXES, _MIN_CLASS_PREFIXES = 8, 3
#: The words that number the parts of a whole.
_PART = re.compile(r"(?i)take|part|clip|chunk|seg(ment)?|frame|burst|shot|slice|tile|crop|patch|aug|copy")


def find_shared_prefix(listing: DirectoryListing, directories: Sequence[Path]) -> str:
    """Return `select_shared_prefix` of the files in each of `directories`."""
    max_count = max(100, _MAX_FILES // len(directories))
    return select_shared_prefix(
        [path.removeprefix(f"{directory}{os.sep}") for path in islice(listing.walk(directory), max_count)]
        for directory in directories
    )


def select_shared_prefix(name_lists: Iterable[Sequence[str]]) -> str:
    """Return an example of a prefix if the file names of each list have several; otherwise an empty string.

    A prefix without a digit may name a kind, such as a breed, unless a word such as `take` follows it.
    """
    counts, file_count = Counter[str](), 0
    for names in name_lists:
        parts = list(map(split_name, names))
        own = Counter(
            prefix for prefix, word in parts if prefix and (_PART.fullmatch(word) or re.search(r"\d", prefix))
        )
        if len(own) < _MIN_CLASS_PREFIXES or 2 * max(own.values()) > len(parts):
            return ""
        counts, file_count = counts + own, file_count + len(parts)
    shared = {prefix: count for prefix, count in counts.items() if count > 1}
    return min(shared) if len(shared) >= _MIN_PREFIXES and 2 * sum(shared.values()) > file_count else ""


def add_prefix_split(template: ModelTemplate, sets: Mapping[str, Path], example: str) -> None:
    """`example` is the result of `find_shared_prefix`."""
    if example and "valid" not in sets:
        template.add(
            "train_set",
            split=Noted("prefix", "files whose names differ only in their last number stay together"),
        )
        template.decided["validation"] = (
            f"about {VALID_SHARE:.0%} of the files, by name prefix, such as {example!r}"
        )
