"""Rejecting floating-point audio that is not at the scale of PCM files, whose full scale is 1."""

from collections.abc import Sequence

import numpy as np

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.ops.tensor import Array

#: 24 dB above full scale: more than any mix overshoots, and less than integers of 8 bits reach.
MAX_AMPLITUDE = 16.0
#: float32 can still hold its power.
_MAX_FINITE_AMPLITUDE = 1e12


def get_max_amplitude(max_amplitude: float | None, scale: Sequence[float]) -> float:
    """Return the limit that the keys of these names set. A small `scale` says that the samples are large."""
    return max_amplitude or MAX_AMPLITUDE / min((1, *map(abs, scale)))


def check_amplitude(samples: Array, max_amplitude: float, origin: Origin) -> None:
    if not (peak := np.abs(samples).max(initial=0)) < _MAX_FINITE_AMPLITUDE:
        raise origin.error("holds a NaN, an infinity or a value far beyond full scale")
    if peak > max_amplitude:
        raise origin.error(
            f"has a sample of {peak:g}, but full scale is 1; divide integer samples by their range, such as 32768, "
            "or set 'max_amplitude' if all of the model's audio is at that scale",
            "max_amplitude",
        )
