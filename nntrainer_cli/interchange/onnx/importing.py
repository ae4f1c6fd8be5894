"""`import` of an ONNX model."""

from collections.abc import Sequence
from pathlib import Path

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.pixel_scale import PixelScale
from nntrainer_cli.formats.weights import weight_files
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.interchange.ir.result import ImportResult, model_and_weights
from nntrainer_cli.interchange.ir.saving import save_converted
from nntrainer_cli.interchange.onnx.reading.model import convert, read_onnx
from nntrainer_cli.interchange.onnx.reading.runtime import onnx_runtime


def import_onnx(
    source: Path,
    target: Path,
    force: bool,
    input_shapes: Sequence[Dims] = (),
    verify: bool = False,
    no_verify: bool = False,
    pixel_scale: PixelScale | None = None,
) -> ImportResult:
    """Nothing is written unless the model converts, compiles and, if compared, agrees with ONNX Runtime.

    `verify` demands that comparison, and `no_verify` skips it. By default it is made where it can be.
    """
    model, weights = model_and_weights(target)
    proto, sources = read_onnx(source)
    check_targets([model, *weight_files(weights)], None, sources, force)
    peer = None if no_verify else onnx_runtime(proto)
    converted = convert(proto, source, input_shapes)
    converted.record_pixel_scale(pixel_scale, None, source)
    return save_converted(converted, source, model, weights, peer, verify)
