"""Lets LiteRT resize the batch of a graph that was written for one sample, where that cannot mix samples."""

from collections.abc import Sequence

from nntrainer_cli.interchange.tflite.writing.node import Node, create_integers

_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
#: The position of the input that has the size of the result's first axis, where -1 stands for the whole batch.
_SIZE_INPUTS = {"RESHAPE": 1, "SLICE": 2}


def _keeps_batch_axis(node: Node) -> bool:
    """Whether the first axis of `node` is that of its variable inputs, and each sample is computed on its own."""
    variables = [x for x in node.inputs if x.data is None]
    if len(node.shape) < 2 or node.shape[0] != 1 or node.description.startswith("log_mel"):
        return False
    if node.kind != "RESHAPE" and any(len(x.shape) != len(node.shape) for x in variables):
        return False
    match node.kind:
        case "TRANSPOSE_CONV":  # Its output's shape is a constant.
            return False
        case "CONCATENATION":
            return len(variables) == len(node.inputs)
        case "BATCH_MATMUL":
            return len(node.shape) > 2
        case "GATHER":
            return len(variables) == 1 and (variables[0] is node.inputs[1]) == (node.options["Axis"] == 0)
        case "TRANSPOSE":
            return _get_integers(node.inputs[1])[0] == 0
    if node.kind in _REDUCTIONS:
        return 0 not in _get_integers(node.inputs[1])
    return bool(variables) or not node.kind


def _get_integers(constant: Node) -> list[int]:
    assert constant.data is not None
    return [*constant.data.tolist()]


def open_batch_axis(nodes: Sequence[Node]) -> bool:
    """If every operator among `nodes` works for any batch size, make their operands allow it and return True."""
    if not all(_keeps_batch_axis(node) for node in nodes if node.data is None):
        return False
    for node in nodes:
        if position := _SIZE_INPUTS.get(node.kind):
            node.inputs = *node.inputs[:position], create_integers((-1, *node.shape[1:]))
    return True
