"""The weights that backbones bring with them."""

from nntrainer_cli.config.model_file import layer_sections, read_model_file, read_sections
from nntrainer_cli.errors import InputError, quietly
from nntrainer_cli.formats.base import require_same_base
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.formats.weights import is_safetensors, match_weights, open_weights
from nntrainer_cli.graph.backbone import ExternalReader, Pretrained
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.node import LayerNode


def backbone_sources(graph: NetworkGraph) -> dict[str, WeightSource]:
    """An outer backbone's file wins over those of the backbones inside it."""
    sources: dict[str, WeightSource] = {}
    for backbone in graph.pretrained:
        try:
            sources |= _sources(graph, backbone)
        except InputError as error:
            # The advice to skip a layer is about --weights, not about a backbone's file.
            raise backbone.settings.error("weights", error.format_message(with_hint=False)) from None
    return sources


def _sources(graph: NetworkGraph, backbone: Pretrained) -> dict[str, WeightSource]:
    kept = {name: node for name, node in backbone.nodes.items() if graph.by_name.get(node.name) is node}
    if external := backbone.external:
        return {
            w.name: external.source(f"{name}:{role}")
            for name, n in kept.items()
            for role, w in n.weights.items()
        }
    weights = {
        f"{backbone.scopes[name]}:{role}": weight
        for name, node in kept.items()
        for role, weight in node.weights.items()
        if weight.saved and not node.is_external
    }
    if not weights:
        return {}
    nodes: list[LayerNode] = []
    position = graph.settings.shared_weight_position
    if not is_safetensors(backbone.weights):
        if own := _on_its_own(backbone, graph.read_external):
            nodes, position = own.nodes, own.settings.shared_weight_position
        else:
            members = set(kept.values())
            nodes = [node for node in graph.nodes if node in members]
            weights = {weight.name: weight for weight in weights.values()}
    file = open_weights(backbone.weights, nodes, position)
    if backbone is graph.base:
        require_same_base(graph, file)
    return match_weights(file, weights, complete=False)


def _on_its_own(backbone: Pretrained, read_external: ExternalReader | None) -> NetworkGraph | None:
    """The uncut model, which gives the `.bin` its order. None for a fragment that cannot stand alone."""
    with quietly():
        overrides = {"model.type": "NeuralNetwork"}
        if backbone.open_entry and backbone.open_entry.input_dims:
            first = layer_sections(read_sections(backbone.path))[0]
            overrides[f"{first.name}.input_shape"] = str(backbone.open_entry.input_dims[0])
        try:
            own = NetworkGraph(read_model_file(backbone.path, overrides), read_external)
            own.finalize()
        except InputError:
            return None
    return own
