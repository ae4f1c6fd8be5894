"""Getting samples into a program's input buffers: from a data set, from arrays, or made up."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Protocol

import numpy as np

from nntrainer_cli.data import Signature, epoch_order
from nntrainer_cli.ops import random
from nntrainer_cli.ops.blocks import BLOCK, blocks
from nntrainer_cli.ops.embedding import ToIndices
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import INDEX, Array, Buffer
from nntrainer_cli.runtime.program import Program
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.tasks.head import LabelSource

if TYPE_CHECKING:
    from nntrainer_cli.system.worker import Worker

#: The shuffle is worked out for at least this many positions at a time.
_ORDER_CHUNK = 4096
#: A pass times this many batches without prefetching, and then as many with it.
_TRIAL_BATCHES = 7
#: Prefetching goes on only if it saves at least this share of a batch's time.
_WORTHWHILE_SHARE = 0.03


class Samples(LabelSource, Protocol):
    """The part of `data.Dataset` that feeding needs."""

    def read(
        self, indices: Array, inputs: Sequence[Array], labels: Sequence[Array], epoch: int | None
    ) -> None: ...

    def class_counts(self, index: int = 0) -> Array: ...

    def fingerprint(self) -> dict[str, str]: ...


class DataLoader(Protocol):
    def fill(self, program: Program, start: int, following: int | None = None) -> bool:
        """Put the samples from position `start` on into the program's input buffers. False if they were there already.

        `following` is where the next call for the same program will start, if that is known.
        """


class _Trial:
    """Measures whether prefetching saves time.

    It does on slow storage or with a spare core. Otherwise the thread only takes time from the step.
    """

    def __init__(self) -> None:
        self._moments: list[float] = []
        self._prefetches = False

    def prefetches(self) -> bool:
        """Whether to read the next batch ahead. Call it once for each batch, after that has been read."""
        if len(self._moments) <= 2 * _TRIAL_BATCHES:
            self._moments.append(time.perf_counter())
            self._prefetches = len(self._moments) > _TRIAL_BATCHES
            if len(self._moments) > 2 * _TRIAL_BATCHES:
                seconds = [later - earlier for earlier, later in pairwise(self._moments)]
                direct, ahead = (
                    sorted(part)[_TRIAL_BATCHES // 2]
                    for part in (seconds[:_TRIAL_BATCHES], seconds[_TRIAL_BATCHES:])
                )
                self._prefetches = ahead < (1 - _WORTHWHILE_SHARE) * direct
        return self._prefetches


class EpochDataLoader:
    """One pass over a set. Where there is room and it pays, a thread reads the next batch while this one runs."""

    def __init__(
        self,
        run: Run,
        source: Samples,
        epoch: int | None = None,
        shuffle_seed: int | None = None,
        prefetches: bool = True,
    ) -> None:
        self._run, self.source, self._epoch, self._seed = run, source, epoch, shuffle_seed
        self._order, self._order_start = np.empty(0, np.int64), 0
        self._ahead: tuple[Program, int, list[Array]] | None = None
        self._worker: Worker | None = None
        self._trial = _Trial() if prefetches and run.plan.layout.read_ahead_bytes else None

    def indices(self, start: int, count: int) -> Array:
        if self._seed is None:
            return np.arange(start, start + count)
        if not self._order_start <= start <= self._order_start + len(self._order) - count:
            self._order_start = start
            self._order = epoch_order(
                self.source.samples, self._seed, self._epoch or 0, start, max(count, _ORDER_CHUNK)
            )
        return self._order[start - self._order_start :][:count]

    def fill(self, program: Program, start: int, following: int | None = None) -> bool:
        count = len(program.inputs[0])
        ahead, self._ahead = self._ahead, None
        if ahead and self._worker:
            self._worker.wait()
        spare = ahead[2] if ahead and ahead[:2] == (program, start) else None
        if spare:
            for input_buffer, array in zip((*program.inputs, *program.labels), spare, strict=True):
                np.copyto(input_buffer, array)
        else:
            self.source.read(self.indices(start, count), program.inputs, program.labels, self._epoch)
        requested = self._trial and self._trial.prefetches()
        if requested and following is not None and following + count <= self.source.samples:
            self._prefetch(program, following, spare or self._run.prefetch(program))
        return True

    def _prefetch(self, program: Program, start: int, spare: list[Array] | None) -> None:
        if spare is None:
            return
        if self._worker is None:
            from nntrainer_cli.system.worker import Worker

            self._worker = Worker()
        indices, split = self.indices(start, len(spare[0])), len(program.inputs)
        self._worker.submit(partial(self.source.read, indices, spare[:split], spare[split:], self._epoch))
        self._ahead = program, start, spare

    def close(self) -> None:
        if self._worker:
            self._worker.wait()


def _find_index_sources(schedule: Schedule) -> set[Buffer]:
    """Return the buffers from which the schedule computes indices that must be integers."""
    sources: set[Buffer] = set()
    for call in reversed(schedule.calls):
        is_checked = isinstance(call.kernel, ToIndices) and not call.kernel.truncate
        if is_checked or any(tensor.buffer in sources for tensor in call.writes):
            sources.update(tensor.buffer for tensor in call.reads)
    return sources


class SyntheticDataLoader:
    """One made-up batch that is valid for the model, written in place and only when it is not there yet."""

    def __init__(self, seed: int, signature: Signature) -> None:
        self._seed, self._signature = seed, signature
        self._present: tuple[Program, int] | None = None

    def fill(self, program: Program, start: int, following: int | None = None) -> bool:
        if self._present == (program, start):
            return False
        self._present = program, start
        schedule = program.schedule
        limits = {
            call.inputs[position].buffer: limit
            for call in schedule.calls
            for position, limit in call.kernel.index_limits(*call.inputs).items()
        }
        limits = dict.fromkeys(_find_index_sources(schedule), 1) | limits  # which makes them zeros
        signature = self._signature
        for tensor, array in zip(schedule.input_buffers, (*program.inputs, *program.labels), strict=True):
            buffer = tensor.buffer
            key, is_label = random.make_key(self._seed, "smoke", buffer.name), buffer.kind == "label"
            if tensor.dtype == INDEX:
                layer = buffer.layer
                limits[buffer] = signature.labels[layer].width if is_label else signature.indices[layer].limit
            elif is_label and signature.accepts_class_indices(next(iter(signature.labels))):
                rows = array.reshape(-1, array.shape[3])
                draws = random.uniform(key, start * len(rows) // len(array), len(rows))
                classes = (draws * max(2, rows.shape[1])).astype(np.intp)
                column_classes = np.arange(rows.shape[1]) if rows.shape[1] > 1 else 1
                np.equal(classes[:, None], column_classes, out=rows, casting="unsafe")
                continue
            for index, (block,) in enumerate(blocks(array)):
                values = random.uniform(key, start * array[0].size + index * BLOCK, block.size)
                block[...] = np.floor(values * limits[buffer]) if buffer in limits else values
        return True
