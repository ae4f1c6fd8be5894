"""One input from several columns of numbers, categories and datetimes, over a window of rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache, partial
from itertools import accumulate, batched
from typing import TYPE_CHECKING, Any

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray, samples_per_chunk
from nntrainer_cli.data.features.column import BinnedFeature, ColumnFeature
from nntrainer_cli.data.features.column_transforms import EncodeColumns, MissingIndicator
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.number import NumberParser
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.features.transforms import Reshape, Transform
from nntrainer_cli.data.order import permute
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.data.statistics import statistics
from nntrainer_cli.ops.random import make_key
from nntrainer_cli.ops.tensor import Array

if TYPE_CHECKING:
    from nntrainer_cli.data.features.category import CategoryFeature
    from nntrainer_cli.data.features.single_row import SingleRowEncoder

#: The training rows from which bin edges are taken, and the memory for some of their columns and for sorting one.
_BIN_SAMPLE_ROWS = 2048
BIN_SAMPLE_BYTES = 1 << 20
#: For single rows: the distinct categories and dates whose values are remembered.
_MAX_CACHED_CELLS = 2048
#: A `SingleRowEncoder` holds six operands for each output, and computes the zeros of a one-hot too.
_MAX_SINGLE_ROW_WIDTH = 4096
#: For `normalize = strict`: the deviation of a constant number, relative to it, and that of a constant indicator. At
#: most 1% of standardized rows can have a mean square above 100.
_STRICT_RESOLUTION, _STRICT_INDICATOR_STD = 1e-4, 0.1


class TableFeature(Feature):
    """A row is encoded as the values of each column in order, then a missing indicator for each `flagged` column.

    A category is stored in 8 bytes, however large its vocabulary is.
    """

    is_tabular = True
    #: Multiplies the rows that are encoded at once, if the plan has the memory.
    block_factor = 1

    def __init__(
        self,
        columns: Sequence[str],
        typed_columns: Mapping[int, ColumnFeature],
        parser: NumberParser,
        scaling: Scaling,
        *,
        window: int = 1,
        flagged: Sequence[int] = (),
        fill_values: tuple[float, ...] = (),
        unfitted_categories: Mapping[int, CategoryFeature] | None = None,
        fits_fill_values: bool = False,
        normalization: str | None = None,
    ) -> None:
        """`typed_columns` has, by index, the columns that are not plain numbers. `get_state` keeps their order.

        `fit` determines the vocabularies of `unfitted_categories`, missing bin edges, the fill values with
        `fits_fill_values`, and the statistics of `normalization`, which is `standard`, `minmax` or `strict`.
        """
        super().__init__(scaling.transform.dims, scaling)
        self.columns, self.window = tuple(columns), window
        self._typed_columns, self._parser, self._flagged = typed_columns, parser, flagged
        self._fill_values, self._fits_fill_values = fill_values, fits_fill_values
        self._unfitted_categories, self._normalization = unfitted_categories or {}, normalization
        self._features = [
            typed_columns.get(index) or ColumnFeature(name) for index, name in enumerate(columns)
        ]
        self._number_indices = [index for index, each in enumerate(self._features) if each.is_number]
        self.category_indices = [
            index for index, each in typed_columns.items() if "vocabulary" in each.get_state()
        ]
        self.datetime_indices = [index for index, each in typed_columns.items() if each.is_datetime]
        self.number_columns = [columns[index] for index in self._number_indices]
        #: The number of values that one row is encoded as.
        self.width = sum(each.width for each in self._features) + len(flagged)
        self.channels_last = window > 1 and self.dims == (self.width, 1, window)
        self._reshape = Reshape(self.dims, self.channels_last)

    @property
    def is_identity(self) -> bool:
        """Whether the stored values are the encoded ones, before standardizing."""
        return not (self._typed_columns or self._flagged or self._fill_values)

    def preload_numbers(self, batch: SourceBatch) -> SourceBatch:
        """Return `batch` with the part of `parse` done that has no side effects, so that a thread can do it."""
        if self.number_columns:
            batch.parsed[self._parser] = self._parser.preload(batch, self.number_columns)
        return batch

    def parse(self, batch: SourceBatch) -> Array:
        values = np.empty((batch.row_count, len(self.columns)))
        if self.number_columns:
            values[:, self._number_indices] = self._parser.parse(batch, self.number_columns)
        for index, column in sorted(self._typed_columns.items()):
            if not column.is_number:
                values[:, index] = column.parse(batch)
        return values

    @cached_property
    def cell_parsers(self) -> list[tuple[Callable[[str], float | None], bool]]:
        """For each column, a function from a cell to its value for `encode_resolved`, and a flag.

        The function returns None if `parse` would warn. The flag says whether a number within the range of float32
        is its own value.
        """

        @lru_cache(_MAX_CACHED_CELLS)
        def resolve_cell(column: ColumnFeature, cell: str) -> float | None:
            if column.warns_about(value := column.parse_cell(cell)):
                return None
            column.resolve_values(values := np.array([value]))
            return float(values[0])

        return [
            (partial(self._parser.parse_cell, column=name), not self._parser.has_missing_markers)
            if column.is_number
            else (partial(resolve_cell, column), False)
            for name, column in zip(self.columns, self._features, strict=True)
        ]

    @cached_property
    def _encoding(self) -> EncodeColumns:
        transforms = [
            each for index, column in enumerate(self._features) for each in column.get_transforms(index)
        ]
        return EncodeColumns(
            self.columns,
            (*transforms, *map(MissingIndicator, self._flagged)),
            self.window,
            self._fill_values,
            any(column.requires_float64 for column in self._features),
        )

    @cached_property
    def _fused_encoder(self) -> Callable[[Array], Array] | None:
        """Encodes and standardizes in one step, if the statistics are those of a row's outputs."""
        transform = self.scaling.transform
        mean, std = transform.mean, transform.std
        if self.is_identity or self.scaling.gives_indices or transform.scale != 1 or transform.in_float32:
            return None
        is_by_output = self.window == 1 or self.channels_last or not transform.is_per_channel(mean)
        if (mean or std) and not (len(mean) == len(std) == self.width and is_by_output):
            return None
        return self._encoding.fuse_standardizing(mean, std)

    @cached_property
    def _single_row_encoder(self) -> SingleRowEncoder | None:
        if not self._fused_encoder or self.window > 1 or self.width > _MAX_SINGLE_ROW_WIDTH:
            return None
        from nntrainer_cli.data.features.single_row import SingleRowEncoder

        return SingleRowEncoder(self._encoding, self.scaling.transform.mean, self.scaling.transform.std)

    def encode_numbers(self, numbers: list[float]) -> Array:
        """As `encode_resolved`, for the concatenated values of some rows."""
        encoder = self._single_row_encoder if len(numbers) == len(self.columns) else None
        if encoder and (values := encoder.encode(numbers)) is not None:
            return self._reshape.apply(values)
        return self.encode_resolved(np.array(numbers, np.float64))

    def encode(self, values: Array, out: Array, augmentation: Sequence[Any] | None = None) -> None:
        if self._fused_encoder:
            for chunk, encoded in self.encode_chunks(values):
                out[chunk] = encoded
            return
        step = self.get_chunk_size()
        for start in range(0, len(values), step):
            super().encode(values[start : start + step], out[start : start + step])

    @cached_property
    def _encoded_chunk_size(self) -> int:
        """The fused encoder uses 12 chunks: float32 outputs, and float64 operands, of which a one-hot has 3."""
        if not self._fused_encoder:
            return self.get_chunk_size()
        operand_count = self.width - sum(self._features[index].width - 3 for index in self.category_indices)
        return 2 * samples_per_chunk((4 * self.width + 8 * operand_count) * self.window // 6)

    def encode_chunks(self, values: Array) -> Iterator[tuple[slice, Array]]:
        """Yield consecutive slices of the stored `values`, which are overwritten, and their samples as float32."""
        rows, step = self._resolve_values(values), self._encoded_chunk_size * self.block_factor
        for start in range(0, len(values), step):
            chunk_rows = rows[start * self.window : (start + step) * self.window]
            yield slice(start, start + step), self.encode_resolved(chunk_rows)

    def encode_resolved(self, rows: Array) -> Array:
        """Return float32 [n, C, H, W] for `rows` that each column's `resolve_values` has processed."""
        if self._fused_encoder:
            return self._reshape.apply(self._fused_encoder(rows))
        arranged = self._arrange_resolved(rows)
        self.scaling.apply(arranged, out := np.empty(arranged.shape, np.float32))
        return out

    def _resolve_values(self, values: Array) -> Array:
        rows = values.reshape(-1, len(self.columns))
        for index, column in self._typed_columns.items():
            column.resolve_values(rows[:, index])
        return rows

    def _arrange_resolved(self, rows: Array) -> Array:
        if self.is_identity:
            return self._reshape.apply(rows)
        if self.scaling.transform.in_float32 and not self._encoding.requires_float64:
            rows[...] = rows.astype(np.float32)  # as the readings that `model_encode` takes
        return self._reshape.apply(self._encoding.apply(rows))

    def _arrange(self, values: Array) -> Array:
        return self._arrange_resolved(self._resolve_values(values))

    def get_chunk_size(self, stored_bytes: int = 0) -> int:
        """`encode` splits a chunk of stored values into parts whose outputs are four chunks of float64."""
        return samples_per_chunk(stored_bytes // 4 or 2 * self.dims.size)

    def get_transforms(self) -> tuple[Transform, ...]:
        return self._encoding, self._reshape, self.scaling.transform

    def prepare_fit(self, resources: ExitStack) -> None:
        """The number of distinct categories has no bound, so they are counted on disk."""
        if self._unfitted_categories:
            from nntrainer_cli.data.on_disk import tally_on_disk

            self._tally = resources.enter_context(tally_on_disk())
            for index, column in self._unfitted_categories.items():
                column.on_category = partial(self._tally.meet, index)

    def fit(self, values: DiskArray, rows: DiskArray | None = None) -> None:
        """A row of `values` starts with this feature's columns. Any values after them are ignored."""
        assert rows
        if self._unfitted_categories or self._fits_fill_values:
            self._fit_vocabularies_and_fill_values(values, rows)
        self._fit_bin_edges(values, rows)
        if self._normalization:
            self._fit_statistics(values, rows)

    def _fit_vocabularies_and_fill_values(self, values: DiskArray, rows: DiskArray) -> None:
        """They share one pass over the rows."""
        sums, counts = np.zeros((2, values.size))
        for block in values.take_blocks(rows):
            for index in self._unfitted_categories:
                self._tally.count(index, block[:, :, index].ravel())
            for chunk in block if self._fits_fill_values else ():
                if np.isnan(chunk_sums := chunk.sum(axis=0)).any():
                    is_present = ~np.isnan(chunk)
                    sums += chunk.sum(axis=0, where=is_present)
                    counts += is_present.sum(axis=0)
                else:
                    sums += chunk_sums
                    counts += len(chunk)
        for index, column in self._unfitted_categories.items():
            column.set_vocabulary(self._tally.commonest(index, column.width))
        if self._fits_fill_values:
            self._fill_values = tuple((sums / np.maximum(counts, 1)).tolist()[: len(self.columns)])

    def _fit_bin_edges(self, values: DiskArray, rows: DiskArray) -> None:
        """Use a sample of the training rows, a few columns at a time."""
        unfitted = {
            index: column
            for index, column in self._typed_columns.items()
            if isinstance(column, BinnedFeature) and column.edges is None
        }
        if not unfitted:
            return
        row_count, step = min(rows.samples, _BIN_SAMPLE_ROWS), samples_per_chunk(values.sample_bytes)
        sampled_rows = rows.take(permute(make_key(0, "bins"), rows.samples, np.arange(row_count)))[:, 0]
        for indices in batched(unfitted, BIN_SAMPLE_BYTES // (16 * _BIN_SAMPLE_ROWS), strict=False):
            sample = np.empty((row_count, len(indices)))
            for start in range(0, row_count, step):
                sample[start : start + step] = values.take(sampled_rows[start : start + step])[:, indices]
            for index, column_values in zip(indices, sample.T, strict=True):
                unfitted[index].fit(column_values)

    def _fit_statistics(self, values: DiskArray, rows: DiskArray) -> None:
        offsets = accumulate((column.width for column in self._features), initial=0)
        pairs = zip(self._features, offsets, strict=False)
        normalized = [offset + index for column, offset in pairs for index in range(column.normalized_width)]
        indices = [index for index, column in enumerate(self._features) if column.normalized_width]
        fill_values, scale = np.array(self._fill_values), self.scaling.transform.scale
        has_missing, is_strict = np.zeros(len(self.columns), bool), self._normalization == "strict"

        def select_columns(block: Array) -> Array:
            """The layout decides the order of summation: by column if some outputs are not normalized."""
            selected = (
                block[:, :, indices] if len(normalized) < self.width else block[:, :, : len(indices)].copy()
            )
            if len(fill_values):
                is_missing = np.isnan(selected)
                has_missing[indices] |= is_missing.any(axis=(0, 1))
                np.copyto(selected, fill_values[indices], where=is_missing)
            return selected

        blocks = map(select_columns, values.take_blocks(rows, 8 * self.width))
        mean, std = np.zeros(self.width), np.ones(self.width)
        mean[normalized], std[normalized] = statistics(
            blocks, len(indices), self._normalization == "minmax", _STRICT_RESOLUTION * is_strict
        )
        if is_strict:
            self._magnify_indicators(mean, std, has_missing)
        self.scaling = self.scaling.with_statistics(mean * scale, std * abs(scale))

    def _magnify_indicators(self, mean: Array, std: Array, has_missing: Array) -> None:
        """Scale the missing indicators and the constant categories, so that their squared errors raise an alarm.

        An indicator that occurs in training gets less, or it would set the threshold: enough for those of a whole row
        to exceed the usual tail of its errors.
        """
        for index, offset in enumerate(
            accumulate((column.width for column in self._features[:-1]), initial=0)
        ):
            if index in self.category_indices and self._features[index].width == 1:
                mean[offset], std[offset] = 1, _STRICT_INDICATOR_STD
        for offset, index in enumerate(self._flagged, self.width - len(self._flagged)):
            std[offset] = (
                (3 + 20 / len(self._flagged)) ** -0.5 if has_missing[index] else _STRICT_INDICATOR_STD
            )

    def get_state(self) -> dict[str, Any]:
        transform = self.scaling.transform
        state: dict[str, Any] = {"fill": self._fill_values, "mean": transform.mean, "std": transform.std}
        for column in self._typed_columns.values():
            for key, value in column.get_state().items():
                state[key] = (*state.get(key, ()), value)
        return state
