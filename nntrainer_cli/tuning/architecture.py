"""Changing the width, the depth and the window of any model, from its sections and the keys that they declare."""

from dataclasses import replace
from itertools import takewhile

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.model_file import DATA_SECTIONS
from nntrainer_cli.config.values import Connection, parse_int
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.tuning.sections import Sections, get_inputs, get_layers, set_key

#: A layer that declares one of these keys has that many output features.
_WIDTH_KEYS = ("unit", "filters", "out_dim")
_NEW_LAYER_WIDTH = 256


def _get_width_key(node: LayerNode) -> str | None:
    return next((key for key in _WIDTH_KEYS if key in node.layer.section), None)


def _round_width(width: float) -> int:
    """Round to a multiple of the vector width, where that changes little."""
    step = 16 if width >= 96 else 8 if width >= 24 else 1
    return max(1, round(width / step) * step)


def _insert_before(sections: Sections, name: str, added: Sections) -> None:
    items = list(sections.items())
    index = list(sections).index(name)
    sections.clear()
    sections.update([*items[:index], *added.items(), *items[index:]])


def _create_name(sections: Sections, name: str) -> str:
    while name in sections:
        name += "_"
    return name


class Architecture:
    """The layers of `model` that are written in its own `sections`, and that start from random weights."""

    def __init__(self, model: CompiledModel, sections: Sections) -> None:
        graph = model.graph
        pretrained = {node.name for backbone in graph.pretrained for node in backbone.nodes.values()}
        self.own = {
            name: graph.by_name[name]
            for name in get_layers(sections)
            if name in graph.by_name and name not in pretrained
        }
        #: The last layers with a width on each path to a label. The label fixes that width.
        self._heads, reached = set[str](), {node.name for node in graph.labels}
        for node in filter(lambda node: node.name in reached, reversed(graph.nodes)):
            if _get_width_key(node):
                self._heads.add(node.name)
            else:
                reached.update(source.name for source in node.inputs)
        #: The hidden layers that train, each with its key and its width.
        self.widths = {
            name: (key, parse_int(node.layer.section.text(key)))
            for name, node in self.own.items()
            if (key := _get_width_key(node))
            and name not in self._heads
            and any(weight.trainable for weight in node.weights.values())
        }
        if self.widths and any(task.raises_alarms for task in model.tasks):
            # A wider bottleneck lowers the loss by passing on the very samples that it should not reconstruct.
            del self.widths[min(self.widths, key=lambda name: self.widths[name][1])]

    @property
    def max_width(self) -> int:
        return max((width for _, width in self.widths.values()), default=0)

    def list_widths(self, factors: tuple[float, ...]) -> list[int]:
        return [
            self.max_width if factor == 1 else _round_width(factor * self.max_width) for factor in factors
        ]

    def set_width(self, sections: Sections, max_width: int) -> None:
        """Scale all hidden layers by one factor, so that those which are added together stay equal."""
        for name, (key, width) in self.widths.items():
            scaled = (
                max_width if width == self.max_width else _round_width(width * max_width / self.max_width)
            )
            set_key(sections, name, key, scaled)
            if sections[name].text("groups") == str(width):
                set_key(sections, name, "groups", scaled)

    def _get_last_block(self, sections: Sections) -> list[str]:
        """Return the last hidden layer, and the normalization, activation and dropout that follow it."""

        def is_in_block(name: str) -> bool:
            kind = sections[name].text("type").lower()
            return "input_layers" not in sections[name] and kind.endswith(
                ("normalization", "activation", "dropout")
            )

        names, first = list(get_layers(sections)), list(self.widths)[-1]
        return [first, *takewhile(is_in_block, names[names.index(first) + 1 :])]

    def set_depth(self, sections: Sections, change: int) -> None:
        """Repeat or remove the last hidden block. A model without one that can repeat gains a dense layer."""
        block = self._get_last_block(sections) if self.widths else []
        is_nonlinear = any("activation" in sections[name] for name in block)
        if change < 0 and is_nonlinear and len(self.widths) > 1:
            self._remove_block(sections, block)
        for _ in range(change):
            if is_nonlinear:
                self._repeat_block(sections, block)
            else:
                self._add_dense_layer(sections)

    def _repeat_block(self, sections: Sections, block: list[str]) -> None:
        """The copy comes first, so that later sections still find the block's names."""
        names = [_create_name(sections, f"{name}_") for name in block]
        copies = {
            new: replace(sections[old].without("flatten"), name=new)
            for new, old in zip(names, block, strict=True)
        }
        _insert_before(sections, block[0], copies)
        sections[block[0]] = sections[block[0]].without("input_layers", "input_shape", "stride")

    def _remove_block(self, sections: Sections, block: list[str]) -> None:
        inputs = get_inputs(sections)
        if len(inputs[block[0]]) != 1:
            return
        (source,), removed = inputs[block[0]], [sections.pop(name) for name in block]
        if any(section.text("flatten").lower() == "true" for section in removed) and source.name in sections:
            set_key(sections, source.name, "flatten", "true")
        for name, actual in get_inputs(sections).items():
            expected = [source if each == Connection(block[-1]) else each for each in inputs[name]]
            if actual != expected:
                set_key(sections, name, "input_layers", ", ".join(map(str, expected)))

    def _add_dense_layer(self, sections: Sections) -> None:
        """Put it before the head, if there is one head and that is dense."""
        head = next(iter(self._heads), "")
        if len(self._heads) != 1 or head not in self.own or not self.own[head].layer.is_dense:
            return
        name = _create_name(sections, "hidden")
        added = replace(sections[head].only("type", "input_layers", "input_shape", "weight_dtype"), name=name)
        sections[head] = sections[head].without("input_layers", "input_shape")
        _insert_before(sections, head, {name: added})
        set_key(sections, name, "unit", _NEW_LAYER_WIDTH)
        set_key(sections, name, "activation", "relu")
        if "unfreeze" in sections["model"]:
            set_key(
                sections, "model", "unfreeze", f"{sections['model'].text('unfreeze').strip('[]')}, {name}"
            )


def get_window(model: CompiledModel) -> int:
    """Return the rows in a sample, or 1 if the data has no windows."""
    return getattr(model.data.training_section, "window", 1)


def set_window(model: CompiledModel, sections: Sections, window: int) -> None:
    """Set `window` in the `sections` of `model`, and resize the axis of the input along which the rows lie."""
    old_window, (name, dims) = get_window(model), next(iter(model.signature.inputs.items()))
    for data_name in filter(sections.__contains__, DATA_SECTIONS):
        if data_name == "train_set" or "window" in sections[data_name]:
            set_key(sections, data_name, "window", window)
    if dims.channel == 1 and dims.height == old_window > 1:
        dims = dims._replace(height=window)
    else:
        dims = dims._replace(width=dims.width // old_window * window)
    if name in sections:
        set_key(sections, name, "input_shape", dims)
