"""The shapes of the file's inputs and outputs, in which images are channels-last."""

from collections.abc import Mapping
from typing import NamedTuple

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.pixel_scale import is_image_shape
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.tflite.writing.writer import CHANNELS_LAST, Order
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Buffer, Shape, Tensor

_DECLARED = (0, 1, 2, 3)


class FileTensor(NamedTuple):
    shape: Shape
    #: The declared axes, in the file's order.
    order: Order


def describe_tensor(dims: Dims, is_channels_last: bool = False) -> FileTensor:
    """With `is_channels_last`, the model itself declares `dims` as H:W:C."""
    if is_channels_last:
        return FileTensor((1, *dims), _DECLARED)
    is_vector = dims.channel == dims.height == 1
    return FileTensor(
        (1, dims.width) if is_vector else (1, dims.height, dims.width, dims.channel), CHANNELS_LAST
    )


def _keeps_rows(call: Call) -> bool:
    return (call.kernel.element_wise or call.kernel.row_wise) and len(call.reads) == 1


def _is_channels_last_input(x: Tensor, readers: Mapping[Buffer, list[Call]]) -> bool:
    """Whether `x` is an image only as H:W:C, and is first permuted to C:H:W, as a .tflite backbone's input is."""
    expected = Permute(CHANNELS_LAST).inverse(), x.shape
    if is_image_shape(x.shape[1:]) or not is_image_shape((x.shape[3], *x.shape[1:3])):
        return False
    while len(calls := readers[x.buffer]) == 1 and _keeps_rows(calls[0]):
        x = calls[0].outputs[0]
    return bool(calls) and all((call.kernel, call.reads[0].shape) == expected for call in calls)


def _find_final_permute(y: Tensor, producers: Mapping[Buffer, Call]) -> Call | None:
    """Return the call that permuted the output `y` from C:H:W to H:W:C, if one did."""
    call = producers.get(y.buffer)
    while call and _keeps_rows(call):
        call = producers.get(call.reads[0].buffer)
    return (
        call if call and (call.kernel, call.outputs[0].shape) == (Permute(CHANNELS_LAST), y.shape) else None
    )


def describe_boundary(graph: NetworkGraph, schedule: Schedule) -> tuple[list[FileTensor], list[FileTensor]]:
    """Return the file's inputs and outputs. `schedule` is the float32 trace of `graph`.

    An output is already H:W:C if it has a mask's classes, or was permuted back in a model whose input is H:W:C.
    """
    readers, producers = schedule.readers(), schedule.producers()
    flags = [_is_channels_last_input(x, readers) for x in schedule.input_buffers]
    inputs = [
        describe_tensor(Dims(*x.shape[1:]), flag)
        for x, flag in zip(schedule.input_buffers, flags, strict=True)
    ]
    outputs = []
    for y in schedule.results.values():
        call = _find_final_permute(y, producers)
        is_channels_last = call is not None and (any(flags) or graph.by_name[call.layer].layer.labels_pixels)
        outputs.append(describe_tensor(Dims(*y.shape[1:]), is_channels_last))
    return inputs, outputs
