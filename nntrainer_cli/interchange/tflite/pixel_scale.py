"""Finding the scale of an image input in a TFLite file: in its metadata, or from its quantization range."""

from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from nntrainer_cli.data.pixel_scale import IMAGENET_SCALE, PixelScale
from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.tflite.file import CORRUPTION_ERRORS, Graph, find_field, reason

#: Field indices in metadata_schema.fbs, for which the package `tflite` has no classes.
_SUBGRAPH_METADATA, _INPUT_TENSOR_METADATA, _PROCESS_UNITS = 3, 2, 4
_OPTIONS_TYPE, _OPTIONS, _MEAN, _STD = 0, 1, 0, 1
_NORMALIZATION_OPTIONS = 1
_MAX_TABLE_COUNT = 1024
_CONVENTIONAL_SCALES = (
    *(PixelScale.from_range(*bounds) for bounds in ((0, 1), (-1, 1), (0, 255), (-128, 127))),
    IMAGENET_SCALE,
)
#: Calibration images may lack pure black or white. As a fraction of the quantization range.
_RANGE_TOLERANCE = 0.05


def _read_tables(table: Any, field_index: int) -> list[Any]:
    if not (offset := find_field(table, field_index)):
        return []
    start, count = table.Vector(offset), min(table.VectorLen(offset), _MAX_TABLE_COUNT)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(count)]


def _read_floats(table: Any, field_index: int, channel_count: int) -> tuple[float, ...]:
    offset = find_field(table, field_index)
    values = table.GetVectorAsNumpy(number_types.Float32Flags, offset) if offset else np.zeros(0)
    if len(values) not in (1, channel_count) or not np.isfinite(values).all():
        raise ValueError(f"expected a finite mean and std for each of {channel_count} channel(s), or for all")
    return tuple(value / 255 for value in values.tolist())


def _read_normalization(metadata: bytes, channel_count: int) -> PixelScale | None:
    """Return the `NormalizationOptions` of the first input, which apply to pixels from 0 to 255."""
    tables = [Table(metadata, int.from_bytes(metadata[:4], "little"))]
    for field_index in (_SUBGRAPH_METADATA, _INPUT_TENSOR_METADATA, _PROCESS_UNITS):
        tables = _read_tables(tables[0], field_index) if tables else []
    for unit in tables:
        type_offset, options_offset = find_field(unit, _OPTIONS_TYPE), find_field(unit, _OPTIONS)
        if type_offset and options_offset and metadata[unit.Pos + type_offset] == _NORMALIZATION_OPTIONS:
            options = Table(metadata, unit.Indirect(unit.Pos + options_offset))
            scale = PixelScale(*(_read_floats(options, index, channel_count) for index in (_MEAN, _STD)))
            if min(scale.std) < 1e-30:
                raise ValueError(f"expected a positive std, not {255 * min(scale.std):g}")
            return scale
    return None


def find_pixel_scale(graph: Graph) -> PixelScale | None:
    """Return the scale of the first input, which is an image, or None if the file does not determine it."""
    tensor, stated = graph.inputs[0], None
    try:
        if metadata := graph.read_metadata("TFLITE_METADATA"):
            stated = _read_normalization(metadata, tensor.shape[3])
    except CORRUPTION_ERRORS as error:
        raise InputError(
            f"{graph.file.path}: TFLITE_METADATA is corrupt: {reason(error)}; "
            "'nntrainer import --pixel-scale' does not read it"
        ) from None
    if not tensor.is_quantised:
        return stated if tensor.type == "float32" else None
    low, high = tensor.bounds()
    tolerance = _RANGE_TOLERANCE * (high - low)
    # Some quantised models state mean 0 and std 1, which describes their codes and not the dequantised input.
    if stated and all(low - tolerance <= bound <= high + tolerance for bound in stated.compute_range()):
        return stated
    if tensor.dtype.itemsize > 1:  # int16 is symmetric, so 0..1 and -1..1 have the same range
        return None
    for scale in _CONVENTIONAL_SCALES:
        matches = np.allclose(scale.compute_range(), (low, high), rtol=0, atol=tolerance)
        if matches and len(scale.mean) in (1, tensor.shape[3]):
            return scale
    return None
