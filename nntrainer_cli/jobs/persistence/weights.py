"""Loading and saving a run's weights."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.preprocessing import OUTPUT_PARTS
from nntrainer_cli.errors import InputError, RunError, warn
from nntrainer_cli.formats.base import get_base_fingerprint, matches_fingerprint
from nntrainer_cli.formats.weight_file import Counters, WeightFile
from nntrainer_cli.formats.weights import match_weights, open_weights, save_weights, weight_files
from nntrainer_cli.jobs.persistence.class_change import resize_head
from nntrainer_cli.jobs.persistence.inputs import protect_inputs
from nntrainer_cli.jobs.persistence.preprocessing import fitting_part, get_preprocessing, of_backbones
from nntrainer_cli.ops.encoding import Encoded
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.progress import Progress
from nntrainer_cli.runtime.run import Run, Start


def find_trained_weights(model: CompiledModel) -> Path | None:
    """The file that training left: `save_best_path`, else `save_path`. None if neither exists."""
    paths = model.settings.save_best_path, model.settings.save_path
    return next((path for path in paths if path and path.exists()), None)


def default_weights(model: CompiledModel, hint: str = "pass --weights FILE") -> Path | None:
    """As `find_trained_weights`, but None only for a model that needs no file. `hint` ends the error message."""
    settings, graph = model.settings, model.graph
    named = [path for path in (settings.save_best_path, settings.save_path) if path]
    if found := find_trained_weights(model):
        return found
    if graph.is_fully_pretrained():
        if named and settings.weights:
            warn(
                f"{named[-1]} is not there yet, so these are the untuned weights of {settings.weights}; train first"
            )
        return None
    cause = f"{' and '.join(map(str, named))} not found" if named else "it has no 'save_path'"
    raise InputError(f"{model.file.path}: no trained weights ({cause}); train first, or {hint}")


def optimizer_state(model: CompiledModel) -> list[str]:
    slots = model.optimizer.slots if model.optimizer else ()
    return [f"{name}:{slot}" for name, w in model.graph.weights.items() if w.trainable for slot in slots]


def as_in_base(run: Run) -> set[str]:
    """The weights that a saved file leaves out, because the file that training started from has them."""
    return run.plan.model.graph.weights_in_base() - run.written


def _left_to_base(model: CompiledModel, file: WeightFile) -> set[str]:
    if file.base is None:
        return set()
    base, lead = model.graph.base, f"{file.path}: holds only an adapter, or the layers that were trained"
    if base is None:
        raise InputError(
            f"{lead}; name the file that training started from as 'weights' in [Model], or in its backbone with "
            "'keep_apart = true'"
        )
    if not matches_fingerprint(file.base, get_base_fingerprint(model.graph)):
        raise InputError(
            f"{lead}, and {base.weights} is not the file that training started from; name that one as 'weights'"
        )
    covered = (weight for node in base.nodes.values() for weight in node.weights.values())
    return {weight.name for weight in covered if not weight.is_adapter} - file.tensors.keys()


def _check_scales(model: CompiledModel, file: WeightFile) -> None:
    """A difference is no error, because the user may have edited a scale."""
    if file.scales_checksum is None or not model.graph.has_int8_layers:
        return
    from nntrainer_cli.graph.int8 import compute_scales_checksum

    if file.scales_checksum != compute_scales_checksum(model.graph):
        warn(
            f"{file.path}: its int8 layers were calibrated with other 'quantization' keys than {model.file.path} has, "
            "so activations may saturate; use the model file that was written with it"
        )


def load_weights(
    model: CompiledModel,
    path: Path,
    skip: Collection[str] = (),
    trains: bool = False,
    copy: IO[bytes] | None = None,
) -> Start:
    """Training starts afresh from them, unless `continue_train` keeps the file's counters and moments.

    With `copy`, an empty temporary file, the values are read from there instead of from `path`.
    """
    graph, settings = model.graph, model.settings
    file = open_weights(path, graph.nodes, settings.shared_weight_position)
    weights = {name: weight for name, weight in graph.weights.items() if weight.saved}
    left_out = _left_to_base(model, file) | (graph.external_weights() - file.tensors.keys())
    stored = Preprocessing.from_record(file.preprocessing, str(path))
    expected = {name: weight for name, weight in weights.items() if name not in left_out}
    head = resize_head(model, file, stored, expected, skip) if trains else {}
    sources = match_weights(file, expected, skip, replaced=head)
    _check_scales(model, file)
    if copy:
        file.move_to_copy(copy)
    counters = Counters()
    if settings.continue_train and trains:
        counters, state = file.counters or counters, optimizer_state(model)
        kept = [name for name in state if name in file.tensors and name.rpartition(":")[0] in sources]
        sources |= {name: file.source(name) for name in kept}
        if counters.iteration and len(kept) < len(state):
            warn(
                f"{path}: lacks optimizer state for some weights, so it restarts at zero; --resume keeps all of it"
            )
    preprocessing = fitting_part(model, stored, sources.keys() | left_out)
    if head:
        preprocessing = preprocessing.drop_parts(OUTPUT_PARTS)
    return Start(
        sources | head, Progress(counters.epoch, counters.iteration), preprocessing, (file.overhead(),)
    )


def trained_weights(model: CompiledModel, path: Path | None) -> Start:
    """Those of the file, by default the one that training left. Without one, the backbones bring them all."""
    path = path or default_weights(model)
    if path:
        return load_weights(model, path)
    preprocessing = of_backbones(model)
    if model.graph.pretrained and not preprocessing.keys:
        preprocessing = Preprocessing.from_record(None, str(model.graph.pretrained[-1].weights))
    return Start({}, preprocessing=preprocessing)


def save_as(run: Run, path: Path) -> None:
    """For a name that has not been checked yet."""
    for file in weight_files(path):
        protect_inputs(file, "", run.plan.model)
    save(run, path)


def save(run: Run, path: Path) -> None:
    """A file with a NaN in it never replaces an earlier one."""
    store, model, progress, trains = run.weights, run.plan.model, run.progress, run.plan.workload.trains
    optimizer = model.optimizer

    def checked(name: str, values: Iterable[Array]) -> Iterable[Array]:
        for chunk in values:
            if not np.isfinite(chunk).all():
                raise RunError(f"'{name}' holds a NaN or an infinity, so {path} is left as it was")
            yield chunk

    def chunks(name: str) -> Iterable[Array]:
        values = store.read(name)
        return values if isinstance(values, Encoded) else checked(name, values)

    counters = Counters(progress.epoch, progress.iteration) if trains else None
    moments = trains and optimizer is not None and optimizer.section.text("type", "adam").lower() == "adam"
    state = optimizer_state(model) if trains and model.settings.continue_train else []
    try:
        save_weights(
            path,
            model.graph,
            chunks,
            get_preprocessing(run).to_record(),
            counters,
            moments,
            state=state,
            leave_out=as_in_base(run),
        )
    except InputError as error:  # a value that training took beyond the range of its type
        raise RunError(f"{error}, so {path} is left as it was") from None
