"""Float16 storage, and kernels that read FP16 and quantised weights."""

from typing import Any

from nntrainer_cli.engines.native.routines import add_routine, implements
from nntrainer_cli.ops.arithmetic import RoundToHalf
from nntrainer_cli.ops.embedding import TableKernel
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.half import CastFromHalf, CastToHalf
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.linear import PackedMatMul
from nntrainer_cli.ops.packed import Expand
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES


@implements(CastToHalf, any_type=True)
def _cast_to_half(kernel: CastToHalf, x: Tensor, halves: Tensor, squares: Tensor | None) -> Launch | None:
    launch = Launch("cast_to_half", count=x.size, x=x, halves=halves, squares=squares)
    return launch if x.dtype == "float32" else None


@implements(CastFromHalf, any_type=True)
def _cast_from_half(kernel: CastFromHalf, halves: Tensor, factor: Tensor | None, y: Tensor) -> Launch | None:
    launch = Launch("cast_from_half", count=y.size, halves=halves, factor=factor, y=y)
    return launch if y.dtype == "float32" else None


def matrix_arguments(encoding: Encoding | None, matrix: Tensor) -> dict[str, Any]:
    """The arguments of `bind_matrix`. Without an `encoding`, `matrix` is float32."""
    if encoding is None:
        height, width = matrix.shape
        return {
            "storage": QUANTIZATION_TYPES["FP32"].native_id,
            "height": height,
            "width": width,
            "values": matrix,
        }
    width, storage = encoding.shape[-1], encoding.type.native_id
    return {"storage": storage, "height": encoding.size // width, "width": width, "packed": matrix}


def get_table_arguments(kernel: TableKernel, table: Tensor) -> dict[str, Any]:
    return {"first": kernel.first, **matrix_arguments(kernel.encoding, table)}


@implements(Expand)
def _expand(kernel: Expand, packed: Tensor, y: Tensor) -> Launch:
    return Launch("expand", **matrix_arguments(kernel.encoding, packed), y=y)


@implements(PackedMatMul)
def _packed_matmul(kernel: PackedMatMul, x: Tensor, packed: Tensor, bias: Tensor | None, y: Tensor) -> Launch:
    matrix = matrix_arguments(kernel.encoding, packed)
    if kernel.bf16:
        plain = {"transpose_a": False, "transpose_b": kernel.transposed, "activation": 0}
        return Launch("bf16_matmul", **matrix, **plain, m=x.shape[0], a=x, bias=bias, c=y)
    method = {"transposed": kernel.transposed, "by_dots": kernel.by_dots}
    return Launch("packed_matmul", **matrix, **method, m=x.shape[0], x=x, bias=bias, y=y)


add_routine(RoundToHalf, "round_to_half", "x[count] y")
