"""Binding the calls that move tensors to and from storage, which a background thread carries out."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from nntrainer_cli.engines.engine import Bound
from nntrainer_cli.engines.memory_pool import HostView
from nntrainer_cli.memory.layout import Layout
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.swap import Await, SwapIn, SwapOut, Transfer
from nntrainer_cli.ops.tensor import Buffer, Tensor
from nntrainer_cli.runtime.weight_store import WeightStore

if TYPE_CHECKING:
    from nntrainer_cli.system.worker import Future, Worker


class Transfers:
    """Creating it reserves room in the swap file for the activations of every schedule, behind the weights."""

    def __init__(self, layout: Layout, weights: WeightStore) -> None:
        self._weights = weights
        self._worker: Worker | None = None
        self._jobs: dict[Buffer, Future] = {}
        sizes: dict[str, int] = {}
        for call in (call for pool in layout.pools.values() for call in pool.schedule.calls):
            if isinstance(call.kernel, SwapOut) and call.kernel.slot not in weights.parameters.tensors:
                sizes[call.kernel.slot] = max(sizes.get(call.kernel.slot, 0), call.reads[0].buffer.size_bytes)
        self._slots = weights.file.reserve(sizes) if weights.file else {}

    def bind(self, call: Call, get_host_view: Callable[[Tensor], HostView]) -> Bound:
        from nntrainer_cli.system.worker import Worker

        assert isinstance(call.kernel, Transfer)
        self._worker = self._worker or Worker()
        worker, jobs, slot, file = self._worker, self._jobs, call.kernel.slot, self._weights.file
        tensor, writes = (call.writes or call.reads)[0], isinstance(call.kernel, SwapOut)
        if isinstance(call.kernel, Await):
            return partial(_finish, worker, jobs, tensor.buffer)
        if isinstance(call.kernel, SwapIn) and call.kernel.parts and self._weights.is_streamed(slot):
            read_parts = partial(
                self._weights.stream_parts, slot, get_host_view(tensor), len(call.kernel.parts)
            )
            start = partial(_start, worker, jobs, tensor.buffer)
            return partial(
                _start_selected, start, read_parts, call.kernel.parts, get_host_view(call.reads[0])
            )
        if file and slot in self._slots:
            job: Bound = partial(file.transfer, writes, self._slots[slot], get_host_view(tensor))
        else:
            job = self._weights.mover(slot, writes, get_host_view(tensor))
        return partial(_start, worker, jobs, tensor.buffer, job)

    def wait(self) -> None:
        if self._worker:
            self._worker.wait()


def _start(worker: Worker, jobs: dict[Buffer, Future], buffer: Buffer, job: Bound) -> None:
    jobs[buffer] = worker.submit(job)


def _start_selected(
    start: Callable[[Bound], None], read_parts: Callable[[set[int]], None], parts: range, indices: HostView
) -> None:
    if selected := {
        index - parts.start for index in indices.fetched().reshape(-1).tolist() if index in parts
    }:
        start(partial(read_parts, selected))


def _finish(worker: Worker, jobs: dict[Buffer, Future], buffer: Buffer) -> None:
    if future := jobs.pop(buffer, None):
        worker.wait(future)
