"""Regression over time, whose inputs and outputs leave the range of the training data, where int8 codes saturate."""

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data.keys.table import split_date
from nntrainer_cli.quantizer.editable import EditableModel, LayerSection

#: A normalized trend is centred on zero, so this covers as much time after the training data as they span.
EXTRAPOLATION_RANGE_FACTOR = 3
#: With the matrices: the types whose outputs are linear in their inputs.
_LINEAR_TYPES = (
    "add",
    "addition",
    "concat",
    "dropout",
    "flatten",
    "identity",
    "reshape",
    "slice",
    "subtract",
)


def is_extrapolating(model: CompiledModel) -> bool:
    """Whether `model` forecasts numbers, or regresses on the trend of a date."""
    section = model.data.training_section
    has_trend = any("trend" in split_date(spec)[1] for spec in getattr(section, "dates", ()))
    is_over_time = has_trend or bool(getattr(section, "horizon", 0))
    return is_over_time and any(task.predicts_quantities for task in model.tasks)


def _is_linear(section: LayerSection) -> bool:
    return section.activation == "none" and (section.has_matrix or section.type in _LINEAR_TYPES)


def find_linear_path(model: EditableModel) -> set[str]:
    """Return the sections on a linear path from an input to an output; none if that leaves no other matrix."""
    ordered, readers = model.sort_layers(), model.get_readers()
    reached = {section.name for section in ordered if section.type == "input"}
    for section in filter(_is_linear, ordered):
        if not section.inputs or any(source.name in reached for source in section.inputs):
            reached.add(section.name)
    names: set[str] = set()
    for section in filter(_is_linear, reversed(ordered)):
        own_readers = readers[section.name]
        if section.name in reached and (
            not own_readers or any(each.name in names or each.node.layer.takes_label for each in own_readers)
        ):
            names.add(section.name)
    return names if any(each.has_matrix and each.name not in names for each in ordered) else set()
