"""A model file as sections in memory, which trials edit, compile and write."""

from collections.abc import Mapping
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.model_file import (
    DATA_SECTIONS,
    RESERVED,
    create_model_file,
    read_overridden_sections,
)
from nntrainer_cli.config.properties import Configurable
from nntrainer_cli.config.section import Entry, Section, SourceLocation
from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.config.values import Connection, parse_connection, split_list
from nntrainer_cli.data.sections.registry import SECTIONS
from nntrainer_cli.errors import quietly
from nntrainer_cli.graph.backbone import BackboneSettings
from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.interchange.compiled import rebase_entries
from nntrainer_cli.optimizers.rates import RATE_SCHEDULES
from nntrainer_cli.optimizers.rules import OPTIMIZERS

#: By lower-case name, in file order. Repeated blocks and backbones are not expanded.
type Sections = dict[str, Section]

_TITLES = {"model": "Model", "optimizer": "Optimizer", "learningratescheduler": "LearningRateScheduler"}


def read_editable_sections(path: Path, overrides: Mapping[str, str | None]) -> Sections:
    """Return the sections with `extends` resolved, and with the legacy keys in their own sections."""
    written = read_overridden_sections(path, overrides)
    file = create_model_file(path, written)
    reserved = {
        "model": file.settings.section,
        "optimizer": file.optimizer,
        "learningratescheduler": file.scheduler,
    }
    reserved |= {name: file.data.get(split_name) for name, split_name in DATA_SECTIONS.items()}
    return {name: section for name, section in reserved.items() if section} | get_layers(written)


def get_layers(sections: Mapping[str, Section]) -> Sections:
    return {name: section for name, section in sections.items() if name not in RESERVED}


def copy_sections(sections: Mapping[str, Section]) -> Sections:
    return {name: section.without() for name, section in sections.items()}


def compile_sections(path: Path, sections: Mapping[str, Section]) -> CompiledModel:
    """Compile without warnings and without [test_set], which a search can therefore never open."""
    visible = copy_sections({name: each for name, each in sections.items() if name != "test_set"})
    with quietly():
        return compile_with_backbones(create_model_file(path, visible))


def find_reader(name: str, section: Section) -> type[Configurable] | None:
    """Return the class that declares the keys of the section `name`."""
    if name == "model":
        return ModelSettings
    if name == "optimizer":
        return OPTIMIZERS.find(section.text("type", "adam"))
    if name == "learningratescheduler":
        return RATE_SCHEDULES.find(section.text("type"))
    if name in DATA_SECTIONS:
        return SECTIONS.find(section.text("type"))
    return BackboneSettings if "backbone" in section else LAYERS.find(section.text("type"))


def set_key(sections: Sections, name: str, key: str, value: object) -> None:
    """Set `key` of the section `name`, in place of any alias of it."""
    section = sections[name]
    reader = find_reader(name, section)
    declared = reader.properties().get(key) if reader else None
    for alias in declared.aliases if declared else ():
        section.entries.pop(alias, None)
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    section.entries[key] = Entry(text, SourceLocation(section.location.file))


def get_inputs(sections: Sections) -> dict[str, list[Connection]]:
    """Return what each layer section reads, with the default of the previous section filled in."""
    inputs, previous = {}, list[Connection]()
    for name, section in get_layers(sections).items():
        reader = LAYERS.find(section.text("type")) if "type" in section else None
        if "input_layers" in section:
            inputs[name] = list(map(parse_connection, split_list(section.text("input_layers"))))
        else:
            is_source = "input_shape" in section or (reader and (reader.takes_text or not reader.arity[1]))
            inputs[name] = [] if is_source else previous
        previous = [Connection(name)]
    return inputs


def format_sections(sections: Sections, directory: Path) -> dict[str, dict[str, str]]:
    """Return the texts of a model file in `directory`."""
    return {
        _TITLES.get(name, name): rebase_entries(
            section, find_reader(name, section), directory, name in DATA_SECTIONS
        )
        for name, section in sections.items()
    }
