"""Training that writes none of the model's files, for the folds of `train --folds` and the trials of `tune`."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from nntrainer_cli.data.disk_arrays import DiskArray, Origin, Spool
from nntrainer_cli.errors import StopTraining
from nntrainer_cli.graph.weight_types import is_constant
from nntrainer_cli.jobs.train import Sets, TrainRequest, train
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.distributed.group import ProcessGroup
from nntrainer_cli.training.loop import Checkpointer, Observer


def _read_values(array: DiskArray, offset: int, start: int, count: int) -> Array:
    part = replace(array, samples=1, shape=(count,), offset_bytes=4 * (offset + start))
    part.read_into(np.zeros(1, np.int64), values := np.empty(count, np.float32))
    return values


class _BestWeights(Checkpointer):
    """Keeps the weights of the best epoch in an unlinked file, which takes no memory and needs no sync."""

    def __init__(self, run: Run, files: ExitStack) -> None:
        self._run, self._spool = run, Spool(files)
        #: Of each weight in the file, in values.
        self._offsets: dict[str, int] = {}

    def save(self, best: bool = False, finished: bool = False) -> None:
        if not best:
            return
        offset = 0
        for name, weight in self._run.plan.model.graph.weights.items():
            if weight.saved and not is_constant(weight):
                self._offsets[name] = offset
                for chunk in self._run.weights.read(name):
                    self._spool.write_at(4 * offset, np.ascontiguousarray(chunk, np.float32).data)
                    offset += chunk.size

    def restore(self) -> None:
        array = self._spool.array(Origin("the best weights"), np.float32)
        for name, offset in self._offsets.items():
            self._run.weights.write(name, partial(_read_values, array, offset))


def train_temporarily(
    run: Run,
    request: TrainRequest,
    observer: Observer,
    sets: Sets,
    group: ProcessGroup | None = None,
    keeps_best: bool = True,
) -> None:
    """Leave `run` with the weights of its best epoch or, without `keeps_best`, of its last. They are not calibrated."""
    with ExitStack() as files:
        best_weights = _BestWeights(run, files)
        with suppress(StopTraining):
            checkpointer = best_weights if keeps_best else Checkpointer()
            train(run, replace(request, is_temporary=True), observer, sets, group, checkpointer)
        best_weights.restore()
