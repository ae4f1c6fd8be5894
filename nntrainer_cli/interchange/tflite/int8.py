"""Which operators of a quantized file keep their integer arithmetic under `compute_type = INT8`."""

from collections.abc import Iterable

import numpy as np

from nntrainer_cli.config.limits import MAX_SCALE, MIN_SCALE
from nntrainer_cli.interchange.tflite.file import Operator, Tensor
from nntrainer_cli.ops.tensor import Array

#: For each operator with weights: the positions of its input and its bias, and the weights' axis of output channels.
WEIGHTED_OPERANDS = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
}
#: These give some of their inputs' codes, in another order or clamped.
SELECTING_KINDS = {
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "CONCATENATION", "SPLIT", "SLICE", "STRIDED_SLICE"),
    *("PAD", "PADV2", "RELU6", "MAXIMUM", "MINIMUM", "MAX_POOL_2D", "REDUCE_MAX", "RESIZE_NEAREST_NEIGHBOR"),
}
#: TFLite Micro assumes that these keep their inputs' quantization.
_SCALE_PRESERVING_KINDS = SELECTING_KINDS | {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
#: TFLite Micro assumes that these have the given quantization of their result.
_FIXED_QUANTIZATIONS = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}


def has_int8_results(operators: Iterable[Operator]) -> bool:
    return any(tensor.type == "int8" for operator in operators for tensor in operator.outputs)


def get_quantization(tensor: Tensor) -> tuple[float, int] | None:
    """Return the scale and zero point of an 8-bit tensor with a single scale. A uint8 code is an int8 one plus 128."""
    if tensor.type not in ("int8", "uint8") or tensor.scales.size != 1 or tensor.zeros.size > 1:
        return None
    scale, zero_point = float(tensor.scales[0]), int(tensor.zeros.sum()) - 128 * (tensor.type == "uint8")
    return (scale, zero_point) if MIN_SCALE <= scale <= MAX_SCALE and -128 <= zero_point <= 127 else None


def get_data_tensors(operator: Operator) -> list[Tensor]:
    """Return the inputs and the outputs that hold the operator's data: no weights, shapes, axes or indices."""
    inputs = operator.inputs
    if operator.kind in WEIGHTED_OPERANDS:
        inputs = inputs[WEIGHTED_OPERANDS[operator.kind][0] :][:1]
    return [
        t for t in (*inputs, *operator.outputs) if t and (t.scales.size or t.type not in ("int32", "int64"))
    ]


def _find_weight_obstacle(operator: Operator) -> str | None:
    _, bias_position, channel_axis = WEIGHTED_OPERANDS[operator.kind]
    weight, bias = [*operator.inputs, None, None][1], [*operator.inputs, None, None][bias_position]
    if not weight or weight.type != "int8" or not weight.data[1] or (bias and bias.type != "int32"):
        return "weights other than int8, or a bias other than int32"
    if weight.zeros.any() or (bias and bias.zeros.any()):
        return "weights whose zero point is not 0"
    is_by_channel = weight.scales.size == 1 or weight.axis == channel_axis
    if not (weight.scales.size and is_by_channel and (weight.scales >= 0).all()):
        return "weights without a scale for each output channel"
    return None


def find_obstacle(operator: Operator) -> str | None:
    """Return why the operator's types or scales have no exact form under INT8, if they have none."""
    tensors = get_data_tensors(operator)
    if operator.kind in ("QUANTIZE", "DEQUANTIZE"):
        tensors = [tensor for tensor in tensors if not tensor.type.startswith("float")]
    elif other_types := {tensor.type for tensor in tensors} - {"int8"}:
        return f"arithmetic in {min(other_types)}"
    quantizations = [get_quantization(tensor) for tensor in tensors]
    if None in quantizations:
        tensor = tensors[quantizations.index(None)]
        return f"{tensor.type} codes" + " without one valid scale and zero point" * ("int8" in tensor.type)
    if operator.kind in WEIGHTED_OPERANDS:
        return _find_weight_obstacle(operator)
    if operator.kind in _SCALE_PRESERVING_KINDS and len(set(quantizations)) > 1:
        return "a change of scale, which TFLite Micro ignores or rejects"
    if operator.kind in _FIXED_QUANTIZATIONS and quantizations[-1] != _FIXED_QUANTIZATIONS[operator.kind]:
        return "a result whose scale is not the one that TFLite prescribes"
    return None


def get_weight_scales(operator: Operator) -> Array:
    """Return the scale of each output channel of an int8 operator with weights."""
    weight = operator.inputs[1]
    assert weight is not None
    channel_count = weight.shape[WEIGHTED_OPERANDS[operator.kind][2]]
    return np.broadcast_to(weight.scales, channel_count)
