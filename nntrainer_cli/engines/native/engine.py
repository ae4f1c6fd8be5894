"""Binds calls to C kernels, and leaves to NumPy those that have none: a plug-in's, and any in float64."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from nntrainer_cli.engines.engine import Bound, Engine
from nntrainer_cli.engines.native import library
from nntrainer_cli.engines.native.library import Library
from nntrainer_cli.engines.native.routines import ROUTINES
from nntrainer_cli.engines.registry import Work
from nntrainer_cli.engines.target import PORTABLE, Target
from nntrainer_cli.engines.threads import limit_blas_threads
from nntrainer_cli.errors import InputError, InternalError
from nntrainer_cli.ops.embedding import ToIndices, index_error
from nntrainer_cli.ops.fused import Separable
from nntrainer_cli.ops.kernel import Call, Kernel
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Array, Spec
from nntrainer_cli.ops.window import Window
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead

if TYPE_CHECKING:
    from nntrainer_cli.ops.channels_last import Geometry
    from nntrainer_cli.ops.int8_convolution import Int8Convolve, Packing

_NO_SCRATCH = np.empty(0, np.uint8)
#: The kernels count in `long`. A larger tensor is only ever planned, to say how far it is from fitting.
_MAX_BYTES = min(sys.maxsize, 1 << 48)
_THIN_CHANNELS = 8
#: The instruction sets whose int8 convolutions use no vectors.
_SCALAR_INT8_SETS = (PORTABLE, "baseline")
#: An optimizer with state needs b packed whole, which pays only while that is small and stays in the cache.
_DEEPEST_WITH_STATE = 256


class _Lookup(NamedTuple):
    """A call whose routine follows indices. That only says that one is out of range, so this finds it."""

    call: Call
    views: Sequence[Any]

    def error(self) -> Exception:
        kernel = self.call.kernel
        ((position, limit),) = kernel.index_limits(*self.call.inputs).items()
        location = kernel.location if isinstance(kernel, ToIndices) else f"[{self.call.layer}]"
        return index_error(self.views[position], limit, location) or InternalError(f"{kernel.name} stopped")


@dataclass(eq=False, slots=True)
class _Calls:
    """Bound C calls that run in one release of the interpreter's lock."""

    library: Library
    calls: tuple[object, ...]
    launches: Sequence[Launch | _Lookup]

    def __call__(self) -> None:
        done = self.library.run(*self.calls)
        if done < len(self.calls):
            raise self.launches[done].error()


class NativeEngine(Engine):
    """Results depend on the instruction set and the number of threads, never on timing or on addresses."""

    name = "native"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.library = library.load(target.instruction_set)
        self.panel_columns = self.library.panel_columns()

    def describe(self) -> str:
        return f"{self.name} ({self.target.instruction_set})"

    def supports(self, op_type: type[Kernel]) -> bool:
        if op_type is Separable and self.target.instruction_set == PORTABLE:
            return False
        return ROUTINES.supports(op_type)

    def convolves_planar(self, geometry: Geometry) -> bool:
        """With few channels, vectors are better filled along the rows of the image."""
        if self.target.instruction_set == PORTABLE:
            return False
        few = max(geometry.channels, geometry.filters) <= _THIN_CHANNELS and geometry.groups == 1
        return few and max(geometry.window.stride) <= 4 and geometry.positions[1] >= 8

    def pools_planar(self, geometry: Geometry) -> bool:
        if self.target.instruction_set == PORTABLE:
            return False
        return geometry.window == Window((2, 2), (2, 2)) and geometry.image[1] >= geometry.channels

    def keeps_channels_last(self, kernel: Kernel) -> bool:
        """On a host, that layout for a clip would reorder the sums of a following batch normalization."""
        return kernel.element_wise or (kernel.name == "Clip" and self.target.instruction_set == PORTABLE)

    def joins_update(self, m: int, n: int, k: int, has_state: bool) -> bool:
        return not has_state or (k <= _DEEPEST_WITH_STATE and m >= 2 * k)

    def select_int8_packing(self, kernel: Int8Convolve) -> Packing | None:
        if self.target.instruction_set in _SCALAR_INT8_SETS:
            from nntrainer_cli.engines.native.int8_scalar import ScalarPacking

            return ScalarPacking()
        from nntrainer_cli.engines.native.int8_panels import PanelPacking

        return PanelPacking(self.library.get_lane_count())

    def fuses_int8_residual(self, kernel: Int8Convolve) -> bool:
        if self.target.instruction_set not in _SCALAR_INT8_SETS:
            return True
        from nntrainer_cli.engines.native.int8_scalar import can_add_residual

        return kernel.residual is not None and can_add_residual(kernel.residual)

    def copy_finite(self, destination: Array, source: Array) -> bool:
        return self.library.copy_finite(destination, source)

    def work(self, call: Call) -> Work:
        """The scratch is the temporaries between the launches, then the bytes that the launches use in turn."""
        addressable = all(t.buffer.size_bytes <= _MAX_BYTES for t in (*call.inputs, *call.outputs) if t)
        work = ROUTINES.work(call) if addressable else None
        if work is None:
            return super().work(call)
        if self.target.instruction_set == PORTABLE:
            from nntrainer_cli.engines.native.scalar import to_scalar_launches

            work = work._replace(launches=tuple(to_scalar_launches(work.launches or ())))
        sizes = [
            self.library.measure(each.routine, self.threads, each.arguments) for each in work.launches or ()
        ]
        return Work(work.launches, [*work.scratch, Spec((max(sizes),), np.uint8)]) if any(sizes) else work

    def overhead(self, schedules: Collection[Schedule]) -> MemoryOverhead:
        stack_bytes = max(overheads.THREAD_STACK_BYTES, 2 * self.target.page_bytes)
        total = overheads.NATIVE_ENGINE_BYTES + self.threads * stack_bytes
        fallbacks = [call for schedule in schedules for call in schedule.calls if call.launches is None]
        if any(call.kernel.flops(*call.inputs) for call in fallbacks):
            total += Engine(replace(self.target, threads=1)).overhead(schedules).size_bytes
        elif fallbacks:
            total += overheads.NUMPY_FALLBACK_BYTES
        return MemoryOverhead("engine", total)

    def has_bf16(self) -> bool:
        return self.library.has_bf16()

    def start(self) -> None:
        if self.target.instruction_set not in library.instruction_sets():
            raise InternalError(f"a plan for {self.describe()} cannot run on this machine")
        limit_blas_threads(1)  # or the BLAS library's threads would spin against ours

    def bind(self, call: Call, views: Sequence[Any]) -> Bound:
        if call.launches is None:
            return super().bind(call, views)
        scratch = views[-1] if call.scratch and call.scratch[-1].dtype == np.uint8 else _NO_SCRATCH
        calls = tuple(
            self.library.bind(launch.routine, self.threads, launch.arguments_over(views), scratch)
            for launch in call.launches
        )
        if any(launch.error is InputError for launch in call.launches):
            return _Calls(self.library, calls, [_Lookup(call, views)] * len(calls))
        return _Calls(self.library, calls, call.launches)

    def chain(self, bound: Sequence[Bound]) -> Sequence[Bound]:
        joined: list[Bound] = []
        for native, run in groupby(bound, lambda item: isinstance(item, _Calls)):
            if native:
                parts = cast(list[_Calls], list(run))
                calls = tuple(call for part in parts for call in part.calls)
                joined.append(_Calls(self.library, calls, [each for part in parts for each in part.launches]))
            else:
                joined.extend(run)
        return joined
