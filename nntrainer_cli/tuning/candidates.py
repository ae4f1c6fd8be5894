"""From a point of the search space to a plan that keeps the limits, and to a job that is ready to run."""

import math
import time
from collections.abc import Hashable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Dataset
from nntrainer_cli.errors import BudgetError, InputError, quietly
from nntrainer_cli.jobs.train import Sets
from nntrainer_cli.memory.plan import Plan
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.tuning.data import get_data_key
from nntrainer_cli.tuning.planner import Planner
from nntrainer_cli.tuning.request import Sizes
from nntrainer_cli.tuning.sections import compile_sections
from nntrainer_cli.tuning.space import Point, Space
from nntrainer_cli.tuning.trial import Supervisor, cache_features

#: The derived dimensions whose lower values take less memory.
_SIZE_DIMENSIONS = ("width", "batch_size", "members", "depth", "lora_rank")


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    sizes: Sizes


class Candidates:
    """Keeps the plans of the latest points: under a budget, only one."""

    def __init__(self, space: Space, planner: Planner, records_outputs: bool) -> None:
        self.space, self.planner, self.records_outputs = space, planner, records_outputs
        self._recent: dict[str, Candidate] = {}
        #: The shortest time that planning one has taken.
        self.planning_seconds = math.inf

    def compile_point(self, point: Point) -> CompiledModel:
        return compile_sections(self.space.path, self.space.create_sections(point))

    def plan_point(self, point: Point) -> Candidate:
        """Raises InputError if the point is no valid model. The result may exceed the limits."""
        if not (candidate := self._recent.pop(repr(point), None)):
            kept_count = 8 if self.planner.memory_options.budget_bytes is None else 0
            self._recent = dict(list(self._recent.items())[max(0, len(self._recent) - kept_count) :])
            start_time = time.monotonic()
            plan = self.planner.plan_training(self.compile_point(point), self.records_outputs)
            candidate = Candidate(plan, self.planner.measure_plan(plan))
            self.planning_seconds = min(self.planning_seconds, time.monotonic() - start_time)
        self._recent[repr(point)] = candidate
        return candidate

    def clear_plans(self) -> None:
        self._recent.clear()

    def _list_smaller_points(self, point: Point) -> list[Point]:
        space, points = self.space, []
        for name, dimension in space.dimensions.items():
            if dimension.default is None:
                points += [
                    space.with_value(point, name, each)
                    for each in (dimension.values[0], dimension.values[-1])
                ]
            elif name in _SIZE_DIMENSIONS:
                points += [space.move_point(point, name, -1)]
        return [each for each in points if each != point]

    def find_anchor(self) -> Point:
        """Return the model file or, if it exceeds a limit, the nearest smaller point that does not.

        Each step goes along the dimension that lowers the excess most. Raises BudgetError if none does.
        """
        point: Point = {}
        sizes, compute_excess = self.plan_point(point).sizes, self.planner.compute_excess
        while excess := compute_excess(sizes):
            steps = []
            for smaller in self._list_smaller_points(point):
                with suppress(InputError):
                    steps.append((smaller, self.plan_point(smaller).sizes))
            point, sizes = min([(point, sizes), *steps], key=lambda step: compute_excess(step[1]))
            if compute_excess(sizes) == excess:
                needs = self.planner.describe_violations(sizes)
                raise BudgetError(
                    f"no model in the search space fits the limits. The smallest needs {needs}",
                    sizes.peak_bytes,
                )
        return point


def _get_feature_key(plan: Plan) -> Hashable:
    """Plans with equal keys compute the same features."""
    model, front = plan.model, plan.compile_options.frozen_front
    layers = (model.graph.by_name[name].layer.section for name in sorted(front))
    keys = tuple((each.name, key, each.text(key)) for each in layers for key in each.entries)
    features = next(each.results for (mode, _), each in plan.schedules.items() if mode == "train features")
    shapes = tuple(tensor.shape[1:] for tensor in features.values())
    weights = tuple(backbone.weights for backbone in model.graph.pretrained)
    return (
        get_data_key(model),
        keys,
        shapes,
        weights,
        model.settings.model_tensor_type,
        model.settings.compute_type,
    )


class FeatureCache:
    """With `cache_features`: the features of one plan, for all trials that have the same frozen layers."""

    def __init__(self) -> None:
        self._sets: dict[Hashable, Sets] = {}

    def fill(self, run: Run, sets: Mapping[str, Dataset], files: ExitStack, deadline: float) -> None:
        """Raises StopTraining at `deadline`."""
        with quietly():
            self._sets[_get_feature_key(run.plan)] = cache_features(run, sets, files, Supervisor(deadline))

    def find_sets(self, plan: Plan) -> Sets | None:
        return self._sets.get(_get_feature_key(plan)) if plan.compile_options.frozen_front else None
