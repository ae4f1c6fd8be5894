"""The launches of matmuls whose operands are rounded to bfloat16. Each function takes the float32 launch."""

from typing import Any

from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES


def on_rounded_copies(launch: Launch, *operands: str) -> list[Launch]:
    """For a float32 routine that moves less memory than a plain matmul would."""
    roundings = []
    for name in operands:
        x = launch.arguments[name]
        assert isinstance(x, Tensor)
        launch.arguments[name] = y = temporary(*x.shape)
        roundings.append(Launch("bf16_round", count=x.size, x=x, y=y))
    return [*roundings, launch]


def matmul(plain: Launch) -> Launch:
    """`bf16_matmul` serves every storage type of b, so float32 is named as one."""
    arguments: dict[str, Any] = dict(plain.arguments)
    b, *_ = [arguments.pop(name) for name in ("b", "n", "k", "panel")]
    height, width = b.shape
    storage = QUANTIZATION_TYPES["FP32"].native_id
    return Launch("bf16_matmul", storage=storage, height=height, width=width, values=b, **arguments)
