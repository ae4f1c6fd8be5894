"""Rejecting the rows of a pipe that are out of order, since a pipe cannot be sorted."""

from nntrainer_cli.data.clock import Clock
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.pipelines.table import index_groups
from nntrainer_cli.data.pipelines.time_order import TimeOrder
from nntrainer_cli.data.pipelines.windows import Windows
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.ops.tensor import Array


class LateRows:
    def __init__(self, clock: Clock, windows: Windows, origin: Origin) -> None:
        self._clock, self._windows = clock, windows
        #: Of the rows that were accepted. It is kept only for an implicit clock.
        self.order = TimeOrder(clock, origin)

    def check_rows(self, batch: SourceBatch, times: Array, groups: list[str] | None) -> None:
        """An implicit clock may be some other date, so it rejects rows only until it has increased."""
        is_implicit = self._clock.is_implicit
        if not (is_implicit and self.order.has_increased) and len(
            late := self._windows.find_late_rows(times, groups)
        ):
            name, index = self._clock.columns[0], int(late[0])
            cause = f"{batch[name][index].strip()[:60]!r} is earlier than a row before it, and a pipe cannot be sorted"
            raise batch.locate_cell(index, name).error(f"{cause}; send the oldest row first, or pass a file")
        if is_implicit:
            self.order.add_rows(times, *index_groups(groups, len(times)))
