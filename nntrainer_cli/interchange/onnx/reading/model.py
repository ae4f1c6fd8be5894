"""Reading an ONNX file, and what concerns the model as a whole: its inputs, its batch size, its metadata."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from nntrainer_cli.config.limits import MAX_LAYERS
from nntrainer_cli.config.values import Dims, format_size
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.interchange.ir.converted import Converted, GraphInput
from nntrainer_cli.interchange.ir.node import Value
from nntrainer_cli.interchange.ir.sections import Written, write_sections
from nntrainer_cli.interchange.metadata import METADATA_KEY, parse_metadata
from nntrainer_cli.interchange.onnx.reading.walk import (
    CORRUPTION_ERRORS,
    Stored,
    is_supported,
    layers_of,
    opset_of,
)
from nntrainer_cli.ops.tensor import Shape

#: Protobuf's own limit, which also bounds a model with its external data.
MAX_MODEL_BYTES = 2**31 - 1
MAX_NODES = 5 * MAX_LAYERS
#: A free batch size is tried as each of these in the graph's arithmetic on shapes. The layers must come out alike.
_SOME_BATCHES = (5, 2)
_INPUT_TYPES = ("FLOAT", "DOUBLE", "BOOL", "UINT8", "INT32", "INT64")


def read_onnx(path: Path) -> tuple[ModelProto, list[Path]]:
    """The model with its external data, and the files that it was read from."""
    try:
        if not path.is_file():
            raise OSError(0, "it is not a regular file" if path.exists() else "No such file or directory")
        _check_size(path, path.stat().st_size)
        model = onnx.load_model_from_string(path.read_bytes())
        if not model.graph.output:
            raise ValueError("it has no graph with an output")
        if len(model.graph.node) > MAX_NODES:
            raise InputError(f"{path}: the graph has {len(model.graph.node)} nodes; the limit is {MAX_NODES}")
        return model, [path, *_load_external_data(model, path)]
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot read it: {error.strerror}") from None
    except (DecodeError, RuntimeError, *CORRUPTION_ERRORS) as error:
        raise InputError(f"{path}: not a valid ONNX model: {error}") from None


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MAX_MODEL_BYTES:
        raise InputError(f"{path}: the model has {format_size(size_bytes)}; the limit is 2 GiB")


def _load_external_data(model: ModelProto, path: Path) -> set[Path]:
    """The onnx package rejects a location that is outside the model's directory, also by way of a link."""
    attributes = (attribute.t for node in model.graph.node for attribute in node.attribute)
    files, size_bytes = set(), path.stat().st_size
    for tensor in (*model.graph.initializer, *attributes):
        if onnx.external_data_helper.uses_external_data(tensor):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            file = path.parent / entries["location"]
            files.add(file)
            size_bytes += int(entries.get("length", 0)) or file.stat().st_size
            _check_size(path, size_bytes)
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.absolute().parent))
            tensor.data_location = TensorProto.DEFAULT
            del tensor.external_data[:]
    return files


def _make_graph_input(path: Path, info: ValueInfoProto, given: Shape | None) -> GraphInput:
    tensor = info.type.tensor_type
    sizes = given or tuple(dim.dim_value for dim in tensor.shape.dim[1:])
    about = f"{path}: the input '{info.name}'"
    if tensor.elem_type not in map(TensorProto.DataType.Value, _INPUT_TYPES):
        raise InputError(f"{about} is not of a supported type; export the model in float32")
    if not 2 <= len(tensor.shape.dim) <= 4:
        raise InputError(
            f"{about} has {len(tensor.shape.dim)} axes; expected the batch and one to three more"
        )
    while len(sizes) >= len(tensor.shape.dim) and 1 in sizes:
        sizes = (*sizes[: sizes.index(1)], *sizes[sizes.index(1) + 1 :])
    declared = [dim.dim_value for dim in tensor.shape.dim[1:]]
    pattern = ":".join(str(size) if size > 0 else "?" for size in declared)
    if len(sizes) != len(declared) or any(0 < own != size for own, size in zip(declared, sizes, strict=True)):
        raise InputError(f"{about} has the shape {pattern}, which --input-shape does not fit")
    if min(sizes) < 1:
        raise InputError(f"{about} has the shape {pattern}; give the open sizes with --input-shape")
    return GraphInput.of(str(info.name), sizes, helper.tensor_dtype_to_np_dtype(tensor.elem_type), path)


def _check(model: ModelProto, path: Path) -> None:
    """An operator that ONNX itself does not know is listed among the unsupported ones instead."""
    try:
        if all(onnx.defs.has(str(node.op_type)) and not node.domain for node in model.graph.node):
            onnx.checker.check_model(model)
        elif all(map(is_supported, model.graph.node)):
            for node in model.graph.node:
                node.domain = ""  # the same domain under its long name
            onnx.checker.check_model(model)
    except (EncodeError, *CORRUPTION_ERRORS) as error:
        raise InputError(f"{path}: not a valid ONNX model: {str(error).strip()[:500]}") from None


def _require_known(model: ModelProto, path: Path) -> None:
    if (opset := opset_of(model)) > onnx.defs.onnx_opset_version():
        raise InputError(
            f"{path}: the model has opset {opset}, and the onnx package knows the operators' meanings up to "
            f"{onnx.defs.onnx_opset_version()}; upgrade it, or export the model with that opset"
        )
    if model.graph.sparse_initializer:
        raise InputError(f"{path}: sparse weights are not supported; export the model with dense ones")


def _given_shapes(infos: Sequence[ValueInfoProto], shapes: Sequence[Dims], path: Path) -> list[Dims | None]:
    if infos and len(shapes) == len(infos):
        return list(shapes)
    is_open = [any(dim.dim_value < 1 for dim in info.type.tensor_type.shape.dim[1:]) for info in infos]
    if not infos or len(shapes) > any(is_open):
        raise InputError(f"{path}: the model has {len(infos)} input(s), for {len(shapes)} --input-shape")
    return [shapes[0] if shapes and each else None for each in is_open]


def convert(model: ModelProto, path: Path, input_shapes: Sequence[Dims] = ()) -> Converted:
    """`input_shapes`, if any, has one for each input, or one for all that have an open size."""
    _require_known(model, path)
    stored = Stored(model)
    infos = [info for info in model.graph.input if info.name not in stored.tensors]
    shapes = _given_shapes(infos, input_shapes, path)
    feeds = {
        info.name: _make_graph_input(path, info, shape) for info, shape in zip(infos, shapes, strict=True)
    }
    batch_size = _batch_size(infos, path)
    _check(model, path)
    inputs = {name: Value(each.layer, (1, *each.shape), each.dtype) for name, each in feeds.items()}
    layers, outputs = layers_of(model, path, stored, inputs, batch_size or _SOME_BATCHES[0])
    written = write_sections(layers)
    if batch_size is None:
        _require_same(
            written, write_sections(layers_of(model, path, stored, inputs, _SOME_BATCHES[1])[0]), path
        )
    for name, each in feeds.items():
        if each.layer in written.names and each.dtype == np.float64:
            warn(f"{path}: the input '{name}' is float64 and becomes float32; export the model in float32")
    return Converted(written, feeds, outputs, batch_size, _preprocessing(model, path))


def _batch_size(infos: Sequence[ValueInfoProto], path: Path) -> int | None:
    sizes = {info.name: info.type.tensor_type.shape.dim[0].dim_value for info in infos}
    fixed = {name: size for name, size in sizes.items() if size > 0}
    if len(set(fixed.values())) > 1:
        listed = ", ".join(f"{size} for '{name}'" for name, size in fixed.items())
        raise InputError(f"{path}: the first axis of every input must be the batch, but it has {listed}")
    return next(iter(fixed.values()), None)


def _require_same(written: Written, other: Written, path: Path) -> None:
    """What two batch sizes make of the model must agree, or the graph has done sums with that size."""
    names = [name for name, keys in written.sections.items() if keys != other.sections.get(name)]
    names += [
        name.rpartition(":")[0]
        for name, array in written.weights.items()
        if name not in other.weights or not np.array_equal(array, other.weights[name], equal_nan=True)
    ]
    if names or written.sections != other.sections:
        place = f" at '{names[0]}'" if names else ""
        raise InputError(
            f"{path}: the model's numbers depend on the batch size{place}; export it with a fixed one"
        )


def _preprocessing(model: ModelProto, path: Path) -> Preprocessing | None:
    """The record that `export` leaves in the metadata."""
    for entry in model.metadata_props:
        if entry.key == METADATA_KEY:
            return parse_metadata(entry.value, path)
    return None
