"""Batches whose rows are tokens: texts of different lengths, packed one after another.

The loss is the mean over the supervised tokens of a whole batch, which are those that the model learns to predict. It
does not depend on how the batch is split into micro-batches or shards.

A span is a row of three numbers for one sample: its first token's position, its length, and its supervised tokens.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.data import epoch_order
from nntrainer_cli.data.disk_arrays import Origin, Spool
from nntrainer_cli.data.text_set import TextSet
from nntrainer_cli.errors import InputError
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops import random
from nntrainer_cli.ops.tensor import INDEX, Array
from nntrainer_cli.runtime.program import Program
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.batching.batcher import Batcher, InputKind, MicroBatch
from nntrainer_cli.training.batching.packing import Bin, Packing, choose_packing
from nntrainer_cli.training.data_loader import DataLoader, EpochDataLoader
from nntrainer_cli.training.distributed.group import ProcessGroup

#: The token capacities of a set are chosen from the lengths of this many samples.
PROFILED_SAMPLES = 512
#: Few, because the bound calls of a model with many layers take megabytes.
_TOKEN_CAPACITY_COUNT = 2
_INPUT_ERRORS: dict[InputKind, str] = {
    "samples": "a prompt, not samples; use generate",
    "arrays": "no arrays; use generate, or a data section of 'type = text'",
    "raw data": "text, and no rows or arrays; use 'nntrainer generate'",
}


def _count_rows(spans: Array) -> list[int]:
    """Return the rows that each sample takes. Its last token is only a label."""
    row_counts: list[int] = (spans[:, 1] - 1).tolist()
    return row_counts


def fill_inputs(program: Program, source: TextSet, spans: Iterable[Sequence[int]]) -> None:
    """Write samples into the input buffers, one after another. The padding rows get position and label -1.

    A token that is not supervised is stored with its bits inverted, so it is negative. As a label it becomes -1.
    """
    tokens, positions, labels = (array.reshape(-1) for array in (*program.inputs, program.labels[0]))
    tokens[:], positions[:], labels[:], row = 0, -1, -1, 0
    for start, length, *_ in spans:
        stored, rows = source.stored(start, length), slice(row, row + length - 1)
        tokens[rows], labels[rows] = np.maximum(stored, ~stored)[:-1], np.maximum(stored[1:], -1)
        positions[rows], row = np.arange(length - 1), rows.stop


class PackedBatcher(Batcher):
    scoring_mode, prediction_mode = "eval", "generate"
    pass_batch_size = 32

    def __init__(self, run: Run, group: ProcessGroup | None = None) -> None:
        super().__init__(run, group)
        #: By the mode and the `id` of a set. The sets outlive the batcher.
        self._packings: dict[tuple[Mode, int], Packing] = {}

    @classmethod
    def create_workload(cls, model: CompiledModel, modes: tuple[Mode, ...], batch_size: int) -> Workload:
        if "infer" in modes:
            cls.check_input("samples")
        if modes[0] == "train" and batch_size > 1:  # Several texts may not fit one micro-batch.
            modes = ("accumulate", "apply", *modes[1:])
        return Workload(
            modes,
            batch_size,
            batch_size,
            tokens=model.settings.max_length,
            token_capacity_count=_TOKEN_CAPACITY_COUNT,
        ).needing(MemoryOverhead("data readers", overheads.SPOOL_IMPORT_BYTES + 256 * batch_size))

    @classmethod
    def create_library_workload(
        cls, model: CompiledModel, training: Workload | None, batch_size: int
    ) -> Workload:
        from nntrainer_cli.training.batching.generation import add_generation, create_generation_workload

        if not (training or model.data.split_names):
            return replace(create_generation_workload(model), batch_size=batch_size)
        return add_generation(training or cls.create_workload(model, ("eval",), batch_size), model)

    @classmethod
    def check_input(cls, kind: InputKind) -> None:
        raise InputError(f"a language model takes {_INPUT_ERRORS[kind]}")

    def create_synthetic_loader(self, files: ExitStack) -> DataLoader:
        return EpochDataLoader(self.run, self._create_synthetic_set(files, self.run.plan.workload.batch_size))

    def _create_synthetic_set(self, files: ExitStack, sample_count: int) -> TextSet:
        """The samples have the maximum length, and all their tokens are supervised."""
        vocabulary = self.run.plan.model.graph.labels[0].output_dims[0].width
        length, origin = self.run.plan.workload.rows, Origin("the synthetic batch")
        tokens, spans = Spool(files), Spool(files)
        for index in range(sample_count):
            draws = random.uniform(random.make_key(self.run.seed, "smoke"), index * length, length)
            tokens.write((draws * vocabulary).astype(INDEX).data)
            spans.write(np.array([index * length, length, length - 1], np.int64).data)
        arrays = tokens.array(origin, INDEX), spans.array(origin, np.int64, (3,))
        return TextSet((), (), files, tokens=arrays[0], spans=arrays[1], longest=length)

    def _get_packing(self, mode: Mode, source: TextSet, shard_size: int) -> Packing:
        """At the first call for `mode` and `source`, choose the capacities for shards of `shard_size` samples."""
        if (mode, id(source)) not in self._packings:
            plan = self.run.plan
            lengths = _count_rows(source.spans.take(epoch_order(source.samples, 0, 0, 0, PROFILED_SAMPLES)))
            shards = [lengths[start : start + shard_size] for start in range(0, len(lengths), shard_size)]
            max_samples = plan.model.settings.micro_batch or shard_size
            packing = choose_packing(plan.workload, shards, source.longest - 1, max_samples)
            self.run.expect((mode, capacity) for capacity in packing.capacities)
            self._packings[mode, id(source)] = packing
        return self._packings[mode, id(source)]

    def split_batch(
        self, mode: Mode, loader: DataLoader, positions: range, batch_size: int, group: ProcessGroup
    ) -> Iterator[MicroBatch]:
        assert isinstance(loader, EpochDataLoader) and isinstance(loader.source, TextSet)
        source = loader.source
        spans = source.spans.take(loader.indices(positions.start, len(positions)))
        packing = self._get_packing(mode, source, -(-batch_size // group.size))
        shards = [spans[rank :: group.size] for rank in range(group.size)]
        # The ranks add up their gradients after each micro-batch, so one that has no samples left runs padding.
        bins_by_rank = (packing.pack_bins(_count_rows(shard)) for shard in shards)
        for index, bins in enumerate(zip_longest(*bins_by_rank, fillvalue=Bin([], 0))):
            program = self.run.program(mode, max(each.capacity for each in bins))
            spans_by_rank = [shard[each.indices] for shard, each in zip(shards, bins, strict=True)]
            fill_inputs(program, source, spans_by_rank[group.rank].tolist())
            selected = np.concatenate(spans_by_rank)
            _, token_count, supervised_count = selected.sum(axis=0).tolist()
            first_row = (index * group.size + group.rank) * self.run.plan.workload.rows
            yield MicroBatch(
                program, len(selected), supervised_count, token_count, int(spans[:, 2].sum()), first_row
            )
