"""A schedule of learning rates as a C function, with the arithmetic of optimizers/rates.py in the same order."""

import math
from collections.abc import Iterator

from nntrainer_cli.interchange.c.text import double
from nntrainer_cli.optimizers.rates import Constant, Cosine, Exponential, Linear, RateSchedule, Stepped


def _rate(schedule: RateSchedule) -> list[str]:
    """Statements that set `rate` for the iteration `i`."""
    kind = type(schedule)
    if isinstance(schedule, Constant) and kind is Constant:
        return [f"rate = {double(schedule.learning_rate)};"]
    if isinstance(schedule, Exponential) and kind is Exponential:
        power = f"{double(math.log(schedule.decay_rate))} * i / {schedule.decay_steps}"
        return [f"rate = {double(schedule.learning_rate)} * exp(fmin({power}, 80));"]
    if isinstance(schedule, Stepped) and kind is Stepped:
        *rates, last = map(double, schedule.learning_rate)
        choices = "".join(
            f"i <= {end} ? {rate} : " for end, rate in zip(schedule.iteration, rates, strict=True)
        )
        return [f"rate = {choices}{last};"]
    if isinstance(schedule, Cosine | Linear) and kind in (Cosine, Linear):
        if schedule.decay_steps is None:
            return [f"rate = {double(schedule.rate(0))};"]
        steps, low = schedule.decay_steps, schedule.min_learning_rate
        cosine = f"(1 + cos({math.pi!r} * fmod(i, {steps}) / {steps})) / 2"
        share = cosine if kind is Cosine else f"1 - i / {steps}"
        return [
            f"rate = {double(schedule.max_learning_rate - low)} * ({share});",
            f"rate = {double(low)} + rate;",
            *[f"rate = fmax({double(low)}, rate);"] * (kind is Linear),
        ]
    raise schedule.error("type", "this schedule is written in Python, so it cannot be exported as C")


def rate_lines(schedule: RateSchedule | None, prefix: str) -> Iterator[str]:
    yield f"double {prefix}_scheduled_rate(double i) {{"
    yield "    volatile double rate = 0; /* rounded after each statement */"
    yield from (f"    {statement}" for statement in (_rate(schedule) if schedule else ()))
    warmup = schedule.warmup_steps if schedule else 0
    yield f"    return i < {warmup} ? rate * ((i + 1) / {warmup}) : rate;" if warmup else "    return rate;"
    yield "}"
    yield ""
