"""Checking a table section's keys against each other and against the model."""

from typing import TYPE_CHECKING

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.keys.table import (
    split_step,
)
from nntrainer_cli.errors import warn

if TYPE_CHECKING:
    from nntrainer_cli.data.sections.table import TableSection


def check_table_keys(section: TableSection) -> None:
    section.check_scaling([section.table_dims])
    section.create_augmentation()
    section.check_classes()
    if section.normalize != "false" and (section.given("mean") or section.given("std")):
        raise section.error("normalize", "finds 'mean' and 'std' itself; keep either it or them")
    if section.column_names and section.header and section.is_training:
        raise section.error("column_names", "is for a file without a header, so it needs 'header = false'")
    _check_anomaly_keys(section)
    _check_forecast_keys(section)
    if section.input_columns:
        section.create_inputs()
    _check_columns(section)
    if len(section.time) > 1 and section.time_step and not split_step(section.time_step)[1]:
        raise section.error("time_step", "needs a unit, as in '1 hour', since 'time' has the parts of a date")
    if section.time_step and section.is_training and not section.time:
        raise section.error("time_step", "needs 'time', which names the column of times")
    if section.normalize_labels and not section.is_regression:
        raise section.error("normalize_labels", "is for a regression, such as one with 'loss = mse'")
    if section.flag_missing and section.is_training and not (section.fill_missing or section.fill):
        raise section.error("flag_missing", "needs 'fill_missing = true'")


def _check_anomaly_keys(section: TableSection) -> None:
    if not section.false_alarm_rate:
        for key in filter(section.given, ("truth", "normal") if section.is_training else ()):
            raise section.error(key, "is for anomalies, so it needs 'false_alarm_rate'")
        return
    for key in filter(section.given, ("label", "horizon", "skip_unlabelled")):
        raise section.error(key, "with 'false_alarm_rate' the label is the input; see the key 'truth'")
    if section.signature.classifies or list(section.signature.labels.values()) != [section.input_dims]:
        cause = f"needs a model whose output is like its input, {section.input_dims}, with 'loss = mse'"
        raise section.error("false_alarm_rate", cause)
    section.label = ()


def _check_forecast_keys(section: TableSection) -> None:
    if section.step_count < 1:
        raise section.error("first_step", f"expected at most 'horizon', which is {section.horizon}")
    if section.season and section.is_training and not section.horizon:
        raise section.error("season", "is for a forecast, so it needs 'horizon'")
    signature = section.signature
    for name, dims in signature.labels.items() if section.step_count > 1 else ():
        if name not in signature.partial_labels or len(signature.labels) > 1:
            raise section.error(
                "first_step", "several steps need a model whose only loss is quantile_forecast"
            )
        if dims.height != section.step_count:
            cause = f"it and 'horizon' give {section.step_count} steps, but the model has {dims.height}"
            raise section.error("first_step", cause)


def _check_columns(section: TableSection) -> None:
    inputs = (*section.input_columns, *section.head_columns)
    for names in [inputs, section.label] if section.horizon else [(*inputs, *section.label)]:
        if len(set(names)) < len(names):
            raise section.error("features", "a column is named twice in 'features' and 'label'")
    for dims in section.first_label:
        if section.label and len(section.label) * section.step_count != dims.size and not section.has_classes:
            steps = f" for {section.step_count} steps" if section.step_count > 1 else ""
            cause = f"{len(section.label)} label columns{steps}, but the model's label is {dims}"
            raise section.error("label", cause)
    if section.is_training and section.ignore and section.given("features"):
        for name in set(map(column_key, section.ignore)) & set(map(column_key, inputs)):
            raise section.error("ignore", f"'{name}' is also in 'features'; keep one")
        warn(section.about("ignore", "no effect beside 'features', which leaves out all other columns"))
