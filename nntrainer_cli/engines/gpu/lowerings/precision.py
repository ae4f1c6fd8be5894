"""Float16 storage, and reading the rows of a table in any storage."""

from nntrainer_cli.engines.gpu.lowerings.loss import sum_of_squares
from nntrainer_cli.engines.gpu.routines import all_float32, for_each, implements
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.arithmetic import RoundToHalf
from nntrainer_cli.ops.embedding import Lookup
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.half import CastFromHalf, CastToHalf
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.packed import Expand
from nntrainer_cli.ops.tensor import Tensor


@implements(CastToHalf, any_type=True)
def _cast_to_half(
    device: Device, kernel: CastToHalf, x: Tensor, halves: Tensor, squares: Tensor | None
) -> list[Launch] | None:
    cast = for_each(device, x.size, "precision.cast_to_half", count=x.size, x=x, halves=halves)
    return [cast, *(sum_of_squares(device, halves, squares) if squares else ())] if all_float32(x) else None


@implements(CastFromHalf, any_type=True)
def _cast_from_half(
    device: Device, kernel: CastFromHalf, halves: Tensor, factor: Tensor | None, y: Tensor
) -> Launch | None:
    cast = for_each(
        device, y.size, "precision.cast_from_half", count=y.size, halves=halves, factor=factor, y=y
    )
    return cast if all_float32(y) else None


@implements(RoundToHalf)
def _round_to_half(device: Device, kernel: RoundToHalf, x: Tensor, y: Tensor) -> Launch:
    return for_each(device, x.size, "precision.round_to_half", count=x.size, x=x, y=y)


def read_rows(
    device: Device,
    encoding: Encoding | None,
    indices: Tensor | None,
    table: Tensor,
    y: Tensor,
    first: int = 0,
    others: Tensor | None = None,
) -> Launch:
    storage, size = (encoding.storage, encoding.size) if encoding else ("FP32", table.size)
    sizes = {"count": y.size, "width": y.shape[-1], "height": size // y.shape[-1], "first": first}
    tensors = {"indices": indices, "table": table, "others": others, "y": y}
    return for_each(device, y.size, "precision.expand", STORAGE=storage, **sizes, **tensors)


@implements(Expand)
def _expand(device: Device, kernel: Expand, packed: Tensor, y: Tensor) -> Launch:
    return read_rows(device, kernel.encoding, None, packed, y)


@implements(Lookup)
def _lookup(
    device: Device, kernel: Lookup, indices: Tensor, table: Tensor, others: Tensor | None, y: Tensor
) -> Launch:
    return read_rows(device, kernel.encoding, indices, table, y, kernel.first, others)
