"""Write docs/reference/keys.md from the property declarations. With --check, fail if it is stale instead."""

import argparse
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nntrainer_cli.config.properties import REQUIRED, Configurable, Property
from nntrainer_cli.config.repeat import RepeatSettings
from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.data.sections.registry import SECTIONS
from nntrainer_cli.data.sections.section import DataSection
from nntrainer_cli.graph.backbone import BackboneSettings
from nntrainer_cli.graph.layer import LAYERS, MANY, Layer, WeightedLayer
from nntrainer_cli.layers.unsupported import UnsupportedLayer
from nntrainer_cli.optimizers.rates import RATE_SCHEDULES, RateSchedule
from nntrainer_cli.optimizers.rules import OPTIMIZERS, Optimizer

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference" / "keys.md"

INTRODUCTION = """\
# Reference of sections, layers and keys

`python -m tools.generate_reference` writes this page from the declarations in the code.

Section names, keys and words ignore case. A shape is `channel:height:width`, filled with 1 from the left; its axes
are numbered 1, 2 and 3, and the batch is axis 0. A pair is `height,width` or one number for both. A list has commas.
A connection is `name`, or `name(i)` for output i. Paths are relative to the model file.
"""


def prose(text: str) -> str:
    """Plain text with `code` as Markdown, in which a formula's signs would otherwise be markup."""
    parts = re.split("(`[^`]*`)", text)
    return "".join(
        part if index % 2 else re.sub(r"([*<])", r"\\\1", part) for index, part in enumerate(parts)
    )


def as_written(value: Any) -> str:
    if isinstance(value, tuple):
        return ("-" if isinstance(value[0], str) else ",").join(map(as_written, value))
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def default_of(declared: Property) -> str:
    if declared.default is REQUIRED:
        return "required"
    return "" if declared.default in (None, (), "") else f"`{as_written(declared.default)}`"


#: Long lists of words, which the page gives once.
WORD_LISTS = {
    "activation": Layer.properties()["activation"].type.description,
    "initialiser": WeightedLayer.properties()["weight_initializer"].type.description,
}


def table(properties: Mapping[str, Property]) -> Iterator[str]:
    if not properties:
        return
    short = {words: name for name, words in WORD_LISTS.items()}
    rows = ["| Key | Value | Default | Meaning |", "|---|---|---|---|"]
    for key, declared in properties.items():
        names = " or ".join(f"`{name}`" for name in (key, *declared.aliases))
        value = short.get(declared.type.description, declared.type.description)
        cells = (names, ", ".join(filter(None, (value, declared.range))), default_of(declared), declared.doc)
        rows.append("| " + " | ".join(prose(cell).replace("|", r"\|") for cell in cells) + " |")
    yield "\n".join(rows)


def description(cls: type) -> Iterator[str]:
    if cls.__doc__:
        yield prose(inspect.cleandoc(cls.__doc__))


def own_properties(cls: type[Configurable], base: type[Configurable]) -> dict[str, Property]:
    """The keys that `cls` adds to `base`, or declares differently."""
    inherited = base.properties()
    return {key: declared for key, declared in cls.properties().items() if inherited.get(key) != declared}


def names_by_class(classes: Mapping[str, type[Any]]) -> dict[type[Any], list[str]]:
    """Sorted by their usual names."""
    names: dict[type[Any], list[str]] = {}
    for name, cls in classes.items():
        names.setdefault(cls, []).append(name)
    return dict(sorted(names.items(), key=lambda item: item[1]))


def typed_section(title: str, base: type[Configurable], classes: Mapping[str, type[Any]]) -> Iterator[str]:
    yield f"## {title}"
    yield "Keys of every `type`:"
    yield from table(base.properties())
    for cls, names in names_by_class(classes).items():
        yield f"### type = {', '.join(names)}"
        yield from description(cls)
        yield from table(own_properties(cls, base))


def layer(cls: type[Layer], names: list[str]) -> Iterator[str]:
    yield f"### {names[0]}"
    if issubclass(cls, UnsupportedLayer):
        yield f"Rejected{''.join(f', as is `{name}`' for name in names[1:])}: {cls.reason}."
        return
    yield from description(cls)
    minimum, maximum = cls.arity
    notes = [f"Also named `{name}`." for name in names[1:]]
    if cls.arity != (1, 1):
        notes.append(
            f"Inputs: {minimum}{' or more' if maximum == MANY else '' if maximum == minimum else f' to {maximum}'}."
        )
    if cls.takes_label:
        notes.append("Takes a label.")
    if weighted := issubclass(cls, WeightedLayer):
        notes.append("Accepts the [weight keys](#weight-keys).")
    if notes:
        yield " ".join(notes)
    yield from table(own_properties(cls, WeightedLayer if weighted else Layer))


def paragraphs() -> Iterator[str]:
    layers = names_by_class(LAYERS.classes)
    yield INTRODUCTION.strip()
    yield "\n".join(f"- An {name} is one of: {words}." for name, words in WORD_LISTS.items())
    yield "## [Model]"
    yield from description(ModelSettings)
    yield from table(ModelSettings.properties())
    yield from typed_section("[Optimizer]", Optimizer, OPTIMIZERS.classes)
    yield from typed_section("[LearningRateScheduler]", RateSchedule, RATE_SCHEDULES.classes)
    yield from typed_section("[train_set], [valid_set], [test_set]", DataSection, SECTIONS.classes)
    yield "## Backbones"
    yield from description(BackboneSettings)
    yield from table(BackboneSettings.properties())
    yield "## Repeated blocks"
    yield from description(RepeatSettings)
    yield from table(RepeatSettings.properties())
    yield "## Layers"
    yield "Every other section is a layer. It has one input unless its entry says otherwise. Its `type` is one of:"
    yield ", ".join(f"[{names[0]}](#{names[0]})" for names in layers.values())
    yield "### Keys of every layer"
    yield from table(Layer.properties())
    yield "### Weight keys"
    yield from table(own_properties(WeightedLayer, Layer))
    for cls, names in layers.items():
        yield from layer(cls, names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if the page differs")
    check = parser.parse_args().check
    text = "\n\n".join(paragraphs()) + "\n"
    if not check:
        PAGE.write_text(text, encoding="utf-8")
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != text:
        sys.exit("docs/reference/keys.md is stale; run: python -m tools.generate_reference")


if __name__ == "__main__":
    main()
