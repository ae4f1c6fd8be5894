"""The processes that share each batch. `ProcessGroup` itself is one process alone; `mpi.MpiGroup` is several."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nntrainer_cli.system.memory_estimate import MemoryOverhead

if TYPE_CHECKING:
    from nntrainer_cli.ops.schedule import Schedule
    from nntrainer_cli.ops.tensor import Array


@dataclass(eq=False)
class ProcessGroup:
    """Every rank must call the methods that communicate in the same order."""

    rank: int = 0
    size: int = 1
    #: The ranks on this machine, and those of them that run on the same cores as this one.
    local_size: int = 1
    core_sharers: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader prints and saves."""
        return self.rank == 0

    def get_shard(self, samples: int) -> range:
        """This rank's part of so many samples. The first ranks take one more where they do not divide."""
        each, rest = divmod(samples, self.size)
        first = self.rank * each + min(self.rank, rest)
        return range(first, first + each + (self.rank < rest))

    def connect(self) -> None:
        """Raises InputError if the ranks cannot reach each other."""

    def memory_overheads(self) -> list[MemoryOverhead]:
        return []

    def stand_in(self, idle: bool) -> None:
        """While `idle`, this rank runs a sample only to keep step with the others, and adds zeros."""

    def add_up(self, values: Array) -> None:
        """Replace the elements of a flat array by their sums over all ranks."""

    def check_lined_up(self, schedule: Schedule) -> None:
        """Make sure that the ranks' schedules communicate alike."""

    def gather[T](self, value: T) -> list[T]:
        """Each rank's value, in order, on all of them."""
        return [value]

    def largest(self, number: int) -> int:
        return number

    def from_leader(self, array: Array | None) -> Array:
        """The leader's array, on all ranks."""
        assert array is not None
        return array
