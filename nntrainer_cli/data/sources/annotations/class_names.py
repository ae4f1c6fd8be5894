"""The classes of a detection data set."""

from collections import Counter
from collections.abc import Sequence

from nntrainer_cli.data.classes import fold_spelling, get_spelling, sorted_classes
from nntrainer_cli.data.limits import MAX_BOX_CLASSES, MAX_CLASS_NAME_CHARACTERS
from nntrainer_cli.data.sources.annotations.annotation import Annotation
from nntrainer_cli.errors import InputError


class ClassCounter:
    """Counts the boxes of each spelling of a class name."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._has_indices = True

    def add_annotation(self, annotation: Annotation) -> None:
        names = [get_spelling(box.class_name) for box in annotation.boxes]
        self.counts.update(names)
        self._has_indices &= annotation.unit == "fractions" or not names
        if len(self.counts) > MAX_BOX_CLASSES or max(map(len, names), default=0) > MAX_CLASS_NAME_CHARACTERS:
            raise InputError(
                f"{annotation.location}: is past the limit of {MAX_BOX_CLASSES} classes, or of "
                f"{MAX_CLASS_NAME_CHARACTERS} characters in the name of one"
            )

    def list_classes(self, declared: Sequence[str]) -> list[str]:
        """Return the `declared` names or, without any, the commonest spelling of each name that occurs, sorted."""
        if declared:
            return list(dict.fromkeys(map(get_spelling, declared)))
        if self._has_indices:
            return list(map(str, range(max(map(int, self.counts), default=-1) + 1)))
        spellings = {fold_spelling(name): name for name, _ in reversed(self.counts.most_common())}
        return sorted_classes(spellings.values())
