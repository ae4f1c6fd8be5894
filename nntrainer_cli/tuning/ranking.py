"""The metric that ranks trials: what early stopping minimizes, unless its definition would differ between them."""

from typing import Literal

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import InputError
from nntrainer_cli.tuning.space import Space

#: The keys that change what the loss of a validation sample is.
_LOSS_KEYS = ("loss", "label_smoothing", "class_weights", "normalize_labels", "label_mean", "label_std")
#: Metrics that vary smoothly, and so rank with little noise.
_PREFERRED_METRICS = ("log_loss", "rmse")


def get_ranking(model: CompiledModel) -> tuple[str, Literal["max", "min"]]:
    """Return the name and the goal of the metric."""
    if model.monitored:
        return model.monitored.key, model.monitored.goal
    return "weighted_loss" if any(
        "class_weights" in node.weights for node in model.graph.labels
    ) else "loss", "min"


def find_comparable_monitor(model: CompiledModel, space: Space) -> str | None:
    """Return a value for `monitor` if the loss ranks trials, but a range or a regularizer's penalty changes it."""
    loss_layers = {node.name for node in model.graph.labels}
    changes_loss = any(weight.l2norm for weight in model.graph.weights.values()) or any(
        key in _LOSS_KEYS or key.startswith("weight_regularizer") or name in loss_layers
        for name, key in space.ranged_keys
    )
    if not changes_loss or get_ranking(model)[0].rpartition(":")[2] not in ("loss", "weighted_loss"):
        return None
    task = model.tasks[0]
    names = [each.name for metric in task.create_validation_metrics() for each in metric.scalars if each.goal]
    if not (name := next((each for each in (*_PREFERRED_METRICS, *names) if each in names), None)):
        raise InputError(
            f"{model.file.path}: the loss would differ between trials, and no other metric can rank them"
        )
    return f"{task.head.name}:{name}" if len(model.tasks) > 1 else name
