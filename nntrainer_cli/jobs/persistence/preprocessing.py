"""The preprocessing that comes with weights: all of it, or the side whose layers were loaded."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data.preprocessing import INPUT_PARTS, OUTPUT_PARTS, Preprocessing
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.runtime.run import Run


def _nearest(
    graph: NetworkGraph, start: str, neighbours: Mapping[str, Sequence[str]], counts: Callable[[Weight], bool]
) -> list[str]:
    """The first weights that count on each path from a layer."""
    found, seen, waiting = [], {start}, [start]
    while waiting:
        node = graph.by_name[waiting.pop()]
        own = [w.name for w in node.weights.values() if w.saved and not w.is_adapter and counts(w)]
        found += own
        further = set() if own else set(neighbours.get(node.name, ())) - seen
        seen |= further
        waiting += further
    return found


def fitting_part(model: CompiledModel, stored: Preprocessing, loaded: Collection[str]) -> Preprocessing:
    """A first layer that starts afresh frees the columns and statistics, and a new head the classes."""
    graph = model.graph
    sources = {node.name: [source.name for source in node.inputs] for node in graph.nodes}
    readers: dict[str, list[str]] = {}
    for name in sources:
        for source in sources[name]:
            readers.setdefault(source, []).append(name)

    end = (graph.labels or graph.outputs)[0]
    first = _nearest(graph, graph.inputs[0].name, readers, lambda weight: True)
    head = _nearest(graph, end.name, sources, lambda weight: len(weight.shape) > 1)
    if first and not any(name in loaded for name in first):
        stored = stored.drop_parts(INPUT_PARTS)
    if not all(name in loaded for name in head):
        stored = stored.drop_parts(OUTPUT_PARTS)
    return stored


def of_backbones(model: CompiledModel) -> Preprocessing:
    """That of the outermost backbone with weights that starts where the model does; else nothing is settled."""
    graph = model.graph
    for backbone in reversed(graph.pretrained):
        from nntrainer_cli.formats.weights import stored_preprocessing

        nodes = [node for node in backbone.nodes.values() if graph.by_name.get(node.name) is node]
        if not nodes or backbone.external or backbone.settings.input_layer:
            continue
        entry = nodes[0]
        while entry.inputs and graph.by_name[entry.inputs[0].name].layer.only_routes:
            entry = graph.by_name[entry.inputs[0].name]
        if entry is graph.inputs[0] and (record := stored_preprocessing(backbone.weights)):
            stored = Preprocessing.from_record(record, str(backbone.weights)).drop_parts(["split"])
            if backbone.settings.output_layer:
                stored = stored.drop_parts(OUTPUT_PARTS)
            own = {weight.name for node in nodes for weight in node.weights.values()}
            return replace(fitting_part(model, stored, own), lost=frozenset())
    return Preprocessing()


def get_preprocessing(run: Run) -> Preprocessing:
    return run.preprocessing or of_backbones(run.plan.model)
