"""A .tflite file as plain tensors and operators. The package `tflite` has the schema; it checks no offset or size."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from nntrainer_cli.config.limits import MAX_ELEMENTS, MAX_LAYERS
from nntrainer_cli.config.values import format_size
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.weight_file import WeightFile
from nntrainer_cli.interchange.ir.node import require
from nntrainer_cli.interchange.metadata import METADATA_KEY
from nntrainer_cli.ops.tensor import Array, Shape

#: What one FlatBuffer can hold, less what one read cannot.
MAX_FILE_BYTES = 2**31 - 4096
#: How the description of a file that `export` wrote begins.
PRODUCER = "nntrainer-cli"
_MAX_AXES = 8
_MAX_OPERANDS = 1024
_MAX_NAME_BYTES = 1 << 16
#: What Python, NumPy and the schema's classes raise on meeting a corrupt file.
CORRUPTION_ERRORS = (struct.error, ValueError, TypeError, LookupError, ArithmeticError)
_TYPE_NAMES = {number: name.lower() for name, number in vars(tflite.TensorType).items() if name.isupper()}
#: Types and fields that are newer than the package `tflite`.
_TYPE_NAMES |= {19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2"}
_EXTERNAL_BUFFER_FIELD = 10
_BUILTIN_CODE_FIELD = 3
_READABLE = ("float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool")


@dataclass(frozen=True, eq=False)
class Stored:
    """A constant that is still in the file. It stands for (code - zero) * scale, if it has a scale."""

    file: WeightFile
    name: str
    offset_bytes: int
    dtype: np.dtype[Any]
    #: As the file has it, and the order of those axes that is wanted.
    stored_shape: Shape
    order: Shape
    #: These two broadcast to `stored_shape`.
    scale: Array | None
    zero: Array

    @property
    def shape(self) -> Shape:
        return tuple(self.stored_shape[axis] for axis in self.order)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize

    def transposed(self, *order: int) -> Stored:
        if len(order) != len(self.order):
            raise ValueError(f"'{self.name}' has the shape {self.shape}; expected {len(order)} axes")
        return replace(self, order=tuple(self.order[axis] for axis in order))

    def codes(self) -> Array:
        content = self.file.read_bytes(self.offset_bytes, self.size_bytes)
        return np.frombuffer(content, self.dtype).reshape(self.stored_shape).transpose(self.order)

    def values(self, codes: Array, start: int, count: int) -> Array:
        """A run of the elements, from all the `codes`."""

        def run(array: Array) -> Array:
            return np.asarray(array.flat[start : start + count], np.float32)

        if self.scale is None:
            return run(codes)
        scale, zero = (
            run(np.broadcast_to(each, self.stored_shape).transpose(self.order))
            for each in (self.scale, self.zero)
        )
        with np.errstate(over="ignore"):
            return np.asarray((run(codes) - zero) * scale)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return self.values(self.codes(), 0, math.prod(self.shape)).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: Shape
    #: The shape with -1 for each size that is open.
    signature: Shape
    type: str
    scales: Array
    zeros: Array
    #: The axis along which there is a scale for each position, if there are several.
    axis: int
    #: The offset and the size of its data, in bytes. The size is 0 unless it is a constant.
    data: tuple[int, int]
    #: Something about it that no layer can take.
    oddity: str

    @property
    def dtype(self) -> np.dtype[Any]:
        require(not self.oddity, self.oddity)
        require(self.type in _READABLE, f"the type {self.type}")
        return np.dtype(self.type).newbyteorder("<")

    @property
    def is_quantised(self) -> bool:
        return self.dtype.kind != "f" and self.scales.size > 0

    def grid(self) -> tuple[float, int]:
        """The scale and the zero of a quantised tensor that is no constant."""
        if self.scales.size != 1 or self.zeros.size > 1 or not 0 < self.scales[0] < math.inf:
            raise ValueError(f"'{self.name}' has no single positive scale")
        return float(self.scales[0]), int(self.zeros.sum())

    def bounds(self) -> tuple[float, float]:
        """The least and the greatest value that it can stand for."""
        if not self.is_quantised:
            return -math.inf, math.inf
        (scale, zero), codes = self.grid(), np.iinfo(self.dtype)
        return (codes.min - zero) * scale, (codes.max - zero) * scale

    def stored(self, file: WeightFile) -> Stored:
        axes, scale, zero = tuple(range(len(self.shape))), None, np.zeros(())
        if self.is_quantised:
            # Some converters leave the filters' axis in a bias.
            axis = 0 if len(axes) == 1 else self.axis
            sizes = [size if index == axis else 1 for index, size in enumerate(self.shape)]
            scale = self.scales.reshape(sizes if self.scales.size > 1 else ())
            zero = self.zeros.reshape(sizes) if self.zeros.size > 1 else np.asarray(self.zeros.sum())
        stored = Stored(file, self.name, self.data[0], self.dtype, self.shape, axes, scale, zero)
        if stored.size_bytes != self.data[1]:
            raise ValueError(f"'{self.name}' has {self.data[1]} bytes for {self.type} of shape {self.shape}")
        return stored


@dataclass(frozen=True)
class Operator:
    kind: str
    #: None for one that is left out.
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    #: As the schema's classes read it.
    table: Any


@dataclass(frozen=True)
class Graph:
    """The model's main graph."""

    file: WeightFile
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    #: The offset and the size of each entry of the metadata that is read here, in bytes, by its name.
    metadata_spans: Mapping[str, tuple[int, int]]
    #: Whether `export` wrote it.
    is_exported: bool

    def read_metadata(self, name: str) -> bytes:
        """Return no bytes if the entry is absent."""
        return self.file.read_bytes(*self.metadata_spans.get(name, (0, 0)))


def find_field(table: Any, field_index: int) -> int:
    """Return the offset of a field in a FlatBuffers `Table`, or 0 if the field is absent."""
    return int(table.Offset(4 + 2 * field_index))


def _read_int32(table: Any, field_index: int) -> int:
    offset = find_field(table, field_index)
    return int(struct.unpack_from("<i", table.Bytes, table.Pos + offset)[0]) if offset else 0


def _vector(table: Any, field: str, maximum: int) -> Array:
    count = getattr(table, f"{field}Length")() if table else 0
    if count > maximum:
        raise ValueError(f"a list of {count} numbers where at most {maximum} belong")
    return np.array(getattr(table, f"{field}AsNumpy")()) if count else np.zeros(0, int)


def _item(table: Any, field: str, index: int) -> Any:
    if not 0 <= index < getattr(table, f"{field}Length")():
        raise ValueError(f"it refers to number {index} of its {field.lower()}, which it does not have")
    return getattr(table, field)(index)


def _text(name: bytes | None) -> str:
    if len(name or b"") > _MAX_NAME_BYTES:
        raise ValueError(f"a name has over {_MAX_NAME_BYTES} bytes")
    return "".join(filter(str.isprintable, (name or b"")[:1000].decode(errors="replace")))


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content = np.frombuffer(content, np.uint8)
        self._model = tflite.Model.GetRootAs(content, 0)
        if (version := self._model.Version()) != 3:
            raise ValueError(f"its schema has version {version}, and only 3 is known")
        self.graph = _item(self._model, "Subgraphs", 0)
        self._tensors: dict[int, Tensor] = {}
        self._scales = 0

    def _data(self, buffer: Any) -> tuple[int, int]:
        if buffer.Offset() > 1:  # it lies behind the FlatBuffer
            start, size = buffer.Offset(), buffer.Size()
            if start + size > self._content.size:
                raise ValueError("a tensor lies beyond its end")
            return start, size
        if not buffer.DataLength():
            return 0, 0
        return buffer.DataAsNumpy().ctypes.data - self._content.ctypes.data, buffer.DataLength()

    def _tensor(self, table: Any) -> Tensor:
        name, shape = _text(table.Name()), tuple(_vector(table, "Shape", _MAX_AXES).tolist())
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
            raise ValueError(f"'{name}' has the shape {shape}")
        signature = tuple(_vector(table, "ShapeSignature", _MAX_AXES).tolist()) or shape
        grid = table.Quantization()
        scales, zeros = (_vector(grid, field, max(shape, default=1)) for field in ("Scale", "ZeroPoint"))
        self._scales += scales.size + zeros.size
        if self._scales > self._content.size:
            raise ValueError("its tensors have more scales than it has bytes")
        is_external = _read_int32(table._tab, _EXTERNAL_BUFFER_FIELD)
        oddities = {
            "a tensor whose data is in another file (external_buffer)": is_external,
            "a sparse tensor": table.Sparsity() is not None,
            "a tensor that keeps state": table.IsVariable(),
            "quantisation other than by tensor or by channel": grid and grid.DetailsType(),
        }
        return Tensor(
            name,
            shape,
            signature,
            _TYPE_NAMES.get(table.Type(), f"number {table.Type()}"),
            scales,
            zeros,
            grid.QuantizedDimension() if grid else 0,
            self._data(_item(self._model, "Buffers", table.Buffer())) if table.Buffer() else (0, 0),
            next((text for text, holds in oddities.items() if holds), ""),
        )

    def tensor(self, index: int) -> Tensor:
        if index not in self._tensors:
            self._tensors[index] = self._tensor(_item(self.graph, "Tensors", index))
        return self._tensors[index]

    def tensors(self, table: Any, field: str) -> list[Tensor]:
        return [*map(self.tensor, _vector(table, field, _MAX_OPERANDS).tolist())]

    def find_metadata_spans(self) -> dict[str, tuple[int, int]]:
        spans: dict[str, tuple[int, int]] = {}
        for entry in map(self._model.Metadata, range(min(self._model.MetadataLength(), _MAX_OPERANDS))):
            if (name := entry.Name()) in (b"TFLITE_METADATA", METADATA_KEY.encode()):
                spans.setdefault(name.decode(), self._data(_item(self._model, "Buffers", entry.Buffer())))
        return spans

    def is_exported(self) -> bool:
        return bool((self._model.Description() or b"").startswith(PRODUCER.encode()))

    def operator(self, index: int) -> Operator:
        table = self.graph.Operators(index)
        code = _item(self._model, "OperatorCodes", table.OpcodeIndex())
        # As LiteRT. `BuiltinCode` returns only the deprecated field for small codes, and a writer may omit that.
        builtin = max(_read_int32(code._tab, _BUILTIN_CODE_FIELD), code.DeprecatedBuiltinCode())
        kind = tflite.utils.BUILTIN_OPCODE2NAME.get(builtin, f"operator number {builtin}")
        numbers: Sequence[int] = _vector(table, "Inputs", _MAX_OPERANDS).tolist()
        return Operator(
            f"the custom operator {_text(code.CustomCode())}" if kind == "CUSTOM" else kind,
            [None if each == -1 else self.tensor(each) for each in numbers],
            self.tensors(table, "Outputs"),
            table,
        )


def read_tflite(path: Path) -> Graph:
    file = WeightFile(path)
    if file.size_bytes > MAX_FILE_BYTES:
        raise InputError(f"the model has {format_size(file.size_bytes)}; the limit is 2 GiB", location=path)
    if file.read_bytes(4, 4) != b"TFL3":
        raise InputError("not a TensorFlow Lite model: it lacks the mark TFL3", location=path)
    try:
        reader = _Reader(file.read_bytes(0, file.size_bytes))
        if (count := reader.graph.OperatorsLength()) > MAX_LAYERS:
            raise InputError(f"the graph has {count} operators; the limit is {MAX_LAYERS}", location=path)
        inputs, outputs = (reader.tensors(reader.graph, field) for field in ("Inputs", "Outputs"))
        if not inputs or not outputs or len(set(inputs)) < len(inputs):
            raise ValueError("it has no graph with inputs and an output")
        operators = [*map(reader.operator, range(count))]
        return Graph(file, inputs, outputs, operators, reader.find_metadata_spans(), reader.is_exported())
    except CORRUPTION_ERRORS as error:
        raise InputError(
            f"the TensorFlow Lite model is corrupt or cut short: {reason(error)}", location=path
        ) from None


def reason(error: Exception) -> str:
    """The FlatBuffers library speaks of its own buffers and types."""
    is_offset = isinstance(error, struct.error | TypeError) or "buffer" in str(error).split()
    return "it points beyond its end" if is_offset else str(error)
