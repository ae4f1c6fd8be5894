"""Labels that are shaped like an image follow the layers that mirror or shift it in training."""

from collections.abc import Callable

from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.graph.pixel_grid import pixel_grid
from nntrainer_cli.ops.tensor import Tensor


def find_movers(nodes: list[LayerNode]) -> None:
    """Set `moved_by` for each node that takes a label. `nodes` are sorted and finalized."""
    before: dict[str, tuple[LayerNode, ...]] = {}
    parallel: set[str] = set()  # the nodes that join branches which are moved differently
    for node in nodes:
        paths = sorted((before[source.name] for source in node.inputs), key=len) or [()]
        is_parallel = any(source.name in parallel for source in node.inputs)
        if is_parallel or any(path != paths[-1][: len(path)] for path in paths):
            parallel.add(node.name)
        before[node.name] = paths[-1] + (node,) * node.layer.moves_pixels
        if not node.layer.takes_label:
            continue
        node.moved_by = []
        for mover in before[node.name]:
            grid = pixel_grid(mover.input_dims[0], node.output_dims[0], node.head == "classes")
            is_fixed = grid and (grid[3] > 1 or node.layer.takes_class_ids or node.name in parallel)
            if is_fixed or node.label_dims != node.output_dims[0]:
                raise mover.layer.error(
                    "type",
                    f"moves the image, and the label of '{node.origin or node.name}' ({node.label_dims}) "
                    "cannot follow it here; use 'flip' or 'shift' in [train_set] instead",
                )
            node.moved_by += [(mover, grid)] if grid else []


def moved_label(node: LayerNode, label: Tensor, move: Callable[[LayerNode, Tensor], Tensor]) -> Tensor:
    """`move` traces a layer on the label, with the random numbers that it drew for the image."""
    shape = label.shape
    for mover, grid in node.moved_by:
        label = move(mover, label.reshape(shape[0], *grid[:3]))
    return label.reshape(*shape)
