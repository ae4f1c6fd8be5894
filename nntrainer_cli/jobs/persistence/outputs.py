"""The files that a training run writes. They are checked and reserved before its first step."""

import os
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.model_file import get_best_path
from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.errors import InputError
from nntrainer_cli.system.file_status import same_file


def get_checkpoint_path(weights: Path) -> Path:
    return weights.parent / f"{weights.name}.ckpt"


def get_weight_paths(settings: ModelSettings, save: Path | None) -> tuple[Path | None, Path | None]:
    """Return the files for the last and the best weights. `save` redirects both, unless `--set` names the best."""
    last, best = settings.save_path, settings.save_best_path
    own = [path for path in (last, best, best and Path(f"{best}.json")) if path]
    if save is None or any(same_file(save, path) for path in own):  # `Outputs.reserve` rejects a collision
        return save or last, best
    if best and settings.section.entries["save_best_path"].location.line is not None:
        best = get_best_path(save)
    return save, best


@dataclass(frozen=True)
class Outputs:
    weights: Path | None = None
    best: Path | None = None
    log: Path | None = None
    plot: Path | None = None
    #: False for a run that could not be resumed.
    checkpoints: bool = True
    #: The weights that the run starts from.
    start: Path | None = None

    def __bool__(self) -> bool:
        return any((self.weights, self.best, self.log, self.plot))

    @property
    def checkpoint(self) -> Path | None:
        if not (self.weights and self.checkpoints):
            return None
        return get_checkpoint_path(self.weights)

    def reserve(self, model: CompiledModel, stack: ExitStack, others: Collection[Path]) -> None:
        """A result must be writable, this run's alone, and must not replace an input or another result.

        Only the weights may replace those that the run starts from. `others` are further inputs.
        """
        from nntrainer_cli.formats.atomic import hold_locks, reserve_file
        from nntrainer_cli.formats.weights import require_format, weight_files
        from nntrainer_cli.jobs.persistence.inputs import protect_inputs

        def about(key: str, path: Path | None) -> str:
            own = path == getattr(model.settings, key)
            return model.settings.about(key, "").removesuffix(": ") if own else "--save"

        weights = [
            (self.weights, about("save_path", self.weights)),
            (self.best, about("save_best_path", self.best)),
        ]
        for path in filter(None, (self.weights, self.best)):
            require_format(path, model.graph)
        named = [
            (path, name) for path, name in (*weights, (self.log, "--log"), (self.plot, "--plot")) if path
        ]
        beside = [(side, name) for path, name in weights if path for side in weight_files(path)[1:]]
        beside += [(self.checkpoint, weights[0][1])] if self.checkpoint else []
        start = self.start
        continued = any(start and path and same_file(path, start) for path, _ in weights)
        inputs = [*others, *(weight_files(start) if start and not continued else ())]
        taken = set()
        for path, name in named + beside:
            protect_inputs(path, name, model, inputs)
            if os.path.realpath(path) in taken:
                raise InputError(f"{name}: {path} is already another result of this run; choose another name")
            taken.add(os.path.realpath(path))
        stack.enter_context(hold_locks())
        for path, name in named + beside:
            reserve_file(path, name)
