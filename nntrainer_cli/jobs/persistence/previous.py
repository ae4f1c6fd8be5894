"""Keeping one earlier generation of trained weights, as `NAME.previous.EXT`, when a command replaces them."""

from pathlib import Path

from nntrainer_cli.config.ini import read_ini
from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.errors import InputError, quietly
from nntrainer_cli.formats.atomic import copy_file, remove_file, reserve_file
from nntrainer_cli.formats.weights import read_stored_record, weight_files
from nntrainer_cli.jobs.persistence.outputs import get_checkpoint_path
from nntrainer_cli.system.file_status import same_file


def get_previous_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}.previous{path.suffix}")


def keep_previous_weights(path: Path) -> None:
    """In the enclosing transaction, copy the weights at `path` to their previous name."""
    for source, destination in zip(weight_files(path), weight_files(get_previous_path(path)), strict=True):
        if source.is_file():
            copy_file(source, destination)
        else:
            remove_file(destination)


def _is_trained(path: Path) -> bool:
    """A `.bin` has no counters in its record, so its checkpoint tells."""
    try:
        return path.is_file() and (
            get_checkpoint_path(path).exists() or "iteration" in read_stored_record(path)
        )
    except InputError:
        return False


def retire_weights(path: Path) -> None:
    """In the enclosing transaction, remove the weights at `path` and their checkpoint, which are of another model.

    Weights that `train` wrote move to their previous name.
    """
    if _is_trained(path):
        keep_previous_weights(path)
    for file in (*weight_files(path), get_checkpoint_path(path)):
        remove_file(file)


def retire_model(path: Path) -> bool:
    """In the enclosing transaction, retire the trained weights of the model file `path` in its own directory.

    The model file that fits them is kept under its previous name. Returns whether there were any.
    """
    try:
        with quietly():
            section = read_ini(path).get("model") if path.is_file() else None
            settings = section and ModelSettings(section.only("save_path", "save_best_path"))
    except InputError:
        return False
    named = (settings.save_path, settings.save_best_path) if settings else ()
    own = [weights for weights in named if weights and same_file(weights.parent, path.parent)]
    for weights in own:
        reserve_file(weights)  # rejected while `train` is running
    trained = list(filter(_is_trained, own))
    for weights in trained:
        retire_weights(weights)
    if trained:
        copy_file(path, get_previous_path(path))
    return bool(trained)
