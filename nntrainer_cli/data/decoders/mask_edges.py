"""Restoring the class colours of a mask whose edges were smoothed, or that was saved as JPEG."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from nntrainer_cli.data.decoders.mask import to_rgba
from nntrainer_cli.ops.tensor import Array

#: How far JPEG's noise moves a channel. Class colours must be over twice as far apart.
NOISE_LEVELS = 24
#: A blended pixel takes a class colour from within so many pixels.
_RADIUS = 3
#: Pixels with no class colour around them are noise, up to this fraction of a mask. More are an unknown class.
_MAX_ISOLATED_FRACTION = 0.01
#: An image with fewer pixels of about a class's colour is no mask of those classes.
_MIN_KNOWN_FRACTION = 0.7


def measure_distances(first: Array, second: Array) -> Array:
    """Return the largest difference of a channel between the colours of two arrays of codes."""
    distances: Array = np.abs(to_rgba(first) - to_rgba(second)).max(axis=-1)
    return distances


def restore_colours(pixels: Array, colours: Sequence[int]) -> Array:
    """Return the codes `pixels` [height, width] as `colours`. An area of another colour keeps its code.

    Only a colour in the neighbourhood counts, since a blend of two classes may resemble a third.
    """
    codes, inverse = np.unique(pixels, return_inverse=True)
    distances = np.full(len(codes), np.iinfo(np.int32).max)
    restored_codes = codes.copy()
    for colour in colours:
        is_closer = (own_distances := measure_distances(codes, np.array([colour]))) < distances
        distances[is_closer], restored_codes[is_closer] = own_distances[is_closer], colour
    is_known, restored = (distances <= NOISE_LEVELS)[inverse], restored_codes[inverse]
    # A thin line of a class's approximate colour is a blend of its neighbours too.
    padded = np.pad(restored, 1, "edge")
    is_thick = (restored == padded[2:, 1:-1]) | (restored == padded[:-2, 1:-1])
    is_thick &= (restored == padded[1:-1, 2:]) | (restored == padded[1:-1, :-2])
    is_known &= is_thick | (restored == pixels)
    if is_known.mean() < _MIN_KNOWN_FRACTION:
        return pixels

    rows, columns = np.nonzero(~is_known)
    blends, nearest = pixels[rows, columns], restored[rows, columns]
    distances = np.full(len(blends), np.iinfo(np.int32).max)
    neighbours, is_usable = np.pad(restored, _RADIUS), np.pad(is_known, _RADIUS)
    for down, right in product(range(2 * _RADIUS + 1), repeat=2):
        candidates = neighbours[rows + down, columns + right]
        own_distances = measure_distances(blends, candidates)
        is_closer = is_usable[rows + down, columns + right] & (own_distances < distances)
        distances[is_closer], nearest[is_closer] = own_distances[is_closer], candidates[is_closer]
    is_isolated = distances == np.iinfo(np.int32).max
    is_new_class = np.count_nonzero(is_isolated) > _MAX_ISOLATED_FRACTION * pixels.size
    restored[rows, columns] = np.where(is_isolated & is_new_class, blends, nearest)
    return restored
