"""Joins a depthwise convolution with those of one cell around it, where no gradient needs the images between them."""

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.ops.channels_last import GATE, RESIDUAL, Convolve
from nntrainer_cli.ops.fused import Separable
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.window import Window


def _is_forward(call: Call) -> bool:
    kernel = call.kernel
    if not isinstance(kernel, Convolve) or call.inputs[GATE]:
        return False
    return not (kernel.transposed or kernel.bf16 or kernel.geometry.planar)


def _has_one_cell(call: Call) -> bool:
    assert isinstance(call.kernel, Convolve)
    return call.kernel.geometry.window == Window((1, 1)) and call.kernel.geometry.groups == 1


def _slides(call: Call) -> bool:
    """Whether it is depthwise, with a window that `can_slide` of csrc/conv_slide.h accepts."""
    assert isinstance(call.kernel, Convolve)
    geometry, window = call.kernel.geometry, call.kernel.geometry.window
    is_supported = (window.size, window.dilation) == ((3, 3), (1, 1)) and max(window.stride) <= 2
    return (
        is_supported and max(window.padding) <= 1 < geometry.groups == geometry.channels == geometry.filters
    )


def fuse_separable(schedule: Schedule, options: CompileOptions) -> None:
    """The joined call runs where the last of its parts did."""
    producers, sole_readers = schedule.producers(), schedule.get_sole_readers()
    changing = {tensor.buffer for call in schedule.calls for tensor in call.mutated}

    def before(call: Call) -> Call | None:
        """The convolution that makes this one's image for it alone, and that can wait for it."""
        image = call.inputs[0]
        maker = producers.get(image.buffer)
        if maker is None or not _is_forward(maker) or maker.inputs[RESIDUAL]:
            return None
        alone = maker.outputs[0] == image and image.buffer in sole_readers
        return maker if alone and changing.isdisjoint(tensor.buffer for tensor in maker.reads) else None

    for last in filter(_is_forward, schedule.calls):
        middle = before(last) if _has_one_cell(last) else None
        if middle is None or not _slides(middle):
            continue
        first = before(middle)
        parts = [first if first and _has_one_cell(first) else None, middle, last]
        weights = [tensor for part in parts for tensor in (part.inputs[1:RESIDUAL] if part else (None,) * 3)]
        last.inputs = ((parts[0] or middle).inputs[0], *weights, last.inputs[RESIDUAL])
        last.kernel = Separable(*(part and part.kernel for part in parts))  # type: ignore[arg-type]
    schedule.drop_dead_calls()
