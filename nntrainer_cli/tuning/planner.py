"""Planning a candidate, and holding it to the limits before it trains."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.values import format_size
from nntrainer_cli.engines.target import Target
from nntrainer_cli.errors import quietly
from nntrainer_cli.graph.weight_types import storage_of
from nntrainer_cli.jobs.workloads import training_workload
from nntrainer_cli.memory.plan import MemoryOptions, Plan, make_plan
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.training.distributed.group import ProcessGroup
from nntrainer_cli.tuning.request import ExportLimits, Sizes
from nntrainer_cli.tuning.scoring import estimate_scoring_memory


def count_weight_bytes(model: CompiledModel) -> int:
    weights = [(weight, storage_of(weight)) for weight in model.graph.weights.values() if weight.saved]
    return sum(
        4 * weight.size if storage == "FP32" else Encoding(storage, weight.shape).size_bytes
        for weight, storage in weights
    )


class Planner:
    """`memory_overheads` are what the process holds beside one training run."""

    def __init__(
        self,
        target: Target,
        memory_options: MemoryOptions,
        limits: ExportLimits,
        memory_overheads: Sequence[MemoryOverhead],
    ) -> None:
        self.target, self.memory_options, self.limits = target, memory_options, limits
        self._memory_overheads = memory_overheads

    @property
    def has_limits(self) -> bool:
        return bool(self.limits) or self.memory_options.budget_bytes is not None

    def plan_training(
        self, model: CompiledModel, records_outputs: bool = False, target: Target | None = None
    ) -> Plan:
        """The plan may not fit the budget."""
        workload = training_workload(model, self.memory_options, ProcessGroup(), model.settings.epochs)
        if records_outputs:
            workload = replace(workload, modes=tuple(dict.fromkeys((*workload.modes, "score"))))
        workload = workload.needing(*self._memory_overheads, estimate_scoring_memory(model))
        if (
            target or self.target
        ).threads == 1:  # Other trials have the other cores, so prefetching gains nothing.
            workload = replace(workload, prefetch_limit_bytes=0)
        with quietly():
            return make_plan(model, workload, target or self.target, self.memory_options)

    def measure_plan(self, plan: Plan) -> Sizes:
        """Raises InputError if there are limits on an export, and the model has none."""
        sizes = Sizes(count_weight_bytes(plan.model), plan.layout.predicted_peak_rss_bytes)
        if not self.limits:
            return sizes
        from nntrainer_cli.interchange.c.footprint import predict_footprint

        with quietly():
            ram_bytes, flash_bytes = predict_footprint(
                plan.model, self.limits.target, self.limits.inference_only
            )
        return sizes._replace(ram_bytes=ram_bytes, flash_bytes=flash_bytes)

    def _list_violations(self, sizes: Sizes) -> Iterator[tuple[str, int, int]]:
        for name, size_bytes, limit_bytes in (
            ("--memory-budget", sizes.peak_bytes, self.memory_options.budget_bytes),
            ("--max-ram", sizes.ram_bytes, self.limits.ram_bytes),
            ("--max-flash", sizes.flash_bytes, self.limits.flash_bytes),
        ):
            if size_bytes and limit_bytes is not None and size_bytes > limit_bytes:
                yield name, size_bytes, limit_bytes

    def compute_excess(self, sizes: Sizes) -> float:
        """Return the sum of the fractions by which `sizes` exceed the limits; 0 if they fit."""
        return sum(size / max(1, limit) - 1 for _, size, limit in self._list_violations(sizes))

    def describe_violations(self, sizes: Sizes) -> str:
        """Return an empty text if `sizes` fit."""
        return " and ".join(
            f"{name} {size_bytes} ({format_size(size_bytes)})"
            for name, size_bytes, _ in self._list_violations(sizes)
        )
