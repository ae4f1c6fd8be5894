"""Choosing the scale of a group of values by weighted least squares, with GGML's weights and candidates.

Each candidate is a rounding of the group to codes, for which the best scale has a closed form. The arrays are
transposed to [group_size, groups], so that a sum over a group adds whole rows, and normalized, so that none overflows.
"""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from nntrainer_cli.quantization.codecs import Array, find_extremes, invert_scales

_sum_products = partial(np.einsum, "ij,ij->j")


def fit_scales(groups: Array, targets: Iterable[float], round_codes: Callable[[Array], Array]) -> Array:
    """Return a scale for each row of `groups`, such that value ~ scale * code. Errors are weighted by value ** 2.

    Each candidate maps the largest magnitude to one of `targets`. `round_codes` may overwrite its argument.
    """
    extremes = find_extremes(groups)[:, 0]
    x = np.multiply(groups.T, invert_scales(extremes), order="C")
    weights = x * x
    weighted_x = weights * x
    best_scales, best_gains = np.zeros((2, len(groups)), np.float32)
    for target in targets:
        codes = round_codes(x * np.float32(target))
        correlations = _sum_products(weighted_x, codes)
        scales = correlations / np.maximum(_sum_products(weights, np.square(codes, out=codes)), 1e-30)
        gains = scales * correlations
        np.copyto(best_scales, scales, where=gains > best_gains)
        np.maximum(best_gains, gains, out=best_gains)
    unnormalized: Array = best_scales * extremes
    return unnormalized


def fit_scales_and_minima(groups: Array, max_code: int, targets: Iterable[float]) -> Array:
    """Return [2, groups]: scales and minima, both >= 0, such that value ~ scale * code - minimum.

    Errors are weighted by |value| plus the group's root mean square. Each candidate maps the range from the best
    minimum so far to the largest value onto one of `targets`.
    """
    magnitudes = np.abs(find_extremes(groups)[:, 0])
    x = np.multiply(groups.T, invert_scales(magnitudes), order="C")
    weights = np.abs(x) + np.sqrt(_sum_products(x, x) / len(x))
    weighted_x = weights * x
    weight_sums = np.maximum(weights.sum(axis=0), 1e-30)
    means, highs = weighted_x.sum(axis=0) / weight_sums, x.max(axis=0)
    weighted_deviations = weights * (x - means)
    codes = np.empty_like(x)
    best_minima = np.maximum(-x.min(axis=0), 0)
    best_scales = (highs + best_minima) / max_code
    best_gains = np.full_like(means, -np.inf)
    for target in targets:
        np.add(x, best_minima, out=codes)
        codes *= np.float32(target) / np.maximum(highs + best_minima, 1e-30)
        np.rint(codes, out=codes).clip(0, max_code, out=codes)
        code_sums, covariances = _sum_products(weights, codes), _sum_products(weighted_deviations, codes)
        square_sums = _sum_products(weights, np.square(codes, out=codes))
        mean_codes = code_sums / weight_sums
        scales = covariances / np.maximum(square_sums - code_sums * mean_codes, 1e-3)
        minima = scales * mean_codes - means
        gains = scales * covariances  # the weighted variance of x, less the squared error
        if (is_negative := minima < 0).any():  # these groups are fitted through the origin
            correlations = covariances + means * code_sums
            np.copyto(scales, correlations / np.maximum(square_sums, 1e-30), where=is_negative)
            np.copyto(gains, scales * correlations - weight_sums * means * means, where=is_negative)
            minima[is_negative] = 0
        is_better = gains > best_gains
        for best, candidate in ((best_scales, scales), (best_minima, minima), (best_gains, gains)):
            np.copyto(best, candidate, where=is_better)
    unnormalized: Array = np.stack([best_scales, best_minima]) * magnitudes
    return unnormalized
