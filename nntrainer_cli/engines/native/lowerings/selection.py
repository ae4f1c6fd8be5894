"""Comparing, choosing and clipping."""

from nntrainer_cli.engines.native.grid import broadcast_grid
from nntrainer_cli.engines.native.lowerings.arithmetic import binary
from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.selection import Clip, Compare, Where
from nntrainer_cli.ops.tensor import Tensor


@implements(Compare)
def _compare(kernel: Compare, a: Tensor, b: Tensor, y: Tensor) -> Launch | None:
    return binary(kernel.relation, a, b, y)


@implements(Where)
def _where(kernel: Where, condition: Tensor, a: Tensor | None, b: Tensor | None, y: Tensor) -> Launch | None:
    grid = broadcast_grid(y, condition=condition, a=a, b=b)
    name = "flags" if condition.dtype == "uint8" else "condition"
    return Launch("where", **grid, **{name: condition}, a=a, b=b, y=y) if grid else None


add_routine(Clip, "clip", "x[count] y within")
