"""Which trials to run, and which to stop. The decisions depend on the seed and on results, and never on timing.

A trial is judged by the trials before it. While some of those still run, it is judged by the finished ones, whose
thresholds can only be looser, and then again by all. So extra workers may do extra work, but change no outcome.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from nntrainer_cli.tuning.request import Sizes, Status
from nntrainer_cli.tuning.scoring import Score, combine_scores
from nntrainer_cli.tuning.space import Point, Space
from nntrainer_cli.tuning.trial import CHECKPOINT_FRACTIONS, Job, JobResult

#: The first trials, as steps from the model file in each dimension: longer training for data with little noise, and
#: more regularization for noisy data. Folds are averaged too, so fewer `members` save time at little cost.
_PORTFOLIO: tuple[dict[str, int], ...] = (
    {"batch_size": 1, "learning_rate": 1, "epochs": 1, "dropout_rate": -1, "members": -1, "depth": 1},
    {"epochs": 2, "weight_decay": 1, "dropout_rate": 1, "members": -2},
    {"window": 1},
    {"weight_decay": 3, "learning_rate": -1, "dropout_rate": -1, "members": -1},
    {"learning_rate": 1, "weight_decay": 1, "activation": -1, "members": -1, "lora_rank": 1},
    {"window": -1},
    {"width": 1, "epochs": 1, "weight_decay": -1, "dropout_rate": -1, "members": -1},
    {"learning_rate": -1, "weight_decay": 2, "activation": 1, "depth": -1, "members": -1},
    {"width": -3, "learning_rate": 1, "members": -2},
    {"window": 2},
)
#: A trial stops if its error exceeds the lowest of earlier trials by these fractions, at `CHECKPOINT_FRACTIONS`.
_EPOCH_MARGINS = (0.4, 0.2)
#: It may also stop after so many folds. The rest could reverse the order, so each margin grows by a constant over the
#: square root of the samples so far.
_GATE_FOLD_COUNTS, _FOLD_NOISE = (1, 2), 4.0
_PARENT_COUNT = 3
#: The search ends after so many proposals in a row that were tried before.
_MAX_REPEATS = 200
#: It also ends when the latest trials have not trained, and their penalties add up to 1.
_PENALTIES = {"rejected": 1 / 32, "skipped": 1 / 8}


@dataclass(eq=False)
class Trial:
    index: int
    point: Point
    sizes: Sizes | None
    status: Status = "unfinished"
    reason: str = ""
    #: By fold. None while the job runs.
    results: dict[int, JobResult | None] = field(default_factory=dict)
    #: The errors by which it has been judged so far, in the order of the margins.
    curve: list[float | None] = field(default_factory=list)
    #: Those of the leading folds that count.
    scores: list[Score] = field(default_factory=list)

    @property
    def score(self) -> Score:
        return combine_scores(self.scores)

    def create_job(self, fold: int) -> Job:
        return Job(self.index, fold, self.point)


class Search:
    """`check_point` returns a trial's sizes, and the reason if it must not train. `anchor` is the first that may."""

    def __init__(
        self,
        space: Space,
        anchor: Point,
        check_point: Callable[[int, Point], tuple[Sizes | None, str]],
        fold_count: int,
        fold_sample_count: int,
        maximizes: bool,
        seed: int,
        max_trial_count: int | None,
    ) -> None:
        self._space, self._anchor, self._check_point = space, anchor, check_point
        self._fold_count, self._maximizes, self._seed = fold_count, maximizes, seed
        self._max_trial_count = max_trial_count or math.inf
        self.trials: list[Trial] = []
        #: The leading trials whose outcome is final.
        self.final_count = 0
        self._gates = [count for count in _GATE_FOLD_COUNTS if count < fold_count]
        noise = [_FOLD_NOISE / math.sqrt(count * fold_sample_count) for count in self._gates]
        self._margins = [*(margin + max(noise, default=0) for margin in _EPOCH_MARGINS), *noise]
        self._lowest_errors = [math.inf] * len(self._margins)
        self._tried: set[str] = set()
        self._portfolio = self._list_portfolio()
        self._accepted_count = 0

    # Proposals

    def _create_generator(self) -> random.Random:
        return random.Random(f"{self._seed} {len(self.trials)}")

    def _draw_ranges(self, point: Point, generator: random.Random) -> Point:
        """Give each of the user's ranges a value, unless `point` has one."""
        for name, dimension in self._space.dimensions.items():
            if dimension.values and self._space.get_value(point, name) is None:
                point = self._space.with_value(point, name, generator.choice(dimension.values))
        return point

    def _list_portfolio(self) -> Iterator[Point]:
        yield {}
        yield self._anchor
        for steps in _PORTFOLIO:
            point = self._anchor
            for name, step_count in steps.items():
                point = self._space.move_point(point, name, step_count)
            yield self._draw_ranges(point, self._create_generator())

    def _list_mutations(self, earlier: list[Trial]) -> Iterator[Point]:
        """Mix the best of the `earlier` trials, and move a few dimensions; further with each attempt."""
        complete = sorted(
            (each for each in earlier if each.status == "complete"), key=lambda each: each.score.error
        )
        parents = [each.point for each in complete[:_PARENT_COUNT]] or [self._anchor]
        generator, space = self._create_generator(), self._space
        for attempt in range(_MAX_REPEATS):
            point, other = (
                self._draw_ranges(generator.choice(parents[:1] + parents), generator),
                generator.choice(parents),
            )
            for name in space.dimensions:
                if (value := space.get_value(other, name)) is not None and generator.random() < 0.3:
                    point = space.with_value(point, name, value)
                if generator.random() < min(0.7, 2.5 / len(space.dimensions)):
                    step_count = generator.choice((-1, 1)) * generator.randint(1, 2 + attempt // 10)
                    point = space.move_point(point, name, step_count)
            yield point

    def propose_trial(self) -> Trial | None:
        """Add a trial. Returns None if the search is over, or if the next depends on trials that still run."""
        untrained = takewhile(lambda trial: trial.status in _PENALTIES, reversed(self.trials))
        if (
            self._accepted_count >= self._max_trial_count
            or sum(_PENALTIES[each.status] for each in untrained) >= 1
        ):
            return None
        point = next((each for each in self._portfolio if repr(each) not in self._tried), None)
        # The latest third is left out, so that it can run meanwhile.
        if point is None and (horizon := 2 * len(self.trials) // 3) <= self.final_count:
            points = self._list_mutations(self.trials[:horizon])
            point = next((each for each in points if repr(each) not in self._tried), None)
        if point is None:
            return None
        self._tried.add(repr(point))
        sizes, reason = self._check_point(len(self.trials), point)
        self.trials.append(
            trial := Trial(len(self.trials), point, sizes, "rejected" if reason else "unfinished", reason)
        )
        self._accepted_count += not reason
        self._judge_trials()
        return trial

    # Jobs

    def _get_thresholds(self) -> list[float]:
        """A margin is a fraction of the distance from a perfect result, which is 1 for a metric that is maximized."""
        return [
            lowest + margin * abs(lowest + self._maximizes)
            for lowest, margin in zip(self._lowest_errors, self._margins, strict=True)
        ]

    def _judge_trial(self, trial: Trial, thresholds: list[float]) -> Status:
        """Go through the results in order, and ignore all after the first error that is above its threshold."""
        trial.curve, trial.scores, trial.reason = [], [], ""

        def is_behind(error: float | None) -> bool:
            trial.curve.append(error)
            return error is not None and error > thresholds[len(trial.curve) - 1]

        for fold in range(self._fold_count):
            if not (result := trial.results.get(fold)):
                return "unfinished"
            if not fold and any(map(is_behind, result.curve)):
                return "stopped"
            if not result.score:
                trial.reason = result.reason
                return result.status
            trial.scores.append(result.score)
            if fold + 1 in self._gates and is_behind(trial.score.error):
                return "stopped"
        return "complete"

    def _judge_trials(self) -> None:
        for trial in self.trials[self.final_count :]:
            if trial.status != "rejected":
                trial.status = self._judge_trial(trial, self._get_thresholds())
            if trial.index == self.final_count and trial.status != "unfinished":
                self.final_count += 1
                for index, error in enumerate(trial.curve):
                    if error is not None:
                        self._lowest_errors[index] = min(self._lowest_errors[index], error)

    def start_job(self) -> Job | None:
        """Return the next job of the earliest trial that has one. The first trial has nothing to be stopped by."""
        for trial in self.trials[self.final_count :]:
            is_first = all(each.status == "rejected" for each in self.trials[: trial.index])
            gates = () if is_first else self._gates
            fold_limit = next((count for count in gates if count > len(trial.scores)), self._fold_count)
            fold = next((fold for fold in range(fold_limit) if fold not in trial.results), None)
            if trial.status == "unfinished" and fold is not None:
                trial.results[fold] = None
                thresholds = () if fold else self._get_thresholds()[: len(CHECKPOINT_FRACTIONS)]
                return Job(trial.index, fold, trial.point, thresholds, is_first and not fold)
        return None

    def record_result(self, job: Job, result: JobResult) -> None:
        self.trials[job.trial].results[job.fold] = result
        self._judge_trials()
