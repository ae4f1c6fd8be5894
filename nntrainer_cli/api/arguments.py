"""Checks of what a Python caller passes. Each returns a plain value, or raises InputError."""

import math
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np

from nntrainer_cli.config.limits import MAX_THREADS
from nntrainer_cli.config.values import Dims, parse_dims, parse_size
from nntrainer_cli.engines.choice import ENGINES
from nntrainer_cli.errors import InputError, suggest
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.memory.planners import PLANNERS

type PathLike = str | os.PathLike[str]

#: What a float64 counts exactly: the step number and the seed reach the kernels as such.
MAX_COUNT = 2**53 - 1


class RunOptions(TypedDict, total=False):
    """The keyword arguments that `Model.load` shares with the functions that run a model."""

    engine: str | None
    threads: int | None
    planner: str | None
    seed: int
    memory_budget: int | str | None
    swap: PathLike | None
    storage_speed: int | str | None
    device: str | int | None


def _rejection(name: str, expected: str, given: object) -> InputError:
    return InputError(f"{name} must be {expected}, not {reprlib.repr(given)}")


def _number(given: object) -> Any:
    """Python's own number for one of any library; None for anything else, and for one that is not finite."""
    if isinstance(given, np.ndarray | np.generic) and not given.ndim:
        given = given.item()
    usable = isinstance(given, Real) and not isinstance(given, bool) and -math.inf < given < math.inf  # type: ignore[operator]
    return given if usable else None


def check_optional[T](check: Callable[..., T], name: str, value: object, *constraints: object) -> T | None:
    return None if value is None else check(name, value, *constraints)


def whole(name: str, given: object, minimum: int, maximum: int) -> int:
    number = _number(given)
    if number is None or number % 1:
        raise _rejection(name, "a whole number", given)
    if not minimum <= number <= maximum:
        raise _rejection(name, f"from {minimum} to {maximum}", number)
    return int(number)


def positive(name: str, given: object, maximum: float = math.inf) -> float:
    number = _number(given)
    if number is None or not 0 < number <= maximum:
        raise _rejection(name, "a number above 0" + f" and up to {maximum:g}" * (maximum < math.inf), given)
    return float(number)


def size(name: str, given: object, minimum: int) -> int:
    """Bytes, or text such as `128MiB`."""
    try:
        number = parse_size(given) if isinstance(given, str) else _number(given)
    except ValueError as error:
        raise InputError(f"{name} = {given}: {error}") from None
    if number is None or number < minimum:
        raise _rejection(name, f"a size such as '128MiB', or a number of bytes of at least {minimum}", given)
    return int(number)


def flag(name: str, given: object) -> bool:
    """None counts as false. Text does not pass, since "false" would count as true."""
    if given is not None and not isinstance(given, bool | np.bool_) and _number(given) not in (0, 1):
        raise _rejection(name, "True or False", given)
    return bool(given)


def function[F](name: str, given: F) -> F:
    if not callable(given):
        raise _rejection(name, "a function", given)
    return given


def word(name: str, given: object, accepted: Collection[str]) -> str:
    if not isinstance(given, str) or given not in accepted:
        raise InputError(f"unknown {name} '{given}'; {suggest(str(given), accepted)}")
    return given


def path(name: str, given: object) -> Path:
    if not isinstance(given, str | bytes | os.PathLike) or "\0" in (text := os.fsdecode(given)):
        raise _rejection(name, "a path", given)
    return Path(text)


def texts(name: str, given: object) -> list[str]:
    """One or several; None is none."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if given is not None and not all(isinstance(item, str) for item in items):
        raise _rejection(name, "a name or a list of names", given)
    return [item for item in items if isinstance(item, str)]


def by_name(name: str, given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise _rejection(name, "a dict by name", given)
    return dict(given)


def pair(name: str, given: object, meaning: str) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2 or any(item is None for item in given):
        raise InputError(f"{name} must be a pair of {meaning}, of which neither is None")
    return given[0], given[1]


def dims(given: object) -> Dims:
    if isinstance(given, str) or not np.iterable(given):
        raise _rejection("an input shape", "sizes such as (3, 32, 32)", given)
    try:
        return parse_dims(":".join(map(str, given)))
    except ValueError as error:
        raise InputError(f"invalid input shape {given}: {error}") from None


def ini_text(given: object) -> str:
    """A value as a model file would have it."""
    several = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim)
    return ", ".join(map(str, given)) if several else str(given)  # type: ignore[call-overload]


def format_overrides(given: object) -> dict[str, str | None]:
    """Return the values of `overrides` as a model file would have them. None unsets a key."""
    values = by_name("overrides", given or {})
    return {key: None if value is None else ini_text(value) for key, value in values.items()}


def create_options(**given: Unpack[RunOptions]) -> Options:
    for name in given.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{name}'")
    return Options(
        engine=check_optional(word, "engine", given.get("engine"), ENGINES),
        threads=check_optional(whole, "the number of threads", given.get("threads"), 1, MAX_THREADS),
        planner=check_optional(word, "planner", given.get("planner"), PLANNERS),
        seed=whole("the seed", given.get("seed", 0), 0, MAX_COUNT),
        memory_budget=check_optional(size, "memory_budget", given.get("memory_budget"), 0),
        swap=check_optional(path, "swap", given.get("swap")),
        storage_speed=check_optional(size, "storage_speed", given.get("storage_speed"), 1),
        device=None if given.get("device") is None else str(given["device"]),
    )
