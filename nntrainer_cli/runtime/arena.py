"""The memory of a layout: two pools that the engine owns, and arrays for the batch that is read ahead."""

from collections.abc import Sequence
from typing import Any

from nntrainer_cli.engines.memory_pool import HostView, MemoryPool
from nntrainer_cli.memory.blocks import aligned
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


def _contents(plan: Plan) -> list[tuple[str, Spec]]:
    tensors = plan.compile_options.parameters.tensors
    return [(buffer.name, tensors[buffer.name].spec) for buffer in plan.layout.persistent]


def shares_persistent_pool(first: Plan, second: Plan) -> bool:
    """Whether a run moves from one plan to the other without copying its weights."""
    return _contents(first) == _contents(second)


class Arena:
    """The transient pool is allocated at its first use, and `release` gives it back. The persistent pool stays."""

    def __init__(self, plan: Plan, old: Arena | None = None) -> None:
        """It takes over the persistent pool of `old`, with its contents, if the same tensors lie there."""
        engine, layout = plan.engine, plan.layout
        self._plan, self._engine, self._layout = plan, engine, layout
        self._spare_bytes = plan.workload.spare_bytes
        self.inherits = old is not None and shares_persistent_pool(old._plan, plan)
        self._persistent: MemoryPool = (
            old._persistent
            if old and self.inherits
            else engine.allocate(layout.persistent_bytes, layout.persistent_spans())
        )
        self._persistent_offsets = dict(layout.persistent_offsets())
        self._transient: MemoryPool | None = None
        self._prefetch: MemoryPool | None = None

    @property
    def transient(self) -> MemoryPool:
        if self._transient is None:
            size_bytes = self._layout.transient_bytes + self._spare_bytes
            self._transient = self._engine.allocate(
                size_bytes, self._layout.transient_spans(self._spare_bytes)
            )
        return self._transient

    def release(self) -> None:
        self._transient = self._prefetch = None

    def holds(self, tensor: Tensor) -> bool:
        """Whether a persistent tensor is in the arena between steps."""
        return tensor.buffer in self._persistent_offsets

    def view(self, tensor: Tensor, offset_bytes: int) -> Any:
        """The engine's handle on a tensor, for binding a call.

        `offset_bytes` counts from the start of the transient pool. It is ignored for a tensor that the arena `holds`.
        """
        if self.holds(tensor):
            return self._persistent.view(tensor.spec, self._persistent_offsets[tensor.buffer])
        return self.transient.view(tensor.spec, offset_bytes)

    def host_view(self, tensor: Tensor, offset_bytes: int = 0) -> HostView:
        if self.holds(tensor):
            return self._persistent.host_view(tensor.spec, self._persistent_offsets[tensor.buffer])
        return self.transient.host_view(tensor.spec, offset_bytes)

    def create_range_view(self, tensor: Tensor, start: int, count: int) -> HostView:
        """Return a flat view of `count` elements of a tensor that the arena `holds`."""
        offset_bytes = self._persistent_offsets[tensor.buffer] + start * tensor.dtype.itemsize
        return self._persistent.host_view(Spec((count,), tensor.dtype), offset_bytes)

    def prefetch(self, input_buffers: Sequence[Array]) -> list[Array] | None:
        """A second set of these arrays, which no call touches; None if the layout has no room for it."""
        if sum(aligned(array.nbytes) for array in input_buffers) > self._layout.read_ahead_bytes:
            return None
        self._prefetch = self._prefetch or MemoryPool(self._layout.read_ahead_bytes)
        arrays, offset_bytes = [], 0
        for array in input_buffers:
            arrays.append(self._prefetch.host_view(Spec(array.shape, array.dtype), offset_bytes).array)
            offset_bytes += aligned(array.nbytes)
        return arrays
