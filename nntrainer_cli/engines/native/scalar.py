"""The float32 launches of a microcontroller, which has routines of its own for convolution and the matmul."""

from collections.abc import Iterable, Iterator
from typing import cast

from nntrainer_cli.engines.native.lowerings.activation import ACTIVATION_CODES
from nntrainer_cli.ops.launch import Launch

_CONVOLUTION_ALGORITHMS = ("depthwise", "gemm", "unfolded", "winograd")
#: The activations in the epilogue of csrc/scalar_gemm.c. A model that has no others then links no others.
_CLAMPS = tuple(ACTIVATION_CODES[name] for name in ("none", "relu", "relu6"))


def to_scalar_launches(launches: Iterable[Launch]) -> Iterator[Launch]:
    for launch in launches:
        algorithm, _, task = launch.routine.partition("_")
        arguments = launch.arguments
        if algorithm in _CONVOLUTION_ALGORITHMS and task in ("convolution", "filter_gradient"):
            yield Launch(
                f"scalar_{task}", **{name: each for name, each in arguments.items() if name != "side"}
            )
        elif launch.routine == "matmul" and arguments["activation"] not in _CLAMPS:
            count, y = cast(int, arguments["m"]) * cast(int, arguments["n"]), arguments["c"]
            yield Launch("matmul", **arguments | {"activation": ACTIVATION_CODES["none"]})
            yield Launch("activation", count=count, function=arguments["activation"], x=y, y=y)
        else:
            yield launch
