"""The keys for rare classes, which accuracy does not see."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from nntrainer_cli.scaffold.template import ModelTemplate, Noted, class_list, few

#: A class is rare if the most frequent one has over this many times its samples.
_RARE_RATIO = 4
#: With more frequent classes than this, thresholds cost more accuracy than they gain in macro-F1.
_MAX_FREQUENT_CLASSES = 2


class ClassCounts(NamedTuple):
    """The samples of each class or, with a `sample_count`, of each independent label."""

    names: Sequence[str]
    counts: Sequence[float]
    sample_count: int | None = None

    @staticmethod
    def of_directories(
        names: Sequence[str], directories: Sequence[Path], counts: Sequence[int]
    ) -> ClassCounts:
        """`counts` are in the order of `directories`, and `names` in that of the outputs."""
        by_name = {
            normalize("NFC", path.name): count for path, count in zip(directories, counts, strict=True)
        }
        return ClassCounts(names, [by_name[name] for name in names])

    def find_rare_names(self) -> list[str]:
        """Among many frequent classes, a rare one has a fraction of the mean count."""
        pairs = [(name, count) for name, count in zip(self.names, self.counts, strict=True) if count]
        if self.sample_count is not None:
            return [name for name, count in pairs if _RARE_RATIO * count < self.sample_count - count]
        reference = max(self.counts) if self.needs_thresholds() else sum(self.counts) / len(pairs)
        return [name for name, count in pairs if _RARE_RATIO * count < reference]

    def needs_thresholds(self) -> bool:
        largest = max(self.counts)
        frequent_count = sum(_RARE_RATIO * count >= largest for count in self.counts)
        return self.sample_count is not None or frequent_count <= _MAX_FREQUENT_CLASSES


def add_class_keys(template: ModelTemplate, classes: ClassCounts, head_name: str | None = None) -> None:
    """Call it once the training is added. `head_name` is the loss layer's section, if the model has several."""
    section, rare_names = head_name or "Model", classes.find_rare_names()
    if rare_names or "label_smoothing" in template.sections["Model"]:
        template.add(section, calibrate=Noted(True, "fits the probabilities to the validation set"))
    if not rare_names:
        return
    is_binary = classes.sample_count is None and len(classes.names) == 2
    monitor = "loss" if head_name else "average_precision" if classes.needs_thresholds() else "log_loss"
    template.add("Model", monitor=Noted(monitor, "accuracy would not see a rare class"))
    if timeout := template.sections["Model"].get("early_stopping_patience"):
        template.add(
            "Model", early_stopping_patience=Noted(timeout, f"epochs without a better validation {monitor}")
        )
    summary = f"{few(rare_names)}; selected by {monitor}"
    if classes.needs_thresholds():
        remark = "what it maximizes on the validation set" + "; or a probability" * is_binary
        template.add(section, decision_threshold=Noted("f1" if is_binary else "macro_f1", remark))
        summary += ", with a fitted decision threshold"
    if is_binary and rare_names[0] == classes.names[0]:
        template.add(section, positive_class=class_list(rare_names) or "0")
    template.decided[f"rare in {head_name}" if head_name else "rare classes"] = summary
