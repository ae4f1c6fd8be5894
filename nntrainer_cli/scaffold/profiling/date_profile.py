"""Whether the text cells of a column are dates, and in which order of day, month and year."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

import numpy as np

from nntrainer_cli.data.sources.byte_column import ByteColumn, decode_cell
from nntrainer_cli.data.times import DATE_ORDERS, parse_times
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.date_orders import find_date_orders
from nntrainer_cli.scaffold.profiling.sequence_profile import Sequenced
from nntrainer_cli.scaffold.profiling.text_cells import TextCells

#: Unless most texts so far were dates, a chunk is skipped if its first distinct cells, so many, are no dates.
_PROBE_CELLS = 12
#: The probed cells whose result is cached, and the prefix of each, which is longer than any date.
_CACHED_CELLS, _PROBE_BYTES = 2048, 128


def _parse_orders(cells: ByteColumn) -> Array:
    """Return the days [`DATE_ORDERS`, cells], with NaN where a cell is no date in that order."""
    days = np.tile(parse_times(cells, DATE_ORDERS[0]).local_days, (len(DATE_ORDERS), 1))
    starts_with_year = (cells.to_matrix(4) - np.uint8(ord("0")) < 10).all(axis=1)
    if len(others := np.flatnonzero(~starts_with_year)):
        days[1:, others] = [parse_times(cells[others], order).local_days for order in DATE_ORDERS[1:]]
    return days


@lru_cache(_CACHED_CELLS)
def _is_date(cell: bytes) -> bool:
    return any(not np.isnan(parse_times([decode_cell(cell)], order).dates[0]) for order in DATE_ORDERS)


class DateProfile:
    def __init__(self) -> None:
        #: The dates as they read in each of `DATE_ORDERS`.
        self.orders = {order: Sequenced() for order in DATE_ORDERS}
        #: The location and the text of the first cell that is no date.
        self.first_invalid = ""
        #: The same for the first cell that two orders, by their indices, read as different dates.
        self._first_differences: dict[tuple[int, int], str] = {}
        self._text_count = 0

    @property
    def count(self) -> int:
        return max(dates.count for dates in self.orders.values())

    def add_cells(self, cells: TextCells) -> None:
        is_likely = 2 * self.count > self._text_count
        self._text_count += len(cells.rows)
        probes = (cell[:_PROBE_BYTES] for cell in cells.distinct[:_PROBE_CELLS].to_bytes())
        if not is_likely and not any(map(_is_date, probes)):
            self.first_invalid = self.first_invalid or cells.locate(0)
            return
        days = _parse_orders(cells.distinct)
        for dates, values in zip(self.orders.values(), days, strict=True):
            values = values[cells.inverse]
            dates.add(values[~np.isnan(values)])
        for first, second in set(combinations(range(len(days)), 2)).difference(self._first_differences):
            if (differs := np.abs(days[first] - days[second]) > 0).any():
                self._first_differences[first, second] = cells.locate(int(differs.argmax()))
        if not self.first_invalid and (is_invalid := np.isnan(days).all(axis=0)).any():
            self.first_invalid = cells.locate(int(is_invalid.argmax()))

    def find_orders(self, sample: ByteColumn) -> list[str]:
        """Return the orders that read all dates. Where the year may be at either end, `sample` can tell which."""
        orders = [order for order, dates in self.orders.items() if dates.count == self.count]
        if "ymd" in orders and self.find_ambiguous_cell(orders):
            likely = find_date_orders(sample)
            if likely == ["ymd"]:
                return likely
            if likely and "ymd" not in likely:
                orders.remove("ymd")
        return orders

    def find_ambiguous_cell(self, orders: Sequence[str]) -> str:
        """Return the location and the text of a cell that two of `orders` read differently, or an empty string."""
        pairs = combinations(map(DATE_ORDERS.index, orders), 2)
        return next(filter(None, map(self._first_differences.get, pairs)), "")
