"""Batches whose rows are samples of one shape.

An update is split into micro-batches that run one after another, and each of those into a shard for each rank.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.memory.layout import Key
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.training.batching.batcher import Batcher, MicroBatch
from nntrainer_cli.training.batching.capacity import fit_to_tokens
from nntrainer_cli.training.data_loader import DataLoader, Samples, SyntheticDataLoader
from nntrainer_cli.training.distributed.group import ProcessGroup

#: So many token capacities of padded texts stay bound. Few batches of one data set lie outside them.
_TOKEN_CAPACITY_COUNT = 6


def get_features_mode(split_name: str) -> Mode:
    return "train features" if split_name == "train" else "eval features"


def _get_chunk_sizes(total: int, chunk_size: int) -> list[int]:
    """Return the sizes of the first and of the incomplete last chunk of `total` items."""
    return [size for size in (min(chunk_size, total), total % chunk_size) if size]


class FixedBatcher(Batcher):
    scoring_mode, prediction_mode = "score", "infer"

    @classmethod
    def create_workload(cls, model: CompiledModel, modes: tuple[Mode, ...], batch_size: int) -> Workload:
        micro_batch_size = min(batch_size, model.settings.micro_batch or batch_size)
        if modes[0] == "train" and micro_batch_size < batch_size and model.optimizer:
            modes = ("accumulate", "apply", *modes[1:])
        capacity_count = _TOKEN_CAPACITY_COUNT if model.graph.text_stream else 0
        return Workload(modes, batch_size, micro_batch_size, token_capacity_count=capacity_count)

    @classmethod
    def create_library_workload(
        cls, model: CompiledModel, training: Workload | None, batch_size: int
    ) -> Workload:
        workload = training or cls.create_workload(model, ("infer",), batch_size)
        more_modes: list[Mode] = ["infer", "score"] if model.graph.labels else ["infer"]
        return replace(
            workload.needing(model.estimate_metric_memory()),
            modes=tuple(dict.fromkeys((*workload.modes, *more_modes))),
            # Rebinding a batch size takes as long as many runs of a small model, and keeping it takes little memory.
            smaller_batches=max(1, 64 // len(model.graph.nodes)),
        )

    @property
    def pass_batch_size(self) -> int:
        return self.run.plan.workload.rows

    def get_update_keys(self, sample_count: int) -> list[Key]:
        workload = self.run.plan.workload
        sizes = _get_chunk_sizes(sample_count, workload.micro_batch_size)
        return [(workload.modes[0], len(self.group.get_shard(size)) or 1) for size in sizes]

    def get_pass_keys(self, mode: Mode, sample_count: int) -> list[Key]:
        return [(mode, rows) for rows in _get_chunk_sizes(sample_count, self.pass_batch_size)]

    def expect_training(self, sets: Mapping[str, Samples]) -> None:
        batch_size = self.run.plan.workload.batch_size
        sizes = _get_chunk_sizes(sets["train"].samples if sets else batch_size, batch_size)
        sizes = sizes[:1] if self.run.plan.model.data.drop_last else sizes
        keys = [key for size in sizes for key in self.get_update_keys(size)]
        for split_name, source in sets.items():
            if split_name != "train":
                keys += self.get_pass_keys("eval", len(self.group.get_shard(source.samples)))
            if self.run.plan.compile_options.frozen_front:
                keys += self.get_pass_keys(get_features_mode(split_name), source.samples)
        dense_labels = zip(*(source.dense_labels() for source in sets.values()), strict=True)
        self.run.expect(keys, list(map(any, dense_labels)))

    def expect_pass(self, mode: Mode, source: Samples) -> None:
        self.run.expect(self.get_pass_keys(mode, source.samples), source.dense_labels())

    def create_synthetic_loader(self, files: ExitStack) -> DataLoader:
        return SyntheticDataLoader(self.run.seed, self.run.plan.model.signature)

    def split_batch(
        self, mode: Mode, loader: DataLoader, positions: range, batch_size: int, group: ProcessGroup
    ) -> Iterator[MicroBatch]:
        size = self.run.plan.workload.micro_batch or len(positions)
        for first in range(0, len(positions), size):
            count = min(size, len(positions) - first)
            shard = group.get_shard(count)
            # A rank with an empty shard must still join the reductions, so it runs one sample and adds zeros.
            group.stand_in(not shard)
            program, offset = self.run.program(mode, len(shard) or 1), shard.start if shard else 0
            # Where the next micro-batch or batch starts, for prefetching.
            following = first + size if first + size < len(positions) else batch_size
            changed = loader.fill(
                program, positions.start + first + offset, positions.start + following + offset
            )
            program = fit_to_tokens(self.run, program)
            yield MicroBatch(program, count, count, 0, len(positions), first + offset, changed)
