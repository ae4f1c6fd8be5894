"""The constant tables of a classifier's calibration and thresholds, which library/decisions.c interprets."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from nntrainer_cli.interchange.c import text
from nntrainer_cli.tasks.calibration.rule import DecisionRule
from nntrainer_cli.tasks.task import Task


class HeadRule(NamedTuple):
    #: The head's first index among the floats of `model_predict`.
    first: int
    width: int
    rule: DecisionRule

    def format_entry(self) -> str:
        """Return a `Calibration` of library/decisions.c."""
        calibration = self.rule.calibration
        assert calibration
        offsets = f"(const float[]){text.braces(map(text.single, calibration.offsets))}"
        numbers = map(text.single, (calibration.scale, calibration.floor))
        return text.braces([self.first, self.width, int(calibration.is_softmax), *numbers, offsets])


def list_head_rules(tasks: Sequence[Task]) -> list[HeadRule]:
    """`tasks` has one for each of the model's outputs."""
    firsts = accumulate((sum(dims.size for dims in task.head.node.output_dims) for task in tasks), initial=0)
    pairs = zip(tasks, firsts, strict=False)
    return [
        HeadRule(first, task.head.dims.width, task.decision_rule)
        for task, first in pairs
        if task.decision_rule
    ]


def _list_threshold_macros(rules: Sequence[HeadRule]) -> Iterator[str]:
    for first, _, rule in rules:
        suffix = f"_AT_{first}" if first else ""
        if rule.thresholds and rule.positive_index is None:
            yield f"#define MODEL_THRESHOLDS{suffix} {text.braces(map(text.single, rule.thresholds))}"
        elif rule.thresholds and rule.positive_index is not None:
            yield f"#define MODEL_POSITIVE_CLASS{suffix} {rule.positive_index}"
            yield f"#define MODEL_THRESHOLD{suffix} {text.single(rule.thresholds[rule.positive_index])}"


def get_flags(rules: Sequence[HeadRule]) -> dict[str, bool]:
    """Return the templates' conditions. Those of the deciding functions are about the first head."""
    first = next((each for each in rules if not each.first and each.rule.thresholds), None)
    return {
        "CALIBRATED": any(each.rule.calibration for each in rules),
        "THRESHOLDS": any(each.rule.thresholds for each in rules),
        "DECIDES": first is not None,
        "DECIDES_LABELS": bool(first and first.rule.is_multilabel),
        "DECIDES_TWO_CLASSES": bool(first and first.rule.positive_index is not None),
        "SINGLE_PROBABILITY": bool(first and first.width == 1),
    }


def get_template_values(rules: Sequence[HeadRule], prefix: str) -> dict[str, object]:
    return {
        "calibrations": ",\n    ".join(each.format_entry() for each in rules if each.rule.calibration),
        "threshold_macros": text.with_prefix("\n".join(_list_threshold_macros(rules)), prefix),
    }
