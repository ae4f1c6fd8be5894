"""The finished epochs of a run, in a fixed amount of memory."""

import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray, Origin, Spool
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.metrics import UNDEFINED, Metrics, Selection
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead

#: So many epochs are kept in memory. Earlier ones go to a temporary file.
_BLOCK_ROWS = 1024


@dataclass(frozen=True, slots=True)
class EpochRecord:
    epoch: int
    steps: int  # updates so far, over all epochs
    #: It has no samples in the epoch of `validate_first`.
    train: Metrics
    valid: Metrics | None
    #: None for an epoch read from a checkpoint, which holds nothing that depends on the clock.
    seconds: float | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            key: value for key, value in fields_to_json(self).items() if key != "train" or self.train.samples
        }


def fields_to_json(record: Any) -> dict[str, Any]:
    values = {key: getattr(record, key) for key in record.__dataclass_fields__}
    return {k: v.to_json() if isinstance(v, Metrics) else v for k, v in values.items() if v is not None}


class History(Sequence[EpochRecord]):
    """One row of numbers for each epoch, with -1 for a figure that is absent.

    A row has the epoch and the updates so far; the loss, samples and accuracy of training; and the same of
    validation. With several `heads`, each head's loss and accuracy of training and of validation follow. With a
    `monitor`, as in `Selection`, so do validation's merit and the monitored value. Those are the
    `columns` that a checkpoint stores. The last number of a row, which it does not store, is the epoch's seconds.

    As a sequence, it has the records of the rows, and then the `incomplete` one.
    """

    def __init__(
        self, records: Iterable[EpochRecord] = (), heads: Sequence[str] = (), monitor: str | None = None
    ) -> None:
        self.heads, self.monitor = tuple(heads), monitor
        #: An epoch at which the run stopped part of the way. It is reported, but no checkpoint stores it.
        self.incomplete: EpochRecord | None = None
        self._latest = array("d")
        self._spool: Spool | None = None
        self._earlier: DiskArray | None = None
        for record in records:
            self.append(record)

    @property
    def columns(self) -> int:
        return 8 + 4 * len(self.heads) + (0 if self.monitor is None else 3)

    @staticmethod
    def overhead(epochs: float, heads: int) -> MemoryOverhead:
        rows = int(min(epochs, _BLOCK_ROWS))
        return MemoryOverhead(
            "history",
            (256 + 128 * heads * (heads > 1)) * rows
            + (overheads.SPOOL_IMPORT_BYTES if epochs >= _BLOCK_ROWS else 0),
        )

    def append(self, record: EpochRecord) -> None:
        selection = record.valid.selection if record.valid else None
        heads = self.heads or tuple(record.train.heads or ())
        monitor = selection.monitor if selection else self.monitor
        if (heads, monitor) != (self.heads, self.monitor):
            self._widen(heads, monitor)
        cells = [record.epoch, record.steps, *_cells(record.train), *_cells(record.valid)]
        for name in self.heads:
            for metrics in (record.train, record.valid):
                cells += _cells(metrics.heads[name] if metrics and metrics.heads else None)[::2]
        if monitor is not None:
            value = record.valid.get_value(monitor) if record.valid else None
            cells += selection.merit if selection else (UNDEFINED, UNDEFINED)
            cells.append(UNDEFINED if value is None else value)
        self._add_row((*cells, -1 if record.seconds is None else record.seconds))

    def _widen(self, heads: tuple[str, ...], monitor: str | None) -> None:
        """Add columns for `heads` and `monitor`. Rows from an older checkpoint have no values for them."""
        narrow = History((), self.heads, self.monitor)
        narrow._latest, narrow._earlier = self._latest, self._earlier
        self.heads, self.monitor = heads, monitor
        self._latest, self._spool, self._earlier = array("d"), None, None
        for record in narrow:
            self.append(record)

    def add_untimed(self, rows: Array) -> None:
        for row in rows.tolist():
            self._add_row((*row, -1))

    def _add_row(self, cells: Sequence[float]) -> None:
        self._latest.extend(cells)
        if len(self._latest) == _BLOCK_ROWS * (self.columns + 1):
            if self._spool is None:
                files = ExitStack()
                weakref.finalize(self, files.close)
                self._spool = Spool(files)
            self._spool.write(self._latest)
            self._earlier = self._spool.array(Origin("the history"), np.float64, (self.columns + 1,))
            self._latest = array("d")

    def untimed(self) -> Iterator[Array]:
        """All rows without their seconds, as flat pieces."""
        for _, rows in self._earlier.chunks() if self._earlier else ():
            yield rows[:, :-1].reshape(-1)
        yield np.array(self._latest).reshape(-1, self.columns + 1)[:, :-1].reshape(-1)

    @property
    def row_count(self) -> int:
        return (self._earlier.samples if self._earlier else 0) + len(self._latest) // (self.columns + 1)

    def __len__(self) -> int:
        return self.row_count + (self.incomplete is not None)

    @overload
    def __getitem__(self, index: int) -> EpochRecord: ...
    @overload
    def __getitem__(self, index: slice) -> list[EpochRecord]: ...
    def __getitem__(self, index: int | slice) -> EpochRecord | list[EpochRecord]:
        rows = range(len(self))[index]
        return list(map(self._record, rows)) if isinstance(rows, range) else self._record(rows)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return History, (list(self),)

    def select_best(self, best: EpochRecord | None, index: int, first_epoch: int = 0) -> EpochRecord | None:
        """Return the better validated one of `best` and epoch `index`. An incomplete one wins only against None.

        An epoch before `first_epoch` loses to any later one.
        """
        record = self[index]
        if best and best.valid and record.valid:
            is_better = best.epoch < first_epoch or _get_rank(record.valid) > _get_rank(best.valid)
            return record if index < self.row_count and is_better else best
        return record if record.valid else best

    def _record(self, row: int) -> EpochRecord:
        if self.incomplete and row == self.row_count:
            return self.incomplete
        earlier = self._earlier.samples if self._earlier else 0
        if self._earlier and row < earlier:
            values = self._earlier.take(np.array([row]))[0].tolist()
        else:
            first = (row - earlier) * (self.columns + 1)
            values = self._latest[first : first + self.columns + 1]
        epoch, steps, *cells, seconds = values

        def metrics(side: int) -> Metrics:
            loss, samples, accuracy = cells[3 * side : 3 * side + 3]
            own = cells[6 + 2 * side :]
            heads = {name: _metrics(own[4 * n], samples, own[4 * n + 1]) for n, name in enumerate(self.heads)}
            known = any(each.loss != -1 for each in heads.values())
            return replace(_metrics(loss, samples, accuracy), heads=heads if known else None)

        valid = metrics(1) if cells[4] >= 0 else None
        if valid and self.monitor is not None and cells[-2] != UNDEFINED:
            valid = valid.with_value(self.monitor, None if cells[-1] == UNDEFINED else cells[-1])
            valid = replace(valid, selection=Selection(self.monitor, (cells[-3], cells[-2])))
        return EpochRecord(int(epoch), int(steps), metrics(0), valid, seconds if seconds >= 0 else None)


def _get_rank(valid: Metrics) -> tuple[object, ...]:
    """An epoch from an older checkpoint, which lacks a selection or the heads, ranks below all that have them."""
    return valid.selection is not None, valid.heads is not None, valid.merit


def _cells(metrics: Metrics | None) -> tuple[float, float, float]:
    if metrics is None:
        return -1, -1, -1
    return metrics.loss, metrics.samples, metrics.values.get("accuracy", -1)


def _metrics(loss: float, samples: float, accuracy: float) -> Metrics:
    return Metrics(loss, int(samples), {} if accuracy < 0 else {"accuracy": accuracy})
