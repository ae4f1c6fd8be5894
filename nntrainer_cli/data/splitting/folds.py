"""The folds of cross-validation: seeded and stratified, or forward-chaining for rows in the order of time."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.tensor import Array

#: Consecutive rows in ascending order, each with whether it is held out.
type Runs = Iterator[tuple[range, bool]]


def _clip_runs(runs: Runs, limiting_runs: Runs) -> Runs:
    """Yield the parts of `runs` that `limiting_runs` do not hold out."""
    allowed = (rows for rows, is_held_out in limiting_runs if rows and not is_held_out)
    overlapping: deque[range] = deque()
    for rows, is_held_out in runs:
        while (not overlapping or overlapping[-1].stop < rows.stop) and (following := next(allowed, None)):
            overlapping.append(following)
        while overlapping and overlapping[0].stop <= rows.start:
            overlapping.popleft()
        parts = (range(max(rows.start, each.start), min(rows.stop, each.stop)) for each in overlapping)
        yield from ((part, is_held_out) for part in parts if part)


class Fold(NamedTuple):
    """What a `Splitter` holds out in place of `valid_split`."""

    number: int  # from 0
    total: int
    #: `test`: the fold. `valid`: the `valid_split` of the other items. `both`: their union.
    #: `training`: a fold of only those items that `valid_split` leaves for training.
    part: Literal["test", "valid", "both", "training"] = "test"

    def _count_before(self, positions: Array) -> Array:
        """Return how many of the positions below each of `positions` are in this fold."""
        counts: Array = (positions - self.number + self.total - 1) // self.total
        return counts

    def create_selector(
        self, counts: Array, compute_quotas: Callable[[Array], Array]
    ) -> Callable[[Array, Array], Array]:
        """Return a function from items' classes and their shuffled ranks in the class to whether they are held out.

        `counts` are the items of each class, and `compute_quotas` gives the part of any counts that `valid_split`
        takes. The classes are dealt to the folds one after another, so fold sizes differ by at most 1.
        """
        reserved = compute_quotas(counts) if self.part == "training" else 0 * counts
        counts = counts - reserved
        if counts.sum() < self.total:
            raise InputError(
                f"{self.total} folds need as many groups or distinct samples, and the data has {counts.sum()}"
            )
        starts = counts.cumsum() - counts
        quotas = compute_quotas(counts - self._count_before(starts + counts) + self._count_before(starts))

        def select_held_out(classes: Array, ranks: Array) -> Array:
            ranks = ranks - reserved[classes]
            positions = starts[classes] + ranks
            is_in_fold: Array = (ranks >= 0) & (positions % self.total == self.number)
            if self.part in ("test", "training"):
                return is_in_fold
            other_ranks = ranks - self._count_before(positions) + self._count_before(starts[classes])
            is_valid: Array = ~is_in_fold & (other_ranks < quotas[classes])
            return is_valid if self.part == "valid" else is_valid | is_in_fold

        return select_held_out

    def select_latest_runs(
        self, get_runs: Callable[[float, int], Runs], fraction: float, lead_rows: int
    ) -> Runs:
        """Cut the rows into `total + 1` blocks. Each fold is a block after the first, and trains on earlier rows only.

        `get_runs` holds out a last fraction of the rows, with some leading rows. `fraction` is `valid_split`.
        A fold takes no leading rows, so none of its windows has a row of a training or validation window.
        """
        start = (self.number + 1) / (self.total + 1)
        if self.part != "test":
            return _clip_runs(get_runs(1 - start * (1 - fraction), lead_rows), get_runs(1 - start, 0))
        if self.number == self.total - 1:
            return get_runs(1 - start, 0)
        return _clip_runs(get_runs(1 - start, 0), get_runs(1 - (self.number + 2) / (self.total + 1), 0))
