"""Which columns of a table are predicted, and by which heads."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.classes import fold_spelling, get_spelling, sorted_classes
from nntrainer_cli.data.limits import MAX_CLASS_NAME_CHARACTERS
from nntrainer_cli.data.sections.table import TableSection
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold.columns import Features, written_name
from nntrainer_cli.scaffold.imbalance import ClassCounts, add_class_keys
from nntrainer_cli.scaffold.networks import Output
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.integer_labels import MAX_DEFAULT_CLASSES, are_class_ids, has_class_name
from nntrainer_cli.scaffold.profiling.spellings import ColumnSpellings, find_classes
from nntrainer_cli.scaffold.profiling.table_header import read_header
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile, profile_table
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, class_list, describe_classes, few, listed

_DEFAULT_LABELS = ("label", "target", "class", "y")
_MAX_CLASSES = 1000


@dataclass
class Head:
    """One column of classes, or a column for each output."""

    columns: list[ColumnMetadata]
    classes: list[str] = field(default_factory=list)
    #: Whether each column holds 0 or 1.
    is_multilabel: bool = False
    #: The number of rows without a class.
    unlabelled_count: int = 0
    #: The rows of each of `classes`.
    class_counts: list[int] = field(default_factory=list)

    @property
    def output(self) -> Output:
        if self.classes:
            return Output(len(self.classes))
        return Output(len(self.columns), "sigmoid" if self.is_multilabel else None)

    @property
    def is_regression(self) -> bool:
        return not (self.classes or self.is_multilabel)

    @property
    def missing_count(self) -> int:
        """The number of missing labels in the column that has most."""
        return self.unlabelled_count if self.classes else max(each.non_number_count for each in self.columns)

    def count_classes(self) -> ClassCounts:
        if self.classes:
            return ClassCounts(self.classes, self.class_counts)
        counts = [
            sum(count for text, count in each.values.items() if each.number_format.parse(text) == 1)
            for each in self.columns
        ]
        return ClassCounts([each.name for each in self.columns], counts, self.columns[0].numbers.count)

    def describe_task(self) -> str:
        names = few([metadata.name for metadata in self.columns])
        if self.classes:
            return f"classify {names} {describe_classes(self.classes)}"
        return f"any of {names}" if self.is_multilabel else f"regress on {names}"


def _split_label_option(option: str, path: Path, keys: TableSection) -> list[str]:
    """Split `option` at each comma that is not within the name of one of the table's columns."""
    parts, names, known = option.split(","), [], set[str]()
    for required in ([option], []) if len(parts) > 1 else ():
        with suppress(InputError):  # Reading the table reports it.
            known.update(column_key(name) for name in read_header(path, keys, required).names if "," in name)
    while parts:
        count = next((n for n in range(len(parts), 1, -1) if column_key(",".join(parts[:n])) in known), 1)
        names.append(",".join(parts[:count]).strip())
        del parts[:count]
    if "" in names or len(set(map(column_key, names))) < len(names):
        raise InputError(f"--label {option}: expected the names of different columns, separated by commas")
    return names


def profile_with_labels(request: Request, paths: Sequence[Path], keys: TableSection) -> TableProfile:
    """Return the profile of `paths`, whose `required` columns are the labels."""
    if request.label:
        return profile_table(paths, keys, _split_label_option(request.label, paths[0], keys), request.group)
    header = read_header(paths[0], keys)
    if not (request.task == "forecast" or request.horizon):
        return profile_table(paths, keys, _find_default_label(header.names, paths[0], keys), request.group)

    def choose_label(number_names: list[str]) -> list[str]:
        names = number_names or header.names
        return names if len(names) == 1 else _find_default_label(names, paths[0], keys)

    # A forecast's label depends on which columns hold numbers. The first rows usually show that.
    expected = []
    with suppress(InputError):
        expected = choose_label(header.number_names)
    profile = profile_table(paths, keys, expected, request.group)
    names = choose_label([each.name for each in profile.columns if each.numbers.count > each.texts])
    return profile if names == expected else profile_table(paths, keys, names, request.group)


def _find_default_label(names: list[str], path: Path, keys: TableSection) -> list[str]:
    defaults = [name for name in names if column_key(name) in _DEFAULT_LABELS]
    if len(defaults) > 1:  # Beside a label, y is a coordinate.
        defaults = [name for name in defaults if column_key(name) != "y"]
    if len(defaults) != 1 or (column_key(defaults[0]) == "y" and "x" in map(column_key, names)):
        cause = "" if keys.header else ", since it has no header and its columns are numbered from the left"
        raise InputError(
            f"{path}: cannot tell which column to predict{cause}; use --label with one of {few(names, 40)}"
        )
    return defaults


def _holds_class_ids(label: ColumnMetadata) -> bool:
    if not label.numbers.whole or label.distinct_count > _MAX_CLASSES:
        return False
    frequencies: dict[float, int] = {}
    for text, count in label.values.items():
        if (number := label.number_format.parse(text)) is not None:
            frequencies[number] = frequencies.get(number, 0) + count
    return len(frequencies) > 2 and are_class_ids(label.name, frequencies)


def _is_quantity(spellings: ColumnSpellings, task: str | None) -> bool:
    """Whether a label of numbers is regressed on. One that has a single value is not."""
    label = spellings.column
    if task == "classify" or label.numbers.low == label.numbers.high:
        return False
    if task == "regress":
        return True
    if label.distinct_count <= MAX_DEFAULT_CLASSES:
        numbers = (
            text
            for text in label.values
            if text not in label.text_values or text.lower() in ("true", "false")
        )
        if len({fold_spelling(get_spelling(text, True)) for text in numbers}) == 2:
            return False
    return bool(task) or not (spellings.holds_codes(is_label=True) or _holds_class_ids(label))


def _create_head(label: ColumnMetadata, features: Features, task: str | None) -> Head:
    label.require_decoded()
    spellings, is_numeric = ColumnSpellings(label, features.profile), features.holds_numbers(label)
    if is_numeric and _is_quantity(spellings, task):
        features.add_quantity(label)
        return Head([label])
    found = find_classes(spellings, is_numeric)
    if len(classes := found.names) < 2:
        raise InputError(
            f"--label {label.name}: it has {len(classes)} different value(s), so there is nothing to learn"
        )
    if task == "regress":
        raise InputError(f"--task regress needs a label of numbers, but {label.first_text} is none")
    if (class_count := round(len(classes) * label.scale)) > min(
        _MAX_CLASSES, max(MAX_DEFAULT_CLASSES, label.present // 2)
    ):
        cause = f", and {label.first_text} is no number" * bool(label.texts)
        raise InputError(f"--label {label.name}: its {class_count} values are too many for classes{cause}")
    if max(map(len, classes)) > MAX_CLASS_NAME_CHARACTERS:
        raise InputError(
            f"--label {label.name}: a class's name may have at most {MAX_CLASS_NAME_CHARACTERS} characters"
        )
    features.exact_names += [written_name(label.name)] * found.is_exact
    features.missing_values += found.missing_values
    features.merged_spellings += map(" = ".join, found.merged)
    names, counts = sorted_classes(classes), dict(zip(classes, found.counts, strict=True))
    return Head(
        [label], names, unlabelled_count=found.missing_count, class_counts=[counts[name] for name in names]
    )


def _is_flag(label: ColumnMetadata) -> bool:
    return label.numbers.whole and label.numbers.low >= 0 and label.numbers.high <= 1


def choose_heads(labels: Sequence[ColumnMetadata], features: Features, task: str | None) -> list[Head]:
    """All quantities share a head, as do all columns of 0 and 1. Each column of classes has its own."""
    if len(labels) == 1:
        return [_create_head(labels[0], features, task)]
    quantities, flags, others = Head([]), Head([], is_multilabel=True), []
    for label in labels:
        is_numeric = features.holds_numbers(label)
        if is_numeric and _is_flag(label) and task in (None, "classify"):
            flags.columns.append(label)
            features.add_quantity(label)
            continue
        # Beside other labels, a few different integers are more often a rating or a count than classes.
        own_task = task or ("regress" if is_numeric and not has_class_name(label.name) else None)
        if (head := _create_head(label, features, own_task)).classes:
            others.append(head)
        else:
            quantities.columns.append(label)
    if len(flags.columns) == 1:
        others.append(_create_head(flags.columns[0], features, "classify"))
        flags = Head([])
    # Only the first head's labels can be normalized, or be missing.
    heads = [head for head in (quantities, flags, *others) if head.columns]
    heads.sort(key=lambda head: (not head.is_regression, not head.missing_count))
    for head in heads[1:]:
        if head.missing_count:
            name = max(head.columns, key=lambda each: each.missing_count).name
            raise InputError(
                f"--label: '{name}' is missing in {head.missing_count} row(s), and with labels of different kinds only "
                f"'{heads[0].columns[0].name}' may be; remove those rows, or train a model for each label"
            )
    return heads


def get_label_keys(head: Head) -> dict[str, object]:
    """Return the keys of [train_set] for the first head."""
    return {
        "label": listed(written_name(metadata.name) for metadata in head.columns),
        "classes": class_list(head.classes),
        "normalize_labels": Noted(head.is_regression, "errors and predictions keep their units"),
        "skip_unlabelled": head.missing_count > 0,
    }


def _name_head(template: ModelTemplate, head: Head) -> str:
    """Return a section name that is not in use. A head with one column is named after that."""
    name = re.sub(r"[^a-z0-9]+", "_", head.columns[0].name.lower()).strip("_")
    if len(head.columns) > 1 or not name[:1].isalpha():
        name = "values" if head.is_regression else "labels"
    taken = {*map(str.lower, template.sections), "valid_set", "test_set", "dataset"}
    while name in taken or f"{name}_output" in taken:
        name += "_head"
    return name


def add_heads(template: ModelTemplate, heads: Sequence[Head]) -> None:
    """If there are several `heads`, replace the template's last layer, `output`, by two layers for each.

    Also add the keys that the frequencies of their classes call for.
    """
    if len(heads) < 2:
        if not heads[0].is_regression:
            add_class_keys(template, heads[0].count_classes())
        return
    output, regression_loss = template.sections.pop("output"), template.sections["Model"].pop("loss")
    body, names = next(reversed(template.sections)), list[str]()
    for head in heads:
        names.append(name := _name_head(template, head))
        template.add(
            f"{name}_output", **output | {"input_layers": body, "unit": head.output.units, "activation": None}
        )
        template.add(name, type=regression_loss if head.is_regression else f"cross_{head.output.activation}")
        if not head.is_regression:
            add_class_keys(template, head.count_classes(), name)
    later = list(zip(names[1:], heads[1:], strict=True))
    template.add("Model", label_layers=listed(names), decode_heads=Noted(True, "infer reports each label"))
    template.add(
        "train_set",
        head_labels=listed(
            f"{name}:{written_name(each.name)}" for name, head in later for each in head.columns
        ),
        head_classes=class_list([f"{name}:{each}" for name, head in later for each in head.classes]),
    )
