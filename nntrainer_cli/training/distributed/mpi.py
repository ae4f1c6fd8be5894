"""A group of MPI ranks. mpi4py is imported when they first communicate, so planning needs none of it."""

import os
import time
from functools import cached_property
from typing import Any, NoReturn, cast

import numpy as np

from nntrainer_cli.errors import InputError, InternalError
from nntrainer_cli.ops.collective import AllReduce
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.system.extras import import_extra
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.distributed.group import ProcessGroup

#: The library allocates as much again as a message, so a tensor goes in pieces of this many elements.
_CHUNK = 1 << 17
#: Longer messages go by the blocking call, which moves them faster.
_YIELDING_ELEMENTS = 1 << 15
#: How long a failing rank waits for the others to fail too, before it ends them.
_FAILURE_SECONDS = 2.0
_OWN_LAUNCHER = "use the mpiexec of the MPI library that mpi4py loads"


def _start_mpi() -> Any:
    def create_error(message: str) -> InputError:
        return InputError(f"started by an MPI launcher, but {message}")

    settings = import_extra("mpi4py", create_error).rc
    settings.initialize, settings.finalize = False, True
    MPI = import_extra("mpi4py.MPI", create_error)
    if not MPI.Is_initialized():
        # Such an MPICH would end the process on the spot.
        build = MPI.Get_library_version().lower()
        pmix_only = "PMIX_RANK" in os.environ and not {"PMI_FD", "PMI_PORT"} & os.environ.keys()
        if pmix_only and "mpich configure:" in build and "pmix" not in build:
            raise InputError(
                f"the launcher speaks PMIx, as Open MPI's does, and this MPICH does not; {_OWN_LAUNCHER}, or "
                "srun --mpi=pmi2, or 'pip uninstall mpich' so that it loads the launcher's library"
            )
        MPI.Init_thread()
    return MPI


def sizes_by_mpi(rank: int, at_least: int) -> tuple[int, int]:
    """The number of ranks, and of those on this machine. The launcher is known to have started `at_least`."""
    mpi = _start_mpi()
    world = mpi.COMM_WORLD
    if world.rank != rank or world.size < at_least:
        raise InputError(f"the launcher started several ranks, but MPI sees {world.size}; {_OWN_LAUNCHER}")
    return world.size, world.Split_type(mpi.COMM_TYPE_SHARED).size


class MpiGroup(ProcessGroup):
    _idle = False

    @cached_property
    def _mpi(self) -> Any:
        mpi = _start_mpi()
        if mpi.COMM_WORLD.size != self.size:
            raise InputError(
                f"the launcher started {self.size} ranks, but MPI sees {mpi.COMM_WORLD.size}; {_OWN_LAUNCHER}"
            )
        return mpi

    @cached_property
    def _world(self) -> Any:
        """A communicator for the work. The launcher's own is left for agreeing on a failure."""
        return self._mpi.COMM_WORLD.Dup()

    def connect(self) -> None:
        self._world  # noqa: B018

    def memory_overheads(self) -> list[MemoryOverhead]:
        """MPICH's code and buffers, and the shared memory that a rank maps for each other rank on its machine."""
        return [
            MemoryOverhead("MPI", overheads.MPI_BYTES + overheads.MPI_BYTES_PER_PEER * (self.local_size - 1))
        ]

    def stand_in(self, idle: bool) -> None:
        self._idle = idle

    def add_up(self, values: Array) -> None:
        if self._idle:
            values.fill(0)
        for start in range(0, len(values), _CHUNK):
            self._reduce(values[start : start + _CHUNK], self._mpi.SUM)

    def _reduce(self, values: Array, operation: object) -> None:
        """MPI waits by spinning, which starves the awaited rank if the two share a core. So short messages yield it."""
        if len(values) > _YIELDING_ELEMENTS:
            self._world.Allreduce(self._mpi.IN_PLACE, values, operation)
            return
        request = self._world.Iallreduce(self._mpi.IN_PLACE, values, operation)
        while not request.Test():
            os.sched_yield()

    def check_lined_up(self, schedule: Schedule) -> None:
        """Ranks may run different batch sizes and plans. If their sums differed, MPI would mix them up silently."""
        calls = [call for call in schedule.calls if isinstance(call.kernel, AllReduce)]
        order = [(call.layer, call.inputs[0].size, call.inputs[0].dtype.name) for call in calls]
        if self._world.bcast(order) != order:
            raise InternalError(f"rank {self.rank} would add up other tensors than rank 0")

    def gather[T](self, value: T) -> list[T]:
        return cast(list[T], self._world.allgather(value))

    def largest(self, number: int) -> int:
        value = np.array([number], np.int32)
        self._reduce(value, self._mpi.MAX)
        return int(value[0])

    def from_leader(self, array: Array | None) -> Array:
        return cast(Array, self._world.bcast(array))

    def all_fail(self) -> bool:
        """Called on a failure: whether the other ranks fail too, and are not left waiting for this one."""
        world, deadline = self._mpi.COMM_WORLD, time.monotonic() + _FAILURE_SECONDS
        arrived = world.Ibarrier()
        while not arrived.Test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    def abort(self, status: int) -> NoReturn:
        """End every rank."""
        self._mpi.COMM_WORLD.Abort(status)
        os._exit(status)
