"""Matmuls: plain, fused, batched, by heads and with encoded weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from nntrainer_cli.engines.gpu.lowerings.update import rule_arguments
from nntrainer_cli.engines.gpu.routines import get_subgroup_arguments, implements
from nntrainer_cli.engines.gpu.tiles import PLAIN, get_bf16_macros, tiled
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.arithmetic import BatchedMatMul
from nntrainer_cli.ops.attention import HeadMix, HeadScores
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.fused import FusedMatMul, UpdateFromMatMul
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.linear import MatMul, PackedMatMul
from nntrainer_cli.ops.tensor import Tensor


class _Matrices(NamedTuple):
    """Matrices within a tensor: how many elements apart their rows are, and they themselves along two axes."""

    tensor: Tensor
    row: int
    inner: int = 0
    outer: int = 0
    transposed: bool = False

    def strides(self, name: str) -> dict[str, Any]:
        return {f"{name}_row": self.row, f"{name}_inner": self.inner, f"{name}_outer": self.outer}

    @property
    def whole(self) -> bool:
        """Whether every row of every matrix is made of aligned vec4s."""
        return self.row % 4 == self.inner % 4 == 0


def _stacked(x: Tensor, transposed: bool = False) -> _Matrices:
    """[outer, inner, rows, columns], where an axis of size 1 is repeated."""
    outer, inner, rows, columns = x.shape
    return _Matrices(
        x, columns, rows * columns * (inner > 1), inner * rows * columns * (outer > 1), transposed
    )


def _heads(x: Tensor, heads: int, transposed: bool = False) -> _Matrices:
    _, steps, width = x.shape
    return _Matrices(x, width, width // heads, steps * width, transposed)


def _convert_matmul(
    device: Device,
    sizes: tuple[int, int, int],
    a: _Matrices,
    b: _Matrices,
    y: _Matrices,
    epilogue: Mapping[str, Any] = PLAIN,
    inner: int = 1,
    factor: float = 1.0,
    **more: Any,
) -> list[Launch]:
    m, n, k = sizes
    arguments = {"m": m, "n": n, "k": k, "inner": inner, "factor": float(factor), **y.strides("y"), **more}
    for name, x in (("a", a), ("b", b)):
        arguments |= {f"TRANSPOSE_{name.upper()}": x.transposed, f"WHOLE_{name.upper()}": x.whole}
        arguments |= {name: x.tensor, **x.strides(name)}
    return tiled(device, "dense.gemm", sizes, y.tensor.size // (m * n), y.tensor, epilogue, arguments)


def single(
    device: Device,
    kernel: MatMul,
    a: Tensor,
    b: Tensor,
    y: Tensor,
    epilogue: Mapping[str, Any] = PLAIN,
    encoding: Encoding | None = None,
) -> list[Launch]:
    """y = a @ b, where b may be the bytes of an encoded matrix."""
    b_shape = encoding.shape if encoding else b.shape
    m, k = a.shape[::-1] if kernel.transpose_a else a.shape
    n = y.size // m
    formats = ({"STORAGE": encoding.storage} if encoding else {}) | get_bf16_macros(kernel.bf16)
    if m == 1 and kernel.transpose_b and "ADAM" not in epilogue:
        arguments = get_subgroup_arguments(device, n, k) | {"STORAGE": "FP32"} | formats | dict(epilogue)
        return [Launch("row_gemm.dots", WHOLE_Y=False, a=a, b=b, y=y, **arguments)]
    left = _Matrices(a, a.shape[1], transposed=kernel.transpose_a)
    right = _Matrices(b, b_shape[1], transposed=kernel.transpose_b)
    return _convert_matmul(
        device, (m, n, k), left, right, _Matrices(y.reshape(m, n), n), epilogue, 1, 1.0, **formats
    )


@implements(MatMul)
def _matmul(
    device: Device, kernel: MatMul, a: Tensor, b: Tensor, bias: Tensor | None, y: Tensor
) -> list[Launch]:
    return single(device, kernel, a, b, y, PLAIN | {"shift": bias})


@implements(FusedMatMul)
def _fused(device: Device, kernel: FusedMatMul, a: Tensor, b: Tensor, *others: Any) -> list[Launch]:
    bias, residual, gate, y = others
    epilogue = PLAIN | {
        "FUNCTION": f"{kernel.activation}_value",
        "shift": bias,
        "residual": residual,
        "gate": gate,
    }
    return single(device, kernel.matmul, a, b, y, epilogue)


@implements(UpdateFromMatMul)
def _update(device: Device, kernel: UpdateFromMatMul, a: Tensor, b: Tensor, *others: Any) -> list[Launch]:
    step, weight, *state = others
    return single(device, kernel.matmul, a, b, weight, rule_arguments(kernel.update, step, *state))


@implements(PackedMatMul)
def _packed(device: Device, kernel: PackedMatMul, a: Tensor, packed: Tensor, *others: Any) -> list[Launch]:
    bias, y = others
    return single(
        device,
        MatMul(False, kernel.transposed, kernel.bf16),
        a,
        packed,
        y,
        PLAIN | {"shift": bias},
        kernel.encoding,
    )


@implements(BatchedMatMul)
def _batched(device: Device, kernel: BatchedMatMul, a: Tensor, b: Tensor, y: Tensor) -> list[Launch]:
    operands = _stacked(a, kernel.transpose_a), _stacked(b, kernel.transpose_b)
    return _convert_matmul(device, kernel.sizes(a, b), *operands, _stacked(y), inner=y.shape[1])


@implements(HeadScores)
def _scores(device: Device, kernel: HeadScores, q: Tensor, k: Tensor, y: Tensor) -> list[Launch]:
    operands = _heads(q, kernel.heads), _heads(k, kernel.heads, True), _stacked(y)
    return _convert_matmul(device, kernel.sizes(q, k), *operands, PLAIN, kernel.heads, kernel.scale)


@implements(HeadMix)
def _mix(device: Device, kernel: HeadMix, weights: Tensor, v: Tensor, y: Tensor) -> list[Launch]:
    heads = weights.shape[1]
    operands = _stacked(weights, kernel.transposed), _heads(v, heads), _heads(y, heads)
    return _convert_matmul(device, kernel.sizes(weights, v), *operands, PLAIN, heads, kernel.scale)
