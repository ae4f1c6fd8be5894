"""The [LearningRateScheduler] section. Schedules count iterations, from 0 and across epochs."""

import copy
import math
from bisect import bisect_left
from itertools import pairwise
from typing import Self

from nntrainer_cli.config.properties import Configurable, prop
from nntrainer_cli.config.registry import Registry
from nntrainer_cli.config.section import Section
from nntrainer_cli.errors import warn
from nntrainer_cli.optimizers.rules import Optimizer


class RateSchedule(Configurable):
    warmup_steps: int = prop(
        0,
        min=0,
        doc="Warm up linearly: in iteration i < `warmup_steps`, multiply the learning rate by (i + 1) / "
        "`warmup_steps`.",
    )

    def __call__(self, iteration: int) -> float:
        return self.rate(iteration) * min(1.0, (iteration + 1) / max(self.warmup_steps, 1))

    def rate(self, iteration: int) -> float:
        raise NotImplementedError

    def fit_to_run(self, update_count: int) -> Self:
        """Return this schedule as it applies to a run of `update_count` updates."""
        return self


RATE_SCHEDULES: Registry[RateSchedule] = Registry("rate schedule")


@RATE_SCHEDULES.register("constant")
class Constant(RateSchedule):
    """The same rate throughout."""

    learning_rate: float = prop(min=0, doc="Use this learning rate for every iteration.")

    def rate(self, iteration: int) -> float:
        return self.learning_rate


@RATE_SCHEDULES.register("exponential")
class Exponential(RateSchedule):
    """learning_rate * decay_rate^(iteration / decay_steps), without stairs."""

    learning_rate: float = prop(min=0, doc="Set the initial learning rate.")
    decay_rate: float = prop(
        above=0, doc="Multiply the learning rate by this factor over `decay_steps` iterations."
    )
    decay_steps: int = prop(
        min=1, doc="Set the number of iterations over which the learning rate decays by `decay_rate`."
    )

    def rate(self, iteration: int) -> float:
        return self.learning_rate * math.exp(
            min(math.log(self.decay_rate) * iteration / self.decay_steps, 80)
        )


@RATE_SCHEDULES.register("step")
class Stepped(RateSchedule):
    """A rate for each stretch. An iteration listed still has the rate before it."""

    learning_rate: tuple[float, ...] = prop(
        min=0, doc="List the learning rate of each interval. There is one more than `iteration` has values."
    )
    iteration: tuple[int, ...] = prop(
        min=0, doc="List the last iteration of each interval, in increasing order."
    )

    def __init__(self, section: Section) -> None:
        super().__init__(section)
        if any(earlier >= later for earlier, later in pairwise(self.iteration)):
            raise self.error("iteration", "expected strictly rising numbers")
        if len(self.learning_rate) != len(self.iteration) + 1:
            raise self.error(
                "learning_rate", f"expected {len(self.iteration) + 1} rates, one more than 'iteration' has"
            )

    def rate(self, iteration: int) -> float:
        return self.learning_rate[bisect_left(self.iteration, iteration)]


class _Falling(RateSchedule):
    max_learning_rate: float = prop(min=0, doc="Set the initial learning rate.")
    min_learning_rate: float = prop(min=0, doc="Set the minimum learning rate.")
    decay_steps: int | None = prop(
        None,
        min=1,
        doc="Decay from the maximum to the minimum over this many iterations. The default is all iterations "
        "of the run's epochs. Without it, updates outside a run of epochs use the mean of the two rates.",
    )

    def fit_to_run(self, update_count: int) -> Self:
        fitted = copy.copy(self)
        fitted.decay_steps = self.decay_steps or max(update_count, 1)
        return fitted

    def between(self, share: float) -> float:
        return self.min_learning_rate + (self.max_learning_rate - self.min_learning_rate) * share


@RATE_SCHEDULES.register("cosine")
class Cosine(_Falling):
    """Half a cosine from the highest rate to the lowest, starting again every `decay_steps`."""

    def rate(self, iteration: int) -> float:
        if self.decay_steps is None:
            return self.between(0.5)
        return self.between((1 + math.cos(math.pi * (iteration % self.decay_steps) / self.decay_steps)) / 2)


@RATE_SCHEDULES.register("linear")
class Linear(_Falling):
    """A straight line from the highest rate to the lowest, where it stays."""

    def rate(self, iteration: int) -> float:
        if self.decay_steps is None:
            return self.between(0.5)
        return max(self.min_learning_rate, self.between(1 - iteration / self.decay_steps))

    def fit_to_run(self, update_count: int) -> Self:
        if self.decay_steps and update_count > 2 * self.decay_steps:
            cause = (
                f"the last {update_count - self.decay_steps} of {update_count} updates use min_learning_rate"
            )
            warn(self.about("decay_steps", f"{cause}; remove the key, and the rate falls over the whole run"))
        return super().fit_to_run(update_count)


def rate_schedule(optimizer: Optimizer, scheduler: Section | None) -> RateSchedule:
    """The scheduler section, or the schedule that the optimizer's own keys describe."""
    decays = [key for key in ("decay_rate", "decay_steps") if optimizer.given(key)]
    if scheduler is None:
        if len(decays) == 1:
            raise optimizer.error(decays[0], "'decay_rate' and 'decay_steps' come as a pair")
        section = optimizer.section.only(*decays, "warmup_steps")
        section.set("learning_rate", repr(optimizer.learning_rate))
        return Exponential(section) if decays else Constant(section)
    for key in (*decays, "warmup_steps"):
        if optimizer.given(key):
            raise optimizer.error(
                key, f"there is also a [LearningRateScheduler], at {scheduler.location}; set it there"
            )
    schedule = RATE_SCHEDULES.create(scheduler)
    first_rate = schedule.fit_to_run(1).rate(0)
    if optimizer.given("learning_rate") and optimizer.learning_rate != first_rate:
        cause = f"no effect: the [LearningRateScheduler] at {scheduler.location} sets the rate"
        warn(optimizer.about("learning_rate", cause))
    return schedule
