"""Importing a package's modules only as far as a model needs them, because every module is resident memory."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any


def import_until(found: Callable[[], bool], package: str, first_modules: Sequence[str] = ()) -> None:
    """The modules register things as they are imported. `first_modules` go first, the rest in any order."""
    if found():
        return
    files = sorted(os.listdir(import_module(package).__path__[0]))
    for name in (
        *first_modules,
        *(file[:-3] for file in files if file.endswith(".py") and not file.startswith("_")),
    ):
        import_module(f"{package}.{name}")
        if found():
            return


@cache
def import_member(package: str, reference: str) -> Any:
    """Return the object that `reference`, as `module:name`, denotes in `package`."""
    module, _, name = reference.partition(":")
    return getattr(import_module(f"{package}.{module}"), name)
