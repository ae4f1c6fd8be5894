"""NNTrainer's sample files: float32 samples back to back, without a header."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray, Origin, checked_size_bytes, open_regular, size_bytes

FLOAT = np.dtype("<f4")


def open_raw(
    path: Path, origin: Origin, files: ExitStack, sizes: Mapping[str, int], allow_leftover: bool
) -> list[DiskArray]:
    """Return an array for each column of `sizes`, which gives the number of values that it has in a sample."""
    file = files.enter_context(open_regular(path, origin))
    sample_bytes = sum(sizes.values()) * FLOAT.itemsize
    sample_count, leftover_bytes = divmod(size_bytes(file), sample_bytes)
    if not sample_count or (leftover_bytes and not allow_leftover):
        layout = " + ".join(f"{size} for {name}" for name, size in sizes.items())
        hint = "; check the shapes, or set 'allow_leftover = true'" if sample_count else ""
        raise origin.error(
            f"its {size_bytes(file)} bytes are {sample_count} samples of {sample_bytes} bytes and {leftover_bytes} "
            f"left over (float32 values in a sample: {layout}){hint}"
        )
    checked_size_bytes((sample_count, sum(sizes.values())), FLOAT, origin)
    arrays, offset_bytes = [], 0
    for name, size in sizes.items():
        array = DiskArray(file, origin.within(name), FLOAT, sample_count, (size,), offset_bytes, sample_bytes)
        arrays.append(array.watched())
        offset_bytes += size * FLOAT.itemsize
    return arrays
