"""Fitting the weights that have a closed form, before the first update."""

from nntrainer_cli.data.sample_reader import SubsetReader
from nntrainer_cli.formats.sources import array_source
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.data_loader import Samples


def fit_layer(run: Run, node: LayerNode, samples: Samples) -> None:
    """Fit the weights of `node` on the training `samples`, unless a file or a backbone has given them."""
    model = run.plan.model
    graph = model.graph
    is_pretrained = any(node in backbone.nodes.values() for backbone in graph.pretrained)
    if is_pretrained or all(weight.name in run.written for weight in node.weights.values()):
        return
    source = graph.by_name[node.inputs[0].name] if node.inputs else node
    while source.inputs and source.layer.only_routes:
        source = graph.by_name[source.inputs[0].name]
    is_plain = source is node or (source.type == "input" and source.layer.activation == "none")
    if not (is_plain and len(graph.inputs) == len(graph.labels) == 1):
        raise node.layer.error(
            "input_layers",
            "to be fitted, it must read the model's only input, and the model must have one label",
        )
    reader = SubsetReader(samples, model.signature)
    values = node.layer.fit_weights(reader, reader.sample_count, graph.labels[0].label_dims.size)
    run.write({node.weights[role].name: array_source(array) for role, array in values.items()})
