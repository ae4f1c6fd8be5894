"""The part of a file's name that the clips of one recording, or the photos of one burst, share."""

import re
from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np

from nntrainer_cli.data.hashing import hash_bytes
from nntrainer_cli.ops.tensor import Array

#: The number that ends a name, with any word before it, and the file's suffix.
_NUMBERED_NAME = re.compile(r"(.*?)[\W_]*([^\W\d_]*)[-_ ]?\(?\d+\)?\.\w+", re.DOTALL)


def split_name(name: str) -> tuple[str, str]:
    """Return `speaker3` and `take` for `speaker3_take2.wav` or `speaker3/take2.wav`, or two empty strings."""
    match = _NUMBERED_NAME.fullmatch(name)
    return (match[1], match[2]) if match else ("", "")


def hash_prefixes(names: Iterable[str]) -> Iterator[Array]:
    """Yield, in chunks, a hash of the prefix of each of `names`. A name without one gets a key of its own."""
    for chunk in batched(enumerate(names), 1024, strict=False):
        prefixes = (
            (split_name(name)[0] or f"\0{index}").encode(errors="surrogateescape") for index, name in chunk
        )
        yield np.array(list(map(hash_bytes, prefixes)), np.int64)
