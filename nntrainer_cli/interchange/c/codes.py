"""The inputs and outputs that the arena holds as int8 codes.

The library converts them from and to the caller's floats, so the arena needs no float copy of them.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nntrainer_cli.config.values import Dims
from nntrainer_cli.interchange.c import text
from nntrainer_cli.ops.elementwise import Permute
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Tensor

if TYPE_CHECKING:
    from nntrainer_cli.ops.int8 import Quantization


class Codes(NamedTuple):
    """As `Codes` in library/plan.h."""

    quantization: Quantization
    dims: Dims
    #: Whether the axes are stored as (height, width, channel), and not as declared.
    is_transposed: bool

    @property
    def channel_count(self) -> int:
        """The number of channels, or 1 if an image of one pixel makes their order irrelevant."""
        return self.dims.channel if self.dims.size > self.dims.channel else 1

    @property
    def is_channels_last(self) -> bool:
        return self.is_transposed or self.channel_count == 1

    def format_entry(self) -> str:
        scale, zero_point = self.quantization
        return text.braces([text.single(scale), zero_point, self.channel_count, int(self.is_transposed)])


class Boundary(NamedTuple):
    """For each input buffer and each result of a schedule, its codes, or None if it is not converted."""

    inputs: Sequence[Codes | None]
    outputs: Sequence[Codes | None]
    #: For the inputs of the body (body.py), if the model has one.
    body_inputs: Sequence[Codes | None] = ()

    @property
    def has_only_codes(self) -> bool:
        return all((*self.inputs, *self.outputs))

    def get_template_values(self) -> dict[str, object]:
        """Return the scales and the zero points for include/model.h."""
        values: dict[str, object] = {}
        for side, all_codes in (("input", self.inputs), ("output", self.outputs)):
            if quantizations := [codes.quantization for codes in all_codes if codes]:
                scales = [text.single(each.scale) for each in quantizations]
                zero_points = [each.zero_point for each in quantizations]
                values |= {f"{side}_scale": scales[0], f"{side}_scales": text.braces(scales)}
                values |= {
                    f"{side}_zero_point": zero_points[0],
                    f"{side}_zero_points": text.braces(zero_points),
                }
        return values


def _transposes(call: Call | None, row_count: int) -> bool:
    """Whether `call` transposes its one sample as a matrix of `row_count` rows."""
    return bool(call and call.kernel == Permute((0, 2, 1)) and call.inputs[0].shape[:2] == (1, row_count))


def strip_input_conversions(schedule: Schedule, input_dims: Sequence[Dims]) -> list[Codes | None]:
    """Remove the calls that only quantize and transpose an input of one sample. Their results become the inputs."""
    from nntrainer_cli.ops.int8 import Quantize

    readers, inputs = schedule.get_sole_readers(), list[Codes | None]()
    for index, (x, dims) in enumerate(zip(schedule.input_buffers, input_dims, strict=False)):
        call = readers.get(x.buffer)
        if not (call and isinstance(call.kernel, Quantize)):
            inputs.append(None)
            continue
        following = readers.get(call.outputs[0].buffer)
        inputs.append(Codes(call.kernel.output, dims, _transposes(following, dims.channel)))
        schedule.calls.remove(call)
        if following and _transposes(following, dims.channel):
            schedule.calls.remove(call := following)
        schedule.input_buffers[index] = call.outputs[0]
    return inputs


def strip_output_conversions(schedule: Schedule, output_dims: Sequence[Dims]) -> list[Codes | None]:
    """Remove the calls that only transpose and dequantize a result of one sample. Their inputs become the results."""
    from nntrainer_cli.ops.int8 import Dequantize

    producers, outputs = schedule.producers(), list[Codes | None]()
    for (name, y), dims in zip(schedule.results.items(), output_dims, strict=True):
        call = producers.get(y.buffer)
        if not (call and isinstance(call.kernel, Dequantize)):
            outputs.append(None)
            continue
        codes: Tensor = call.inputs[0]
        previous = producers.get(codes.buffer)
        is_transposed = _transposes(previous, dims.height * dims.width)
        outputs.append(Codes(call.kernel.input, dims, is_transposed))
        schedule.results[name] = previous.inputs[0] if previous and is_transposed else codes
    schedule.drop_dead_calls()
    return outputs
