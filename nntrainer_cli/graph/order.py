"""Checking connections, and NNTrainer's topological order."""

from collections.abc import Iterator

from nntrainer_cli.errors import suggest
from nntrainer_cli.graph.node import LayerNode


def check_connections(nodes: list[LayerNode]) -> None:
    names = {node.name for node in nodes}
    for node in nodes:
        for source in node.inputs:
            if source.name not in names:
                raise node.layer.error(
                    "input_layers",
                    f"no layer is named '{source.name}' ({source.name} -> {node.name}); {suggest(source.name, names)}",
                )
        minimum, maximum = node.layer.arity
        count = len(node.inputs) or int(node.model_input_dims is not None and maximum > 0)
        if count == 0 < minimum:
            raise node.layer.error(
                None, "has no input: give it 'input_shape' (channel:height:width) or 'input_layers'"
            )
        if not minimum <= count <= maximum:
            bound = f"at least {minimum}" if count < minimum else f"at most {maximum}"
            expected = bound if minimum < maximum else minimum
            raise node.layer.error(
                "input_layers", f"a {node.type} layer takes {expected} input(s), not {count}"
            )


def sort_nodes(nodes: list[LayerNode]) -> list[LayerNode]:
    """Reverse post-order of a depth-first search, so parallel branches come out last-written first."""
    consumers: dict[str, list[LayerNode]] = {node.name: [] for node in nodes}
    for node in nodes:
        for source in node.inputs:
            consumers[source.name].append(node)
    finished: dict[LayerNode, None] = {}
    for root in nodes:
        path: dict[LayerNode, Iterator[LayerNode]] = (
            {} if root in finished else {root: iter(consumers[root.name])}
        )
        while path:
            node = next(reversed(path))
            consumer = next(path[node], None)
            if consumer is None:
                finished[path.popitem()[0]] = None
            elif consumer in path:
                names = [each.name for each in path]
                cycle = " -> ".join([*names[names.index(consumer.name) :], consumer.name])
                raise consumer.layer.error("input_layers", f"the layers form a cycle: {cycle}")
            elif consumer not in finished:
                path[consumer] = iter(consumers[consumer.name])
    return list(reversed(finished))
