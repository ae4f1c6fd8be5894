"""What every import and export does about its files."""

import os
from collections.abc import Collection
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import reserve_file
from nntrainer_cli.jobs.persistence.inputs import protect_inputs

WEIGHT_SUFFIXES = (".bin", ".safetensors")


def check_targets(
    targets: Collection[Path],
    model: CompiledModel | None,
    inputs: Collection[Path],
    force: bool,
    with_subdirectories: bool = False,
) -> None:
    """Reserve the `targets` before any work. Refuse to replace an input or, unless forced, anything."""
    for target in targets:
        protect_inputs(target, "", model, inputs)
        reserve_file(target, with_subdirectories=with_subdirectories)
    if not force and (existing := next(filter(os.path.exists, targets), None)):
        raise InputError(f"{existing} exists; give the result another name, or pass --force")
