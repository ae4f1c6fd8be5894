"""Ridge regression from a window of rows to later values, on samples that arrive in chunks."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads

#: Each call yields the same samples: chunks of inputs [n, size] and of labels [n, size], which are NaN if missing.
type SampleReader = Callable[[], Iterable[tuple[Array, Array]]]

FOLD_COUNT = 4
#: The values in a chunk of a `SampleReader`, unless one sample has more.
CHUNK_VALUES = 32_768
#: The features of one regression, and those among them that are the label's own past.
_MAX_FEATURES, _MAX_HISTORY = 510, 384
#: Relative to a sum of squares. The last one keeps the prior.
_PENALTIES = (1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 1e4)


class WindowFeatures(NamedTuple):
    """The features for one label, as indices into a flat window [rows, columns]."""

    #: The label's own column, oldest first.
    history: Array
    others: Array

    @staticmethod
    def select(available: Array, row_width: int, column: int, other_rows: int) -> WindowFeatures:
        """Select from the ascending indices `available`. Other columns give at most their last `other_rows` rows."""
        rows, columns = np.divmod(available, row_width)
        history = available[columns == column][-_MAX_HISTORY:]
        others = available[(columns != column) & (rows > rows[-1] - other_rows)]
        return WindowFeatures(history, others[len(history) - _MAX_FEATURES :])

    @property
    def indices(self) -> Array:
        return np.concatenate(self)


def estimate_ridge_bytes(feature_count: int, target_count: int) -> int:
    """Return a bound on the memory of a `NormalEquations` while it is filled and solved, with its input chunks."""
    size = min(feature_count, _MAX_FEATURES) + 2
    matrix_bytes = 8 * size * ((FOLD_COUNT + 5) * size + (FOLD_COUNT + 12) * target_count)
    return overheads.LINEAR_ALGEBRA_BYTES + 64 * CHUNK_VALUES + matrix_bytes


class NormalEquations:
    """X'X and X'Y for each fold. A fold is a block of consecutive samples, since overlapping windows are alike."""

    def __init__(self, sample_count: int, feature_count: int, target_count: int) -> None:
        self._sample_count, self._position = sample_count, 0
        self._grams = np.zeros((FOLD_COUNT, feature_count, feature_count))
        self._products = np.zeros((FOLD_COUNT, feature_count, target_count))

    def add_samples(self, features: Array, targets: Array, weights: Array | None = None) -> None:
        folds = (self._position + np.arange(len(features))) * FOLD_COUNT // self._sample_count
        self._position += len(features)
        for fold in range(folds[0], folds[-1] + 1):
            rows = folds == fold
            own = features[rows]
            weighted = own if weights is None else own * weights[rows, None]
            self._grams[fold] += weighted.T @ own
            self._products[fold] += weighted.T @ targets[rows]

    def get_squares(self) -> Array:
        """Return each feature's weighted sum of squares."""
        squares: Array = self._grams.diagonal(axis1=1, axis2=2).sum(axis=0)
        return squares

    def solve(self, prior: Array, penalty_scales: Sequence[Array]) -> Array:
        """Return the coefficients [features, targets], shrunk towards `prior`.

        Cross-validation selects the penalty, and one of `penalty_scales`, each of which has a factor for each feature.
        """
        gram, products = self._grams.sum(axis=0), self._products - self._grams @ prior
        product, floor = products.sum(axis=0), 1e-12 * gram.diagonal().max()

        def solve_penalized(matrix: Array, right_side: Array, penalties: Array) -> Array:
            matrix.flat[:: len(matrix) + 1] += penalties
            return np.linalg.solve(matrix, right_side)

        def compute_held_out_error(penalties: Array) -> float:
            """The squared error, minus a constant."""
            error = 0.0
            for own_gram, own_product in zip(self._grams, products, strict=True):
                change = solve_penalized(gram - own_gram, product - own_product, penalties)
                error += (change * (own_gram @ change - 2 * own_product)).sum()
            return error

        candidates = (scales * penalty + floor for scales in penalty_scales for penalty in _PENALTIES)
        best = min(candidates, key=compute_held_out_error)
        coefficients: Array = prior + solve_penalized(gram, product, best)
        return coefficients
