"""A program is a schedule whose calls are bound to their places in memory, ready to run."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from nntrainer_cli.compiler.options import Mode
from nntrainer_cli.engines.engine import Bound, Engine
from nntrainer_cli.engines.memory_pool import HostView
from nntrainer_cli.memory.tensor_pool import Placement
from nntrainer_cli.ops.collective import AllReduce
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.swap import Transfer
from nntrainer_cli.ops.tensor import Array, Tensor
from nntrainer_cli.runtime.arena import Arena
from nntrainer_cli.runtime.transfers import Transfers

#: Seconds by layer, phase and kernel.
Profile = defaultdict[tuple[str, str, str], float]
_NAN_BYTE = 0xFF


class Program:
    """Fill `inputs` and `labels`, `run()`, read `results`. All programs of a run share the same memory.

    `add_up` replaces a flat array by its sum over all processes. If `checked`, a block is filled with NaN when
    its life starts and ends, so that a stale read shows.

    The placement of a smaller batch takes as much memory as its bound calls, and running needs only those. So the
    program keeps `create_placement` instead of its result.
    """

    def __init__(
        self,
        mode: Mode,
        create_placement: Callable[[], Placement],
        engine: Engine,
        arena: Arena,
        step: HostView,
        transfers: Transfers,
        add_up: Callable[[Array], None],
        checked: bool = False,
        profile: Profile | None = None,
    ) -> None:
        self.mode: Mode = mode
        placement = create_placement()
        schedule = placement.schedule
        #: The planned schedule. That of a smaller batch has the same calls in the same order, on smaller tensors.
        self.schedule = placement.pool.schedule
        self._create_placement, self._pool = create_placement, placement.pool
        self._engine, self._arena = engine, arena
        self._transfers, self._checked = transfers, checked
        self._profile = profile if schedule.training else None
        # With a device, a window is a copy on the host. Opening the full batch's windows first lets those of a
        # smaller batch use the front of the same copies.
        if engine.target.device:
            self._full_host_views = [
                arena.host_view(tensor, offset) for tensor, offset in placement.pool.ends()
            ]
        input_buffers = {
            input_buffer: self._host_view(placement, input_buffer) for input_buffer in schedule.input_buffers
        }
        results = {name: self._host_view(placement, tensor) for name, tensor in schedule.results.items()}
        self.inputs = [
            host_view.array
            for input_buffer, host_view in input_buffers.items()
            if input_buffer.buffer.kind == "input"
        ]
        self.labels = [
            host_view.array
            for input_buffer, host_view in input_buffers.items()
            if input_buffer.buffer.kind != "input"
        ]
        self.results = {name: host_view.array for name, host_view in results.items()}
        step_sends = [step.send] if step.send else []
        input_sends = [host_view.send for host_view in input_buffers.values() if host_view.send]
        #: By whether the input buffers have changed.
        self._sends = {False: step_sends, True: step_sends + input_sends}
        self._fetches = [host_view.fetch for host_view in results.values() if host_view.fetch]
        self._bound = self._bind(placement, add_up)

        def chain(sends: list[Bound]) -> Bound:
            chained = engine.chain([*sends, *self._bound, *self._fetches])
            compiled = len(chained) == 1 and all(call.launches is not None for call in schedule.calls)
            return chained[0] if compiled else partial(_quietly, *chained)

        self._whole = dict.fromkeys(self._sends, chain(step_sends))
        if input_sends:
            self._whole[True] = chain(self._sends[True])

    @cached_property
    def placement(self) -> Placement:
        """The tensors at this program's own sizes, for `values` and `after_call`. Created again at its first use."""
        return self._create_placement()

    def _host_view(self, placement: Placement, tensor: Tensor) -> HostView:
        return self._arena.host_view(tensor, placement.offsets.get(tensor.buffer, 0))

    def _bind(self, placement: Placement, add_up: Callable[[Array], None]) -> list[Bound]:
        offsets, views = placement.offsets, dict[object, Any]()
        get_window = partial(self._host_view, placement)

        def view(tensor: Tensor) -> Any:
            key = offsets.get(tensor.buffer, tensor.buffer), tensor.shape, tensor.dtype
            if key not in views:
                views[key] = self._arena.view(tensor, offsets.get(tensor.buffer, 0))
            return views[key]

        bound: list[Bound] = []
        for call in placement.schedule.calls:
            if isinstance(call.kernel, Transfer):
                bound.append(self._transfers.bind(call, get_window))
            elif isinstance(call.kernel, AllReduce):
                bound.append(_reducer(*map(get_window, call.operands), add_up))  # type: ignore[arg-type, call-arg]
            else:
                bound.append(self._engine.bind(call, [tensor and view(tensor) for tensor in call.operands]))
        for position, spans in placement.zeroed.items():
            bound[position] = _in_turn(
                *(self._arena.transient.filler(*span, 0) for span in spans), bound[position]
            )
        return bound

    def values(self, tensor: Tensor) -> Array:
        """What a tensor of `placement.schedule` holds now."""
        return self._host_view(self.placement, tensor).fetched()

    def run(
        self, input_buffers_changed: bool = True, after_call: Callable[[Call], None] | None = None
    ) -> None:
        """`after_call` may look at a call's outputs before anything overwrites them."""
        try:
            if after_call or self._checked or self._profile is not None:
                calls = partial(self._run_call_by_call, after_call)
                _quietly(*self._sends[input_buffers_changed], calls, *self._fetches)
            else:
                self._whole[input_buffers_changed]()
        finally:
            self._transfers.wait()

    def _run_call_by_call(self, after_call: Callable[[Call], None] | None) -> None:
        born, dying = self._poisoners() if self._checked else ({}, {})
        schedule = self.placement.schedule if after_call else self.schedule
        for position, (call, bound) in enumerate(zip(schedule.calls, self._bound, strict=True)):
            for poison in born.get(position, ()):
                poison()
            start = time.perf_counter()
            bound()
            if self._profile is not None:
                self._profile[call.layer, call.phase, call.kernel.name] += time.perf_counter() - start
            if after_call:
                after_call(call)
            for poison in dying.get(position, ()):
                poison()

    def _poisoners(self) -> tuple[dict[int, list[Bound]], dict[int, list[Bound]]]:
        """For `checked`: the calls that fill blocks with NaN, by the position before which and after which they run."""
        born, dying = defaultdict(list), defaultdict(list)
        pool = self._pool
        input_buffers, held = (
            {input_buffer.buffer for input_buffer in pool.schedule.input_buffers},
            pool.schedule.kept(),
        )
        for block, tenants, offset in zip(pool.blocks, pool.tenants, pool.offsets, strict=True):
            if tenants[0] not in input_buffers:
                poison = self._arena.transient.filler(offset, block.size_bytes, _NAN_BYTE)
                born[block.first].append(poison)
                dying[block.last if tenants[-1] not in held else -1].append(poison)
        return born, dying


def _quietly(*steps: Bound) -> None:
    """Without NumPy's warnings: a NaN is reported once, from the loss."""
    with np.errstate(all="ignore"):
        for step in steps:
            step()


def _in_turn(*steps: Bound) -> Bound:
    return lambda: [step() for step in steps]


def _reducer(x: HostView, y: HostView, add_up: Callable[[Array], None]) -> Bound:
    def reduce() -> None:
        if not np.may_share_memory(x.fetched(), y.array):
            np.copyto(y.array, x.array.reshape(y.array.shape))
        add_up(y.array.reshape(-1))
        y.sent()

    return reduce
