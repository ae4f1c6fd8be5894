"""The interface between a data set and the programs of a run."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import ClassVar, Literal, NamedTuple

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.runtime.program import Program
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.data_loader import DataLoader, EpochDataLoader, Samples
from nntrainer_cli.training.distributed.group import ProcessGroup

#: The samples of `infer`; a Python caller's arrays; or raw data, as `Model.predict` takes it.
type InputKind = Literal["samples", "arrays", "raw data"]


class MicroBatch(NamedTuple):
    """One execution of a program, whose input buffers are filled. The counts are over all ranks that share it."""

    program: Program
    #: 0 if its loss has been counted in an earlier micro-batch.
    sample_count: int
    #: The number of terms in the sum that is its loss: its samples, or its supervised tokens.
    loss_weight: int
    #: The tokens of its samples if the rows are tokens, else 0.
    token_count: int
    #: The sum of `loss_weight` over the batch, which divides the gradients.
    total_loss_weight: int
    #: The index of its first row in the batch, which keys the random numbers.
    first_row: int
    #: False if the input buffers are unchanged since the program last ran.
    inputs_changed: bool = True
    #: The time of the programs that the batcher itself ran to fill them.
    preparation_seconds: float = 0.0


class Batcher(ABC):
    """The class methods say what to plan. An instance splits the batches of one run into micro-batches."""

    #: The mode of `evaluate`, and the mode in which the model is used on data without labels.
    scoring_mode: ClassVar[Mode]
    prediction_mode: ClassVar[Mode]

    def __init__(self, run: Run, group: ProcessGroup | None = None) -> None:
        self.run, self.group = run, group or ProcessGroup()

    @classmethod
    @abstractmethod
    def create_workload(cls, model: CompiledModel, modes: tuple[Mode, ...], batch_size: int) -> Workload:
        """Return the schedules and the memory overheads for batches of `batch_size` samples in `modes`."""

    @classmethod
    @abstractmethod
    def create_library_workload(
        cls, model: CompiledModel, training: Workload | None, batch_size: int
    ) -> Workload:
        """Return the workload of a `Model`: `training`, if it trains, with evaluation and prediction."""

    @classmethod  # noqa: B027
    def check_input(cls, kind: InputKind) -> None:
        """Raise InputError if batches cannot be formed from input of this `kind`."""

    @property
    @abstractmethod
    def pass_batch_size(self) -> int:
        """The samples in a batch of a pass that updates nothing."""

    def expect_training(self, sets: Mapping[str, Samples]) -> None:  # noqa: B027
        """Before the run is allocated, declare what training on `sets` needs. A smoke test has no sets."""

    def expect_pass(self, mode: Mode, source: Samples) -> None:  # noqa: B027
        """Before the run is allocated, declare what one pass over `source` needs."""

    @abstractmethod
    def create_synthetic_loader(self, files: ExitStack) -> DataLoader:
        """Return the loader of the batch of `--smoke`."""

    @abstractmethod
    def split_batch(
        self, mode: Mode, loader: DataLoader, positions: range, batch_size: int, group: ProcessGroup
    ) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches of the samples at `positions`, a batch of at most `batch_size`.

        All ranks of `group` yield equally many. Run each before requesting the next, since they share their memory.
        """

    def split_update(self, loader: DataLoader, start: int, sample_count: int) -> Iterator[MicroBatch]:
        workload, positions = self.run.plan.workload, range(start, start + sample_count)
        return self.split_batch(workload.modes[0], loader, positions, workload.batch_size, self.group)

    def split_pass(
        self, mode: Mode, source: Samples, positions: range | None = None
    ) -> Generator[Iterator[MicroBatch]]:
        """Yield the micro-batches of each batch at `positions`, by default all. This rank runs them alone."""
        positions = range(source.samples) if positions is None else positions
        size, group = self.pass_batch_size, ProcessGroup()
        with closing(EpochDataLoader(self.run, source)) as loader:
            for first in range(0, len(positions), size):
                yield self.split_batch(mode, loader, positions[first : first + size], size, group)

    def run_pass(self, mode: Mode, source: Samples) -> Generator[Program]:
        """Run all samples of `source`. Yield each micro-batch's program, with its results."""
        with closing(self.split_pass(mode, source)) as batches:
            for micro_batches in batches:
                for micro_batch in micro_batches:
                    micro_batch.program.run()
                    yield micro_batch.program
