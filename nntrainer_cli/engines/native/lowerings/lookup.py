"""Reading by index."""

from typing import Any

from nntrainer_cli.engines.native.grid import AXES, axis_bits, grid_sizes
from nntrainer_cli.engines.native.lowerings.precision import get_table_arguments
from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.embedding import Gather, GatherGradient, Lookup, LookupGradient, ToIndices
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Tensor


@implements(ToIndices)
def _to_indices(kernel: ToIndices, x: Tensor, indices: Tensor) -> Launch:
    routine = "truncate_to_indices" if kernel.truncate else "to_indices"
    return Launch(routine, count=x.size, limit=kernel.limit, x=x, indices=indices).stopping_with(InputError)


def _picking(axis: int, table: Tensor, indices: Tensor, picked: Tensor) -> dict[str, Any]:
    sizes = {"axis": axis + AXES - len(table.shape), "limit": table.shape[axis], **grid_sizes(picked.shape)}
    return {**sizes, "index_axes": axis_bits(indices.shape), "indices": indices}


@implements(Gather)
def _gather(kernel: Gather, x: Tensor, indices: Tensor, y: Tensor) -> Launch | None:
    if len(x.shape) > AXES:
        return None
    return Launch("gather", **_picking(kernel.axis, x, indices, y), x=x, y=y).stopping_with(InputError)


@implements(GatherGradient)
def _gather_gradient(kernel: GatherGradient, dy: Tensor, indices: Tensor, dx: Tensor) -> Launch | None:
    if len(dx.shape) > AXES:
        return None
    arguments = _picking(kernel.axis, dx, indices, dy)
    return Launch("gather_gradient", **arguments, x=dy, y=dx).stopping_with(InputError)


@implements(Lookup)
def _lookup(
    kernel: Lookup, indices: Tensor, table: Tensor, others: Tensor | None, y: Tensor
) -> Launch | None:
    if kernel.strict and not kernel.encoding:  # an exported model then needs none of the decoders
        return _gather(Gather(0), table, indices.reshape(-1, 1), y.reshape(-1, table.shape[1]))
    operands = {"indices": indices, "others": others, "y": y}
    launch = Launch(
        "lookup", **get_table_arguments(kernel, table), strict=kernel.strict, m=indices.size, **operands
    )
    return launch.stopping_with(InputError) if kernel.strict else launch


add_routine(LookupGradient, "lookup_gradient", "indices[m] dy y[_,width]")
