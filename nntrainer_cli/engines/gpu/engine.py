"""Plans calls for a GPU and binds them to it. A kernel without a routine runs on the host."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, cast

import numpy as np

from nntrainer_cli.config.values import format_size
from nntrainer_cli.engines.engine import Bound, Engine
from nntrainer_cli.engines.gpu.device_pool import DevicePool
from nntrainer_cli.engines.gpu.devices import API_NAMES
from nntrainer_cli.engines.gpu.driver import Copy, DeviceView, KernelLaunch
from nntrainer_cli.engines.gpu.queue import Commands, Queue
from nntrainer_cli.engines.gpu.routines import ROUTINES
from nntrainer_cli.engines.memory_pool import MemoryPool, Span, host_bytes
from nntrainer_cli.engines.registry import Work
from nntrainer_cli.engines.target import Target
from nntrainer_cli.errors import BudgetError, RunError, warn
from nntrainer_cli.ops.collective import AllReduce
from nntrainer_cli.ops.kernel import Call, Kernel
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Spec, Tensor
from nntrainer_cli.system import overheads
from nntrainer_cli.system.memory_estimate import MemoryOverhead

#: Routines count elements in 32 bits, and a few past the end.
_MAX_ELEMENTS = 2**31 - 2**20
#: The smallest work-group for which every routine has a variant.
_MIN_GROUP_THREADS = 16


class GpuEngine(Engine):
    """Results depend on the device and its driver, never on timing or on addresses: no routine uses atomics."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        assert target.device is not None
        self.name, self.device = target.engine, target.device
        self._on_host: set[str] = set()

    def describe(self) -> str:
        return f"{self.name} ({self.device.name})"

    def supports(self, op_type: type[Kernel]) -> bool:
        return ROUTINES.supports(op_type)

    def joins_update(self, m: int, n: int, k: int, has_state: bool) -> bool:
        return True

    def work(self, call: Call) -> Work:
        work = ROUTINES.work(call, self.device) or Work(None, ())
        tensors = [
            *call.reads,
            *call.writes,
            *(Tensor.new("its scratch", "scratch", s) for s in work.scratch),
        ]
        for tensor in tensors:
            limit_bytes = min(self.device.allocation_bytes, _MAX_ELEMENTS * tensor.dtype.itemsize)
            if tensor.buffer.size_bytes > limit_bytes:
                raise BudgetError(
                    f"the layer '{call.layer}' needs {format_size(tensor.buffer.size_bytes)} for {tensor.buffer.name}, "
                    f"and a tensor on '{self.device.name}' can have {format_size(limit_bytes)}; use a smaller "
                    "--batch-size or layer, or --engine native"
                )
        return work

    def overhead(self, schedules: Collection[Schedule]) -> MemoryOverhead:
        """The host's copies: of feeds, results and sums over processes; of two weights, while they are saved or
        loaded; and of the operands of a call that runs on the host.
        """
        calls = [call for schedule in schedules for call in schedule.calls]
        lasting = [t for schedule in schedules for t in (*schedule.input_buffers, *schedule.results.values())]
        lasting += [t for call in calls if isinstance(call.kernel, AllReduce) for t in call.operands if t]
        weights = {t.buffer: t for call in calls for t in call.reads if t.buffer.persistent}
        largest = sorted(weights.values(), key=lambda tensor: tensor.buffer.size_bytes)[-2:]
        total = overheads.OPENCL_BYTES
        total += self._mapped_bytes(t.spec for t in (*lasting, *largest))
        if on_host := [c for c in calls if c.launches is None and not isinstance(c.kernel, AllReduce)]:
            total += max(self._mapped_bytes(filter(None, _host_operands(call))) for call in on_host)
            total += super().overhead(schedules).size_bytes
        return MemoryOverhead("engine", total)

    def _mapped_bytes(self, specs: Iterable[Spec]) -> int:
        return sum(spec.size_bytes + self.target.page_bytes for spec in specs)

    @cached_property
    def _queue(self) -> Queue:
        return Queue(self.name, self.device)

    def allocate(self, size_bytes: int, spans: Iterable[Span]) -> MemoryPool:
        return DevicePool(self._queue, self.device.chunks(size_bytes, spans))

    def bind(self, call: Call, views: Sequence[Any]) -> Bound:
        if call.launches is None:
            if call.kernel.name not in self._on_host:
                self._on_host.add(call.kernel.name)
                warn(
                    f"the layer '{call.layer}' uses {call.kernel.name}, which has no {API_NAMES[self.name]} kernel, "
                    "so it runs on the host with copies; if the step is slow, try --engine native"
                )
            return partial(self._run_on_host, call, views)
        launches = call.launches
        while isinstance(prepared := self._prepare(launches, views), int):
            launches, views = self._lower_within(call, views, prepared)
        return Commands(self._queue, prepared)

    def _prepare(self, launches: Iterable[Launch], views: Sequence[Any]) -> list[KernelLaunch] | int:
        """Return the prepared launches, or the work-group limit of the first kernel whose launch exceeds it."""
        prepared = []
        for launch in launches:
            if launch.arguments["groups"]:
                prepared.append(self._queue.prepare(launch, views))
                max_threads = self._queue.get_max_group_size(prepared[-1])
                if max_threads < cast(int, launch.arguments["THREADS"]):
                    return max_threads
        return prepared

    def _lower_within(
        self, call: Call, views: Sequence[Any], max_threads: int
    ) -> tuple[tuple[Launch, ...], list[Any]]:
        """Return launches for `call` with at most `max_threads` in a work-group, and the views that they use.

        A kernel's limit is known only after planning. Smaller groups give more partial sums, so scratch that the
        plan does not have gets a buffer of its own.
        """
        if max_threads < _MIN_GROUP_THREADS:
            raise RunError(
                f"the driver of '{self.device.name}' allows {max_threads} threads in a work-group for the layer "
                f"'{call.layer}', which needs {_MIN_GROUP_THREADS}; use --engine native"
            )
        work = ROUTINES.work(call, replace(self.device, group_threads=max_threads))
        assert work is not None and work.launches is not None
        operand_count = len(call.inputs) + len(call.outputs)
        new_views, unused = list(views[:operand_count]), list(views[operand_count:])
        for spec in work.scratch:
            index = next((index for index, view in enumerate(unused) if view.spec == spec), None)
            new_views.append(
                DeviceView(self._queue.allocate(spec.size_bytes), 0, spec)
                if index is None
                else unused.pop(index)
            )
        return work.launches, new_views

    def chain(self, bound: Sequence[Bound]) -> Sequence[Bound]:
        joined: list[Bound] = []
        for on_device, run in groupby(bound, lambda item: isinstance(item, Commands)):
            if on_device:
                commands = [command for part in cast(Iterable[Commands], run) for command in part.commands]
                joined.append(Commands(self._queue, commands).record())
            else:
                joined.extend(run)
        return joined

    def _run_on_host(self, call: Call, device_views: Sequence[Any]) -> None:
        specs = _host_operands(call)
        mappings: list[Any] = [spec and host_bytes(spec.size_bytes) for spec in specs]
        present = [index for index, view in enumerate(device_views) if view and mappings[index].size]
        for index in present:
            if index < len(call.inputs):
                self._queue.copy(Copy(device_views[index], mappings[index], to_device=False))
        call.kernel.run(
            *(
                spec and np.ndarray(spec.shape, spec.dtype, mapping)
                for spec, mapping in zip(specs, mappings, strict=True)
            )
        )
        for index in present:
            if index >= len(call.inputs) or index in call.kernel.mutates:
                self._queue.copy(Copy(device_views[index], mappings[index], to_device=True))


def _host_operands(call: Call) -> list[Spec | None]:
    return [*(t and t.spec for t in (*call.inputs, *call.outputs)), *call.kernel.scratch(*call.inputs)]
