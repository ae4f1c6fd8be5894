"""For a microcontroller: `log_mel` takes its tables from flash, and a model's clip from the caller, frame by frame."""

from dataclasses import dataclass, replace

import numpy as np

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.ops.audio import LogMel
from nntrainer_cli.ops.framed_audio import CLIP_READER_BYTES, FramedLogMel, StreamedLogMel, create_tables
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


@dataclass(frozen=True)
class _Tables:
    """The contents of derived constants."""

    kernel: LogMel

    def get_weights(self) -> list[Weight]:
        return []

    def get_specs(self) -> list[Spec]:
        return [Spec(table.shape, table.dtype) for table in create_tables(self.kernel)]

    def estimate_memory(self) -> int:
        return 0

    def fill(self, get_source: object, *constants: Array) -> None:
        for constant, table in zip(constants, create_tables(self.kernel), strict=True):
            constant[...] = table


def read_frames(schedule: Schedule, options: CompileOptions) -> None:
    """An input buffer that only a `LogMel` reads becomes a tensor of readers, and that call moves to the front.

    A reader can fail, and by then no weight must have changed.
    """
    sole_readers, streamed = schedule.get_sole_readers(), []
    positions = {
        x.buffer: index for index, x in enumerate(schedule.input_buffers) if x.buffer.kind == "input"
    }
    for call in schedule.restart():
        if not isinstance(call.kernel, LogMel):
            schedule.calls.append(call)
            continue
        (x,) = call.inputs
        tables = options.parameters.request_derived(_Tables(call.kernel), call.layer)
        if x.buffer not in positions or x.buffer not in sole_readers:
            schedule.calls.append(
                replace(call, kernel=FramedLogMel(call.kernel, x.shape[1]), inputs=(x, *tables))
            )
            continue
        clip_count = schedule.input_buffers[positions[x.buffer]].shape[0]
        spec = Spec((clip_count, CLIP_READER_BYTES), np.uint8)
        readers = Tensor.new(x.buffer.name, "input", spec, x.buffer.layer)
        schedule.input_buffers[positions[x.buffer]] = readers
        kernel = StreamedLogMel(call.kernel, x.shape[1], x.shape[0] // clip_count)
        streamed.append(replace(call, kernel=kernel, inputs=(readers, *tables)))
    schedule.calls[:0] = streamed
