"""The engine interface, which as it stands is the `numpy` engine: every kernel runs its own NumPy body."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from nntrainer_cli.engines.memory_pool import MemoryPool, Span
from nntrainer_cli.engines.registry import Work
from nntrainer_cli.engines.target import Target
from nntrainer_cli.engines.threads import can_start_threads, limit_blas_threads
from nntrainer_cli.ops.kernel import Call, Kernel
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead

if TYPE_CHECKING:
    from nntrainer_cli.ops.channels_last import Geometry
    from nntrainer_cli.ops.int8_convolution import Int8Convolve, Packing

Bound = Callable[[], object]

#: OpenBLAS's largest blocking among common processors.
_BLAS_DEPTH, _BLAS_BLOCK, _BLAS_BUFFER_BYTES = 512, 768, 32 << 20


class Engine:
    """The first methods serve planning, and depend on the target and the schedule alone. The rest run things."""

    name = "numpy"
    #: The width of the panels in which its matmuls best read a matrix; 0 if they take none.
    panel_columns = 0

    def __init__(self, target: Target) -> None:
        self.target, self.threads = target, target.threads

    def describe(self) -> str:
        return self.name

    def supports(self, op_type: type[Kernel]) -> bool:
        """Whether it has a lowering for `op_type`. A pass emits a fused op only for an engine that has one."""
        return False

    def convolves_planar(self, geometry: Geometry) -> bool:
        """Whether this convolution is faster with its images left channels-first."""
        return False

    def pools_planar(self, geometry: Geometry) -> bool:
        """The same for the pooling of an image that is channels-first."""
        return False

    def keeps_channels_last(self, kernel: Kernel) -> bool:
        """Whether `kernel` runs on a channels-last image as it is, between two convolutions."""
        return kernel.element_wise

    def joins_update(self, m: int, n: int, k: int, has_state: bool) -> bool:
        """Whether an optimizer's step is faster inside the matmul, of these sizes, that gives its gradient."""
        return False

    def select_int8_packing(self, kernel: Int8Convolve) -> Packing | None:
        """Return the layout of the filters that its routine for `kernel` reads; None for that of the NumPy body."""
        return None

    def fuses_int8_residual(self, kernel: Int8Convolve) -> bool:
        """Whether it runs `kernel`, which has a `residual`, as one call. Otherwise the addition is another call."""
        return False

    def copy_finite(self, destination: Array, source: Array) -> bool:
        """Copy float32 `source` and return True if it is finite and the engine can do both in one pass."""
        return False

    def work(self, call: Call) -> Work:
        return Work(None, call.kernel.scratch(*call.inputs))

    def overhead(self, schedules: Collection[Schedule]) -> MemoryOverhead:
        """For running these schedules."""
        calls = (call for schedule in schedules for call in schedule.calls)
        return MemoryOverhead(
            "engine", overheads.NUMPY_ENGINE_BYTES + max(map(self._packing_bytes, calls), default=0)
        )

    def has_bf16(self) -> bool:
        """Whether it multiplies bfloat16 with instructions for that, on this machine."""
        return False

    def start(self) -> None:
        """Get the threads ready. Called before calls are bound; may be called again."""
        # OpenBLAS would wait for ever for a thread that it failed to start.
        limit_blas_threads(self.threads if can_start_threads(self.threads - 1) else 1)

    def allocate(self, size_bytes: int, spans: Iterable[Span]) -> MemoryPool:
        """`spans` are the places of the tensors, for an engine that has to cut the pool into pieces."""
        return MemoryPool(size_bytes)

    def bind(self, call: Call, views: Sequence[Any]) -> Bound:
        """Fix a call to a `MemoryPool.view` of each of its operands."""
        return partial(call.kernel.run, *views)

    def chain(self, bound: Sequence[Bound]) -> Sequence[Bound]:
        """Callables that do the same as `bound` when run in order; an engine may join neighbours."""
        return bound

    def _packing_bytes(self, call: Call) -> int:
        """What the BLAS library touches of its buffers: a slice of one factor, and a block of the other a thread."""
        if not call.kernel.flops(*call.inputs):
            return 0
        if isinstance(call.kernel, MatMul):
            m, n, k = call.kernel.sizes(*call.inputs[:2])
            packed = 4 * min(k, _BLAS_DEPTH) * (m + self.threads * min(n, _BLAS_BLOCK))
            return min(packed, self.threads * _BLAS_BUFFER_BYTES)
        largest = max(tensor.buffer.size_bytes for tensor in call.operands if tensor)
        return min(2 * largest, (1 + self.threads) * 4 * _BLAS_DEPTH * _BLAS_BLOCK)
