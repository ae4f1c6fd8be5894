"""The values of an FP16 or quantised weight, for a kernel that cannot read its bytes."""

from dataclasses import dataclass

from nntrainer_cli.ops.blocks import BLOCK
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.kernel import Kernel
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


def decode(encoding: Encoding, packed: Array, start: int, values: Array) -> None:
    """Fill `values` with the elements from `start` on."""
    source, flat = encoding.over(packed), values.reshape(-1)
    for at in range(0, flat.size, BLOCK):
        flat[at : at + BLOCK] = source(start + at, min(BLOCK, flat.size - at))


@dataclass(frozen=True)
class Expand(Kernel):
    """The whole weight, in its declared shape."""

    encoding: Encoding
    dtype: str = "float32"
    differentiable = False
    converts = True

    def outputs(self, packed: Tensor) -> list[Spec]:
        return [Spec(self.encoding.shape, self.dtype)]

    def run(self, packed: Array, y: Array) -> None:
        decode(self.encoding, packed, 0, y)
