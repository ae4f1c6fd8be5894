"""Widening float32 as a text file does: 0.1 stays 0.1, where a cast gives 0.100000001."""

import numpy as np

from nntrainer_cli.data.sources.decimals import POWERS_OF_TEN
from nntrainer_cli.ops.tensor import Array


def widen_decimals(values: Array) -> Array:
    """Return the shortest decimal that rounds to the same float32, for each of the float64 `values`.

    Six to nine digits are tried. An integer divided by an exact power of ten is the float64 nearest to the decimal.
    """
    narrow = values.astype(np.float32)
    magnitudes = np.abs(narrow)
    with np.errstate(all="ignore"):  # Zero, NaN and the values that are replaced below give any exponent.
        exponents = (8 - np.floor(np.log10(magnitudes))).astype(np.int8)
        scales = POWERS_OF_TEN.take(exponents, mode="clip")
        for _ in range(3):
            scales /= 10
            exponents -= (np.rint(values * scales) / scales).astype(np.float32) == narrow
        scales = POWERS_OF_TEN.take(exponents, mode="clip")
        result: Array = np.rint(values * scales) / scales
    if len(others := np.flatnonzero((magnitudes >= 1e6) | ((magnitudes < 1e-13) & (magnitudes > 0)))):
        result[others] = narrow[others].astype("S").astype(np.float64)
    return result
