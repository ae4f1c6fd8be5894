"""How to split a table for validation so that it does not leak: by entity, by file, by time, or else by row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.sections.table import TableSection
from nntrainer_cli.scaffold.columns import written_name
from nntrainer_cli.scaffold.labels import Head
from nntrainer_cli.scaffold.profiling.entities import Candidate, find_entities
from nntrainer_cli.scaffold.profiling.sample_statistics import SampleTable
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile
from nntrainer_cli.scaffold.profiling.time_columns import has_sorted_times
from nntrainer_cli.scaffold.profiling.time_order import has_time_order
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import Noted
from nntrainer_cli.scaffold.training import VALID_SHARE

_MIN_ROWS = 20
#: The label columns that are examined.
_MAX_LABELS = 8


@dataclass
class Validation:
    #: For [train_set].
    keys: dict[str, object] = field(default_factory=dict)
    #: For the summary; empty for a split by row.
    description: str = ""
    #: The columns that must not be features, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    #: The column of entities, if it was detected.
    group: str | None = None

    def decided(self) -> dict[str, str]:
        return {"validation": self.description} if self.description else {}


def _split_by_entity(entities: list[Candidate]) -> Validation:
    first, *others = entities
    column, validation = first.column, Validation()
    cause = "are near copies" if first.has_near_copies else "are alike"
    cause = "share their label" if first.label_similarity > 0.9 else cause
    for each in others:  # Numbers may be an entity's attributes, such as its age.
        if (
            each.column
            and each.count >= first.count
            and (each.is_named or each.column.texts > 2 * each.column.dates.count)
        ):
            validation.left_out[each.column.name] = "an ID"
    if not column:
        validation.keys["split"] = Noted("files", f"the rows of a file {cause}")
        validation.description = f"whole files, about {VALID_SHARE:.0%} of them"
        return validation
    validation.group = column.name
    validation.keys["group"] = Noted(written_name(column.name), f"rows with the same value {cause}")
    validation.description = f"whole groups by {column.name}, about {VALID_SHARE:.0%} of them"
    validation.left_out[column.name] = f"an ID whose rows {cause}; if it is a category, use --group none"
    return validation


def _split_by_time(table: SampleTable, is_windowed: bool) -> Validation:
    label = table.label
    validation = Validation(
        {"split": Noted("latest", "consecutive rows are alike; 'stratified' draws rows at random")},
        f"the last {VALID_SHARE:.0%} of the rows" + (" of each class" if label.has_classes else ""),
    )
    if (
        label.has_classes
        and not is_windowed
        and np.count_nonzero(np.diff(label.values)) <= label.values.max()
    ):
        reason = "which reveals the label, since the classes were recorded one after another"
        validation.left_out = {
            each.name: reason for each in table.columns if has_sorted_times(each, may_restart=False)
        }
    return validation


def choose_validation(
    request: Request,
    profile: TableProfile,
    keys: TableSection,
    heads: Sequence[Head],
    is_split: bool,
    is_windowed: bool = False,
) -> Validation:
    """`heads` is empty if rows are not searched for leaks. `is_split` is false if the user has a validation set."""
    if request.group:
        description = (
            f"whole groups, about {VALID_SHARE:.0%} of them" if is_split and profile.groups > 1 else ""
        )
        return Validation({"group": written_name(request.group)}, description)
    if keys.given("group") or keys.given("split"):
        return Validation()
    labels = [
        (column, not head.is_regression)
        for head in heads
        if profile.rows - head.missing_count >= _MIN_ROWS
        for column in head.columns
    ]
    features, by_time = set(map(column_key, keys.features)), None
    for label, has_classes in labels[:_MAX_LABELS]:
        table = SampleTable(profile, label, has_classes)
        if len(table.rows) < _MIN_ROWS:
            continue
        entities = [
            each
            for each in (find_entities(table) if request.group is None else ())
            if (column_key(each.column.name) not in features if each.column else is_split)
        ]
        if entities:
            validation = _split_by_entity(entities)
            return validation if is_split else replace(validation, description="")
        if is_split and not by_time and has_time_order(table):
            by_time = _split_by_time(table, is_windowed)
    return by_time or Validation()
