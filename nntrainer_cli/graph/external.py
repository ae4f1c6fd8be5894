"""A TensorFlow Lite model as a backbone: its layers are pasted in frozen, and its file keeps their weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from nntrainer_cli.config.section import Section
from nntrainer_cli.config.values import Dims
from nntrainer_cli.errors import warn
from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.system.memory_estimate import MemoryOverhead

_INPUT_KEYS = ("input_layers", "input_shape")


@dataclass(frozen=True)
class ExternalModel:
    #: Each names its inputs.
    sections: Mapping[str, Mapping[str, str]]
    #: The section of each input, unless nothing reads it, and its shape.
    inputs: list[tuple[str | None, Dims]]
    outputs: list[str]
    #: From `section:role` to what gives a run of that weight's elements.
    source: Callable[[str], Callable[[int, int], Array]]
    memory_overheads: tuple[MemoryOverhead, ...]


def external_sections(section: Section, model: ExternalModel, is_first: bool) -> list[Section]:
    """What stands for `section`: one that takes its inputs, the model's, and one of its name with its other keys.

    `is_first`: no layer comes before it, so that it is the model's input unless it names another.
    """
    lead, shapes = f"{section.name}/", tuple(dims for _, dims in model.inputs)

    def made(name: str, entries: Mapping[str, str], base: Section | None = None) -> Section:
        new = Section(name, section.location, dict(base.entries) if base else {})
        for key, text in entries.items():
            new.set(key, text)
        return new

    entry = made(section.name, {"type": "identity"}, section.only(*_INPUT_KEYS))
    given, listed = LAYERS.create(entry), ", ".join(map(str, shapes))
    if given.input_shape not in ((), shapes):
        raise section.error(
            "input_shape",
            f"the model takes {listed}, with the channels of an image last. "
            "'nntrainer import' makes a model of it that has them first",
        )
    if max(1, len(given.input_layers)) != len(shapes):
        raise section.error("input_layers", f"the model has {len(shapes)} input(s), of the shape(s) {listed}")
    if is_first and not given.input_layers:
        entry.set("input_shape", listed)
    entry.name = f"{lead}input"
    while entry.name.removeprefix(lead) in model.sections:
        entry.name += "_"
    numbers = {name: index for index, (name, _) in enumerate(model.inputs)}
    sections = [entry]
    for name, entries in model.sections.items():
        keys = dict(entries)
        if name in numbers:
            keys["input_layers"] = f"{entry.name}({numbers[name]})"
        elif "input_layers" in keys:
            keys["input_layers"] = ", ".join(lead + each for each in keys["input_layers"].split(", "))
        sections.append(made(lead + name, keys | {"trainable": "false"}))
    outputs = {"type": "identity", "input_layers": ", ".join(lead + name for name in model.outputs)}
    end = made(section.name, outputs, section.without("backbone", "model_path", *_INPUT_KEYS))
    if "trainable" in end and LAYERS.create(end).trainable:
        cause = "has no effect, as in NNTrainer; 'nntrainer import' makes it trainable"
        warn(section.about("trainable", cause))
    return [*sections, end]
