"""An int8 model in ONNX's QDQ form: float32 operators between QuantizeLinear and DequantizeLinear pairs."""

from collections.abc import Mapping

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.graph.int8 import QUANTIZE_HINT
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.interchange.onnx.writing.writer import Writer, translates
from nntrainer_cli.ops.encoding import Encoded
from nntrainer_cli.ops.int8 import FakeQuantize
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.tensor import Tensor


@translates(FakeQuantize)
def _write_rounding(writer: Writer, kernel: FakeQuantize, call: Call) -> str:
    parameters = writer.constant(kernel.scale), writer.constant(kernel.zero_point, dtype=np.int8)
    codes = writer.op("QuantizeLinear", *writer.values(call), *parameters)
    return writer.op("DequantizeLinear", codes, *parameters)


def write_weight_codes(
    writer: Writer, tensors: Mapping[Weight, Tensor], sources: Mapping[str, WeightSource]
) -> None:
    """Define each int8 weight of `tensors` as its codes, dequantized with a scale for each output channel."""
    for weight, tensor in tensors.items():
        if not weight.has_int8_codes or weight.name not in sources:  # A merged LoRA adapter has no codes.
            continue
        source = sources[weight.name]
        if not (isinstance(source, Encoded) and source.encoding.storage == weight.file_type):
            raise InputError(
                f"'{weight.name}' holds no int8 codes for each output channel", hint=QUANTIZE_HINT
            )
        writer.layer, scales = weight.name, source.checked_scales()
        codes = source.codes(0, weight.size).view(np.int8).reshape(weight.shape)
        inputs = (
            writer.constant(codes, dtype=np.int8),
            writer.constant(scales),
            writer.constant(np.zeros(len(scales)), dtype=np.int8),
        )
        axis = 0 if source.encoding.type.scale_axis == 0 else len(weight.shape) - 1
        writer.define(tensor, writer.op("DequantizeLinear", *inputs, axis=axis))
