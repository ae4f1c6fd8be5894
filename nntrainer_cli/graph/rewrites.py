"""NNTrainer's rewrites of the node list. Their positions decide the sorted order, and so file layouts."""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import pairwise

from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.config.values import Connection
from nntrainer_cli.errors import suggest
from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.graph.node import LayerNode

#: The scale and the zero point of an int8 softmax or sigmoid, which a loss has no section to state.
_PROBABILITY_QUANTIZATION = 1 / 256, -128


def sinks(nodes: list[LayerNode]) -> list[LayerNode]:
    """The nodes that nothing reads."""
    read = {source.name for node in nodes for source in node.inputs}
    return [node for node in nodes if node.name not in read]


def _fresh(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def add_multiouts(nodes: list[LayerNode]) -> list[LayerNode]:
    """Put a `multiout` behind each output that is read more than once. It costs nothing at run time."""
    uses = Counter(source for node in nodes for source in node.inputs)
    by_name = {node.name: node for node in nodes}
    taken = set(by_name)
    fans: dict[Connection, LayerNode] = {}
    behind = defaultdict(list)
    for source in sorted(source for source, count in uses.items() if count > 1):
        name = _fresh(f"{source.name}/generated_out_{source.output}", taken)
        fans[source] = by_name[source.name].derive(name, "multiout", source)
        behind[source.name].append(fans[source])
    served: Counter[Connection] = Counter()
    for node in nodes:
        for position, source in enumerate(node.inputs):
            if source in fans:
                node.inputs[position] = Connection(fans[source].name, served[source])
                served[source] += 1
    return [each for node in nodes for each in (node, *behind[node.name])]


def _append(
    nodes: list[LayerNode], kind: str, keys_of: Callable[[LayerNode], dict[str, str] | None]
) -> list[LayerNode]:
    """Put a layer of type `kind` behind output 0 of each node for which `keys_of` gives its keys."""
    taken = {node.name for node in nodes}
    added = {
        Connection(node.name): node.derive(
            _fresh(f"{node.name}/{kind}_realized", taken), kind, Connection(node.name), **keys
        )
        for node in nodes
        if (keys := keys_of(node)) is not None
    }
    for node in nodes:
        node.inputs = [
            Connection(added[source].name) if source in added else source for source in node.inputs
        ]
    return [each for node in nodes for each in (node, added.get(Connection(node.name))) if each]


def add_flattens(nodes: list[LayerNode]) -> list[LayerNode]:
    return _append(
        nodes, "flatten", lambda node: {} if node.layer.flatten and not node.layer.distribute else None
    )


def add_activations(nodes: list[LayerNode]) -> list[LayerNode]:
    def keys_of(node: LayerNode) -> dict[str, str] | None:
        layer = node.layer
        return (
            None if layer.owns_activation or layer.activation == "none" else {"activation": layer.activation}
        )

    extended = _append(nodes, "activation", keys_of)
    for node, successor in pairwise(extended):
        if keys_of(node):
            successor.quantization = node.quantization
            node.quantization = node.layer.preactivation_quantization
    return extended


def add_losses(nodes: list[LayerNode], settings: ModelSettings) -> tuple[list[LayerNode], list[LayerNode]]:
    """Give each sink that takes no label the model's loss. Returns the nodes, and the sinks in their old order."""
    ends = sinks(nodes)
    loss = (settings.loss or "none").lower()
    if loss == "none":
        return nodes, ends
    if loss != "cross" and not getattr(LAYERS.find(loss), "takes_label", False):
        accepted = ["cross", *(name for name, layer in LAYERS.classes.items() if layer.takes_label)]
        raise settings.error("loss", f"unknown loss; {suggest(loss, accepted)}")
    nodes, taken, count = list(nodes), {node.name for node in nodes}, 0
    for position, end in enumerate(ends):
        if end.layer.takes_label:
            continue
        if loss != "cross":
            ends[position] = end.derive(_fresh(f"{loss}{count}", taken), loss, Connection(end.name))
            if end.quantization and loss.startswith("cross_"):
                ends[position].quantization = _PROBABILITY_QUANTIZATION
            nodes.append(ends[position])
        elif end.layer.owns_activation and end.layer.activation in ("softmax", "sigmoid") and end.inputs:
            fused = f"cross_{end.layer.activation}"
            ends[position] = end.derive(_fresh(f"{fused}{count}", taken), fused, end.inputs[0])
            ends[position].quantization = end.quantization
            nodes[nodes.index(end)] = ends[position]
        else:
            raise settings.error(
                "loss",
                f"needs 'activation = softmax' or 'sigmoid' on '{end.origin or end.name}' "
                f"({end.layer.section.location}), which no layer reads and so is an output",
            )
        count += 1
    return nodes, ends


def spread_model_keys(nodes: list[LayerNode], settings: ModelSettings) -> None:
    """Hand the keys of [Model] that are about losses to the loss layers that have no value of their own."""
    for key in ("label_smoothing", "class_weights", "calibrate", "decision_threshold", "positive_class"):
        if not settings.given(key):
            continue
        takers = [node for node in nodes if key in node.layer.properties()]
        if not takers:
            raise settings.error(key, "the model has no loss that takes it")
        for node in takers:
            section = node.layer.section
            section.entries.setdefault(key, settings.section.entries[key])
            node.layer = LAYERS.create(section)
