"""The search space: dimensions that follow from a model file's sections, and the ranges that a user gives."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.ini import plain_name
from nntrainer_cli.config.values import BASIC_TYPES, parse_float, parse_int, split_list
from nntrainer_cli.errors import InputError, suggest
from nntrainer_cli.tuning.architecture import Architecture, get_window, set_window
from nntrainer_cli.tuning.sections import Sections, compile_sections, copy_sections, find_reader, set_key

#: The values that differ from the model file, by the name of their dimension.
type Point = Mapping[str, Any]

_RANGE_VALUE_COUNT = 9
#: Keys that choose the samples, the labels, the ranking or the files, so that trials would not be comparable.
_FIXED_KEYS = re.compile(
    r"model\.(monitor|save_path|save_best_path|memory_budget|extends)|(valid|test)_set\..*"
    r"|train_set\.(type|path|labels?|classes|horizon|first_step|valid_split|split|group|false_alarm_rate)"
)


@dataclass(frozen=True)
class Dimension:
    name: str
    #: In order, so that neighbours are alike.
    values: Sequence[Any]
    #: The value of the model file. None for a user's range, from which every other trial takes a value.
    default: Any
    apply: Callable[[Sections, Any], None]


def _scale_values(value: float, factors: Iterable[float]) -> list[float]:
    return [value if factor == 1 else float(f"{value * factor:.3g}") for factor in factors]


def _scale_counts(count: int, factors: Iterable[float]) -> list[int]:
    return [max(1, round(count * factor)) for factor in factors]


def _scale_key(sections: Sections, name: str, key: str, factor: float) -> None:
    """Scale a count, if the section has it."""
    if name in sections and key in sections[name]:
        set_key(sections, name, key, max(1, round(parse_int(sections[name].text(key)) * factor)))


def _list_optimizer_dimensions(model: CompiledModel) -> Iterator[Dimension]:
    if not (model.optimizer and model.rate_schedule):
        return
    name, owner = (
        ("learningratescheduler", model.rate_schedule)
        if model.file.scheduler
        else ("optimizer", model.optimizer)
    )
    keys = (key for key in owner.properties() if key.endswith("learning_rate"))
    rates = {key: value if isinstance(value := getattr(owner, key), tuple) else (value,) for key in keys}
    max_rate = max(map(max, rates.values()))

    def set_rate(sections: Sections, rate: float) -> None:
        sections["optimizer"].entries.pop("learning_rate", None)
        for key, values in rates.items():
            set_key(sections, name, key, ", ".join(f"{value * rate / max_rate:.3g}" for value in values))

    if max_rate:
        yield Dimension(
            "learning_rate", _scale_values(max_rate, (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)), max_rate, set_rate
        )
    if (decay := getattr(model.optimizer, "weight_decay", None)) is not None:
        values = _scale_values(decay, (0.03, 0.1, 0.3, 1, 3, 10, 30)) if decay else [decay, 0.01, 0.1]
        yield Dimension("weight_decay", values, decay, partial(_set_keys, ["optimizer"], "weight_decay"))


def _list_training_dimensions(model: CompiledModel) -> Iterator[Dimension]:
    settings = model.settings

    def set_epochs(sections: Sections, epochs: int) -> None:
        set_key(sections, "model", "epochs", epochs)
        if patience := settings.early_stopping_patience:
            set_key(
                sections, "model", "early_stopping_patience", math.ceil(patience * epochs / settings.epochs)
            )
        _scale_key(sections, "model", "early_stopping_start", epochs / settings.epochs)
        _scale_key(sections, "learningratescheduler", "decay_steps", epochs / settings.epochs)

    def set_batch_size(sections: Sections, batch_size: int) -> None:
        set_key(sections, "model", "batch_size", batch_size)
        _scale_key(sections, "learningratescheduler", "decay_steps", settings.batch_size / batch_size)

    def set_rank(sections: Sections, rank: int) -> None:
        set_key(sections, "model", "lora_rank", rank)
        if settings.lora_alpha and settings.lora_rank:
            set_key(sections, "model", "lora_alpha", settings.lora_alpha * rank / settings.lora_rank)

    yield Dimension(
        "epochs", _scale_counts(settings.epochs, (1 / 4, 1 / 2, 1, 2, 4, 8)), settings.epochs, set_epochs
    )
    batch_sizes = _scale_counts(settings.batch_size, (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4))
    yield Dimension("batch_size", batch_sizes, settings.batch_size, set_batch_size)
    if rank := settings.lora_rank:
        yield Dimension("lora_rank", _scale_counts(rank, (1 / 4, 1 / 2, 1, 2, 4)), rank, set_rank)


def _set_keys(names: Iterable[str], key: str, sections: Sections, value: object) -> None:
    for name in names:
        set_key(sections, name, key, value)


def _list_layer_dimensions(architecture: Architecture) -> Iterator[Dimension]:
    layers = {name: node.layer for name, node in architecture.own.items()}
    rates = {
        name: vars(layer)["dropout_rate"] for name, layer in layers.items() if layer.given("dropout_rate")
    }
    max_rate = max(rates.values(), default=0.0)

    def set_dropout(sections: Sections, value: float) -> None:
        for name, rate in rates.items():
            set_key(sections, name, "dropout_rate", max(0.0, round(rate + value - max_rate, 3)))

    if rates:
        values = [
            min(max(0.0, round(max_rate + change, 3)), 0.8) for change in (-0.3, -0.2, -0.1, 0.1, 0.2, 0.3)
        ]
        yield Dimension("dropout_rate", sorted({*values, max_rate}), max_rate, set_dropout)
    if rectified := [name for name, layer in layers.items() if layer.activation == "relu"]:
        yield Dimension(
            "activation", ["swish", "relu", "gelu"], "relu", partial(_set_keys, rectified, "activation")
        )
    if names := [name for name, layer in layers.items() if layer.given("members")]:
        count = vars(layers[names[0]])["members"]
        yield Dimension(
            "members",
            _scale_counts(count, (1 / 4, 1 / 2, 1, 2, 4)),
            count,
            partial(_set_keys, names, "members"),
        )
    if width := architecture.max_width:
        widths = architecture.list_widths((1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1, 2, 4))
        yield Dimension("width", widths, width, architecture.set_width)
    yield Dimension("depth", [-1, 0, 1, 2], 0, architecture.set_depth)


def _expand_range(text: str, is_integer: bool) -> list[Any]:
    """`LOW..HIGH` is spaced logarithmically if it spans a factor of 4. A list is separated by `|`, or else commas."""
    if not (match := re.fullmatch(r"([-+.\de]+?)\s*\.\.\s*([-+.\de]+)", text.strip(), re.IGNORECASE)):
        return [item.strip() for item in (text.split("|") if "|" in text else split_list(text))]
    low, high = map(parse_float, match.groups())
    if low >= high:
        raise ValueError("expected LOW..HIGH with LOW below HIGH")
    fractions = (index / (_RANGE_VALUE_COUNT - 1) for index in range(_RANGE_VALUE_COUNT))
    values = (
        low * (high / low) ** fraction if 0 < 4 * low <= high else low + (high - low) * fraction
        for fraction in fractions
    )
    return [round(value) if is_integer else float(f"{value:.4g}") for value in values]


def _parse_range(model: CompiledModel, sections: Sections, target: str, text: str) -> Dimension:
    """Raises InputError unless the key accepts each value."""
    pattern, _, key = plain_name(target).rpartition(".")
    readers = {name: find_reader(name, each) for name, each in sections.items() if fnmatchcase(name, pattern)}
    if not readers:
        raise InputError(
            f"--range {target}: expected SECTION.KEY with a section of {model.file.path}; {suggest(pattern, sections)}"
        )
    declared = {name: reader.properties() for name, reader in readers.items() if reader}
    if not (names := [name for name in declared if key in declared[name] or key == "type"]):
        raise InputError(f"--range {target}: unknown key; {suggest(key, set().union(*declared.values()))}")
    if any(_FIXED_KEYS.fullmatch(f"{name}.{key}") for name in names):
        raise InputError(
            f"--range {target}: all trials share this key, so that they are comparable; use --set"
        )
    prop = declared[names[0]].get(key)
    try:
        values = _expand_range(text, bool(prop and prop.type is BASIC_TYPES[int]))
        if prop:
            for value in values:
                prop.parse(str(value))
    except ValueError as error:
        raise InputError(f"--range {target}={text}: {error}") from None
    if (names, key) == (["train_set"], "window"):
        return Dimension(
            "window", sorted({parse_int(str(value)) for value in values}), None, partial(set_window, model)
        )
    return Dimension(f"{pattern}.{key}", list(dict.fromkeys(values)), None, partial(_set_keys, names, key))


class Space:
    """The model files that a search may try. The empty point is `sections`, which `model` was compiled from."""

    def __init__(
        self, model: CompiledModel, sections: Sections, ranges: Mapping[str, str], only_ranges: bool
    ) -> None:
        self._model, self.path, self.sections = model, model.file.path, sections
        provided = [_parse_range(model, sections, target, text) for target, text in ranges.items()]
        #: In the order in which they are applied.
        self.dimensions = {dimension.name: dimension for dimension in provided}
        #: The section and the key of each entry that the user's ranges set.
        self.ranged_keys = {
            key for each in provided for value in each.values for key in self._find_changed_keys(each, value)
        }
        for dimension in () if only_ranges else self._list_derived_dimensions():
            values = [value for value in dict.fromkeys(dimension.values) if self._is_usable(dimension, value)]
            if len(values) > 1:
                self.dimensions[dimension.name] = replace(dimension, values=values)

    def _list_derived_dimensions(self) -> Iterator[Dimension]:
        model = self._model
        if (window := get_window(model)) > 1:
            yield Dimension(
                "window",
                [max(2, window // 2), window, 2 * window, 4 * window],
                window,
                partial(set_window, model),
            )
        yield from _list_optimizer_dimensions(model)
        yield from _list_training_dimensions(model)
        yield from _list_layer_dimensions(Architecture(model, self.sections))

    def _find_changed_keys(self, dimension: Dimension, value: object) -> set[tuple[str, str]]:
        """Return the section and the key of each entry that `value` sets or removes."""
        dimension.apply(edited := copy_sections(self.sections), value)
        old, new = (
            {(name, key, entry) for name, section in each.items() for key, entry in section.entries.items()}
            for each in (self.sections, edited)
        )
        return {(name, key) for name, key, _ in old ^ new}

    def _is_usable(self, dimension: Dimension, value: object) -> bool:
        """Whether `value` changes something, and none of the `ranged_keys`, and leaves the labels as they are."""
        if value == dimension.default:
            return True
        if not (changed := self._find_changed_keys(dimension, value)) or changed & self.ranged_keys:
            return False
        if dimension.name not in ("window", "depth"):
            return True
        dimension.apply(edited := copy_sections(self.sections), value)
        try:
            return compile_sections(self.path, edited).signature.labels == self._model.signature.labels
        except InputError:
            return False

    def restrict_dimension(self, name: str, values: Sequence[Any]) -> None:
        self.dimensions[name] = replace(self.dimensions[name], values=values)

    def create_sections(self, point: Point) -> Sections:
        sections = copy_sections(self.sections)
        for name in filter(point.__contains__, self.dimensions):
            self.dimensions[name].apply(sections, point[name])
        return sections

    def get_value(self, point: Point, name: str) -> Any:
        return point.get(name, self.dimensions[name].default)

    def with_value(self, point: Point, name: str, value: object) -> Point:
        changed = {**point, name: value}
        return {
            key: changed[key]
            for key, each in self.dimensions.items()
            if changed.get(key, each.default) != each.default
        }

    def move_point(self, point: Point, name: str, step_count: int) -> Point:
        """Return `point` with the value that lies `step_count` further in the dimension `name`, or with its last."""
        if name not in self.dimensions or (value := self.get_value(point, name)) is None:
            return point
        values = self.dimensions[name].values
        return self.with_value(
            point, name, values[min(max(0, values.index(value) + step_count), len(values) - 1)]
        )
