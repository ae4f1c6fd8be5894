"""Online learning: single updates, with no epoch, validation or file."""

import math
from contextlib import closing
from dataclasses import replace

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.metrics import MetricAccumulator
from nntrainer_cli.runtime.program import Program
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.batching.capacity import fit_to_tokens
from nntrainer_cli.training.batching.fixed import FixedBatcher
from nntrainer_cli.training.data_loader import DataLoader, EpochDataLoader, Samples
from nntrainer_cli.training.distributed.group import ProcessGroup
from nntrainer_cli.training.guard import Guard, configure_guard
from nntrainer_cli.training.signals import held_interruptions
from nntrainer_cli.training.trainer import Trainer, not_finite


def adapt_workload_to_guard(workload: Workload, model: CompiledModel) -> Workload:
    """Guarded updates run the layers as inference does, and take a probability for each class."""
    config = configure_guard(model)
    assert config is not None
    modes = tuple(mode for mode in workload.modes if not mode.endswith("features"))
    workload = replace(
        workload, modes=modes, inference_layers=True, dense_labels=model.signature.class_labels
    )
    return workload.needing(config.estimate_memory(workload.batch_size))


class _RelabelingLoader:
    """Feeds the batch that begins at sample `first`, with `targets` as its first label."""

    def __init__(self, loader: DataLoader, first: int, targets: Array) -> None:
        self._loader, self._first, self._targets = loader, first, targets

    def fill(self, program: Program, start: int, following: int | None = None) -> bool:
        self._loader.fill(program, start)
        label = program.labels[0]
        label[...] = self._targets[start - self._first :][: len(label)].reshape(label.shape)
        return True


def _score_batch(
    run: Run, loader: DataLoader, start: int, count: int
) -> tuple[MetricAccumulator, Array, Array]:
    """Return the loss of a batch, and the outputs and labels of its first head as [count, label size]."""
    accumulator, outputs, labels, micro_batch_size = MetricAccumulator(), [], [], run.plan.workload.rows
    for first in range(0, count, micro_batch_size):
        rows = min(micro_batch_size, count - first)
        program = run.program("score", rows)
        loader.fill(program, start + first)
        labels.append(program.labels[0].reshape(rows, -1).copy())
        program = fit_to_tokens(run, program)
        program.run()
        if not math.isfinite(program.results["loss"].item()):
            message = f"the loss is not finite at update {run.progress.iteration + 1}"
            raise not_finite(message, program, ProcessGroup())
        accumulator.add(program, rows)
        outputs.append(program.results["scored0"].reshape(rows, -1).copy())
    return accumulator, np.concatenate(outputs), np.concatenate(labels)


def learn_samples(run: Run, samples: Samples, guard: Guard | None) -> float:
    """An update for each batch, in order; plain ones if `guard` is None. Returns the mean loss before them."""
    if run.plan.compile_options.frozen_front:
        raise run.plan.model.settings.error(
            "cache_features", "single updates have nothing to cache; unset it"
        )
    if run.plan.compile_options.int8:
        from nntrainer_cli.graph.int8 import require_int8_weights

        require_int8_weights(run.plan.model.graph, run.written)
    batcher, workload, accumulator = FixedBatcher(run), run.plan.workload, MetricAccumulator()
    starts = range(0, samples.samples, workload.batch_size)
    counts = [min(workload.batch_size, samples.samples - start) for start in starts]
    keys = [key for count in set(counts) for key in batcher.get_update_keys(count)]
    if guard:
        keys += [key for count in set(counts) for key in batcher.get_pass_keys("score", count)]
    run.expect(keys, samples.dense_labels())
    run.allocate()
    trainer = Trainer(batcher)
    with closing(EpochDataLoader(run, samples)) as loader, held_interruptions():
        for start, count in zip(starts, counts, strict=True):
            if guard:
                batch_totals, outputs, targets = _score_batch(run, loader, start, count)
                accumulator.merge(batch_totals)
                if (rate := guard.observe(outputs, targets)) is None:
                    continue
                trainer.update(_RelabelingLoader(loader, start, targets), start, count, rate)
            else:
                accumulator.merge(trainer.update(loader, start, count))
            run.progress.count_update()
    return accumulator.loss / accumulator.samples
