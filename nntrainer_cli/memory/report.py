"""A plan in figures: what `inspect-memory` shows."""

from collections import Counter
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from nntrainer_cli.memory.blocks import aligned, live_bytes
from nntrainer_cli.memory.plan import Plan


@dataclass
class PlacedTensor:
    """Alive from position `first` to `last`, both included. `overwritten_by` take its place in turn."""

    name: str
    kind: str
    layer: str
    offset_bytes: int
    size_bytes: int
    first: int
    last: int
    overwritten_by: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return dict(zip(_TENSOR_FIELDS, _tensor_values(self), strict=True))


_TENSOR_FIELDS = tuple(PlacedTensor.__dataclass_fields__)
_tensor_values = attrgetter(*_TENSOR_FIELDS)


@dataclass(frozen=True)
class MemoryReport:
    """`arena_bytes` is exact. `predicted_peak_rss_bytes` adds `overhead_bytes`, an estimate from above."""

    mode: str
    batch_size: int
    engine: str
    planner: str
    arena_bytes: int
    lower_bound_bytes: int
    no_reuse_bytes: int
    predicted_peak_rss_bytes: int
    overhead_bytes: dict[str, int]
    #: The position at which most bytes are alive, and what runs there.
    peak_step: int
    peak_layer: str
    peak_phase: str
    #: Of the tensors alive at the peak step.
    bytes_by_kind: dict[str, int]
    #: Of all tensors, as if nothing were reused.
    bytes_by_layer: dict[str, int]
    recomputed_calls: int
    swap_written_bytes_per_step: int
    swap_read_bytes_per_step: int
    estimated_slowdown: float
    tensors: list[PlacedTensor]
    budget_bytes: int | None = None
    minimum_budget_bytes: int | None = None
    fits: bool = True
    #: With an engine that has a device: how the predicted peak divides. The driver's own memory is in neither.
    device: str | None = None
    device_bytes: int | None = None
    host_bytes: int | None = None
    #: For a language model: the most tokens that are run at once. `batch_size` has the same number.
    tokens: int | None = None

    def heading(self) -> str:
        size = f"{self.tokens} tokens at a time" if self.tokens else f"batch {self.batch_size}"
        return f"{self.mode}, {size}, {self.engine} engine, {self.planner} planner"

    def figures(self) -> dict[str, Any]:
        """`to_json`, with the tensors made only as they are written out."""
        figures = {key: value for key, value in vars(self).items() if value is not None}
        return figures | {"tensors": map(PlacedTensor.to_json, self.tensors)}

    def to_json(self) -> dict[str, Any]:
        return self.figures() | {"tensors": [tensor.to_json() for tensor in self.tensors]}


def memory_report(plan: Plan) -> MemoryReport:
    """Under a budget, it also looks for the minimum."""
    if (budget_bytes := plan.memory_options.budget_bytes) is None:
        return describe(plan)
    minimum = min(each.layout.predicted_peak_rss_bytes for each in (plan, plan.smallest()))
    return replace(describe(plan), budget_bytes=budget_bytes, minimum_budget_bytes=minimum, fits=plan.fits)


def describe(plan: Plan) -> MemoryReport:
    layout, pool, savings = plan.layout, plan.layout.main, plan.layout.savings()
    calls, base = pool.schedule.calls, layout.persistent_bytes
    end = max(len(calls) - 1, 0)
    tensors = [
        PlacedTensor(buffer.name, buffer.kind, buffer.layer, offset, aligned(buffer.size_bytes), 0, end)
        for buffer, offset in layout.persistent_offsets()
    ]
    for block, (first, *later), offset in zip(pool.blocks, pool.tenants, pool.offsets, strict=True):
        names = tuple(buffer.name for buffer in later)
        tensors.append(PlacedTensor(first.name, first.kind, first.layer, base + offset, *block, names))
    if layout.read_ahead_bytes:
        offset = base + layout.transient_bytes
        tensors.append(PlacedTensor("next batch", "input", "", offset, layout.read_ahead_bytes, 0, end))
    live = live_bytes(pool.blocks)
    peak = live.index(max(live))
    by_kind: Counter[str] = Counter()
    by_layer: Counter[str] = Counter()
    for tensor in tensors:
        by_layer[tensor.layer] += tensor.size_bytes
        if tensor.first <= peak <= tensor.last:
            by_kind[tensor.kind] += tensor.size_bytes
    fixed = base + layout.read_ahead_bytes
    report = MemoryReport(
        mode="training" if pool.schedule.training else "inference",
        batch_size=plan.workload.rows,
        engine=plan.engine.name,
        planner=plan.memory_options.planner,
        arena_bytes=layout.arena_bytes,
        lower_bound_bytes=fixed + max(each.lower_bound_bytes for each in layout.pools.values()),
        no_reuse_bytes=fixed + max(each.no_reuse_bytes for each in layout.pools.values()),
        predicted_peak_rss_bytes=layout.predicted_peak_rss_bytes,
        overhead_bytes=layout.estimate.by_cause(layout.arena_bytes),
        peak_step=peak,
        peak_layer=calls[peak].layer if calls else "",
        peak_phase=calls[peak].phase if calls else "",
        bytes_by_kind=dict(by_kind.most_common()),
        bytes_by_layer=dict(by_layer.most_common()),
        **savings._asdict(),
        tensors=tensors,
        tokens=plan.workload.tokens or None,
    )
    if device := plan.engine.target.device:
        return replace(report, device=device.name, device_bytes=plan.device_bytes, host_bytes=plan.host_bytes)
    return report
