"""The transforms of a table's columns, and `EncodeColumns`, which applies them to samples. See `transforms`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.features.transforms import Standardize, Transform, find_transform
from nntrainer_cli.ops.tensor import Array

#: Called with `rows` [n, columns] and `out` [n, width], which is contiguous and all zeros.
type Encoder = Callable[[Array, Array], None]

#: NumPy converts a Python number in each call, which takes as long as the call itself does for one row.
_ZERO, _HALF, _ONE, _TWO_PI = map(np.array, (0.0, 0.5, 1.0, 2 * np.pi))
#: From so many rows, and intervals in an average column, finding a value's interval is faster than computing all.
_MIN_LOOKUP_ROWS, _MIN_LOOKUP_INTERVALS = 256, 8


def _simplify_indices(indices: Array) -> Array | slice:
    """Return a slice if the ascending `indices` are evenly spaced, because NumPy assigns to that faster."""
    items = indices.tolist()
    if not items:
        return indices
    bounds = items[0], items[-1] + 1, items[1] - items[0] if len(items) > 1 else 1
    return slice(*bounds) if items == list(range(*bounds)) else indices


# Column transforms: each maps the input column `column` to `width` output columns. `create_encoder` returns the
# NumPy body for all the transforms of one type, where `offsets` holds the first output column of each. The number
# of NumPy calls therefore does not grow with the number of columns. A body computes in float64, on an array that has
# a row for each output, so that gathering its operands copies whole rows.


@dataclass(frozen=True)
class Identity:
    """Copy the value."""

    column: int
    width: ClassVar[int] = 1

    @classmethod
    def create_encoder(
        cls,
        transforms: Sequence[Self],
        columns: Array,
        offsets: Array,
        standardize: Standardize | None = None,
    ) -> Encoder:
        """`standardize` has a channel for each of `transforms`."""
        targets = _simplify_indices(offsets)

        def encode(rows: Array, out: Array) -> None:
            values = rows.T.take(columns, 0)
            if standardize:
                channels = values[:, None]
                standardize.apply(channels, channels)
            out.T[targets] = values

        return encode


@dataclass(frozen=True)
class MissingIndicator:
    """Output 1 if the value is NaN before imputation, and 0 otherwise."""

    column: int
    width: ClassVar[int] = 1

    @classmethod
    def create_encoder(cls, transforms: Sequence[Self], columns: Array, offsets: Array) -> Encoder:
        def encode(rows: Array, out: Array) -> None:
            out[:, offsets] = np.isnan(rows[:, columns])

        return encode


@dataclass(frozen=True)
class OneHot:
    """Output i is 1 if the value before imputation is the index i. Any other integer, or NaN, gives all zeros."""

    column: int
    width: int
    #: The name of each index, which an exported model lists for its callers. There may be fewer than `width`.
    names: tuple[str, ...] = ()

    @classmethod
    def create_encoder(cls, transforms: Sequence[Self], columns: Array, offsets: Array) -> Encoder:
        last_indices = np.array([[transform.width - 1] for transform in transforms], np.float64)
        starts = offsets[:, None]

        def encode(rows: Array, out: Array) -> None:
            indices = rows.T.take(columns, 0)
            clipped = np.fmin(np.fmax(indices, _ZERO), last_indices)
            positions = clipped.astype(np.intp) + starts
            if len(out) > 1:
                positions += np.arange(0, out.size, out.shape[1])
            out.put(positions, clipped == indices)

        return encode


def _create_interval_lookup(edges: Array, columns: Array, offsets: Array) -> Encoder:
    """Return the body of `PiecewiseLinear` for ascending `edges` [columns, edges], with the same bits.

    It computes only the output of the interval that holds a value. The others are 0.5 before it and -0.5 after it.
    """
    count = edges.shape[1] - 1
    inner_edges, starts, lengths = (
        edges.T[1:-1, :, None].copy(),
        edges[:, :-1].ravel(),
        np.diff(edges).ravel(),
    )
    first_intervals, steps = np.arange(0, len(starts), count)[:, None], np.repeat([0.5, -0.5], count)

    def encode(rows: Array, out: Array) -> None:
        values, size = rows.T.take(columns, 0), out.itemsize
        indices = (values >= inner_edges).view(np.uint8).sum(0, np.min_scalar_type(count)).astype(np.intp)
        # An element of these views is all the outputs of a column.
        patterns = np.ndarray((count,), f"V{count * size}", steps.astype(out.dtype), count * size, (-size,))
        shape = len(out), out.shape[1] - count + 1
        np.ndarray(shape, patterns.dtype, out, 0, out.strides)[:, offsets] = patterns.take(indices.T)
        intervals = indices + first_intervals
        values -= starts.take(intervals)
        values /= lengths.take(intervals)
        values.clip(_ZERO, _ONE, values)
        values -= _HALF
        indices += offsets[:, None] + np.arange(0, out.size, out.shape[1])
        out.reshape(-1)[indices] = values.astype(out.dtype)

    return encode


@dataclass(frozen=True)
class PiecewiseLinear:
    """Output i rises linearly from -0.5 at `edges[i]` to 0.5 at `edges[i + 1]`. Outputs past the last edge are 0."""

    column: int
    width: int
    edges: tuple[float, ...]

    @property
    def intervals(self) -> list[tuple[float, float]]:
        """The start and the length of each interval between two edges."""
        return [(low, high - low) for low, high in pairwise(self.edges)]

    @classmethod
    def create_encoder(cls, transforms: Sequence[Self], columns: Array, offsets: Array) -> Encoder:
        intervals = [transform.intervals for transform in transforms]
        sources = np.repeat(columns, list(map(len, intervals)))
        outputs = [offsets[i] + np.arange(len(own)) for i, own in enumerate(intervals)]
        targets = _simplify_indices(np.concatenate(outputs))
        starts, lengths = (
            np.array([each for own in intervals for each in own]).reshape(-1, 2).T[..., None].copy()
        )

        lookups = []
        if len(sources) >= _MIN_LOOKUP_INTERVALS * len(columns) and (lengths > 0).all():
            counts = np.array(list(map(len, intervals)))
            for count in set(counts.tolist()) - {0}:
                members = np.flatnonzero(counts == count)
                edges = np.array([transforms[index].edges for index in members.tolist()])
                lookups.append(_create_interval_lookup(edges, columns[members], offsets[members]))

        def encode(rows: Array, out: Array) -> None:
            if len(rows) >= _MIN_LOOKUP_ROWS and lookups and not np.isnan(rows).any():
                for lookup in lookups:
                    lookup(rows, out)
                return
            values = rows.T.take(sources, 0)
            values -= starts
            values /= lengths
            values.clip(_ZERO, _ONE, values)
            values -= _HALF
            out.T[targets] = values

        return encode


@dataclass(frozen=True)
class Cyclic:
    """Output the sine and the cosine of 2 pi * value / `period`."""

    column: int
    period: float
    width: ClassVar[int] = 2

    @classmethod
    def create_encoder(cls, transforms: Sequence[Self], columns: Array, offsets: Array) -> Encoder:
        periods = np.array([[transform.period] for transform in transforms])
        sines, cosines = _simplify_indices(offsets), _simplify_indices(offsets + 1)

        def encode(rows: Array, out: Array) -> None:
            angles = rows.T.take(columns, 0) / periods
            angles -= np.floor(angles)
            angles *= _TWO_PI
            out.T[sines] = np.sin(angles)
            out.T[cosines] = np.cos(angles)

        return encode


type ColumnTransform = Identity | MissingIndicator | OneHot | PiecewiseLinear | Cyclic
#: The column transforms that read their column before imputation.
BEFORE_IMPUTATION = (MissingIndicator, OneHot)


def _find_series(windows: Array) -> Array | None:
    """If each of `windows` [n, rows, columns] starts one row after the previous, return their rows, each once.

    Return None if a value is missing, since its imputation depends on the window.
    """
    bits = np.ascontiguousarray(windows, np.float64).view(np.int64)
    if len(bits) < 4 or (bits[1, 0] != bits[0, 1]).any() or (bits[1:, :-1] != bits[:-1, 1:]).any():
        return None
    series = np.concatenate([windows[0], windows[1:, -1]])
    return None if np.isnan(series).any() else series


@dataclass(frozen=True)
class EncodeColumns:
    """Map each of a sample's `window` rows to the concatenated outputs of `transforms`.

    With `fill_values`, NaN is imputed: by the previous value of its column in the window or, if there is none, by
    that column's fill value.
    """

    column_names: tuple[str, ...]
    transforms: tuple[ColumnTransform, ...]
    window: int = 1
    fill_values: tuple[float, ...] = ()
    #: Whether float32 is too coarse for some input column, as it is for a timestamp.
    requires_float64: bool = False

    @cached_property
    def width(self) -> int:
        return sum(transform.width for transform in self.transforms)

    @cached_property
    def _groups(self) -> dict[Any, tuple[Sequence[Any], Array, Array]]:
        """The arguments of `create_encoder`, by the type of transform."""
        members: dict[Any, list[tuple[ColumnTransform, int, int]]] = {}
        offsets = accumulate((transform.width for transform in self.transforms), initial=0)
        for transform, offset in zip(self.transforms, offsets, strict=False):
            members.setdefault(type(transform), []).append((transform, transform.column, offset))
        groups: dict[Any, tuple[Sequence[Any], Array, Array]] = {}
        for transform_type, group in members.items():
            transforms, columns, group_offsets = zip(*group, strict=True)
            groups[transform_type] = transforms, np.array(columns), np.array(group_offsets)
        return groups

    @cached_property
    def _encoders(self) -> dict[Any, Encoder]:
        return {each: each.create_encoder(*arguments) for each, arguments in self._groups.items()}

    @cached_property
    def apply(self) -> Callable[[Array], Array]:
        """Maps float64 [n, window * columns], which may be overwritten, to [n, window * width]."""
        return self._chain_encoders(self._encoders, np.float64)

    def fuse_standardizing(
        self, mean: Sequence[float], std: Sequence[float]
    ) -> Callable[[Array], Array] | None:
        """Return a function that does `apply`, standardizes each row's outputs and rounds them to float32.

        It has the same bits as those steps, and skips the outputs that need no standardizing. Return None unless
        all but those of `Identity` are such. `mean` and `std` have `width` values, or are both empty.
        """
        encoders, group = self._encoders, self._groups.get(Identity)
        offsets = group[2].tolist() if group else []
        scaled = [index for index, pair in enumerate(zip(mean, std, strict=True)) if pair != (0, 1)]
        if not set(scaled) <= set(offsets):
            return None
        if group and scaled:
            own_mean, own_std = (tuple(map(each.__getitem__, offsets)) for each in (mean, std))
            standardize = Standardize(Dims(len(offsets), 1, 1), 1.0, own_mean, own_std)
            encoders = encoders | {Identity: Identity.create_encoder(*group, standardize)}
        return self._chain_encoders(encoders, np.float32)

    def _chain_encoders(self, encoders: Mapping[Any, Encoder], dtype: type) -> Callable[[Array], Array]:
        before = [encoder for each, encoder in encoders.items() if each in BEFORE_IMPUTATION]
        after = [encoder for each, encoder in encoders.items() if each not in BEFORE_IMPUTATION]
        steps = [*before, *([self._impute] if self.fill_values else []), *after]
        column_count, width, sample_size = len(self.column_names), self.width, self.window * self.width

        def encode(values: Array) -> Array:
            series = _find_series(values.reshape(-1, self.window, column_count)) if self.window > 2 else None
            rows = values.reshape(-1, column_count) if series is None else series
            out: Array = np.zeros((len(rows), width), dtype)
            for step in steps:
                step(rows, out)
            if series is None:
                return out.reshape(-1, sample_size)
            shape = (len(rows) - self.window + 1, sample_size)
            return np.ndarray(shape, dtype, out, strides=out.strides).copy()

        return encode

    def _impute(self, rows: Array, out: Array) -> None:
        if b"\1" in np.isnan(rows).tobytes():  # For a few rows, `any` takes several times as long.
            windows = rows.reshape(-1, self.window, rows.shape[1])
            is_missing = np.isnan(windows)
            for step in np.flatnonzero(is_missing.any(axis=(0, 2))).tolist():
                previous = windows[:, step - 1] if step else self.fill_values
                np.copyto(windows[:, step], previous, where=is_missing[:, step])


def get_input_dims(transforms: Sequence[Transform], dims: Dims) -> Dims:
    """Return the shape of the exported graph's input that `transforms` map to `dims`."""
    table = find_transform(transforms, EncodeColumns)
    return Dims(1, table.window, len(table.column_names)) if table else dims
