"""The layers whose outputs are a model's embedding."""

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.node import LayerNode


def _is_classifier(graph: NetworkGraph, output: LayerNode) -> bool:
    if output.layer.takes_label:
        return output.layer.classifies(graph.input_activation(output), output.output_dims[0])
    return output.layer.activation in ("softmax", "sigmoid")


def find_embedding_layers(graph: NetworkGraph) -> list[LayerNode]:
    """Return what the first head reads. An ensemble has a layer for each member, in the order of the graph.

    A classifier's head is the last layer with a matrix on each path to its output.
    """
    features, output = graph.features(), graph.outputs[0]
    if features is not output or not _is_classifier(graph, output):
        return [features]
    after_head, read_by_head = {output.name}, set[str]()
    for node in reversed(graph.nodes):
        if node.name in after_head:
            is_head = node.layer.is_dense or node.layer.learns_without_gradients or "filter" in node.weights
            (read_by_head if is_head else after_head).update(source.name for source in node.inputs)
    return [node for node in graph.nodes if node.name in read_by_head] or [output]
