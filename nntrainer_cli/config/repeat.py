"""A block of layer sections that is written once and repeated."""

import re
from collections.abc import Mapping
from dataclasses import replace

from nntrainer_cli.config.limits import MAX_LAYERS
from nntrainer_cli.config.properties import Configurable, prop
from nntrainer_cli.config.section import Section
from nntrainer_cli.config.values import Connection, Name, parse_connection, split_list
from nntrainer_cli.errors import suggest


class RepeatSettings(Configurable):
    """A section of `type = repeat` repeats the sections that follow it, each copy reading the one before.

    Copy 0 of `[q]`, or of `[block.q]`, under `[block]` is named `block.0.q`. Inside the block, the name `block` is
    that copy's input; after it, the last copy's output. A value `cycle(a, b, c)` gives the copies a, b, c, a, b and
    so on; a list among them is written `(a, b)`, and an empty one leaves the key out. A section with
    `present = cycle(true, false)` exists only in the copies that get `true`.
    """

    times: int = prop(min=1, doc="Set the number of copies.")
    first: int = prop(0, min=0, doc="Set the index of the first copy, which appears in its layer names.")
    through: Name = prop(doc="End the block at this section, whose output is the output of the block.")
    input_layers: Connection | None = prop(
        None, doc="Connect the first copy to these layers. The default is the previous section."
    )


def is_repeat(section: Section) -> bool:
    return section.text("type").lower() == "repeat"


def copy_name(block: str, index: int, name: str) -> str:
    return f"{block}.{index}.{name.removeprefix(f'{block}.')}"


def expand_repeats(sections: list[Section]) -> list[Section]:
    result: list[Section] = []
    blocks: dict[str, str] = {}
    rest = iter(sections)
    for section in rest:
        if not is_repeat(section):
            result.append(section)
            continue
        settings, following = RepeatSettings(section), sections[sections.index(section) + 1 :]
        names = [each.name for each in following]
        if settings.through not in names:
            raise settings.error(
                "through", f"no section after this one has that name; {suggest(settings.through, names)}"
            )
        block = [next(rest) for _ in range(names.index(settings.through) + 1)]
        if inner := next(filter(is_repeat, block), None):
            raise inner.error("type", f"a repeat cannot lie inside another, [{section.name}]")
        if len(result) + settings.times * len(block) > MAX_LAYERS:
            raise settings.error("times", f"a model may have at most {MAX_LAYERS} layers")
        if not (settings.input_layers or result):
            raise section.error(None, "has no input; put an input layer before it")
        source = str(settings.input_layers or result[-1].name)
        for index in range(settings.times):
            members = [each for each in (_select_values(each, index) for each in block) if _is_present(each)]
            if not members:
                raise section.error(None, f"none of its sections is present in copy {settings.first + index}")
            own = {each.name: copy_name(section.name, settings.first + index, each.name) for each in members}
            if len(set(own.values())) < len(own):
                raise section.error(None, "two of its sections would get the same names; rename one")
            copies = [
                _renamed(replace(each.without("present"), name=own[each.name]), own | {section.name: source})
                for each in members
            ]
            if not index and settings.input_layers and "input_layers" not in copies[0]:
                copies[0].set("input_layers", source)
            result += copies
            source = copies[-1].name
        blocks[section.name] = source
    written = {section.name: section for section in sections}
    for copy in (each for each in result if each.repeated and each.name in written):
        raise written[copy.name].error(None, "a copy of a repeated block has this name too; rename one")
    return [_renamed(section, blocks) for section in result]


def _split_cycle(text: str) -> list[str]:
    """Split at the commas outside parentheses, and remove the parentheses around a list."""
    values, depth = [""], 0
    for character in text:
        depth += {"(": 1, ")": -1}.get(character, 0)
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    return [re.sub(r"^\((.*)\)$", r"\1", value.strip()) for value in values]


class _Presence(Configurable):
    present: bool = prop(True, doc="Include the section in this copy.")


def _is_present(section: Section) -> bool:
    return "present" not in section or _Presence(section.only("present")).present


def _select_values(section: Section, index: int) -> Section:
    """Return `section` with the values that its `cycle(...)` entries have in copy `index`."""
    entries = dict(section.entries)
    for key, entry in section.entries.items():
        if cycle := re.fullmatch(r"cycle\((.*)\)", entry.text, re.IGNORECASE):
            values = _split_cycle(cycle[1])
            entries[key] = entry._replace(text=values[index % len(values)])
            if not entries[key].text:
                del entries[key]
    return replace(section, entries=entries, repeated=True)


def _renamed(section: Section, names: Mapping[str, str]) -> Section:
    """With other names for some of the layers that it refers to. A malformed value is left for the layer to report."""
    entries = dict(section.entries)
    for key in entries.keys() & {"input_layers", "shared_from"}:
        try:
            sources = list(map(parse_connection, split_list(entries[key].text)))
        except ValueError:
            continue
        texts = (str(source._replace(name=names.get(source.name, source.name))) for source in sources)
        entries[key] = entries[key]._replace(text=", ".join(texts))
    return replace(section, entries=entries)
