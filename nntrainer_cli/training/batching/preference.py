"""Batches of preference pairs, for DPO. The loss is the mean over the pairs of a whole batch.

A micro-batch holds at most `max_length` tokens, as in plain tuning, so a pair may be too long for one. Its shorter
sequence is then scored first, by a forward pass. The longer one trains with that score in its offset, and then the
shorter one with the longer one's. Both get the gradient that they would have got together.

The reference scores a pair when it is first needed, alone in its micro-batches. The result therefore depends neither
on the batch, nor on the rank, nor on whether the run was resumed.
"""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, zip_longest
from typing import NamedTuple

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.data import epoch_order
from nntrainer_cli.data.disk_arrays import Spool
from nntrainer_cli.data.text_set import PairSet
from nntrainer_cli.memory.layout import Key
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.preference import sum_log_ratios
from nntrainer_cli.runtime.program import Program
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.batching.batcher import MicroBatch
from nntrainer_cli.training.batching.capacity import DEFAULT_CAPACITIES, select_capacity
from nntrainer_cli.training.batching.packed import PROFILED_SAMPLES, PackedBatcher, fill_inputs
from nntrainer_cli.training.batching.packing import Bin, Packing, choose_packing
from nntrainer_cli.training.data_loader import DataLoader, EpochDataLoader, Samples
from nntrainer_cli.training.distributed.group import ProcessGroup
from nntrainer_cli.training.reference import ReferenceModel, open_reference_weights

#: The time to bind a forward program, in tokens of a forward pass.
_BINDING_COST = 96


class _Sequence(NamedTuple):
    #: The position of its first token in the set.
    start: int
    length: int
    is_rejected: bool


@dataclass
class _Part:
    """The sequences of one pair that share a micro-batch."""

    sequences: Sequence[_Sequence]
    #: As in `PreferenceLoss`.
    offset: float = 0.0
    #: log p(chosen) - log p(rejected) over `sequences`, when they last ran.
    log_ratio: float = 0.0

    @property
    def row_count(self) -> int:
        return sum(each.length - 1 for each in self.sequences)


#: One part, or the longer sequence and then the shorter one.
type _Pair = Sequence[_Part]


class _PreferenceWorkload(Workload):
    def smaller_sizes(self, key: Key) -> int:
        """Forward passes keep one capacity less than in plain tuning, which pays for the loss's calls and code."""
        return min(super().smaller_sizes(key), 1 if key[0] == "eval" else self.token_capacity_count)


class _ReferenceScores:
    """The reference's log-ratio of each pair of a set, in a sparse file of (1, value) records."""

    def __init__(self, files: ExitStack) -> None:
        self._spool = Spool(files)

    def read_score(self, index: int) -> float | None:
        self._spool.flush()
        record = np.frombuffer(os.pread(self._spool.file.fileno(), 16, 16 * index).ljust(16, b"\0"))
        return float(record[1]) if record[0] else None

    def write_scores(self, scores: Mapping[int, float]) -> None:
        for index, score in scores.items():
            self._spool.write_at(16 * index, np.array([1.0, score]).data)


def _fill_program(program: Program, source: PairSet, parts: Sequence[_Part]) -> None:
    fill_inputs(program, source, [sequence[:2] for part in parts for sequence in part.sequences])
    _, members, offsets = program.labels
    members[:], offsets[:], row = -1, 0, 0
    for number, part in enumerate(parts):
        offsets[row] = part.offset
        for sequence in part.sequences:
            members[row : (row := row + sequence.length - 1)] = 2 * number + sequence.is_rejected


def _read_log_ratios(program: Program, parts: Sequence[_Part]) -> None:
    """Store the results of a `program` that has just run. Its input buffers may no longer hold their values."""
    sequences = [(number, each) for number, part in enumerate(parts) for each in part.sequences]
    members = np.repeat(
        np.array([2 * number + each.is_rejected for number, each in sequences] + [-1]),
        [each.length - 1 for _, each in sequences] + [1],
    )
    for part, (_, log_ratio) in zip(parts, sum_log_ratios(program.results["scored0"], members), strict=True):
        part.log_ratio = log_ratio


class PreferenceBatcher(PackedBatcher):
    def __init__(self, run: Run, group: ProcessGroup | None = None) -> None:
        super().__init__(run, group)
        #: By the `id` of a set.
        self._reference_scores: dict[int, _ReferenceScores] = {}

    @classmethod
    def create_workload(cls, model: CompiledModel, modes: tuple[Mode, ...], batch_size: int) -> Workload:
        """Training always accumulates gradients, and always has forward passes."""
        workload = _PreferenceWorkload(**vars(super().create_workload(model, modes, batch_size)))
        if not workload.trains:
            return workload
        capacity_count = workload.token_capacity_count if "eval" in modes else 1
        return replace(workload, modes=("accumulate", "apply", "eval"), token_capacity_count=capacity_count)

    def expect_training(self, sets: Mapping[str, Samples]) -> None:
        if not (self.run.written or self.run.progress.iteration):
            self.run.write(open_reference_weights(self.run.plan.model.graph))

    def create_synthetic_loader(self, files: ExitStack) -> DataLoader:
        length, pair_count = self.run.plan.workload.rows, self.run.plan.workload.batch_size
        texts = self._create_synthetic_set(files, 2 * pair_count)
        spans = Spool(files)
        spans.write(
            np.array([(2 * index * length, 2 * length, length) for index in range(pair_count)], np.int64).data
        )
        array = spans.array(texts.spans.origin, np.int64, (3,))
        return EpochDataLoader(
            self.run, PairSet((), (), files, tokens=texts.tokens, spans=array, longest=length)
        )

    @cached_property
    def _reference(self) -> ReferenceModel:
        return ReferenceModel(self.run)

    def _read_pairs(self, source: PairSet, indices: Sequence[int]) -> list[_Pair]:
        pairs: list[_Pair] = []
        for start, length, chosen_length in source.spans.take(np.array(indices, np.int64)).tolist():
            chosen = _Sequence(start, chosen_length, False)
            rejected = _Sequence(start + chosen_length, length - chosen_length, True)
            if (whole := _Part([chosen, rejected])).row_count <= self.run.plan.workload.rows:
                pairs.append([whole])
            else:
                pairs.append(
                    [_Part([each]) for each in sorted(whole.sequences, key=lambda each: -each.length)]
                )
        return pairs

    def _get_pair_packing(self, mode: Mode, source: PairSet, shard_size: int) -> Packing:
        """In `eval` mode each part runs alone, whatever `shard_size` is."""
        if (mode, id(source)) not in self._packings:
            workload = self.run.plan.workload
            shard_size = 1 if mode == "eval" else shard_size
            pairs = self._read_pairs(source, epoch_order(source.samples, 0, 0, 0, PROFILED_SAMPLES).tolist())
            shards = [
                [part.row_count for part in parts if part]
                for shard in batched(pairs, shard_size, strict=False)
                for parts in zip_longest(*shard)
            ]
            max_parts = min(self.run.plan.model.settings.micro_batch or shard_size, shard_size)
            workload = replace(workload, token_capacity_count=workload.smaller_sizes((mode, workload.rows)))
            packing = choose_packing(workload, shards, 2 * (source.longest - 1), max_parts)
            self.run.expect((mode, capacity) for capacity in packing.capacities)
            self._packings[mode, id(source)] = packing
        return self._packings[mode, id(source)]

    def _get_forward_program(self, source: PairSet, part: _Part) -> Program:
        """Only one smaller capacity stays bound. On a CPU, binding another costs less than running much padding."""
        capacity = select_capacity(self._get_pair_packing("eval", source, 1).capacities, part.row_count)
        own_capacity = select_capacity(DEFAULT_CAPACITIES, part.row_count)
        if own_capacity + _BINDING_COST < capacity and not self.run.plan.engine.target.device:
            self.run.expect([("eval", capacity := own_capacity)])
        return self.run.program("eval", capacity)

    def _score_part(self, source: PairSet, part: _Part) -> float:
        """Return the log-ratio of `part` under the run's current weights, from a forward pass in this rank."""
        program = self._get_forward_program(source, part)
        _fill_program(program, source, [part])
        program.run()
        _read_log_ratios(program, [part])
        return part.log_ratio

    def _get_reference_scores(
        self, source: PairSet, pairs: Mapping[int, _Pair], group: ProcessGroup
    ) -> dict[int, float]:
        """Return the reference's log-ratios of `pairs`, by index. The ranks of `group` share those that are new."""
        if id(source) not in self._reference_scores:
            self._reference_scores[id(source)] = _ReferenceScores(source.files)
        cache, new_scores = self._reference_scores[id(source)], {}
        scores = {index: score for index in pairs if (score := cache.read_score(index)) is not None}
        if missing_indices := [index for index in pairs if index not in scores]:
            with self._reference.load_weights():
                for index in missing_indices:
                    new_scores[index] = sum(self._score_part(source, part) for part in pairs[index])
        for rank_scores in group.gather(new_scores):
            cache.write_scores(rank_scores)
        return scores | new_scores

    def split_batch(
        self, mode: Mode, loader: DataLoader, positions: range, batch_size: int, group: ProcessGroup
    ) -> Iterator[MicroBatch]:
        assert isinstance(loader, EpochDataLoader) and isinstance(loader.source, PairSet)
        source, indices = loader.source, loader.indices(positions.start, len(positions)).tolist()
        pairs, own = self._read_pairs(source, indices), slice(group.rank, None, group.size)
        packing = self._get_pair_packing(mode, source, -(-batch_size // group.size))
        began = time.perf_counter()
        own_pairs = dict(zip(indices[own], pairs[own], strict=True))
        scores = self._get_reference_scores(source, own_pairs, group)
        for index, (first, *others) in own_pairs.items():
            first.offset = sum(self._score_part(source, part) for part in others) - scores[index]
        seconds, micro_batch_count = time.perf_counter() - began, 0
        # The second phase repeats pairs for their gradients, so it counts no samples, and evaluation omits it.
        for phase in range(1 if mode == "eval" else 2):
            shards = [
                [p[phase] for p in pairs[rank :: group.size] if p[phase:]] for rank in range(group.size)
            ]
            bins_by_rank = (packing.pack_bins([part.row_count for part in shard]) for shard in shards)
            for bins in zip_longest(*bins_by_rank, fillvalue=Bin([], 0)):
                parts = [[shard[i] for i in each.indices] for shard, each in zip(shards, bins, strict=True)]
                if mode == "eval":  # It is the reference's program, so that equal weights give a margin of 0.
                    program = self._get_forward_program(source, *parts[0])
                else:
                    program = self.run.program(mode, max(each.capacity for each in bins))
                _fill_program(program, source, parts[group.rank])
                pair_count = 0 if phase else sum(map(len, parts))
                token_count = sum(each.length for shard in parts for part in shard for each in part.sequences)
                first_row = (micro_batch_count * group.size + group.rank) * self.run.plan.workload.rows
                yield MicroBatch(
                    program, pair_count, pair_count, token_count, len(pairs), first_row, True, seconds
                )
                _read_log_ratios(program, parts[group.rank])
                seconds, micro_batch_count = 0.0, micro_batch_count + 1
            for index, (first, *others) in own_pairs.items():
                for part in others:
                    part.offset = first.log_ratio - scores[index]
