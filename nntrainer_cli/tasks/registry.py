"""The table of tasks, and the rules that choose one for a head."""

from collections.abc import Callable, Sequence
from importlib import import_module

from nntrainer_cli.data import Preprocessing
from nntrainer_cli.data.preprocessing import FIRST_HEAD, State
from nntrainer_cli.errors import InputError, suggest
from nntrainer_cli.tasks.head import Head, LabelSource, read_dense_labels, sums_to_one
from nntrainer_cli.tasks.task import Task

#: The class of each built-in task, in the module of the task's name. It is imported when a model uses it.
BUILT_IN_TASKS = {
    "anomaly": "Anomaly",
    "causal_lm": "CausalLanguageModel",
    "classification": "Classification",
    "detection": "Detection",
    "embedding": "Embedding",
    "forecast": "Forecast",
    "multilabel": "MultiLabel",
    "preference": "Preference",
    "regression": "Regression",
    "retrieval": "Retrieval",
    "segmentation": "Segmentation",
    "sigmoid": "Sigmoid",
    "similarity": "Similarity",
    "tagging": "Tagging",
}
_plugin_tasks: dict[str, type[Task]] = {}


def register_task[T: Task](name: str) -> Callable[[type[T]], type[T]]:
    """A class decorator. A loss layer selects the task with `task_name = name`."""

    def add_task(cls: type[T]) -> type[T]:
        if name in BUILT_IN_TASKS or name in _plugin_tasks:
            raise InputError(f"the task '{name}' is registered twice; choose another name")
        _plugin_tasks[name] = cls
        return cls

    return add_task


def _create_task(
    name: str, head: Head, preprocessing: Preprocessing, datasets: Sequence[LabelSource] = ()
) -> Task:
    if name in BUILT_IN_TASKS:
        cls: type[Task] = getattr(import_module(f"nntrainer_cli.tasks.{name}"), BUILT_IN_TASKS[name])
    elif name in _plugin_tasks:
        cls = _plugin_tasks[name]
    else:
        hint = suggest(name, [*BUILT_IN_TASKS, *_plugin_tasks])
        raise head.node.layer.error("type", f"its task '{name}' is not registered; {hint}")
    return cls(head, preprocessing, datasets)


def _select_by_layer(head: Head) -> str | None:
    layer = head.node.layer
    if layer.task_name or not layer.takes_label:
        return layer.task_name or "embedding"
    if layer.predicts_tokens:
        text = head.sections.signature.text
        return "preference" if text and text.has_pairs else "causal_lm"
    return "segmentation" if layer.labels_pixels else None


def _select_for_values(state: State) -> str:
    return (
        "anomaly" if state.get("false_alarm_rate") else "forecast" if state.get("horizon") else "regression"
    )


def _select_for_sigmoids(head: Head, state: State, datasets: Sequence[LabelSource]) -> str:
    """Sigmoids whose labels each name one class count as a classifier.

    They are multi-label all the same if the weights were trained as that, or if a table has a column for each output.
    """
    has_one_class = is_binary = True
    for labels in read_dense_labels(head, *datasets):
        has_one_class &= bool(sums_to_one(labels, 3).all())
        is_binary &= bool(((labels == 0) | (labels == 1)).all())
        if not (has_one_class or is_binary):
            return _select_for_values(state)
    allows_several = len(state.get("label", ())) > 1 or state.get("multi_label")
    return "classification" if has_one_class and not (is_binary and allows_several) else "multilabel"


def resolve_task(head: Head) -> Task:
    """Return the task of `head` as far as the model file decides it. It is what the graph and the plan are made for."""
    preprocessing = Preprocessing.from_keys({"false_alarm_rate": head.sections.false_alarm_rate})
    by_kind = {
        "classes": "classification",
        "sigmoid": "sigmoid",
        "values": _select_for_values(preprocessing.get_head()),
    }
    return _create_task(_select_by_layer(head) or by_kind[head.node.head], head, preprocessing)


def bind_task(head: Head, preprocessing: Preprocessing, datasets: Sequence[LabelSource]) -> Task:
    """Return the task of `head` for training or evaluating on `datasets`."""
    if not (name := _select_by_layer(head)):
        state = preprocessing.get_head(head.label_index, head.name)
        if head.node.head == "sigmoid":
            name = _select_for_sigmoids(head, state, datasets)
        else:
            name = "classification" if head.node.head == "classes" else _select_for_values(state)
    return _create_task(name, head, preprocessing, datasets)


def bind_output_task(head: Head, preprocessing: Preprocessing) -> Task:
    """Return the task that decodes `head` in inference, where no labels tell and only the `preprocessing` does.

    Any output counts as a classifier if there is a stored class name for each of its columns.
    """
    name, dims = _select_by_layer(head), head.dims
    if name and name != "embedding":
        return _create_task(name, head, preprocessing)
    state = preprocessing.get_head(head.label_index, head.name)
    has_classes = not head.label_index and len(state.get("classes", ())) == max(2, dims.width)
    if state.get("false_alarm_rate"):
        name = "anomaly"
    elif not name and dims.size == dims.width and state.get("multi_label"):
        name = "multilabel"
    elif has_classes or head.node.head != "values":
        name = "classification"
        # Label columns do not name a ranking's classes.
        preprocessing = preprocessing.update_head(FIRST_HEAD, {"label": ()})
    elif state.get("label_std") or not name:
        name = "regression"
    return _create_task(name, head, preprocessing)
