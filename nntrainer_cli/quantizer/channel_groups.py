"""Finding the channels that can be rescaled between the matrices that write them and those that read them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.quantizer.editable import LayerSection
from nntrainer_cli.quantizer.markers import MarkedModel

#: f(c x) = c f(x) for c > 0. For relu6 that holds only below its limit.
_HOMOGENEOUS_ACTIVATIONS = ("none", "relu", "leaky_relu", "relu6")
_ORDER_PRESERVING_TYPES = ("activation", "dropout", "flatten", "identity", "reshape")
_SPATIAL_TYPES = ("pooling2d", "upsample2d")
_SUM_TYPES = ("addition", "add", "subtract")


@dataclass(eq=False)
class ChannelGroup:
    """Tensors whose channels must be rescaled alike, because sums and layers without weights connect them."""

    channel_count: int
    #: The names of the matrices that write them, and of those that read them.
    writers: list[str]
    readers: list[str] = field(default_factory=list)
    #: For each section that outputs one of them: value i of a sample is of the channel i // stride % channel_count.
    strides: dict[str, int] = field(default_factory=dict)
    #: Whether some layer needs the values as they are.
    is_fixed: bool = False
    has_relu6: bool = False


class _Channels(NamedTuple):
    group: ChannelGroup
    stride: int

    def is_axis_one_of(self, dims: Dims) -> bool:
        return (self.group.channel_count, self.stride) == (dims.channel, dims.height * dims.width)


#: The channels of a section's output, if they can be rescaled, and the inputs that the section needs as they are.
type _Outcome = tuple[_Channels | None, list[_Channels | None]]


class _GroupFinder:
    def __init__(self, marked: MarkedModel, graph: NetworkGraph) -> None:
        self._graph = graph
        self._scalable_names = marked.int8_names - marked.model.find_sharing_names()
        #: By the name of the section that outputs it.
        self.groups: dict[str, ChannelGroup] = {}

    def visit(self, section: LayerSection, is_output: bool) -> None:
        groups = ((self.groups.get(source.name), source.name) for source in section.inputs)
        inputs = [_Channels(group, group.strides[name]) if group else None for group, name in groups]
        is_homogeneous, layer = section.activation in _HOMOGENEOUS_ACTIVATIONS, section.node.layer
        output, unscaled = None, inputs
        if section.name in self._scalable_names and (layer.is_dense or not layer.distribute):
            if section.has_matrix:
                output, unscaled = self._visit_matrix(section, inputs[0] if inputs else None)
            elif is_homogeneous and any(inputs):
                output, unscaled = self._visit_other(section, inputs)
        for channels in filter(None, unscaled):
            channels.group.is_fixed = True
        if output:
            group = self.groups[section.name] = output.group
            group.strides[section.name] = output.stride
            group.is_fixed |= is_output or not is_homogeneous
            group.has_relu6 |= section.activation == "relu6"

    def _visit_matrix(self, section: LayerSection, source: _Channels | None) -> _Outcome:
        node = self._graph.by_name[section.name]
        dims, is_dense = node.output_dims[0], node.layer.is_dense
        group = ChannelGroup(section.channel_count, [section.name])
        output = _Channels(group, 1 if is_dense else dims.height * dims.width)
        if source and is_dense:
            is_aligned = node.input_dims[0].width == source.group.channel_count * source.stride
        else:
            is_aligned = bool(source and source.is_axis_one_of(node.input_dims[0]))
        if not (source and is_aligned):
            return output, [source]
        source.group.readers.append(section.name)
        return output, []

    def _visit_other(self, section: LayerSection, inputs: list[_Channels | None]) -> _Outcome:
        node, first = self._graph.by_name[section.name], inputs[0]
        dims = node.output_dims[0]
        if section.type in _ORDER_PRESERVING_TYPES and len(inputs) == 1:
            return first, []
        if section.type in _SPATIAL_TYPES and first and first.is_axis_one_of(node.input_dims[0]):
            return _Channels(first.group, dims.height * dims.width), []
        layouts = {each and (each.group.channel_count, each.stride) for each in inputs}
        if section.type in _SUM_TYPES and first and len(layouts) == len(set(node.input_dims)) == 1:
            for source in section.inputs:
                self._merge_groups(first.group, self.groups[source.name])
            return first, []
        if section.type == "multiply":  # A gate is fixed already, so the other operand carries the factors.
            for index, operand in enumerate(inputs):
                if operand and not operand.group.is_fixed and node.input_dims[index] == dims:
                    return operand, [inputs[1 - index]]
        return None, inputs

    def _merge_groups(self, group: ChannelGroup, other: ChannelGroup) -> None:
        if other is not group:
            group.writers += other.writers
            group.readers += other.readers
            group.strides |= other.strides
            group.is_fixed |= other.is_fixed
            group.has_relu6 |= other.has_relu6
            self.groups |= dict.fromkeys(other.strides, group)


def find_channel_groups(marked: MarkedModel, graph: NetworkGraph) -> list[ChannelGroup]:
    """Return the groups that can be rescaled. `graph` has the shapes of `marked`."""
    finder, readers = _GroupFinder(marked, graph), marked.model.get_readers()
    for section in marked.model.sort_layers():
        finder.visit(section, not readers[section.name])
    return [group for group in dict.fromkeys(finder.groups.values()) if group.readers and not group.is_fixed]
