"""Shortening sections: blocks that are all alike are written once, and inputs that go without saying are left out."""

import re
from collections import defaultdict
from collections.abc import Mapping

from nntrainer_cli.config.model_file import RESERVED

Sections = dict[str, dict[str, str]]
#: As `repeat` names a copy's layers: the block, the copy's number, and the layer's name within it.
_COPY = re.compile(r"(.+?)\.(0|[1-9]\d{0,4})\.(.+)")


def _inner(name: str) -> str:
    return _COPY.sub(r"\1.\3", name)


def _sources(keys: Mapping[str, str]) -> list[str]:
    return keys["input_layers"].split(", ") if "input_layers" in keys else []


def _reading(keys: Mapping[str, str], sources: list[str]) -> dict[str, str]:
    others = {key: value for key, value in keys.items() if key != "input_layers"}
    return {"type": keys["type"], **({"input_layers": ", ".join(sources)} if sources else {}), **others}


def _renamed(keys: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
    return _reading(keys, [names.get(each, each) for each in _sources(keys)])


def _template(block: str, copy: Sections, source: str) -> Sections:
    """A copy as it is written under the repeat, if `source` is its input. A constant cannot come first there."""
    names = {name: _inner(name) for name in copy} | {source: block}
    order = dict.fromkeys([*[name for name in copy if _sources(copy[name])][:1], *copy])
    return {names[name]: _renamed(copy[name], names) for name in order}


def _repeat(block: str, copies: dict[int, Sections]) -> Sections | None:
    """The section of the repeat and those of one copy, if they stand for all."""
    numbers, (first, *later) = list(copies), copies.values()
    if not later or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return None
    ends = [next(reversed(copy)) for copy in copies.values()]
    expected = _template(block, later[0], ends[0])
    candidates = {source for keys in first.values() for source in _sources(keys)} - first.keys()
    source = next((each for each in sorted(candidates) if _template(block, first, each) == expected), None)
    if not source or any(
        _template(block, copy, end) != expected for copy, end in zip(later, ends, strict=False)
    ):
        return None
    through = next(reversed(expected))
    if {_inner(name) for name in ends} != {through}:
        return None
    keys = {"type": "repeat", "input_layers": source, "times": str(len(copies)), "through": through}
    return {block: keys | ({"first": str(numbers[0])} if numbers[0] else {})} | expected


def with_repeats(sections: Sections) -> Sections:
    """The layers keep their names. Every section must name its inputs."""
    blocks: defaultdict[str, defaultdict[int, Sections]] = defaultdict(lambda: defaultdict(dict))
    for name, keys in sections.items():
        if match := _COPY.fullmatch(name):
            blocks[match[1]][int(match[2])][name] = keys
    taken = {*sections, *RESERVED}
    # A repeat takes the place of its last layer, whose readers then go by the block's name.
    replaced: dict[str, Sections] = {}
    aliases = {}
    for block, copies in blocks.items():
        if (repeat := _repeat(block, copies)) and taken.isdisjoint(repeat):
            *others, last = (name for copy in copies.values() for name in copy)
            taken.update(repeat)
            replaced |= {name: {} for name in others} | {last: repeat}
            aliases[last] = block
    parts = (replaced.get(name, {name: keys}) for name, keys in sections.items())
    return {name: _renamed(keys, aliases) for part in parts for name, keys in part.items()}


def without_default_inputs(sections: Sections) -> Sections:
    """A section that reads just the one before it need not say so."""
    blocks = {keys["through"]: name for name, keys in sections.items() if keys["type"] == "repeat"}
    result, before = {}, ""
    for name, keys in sections.items():
        result[name] = _reading(keys, []) if _sources(keys) == [before] else keys
        before = blocks.get(name, name)
    return result
