"""Warnings, before the first step, about what would keep a run from learning."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import warn
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.tasks.task import Task
from nntrainer_cli.training.data_loader import Samples


def _about(model: CompiledModel, node: LayerNode, message: str) -> str:
    """A message that points at the section which the user wrote, also for a layer that was added to it."""
    return model.graph.by_name.get(node.origin or node.name, node).layer.about(None, message)


def diagnose_model(model: CompiledModel, schedules: Iterable[Schedule], samples: int) -> None:
    """Warn about the model alone. `schedules` are those of an update, and `samples` is how many are run at once."""
    graph = model.graph
    for node in graph.nodes:
        if obstacle := node.layer.obstacle(node.input_dims, samples):
            warn(_about(model, node, obstacle))
    for node in graph.labels:
        before, own = graph.input_activation(node), getattr(node.layer, "output_activation", "none")
        if own != "none" and before in ("softmax", "sigmoid"):
            cause = (
                f"{node.type} applies a {own} to what has been through a {before}, which flattens the scores"
            )
            warn(_about(model, node, f"{cause}; remove that activation, or use 'loss = cross'"))
    changed = {x.buffer.name for schedule in schedules for call in schedule.calls for x in call.mutated}
    unreached = [
        weight for weight in graph.weights.values() if weight.trainable and weight.name not in changed
    ]
    if unreached:
        names = f"{', '.join(weight.name for weight in unreached):.200}"
        cause = f"no gradient reaches {names}, which will not be trained"
        hint = "connect it to a loss, or set 'trainable = false'"
        warn(_about(model, graph.by_name[unreached[0].owner], f"{cause}; {hint}"))
    elif graph.weights and changed.isdisjoint(graph.weights):
        cause = "every weight is frozen, so training changes nothing"
        warn(model.settings.about(None, f"{cause}; unfreeze a layer"))


def diagnose_labels(model: CompiledModel, tasks: Sequence[Task], samples: Samples) -> None:
    for task in tasks:
        if message := task.diagnose_labels(samples):
            warn(_about(model, task.head.node, message))


def diagnose_classes(
    model: CompiledModel, sets: Mapping[str, Samples], names: Sequence[str], fresh: bool
) -> None:
    """Warn about the first head's classes.

    `fresh` is False for loaded weights, which may have learnt a class that the present training data lacks.
    """
    section = model.file.data.get("train")
    splits = section is not None and "valid_split" in section and "valid" in sets
    if not (fresh or splits):
        return
    trained = sets["train"].class_counts() > 0

    def listed(numbers: Iterable[int]) -> str:
        return f"{', '.join(repr(names[n]) if n < len(names) else str(n) for n in numbers):.200}"

    for split_name in (name for name in sets if name != "train" and (fresh or name == "valid")):
        if missing := np.flatnonzero((sets[split_name].class_counts() > 0) & ~trained)[:20].tolist():
            cause = f"class {listed(missing)} is in the {split_name} set alone, so it is never trained"
            if section and splits and split_name == "valid":
                hint = "add samples or groups of it, or use a [valid_set]"
                warn(section.about("valid_split", f"{cause}; {hint}"))
            else:
                warn(model.settings.about(None, f"{cause}; add training samples of it"))
            return
