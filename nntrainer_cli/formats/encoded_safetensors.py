"""FP16 and quantised weights as ordinary tensors of a safetensors file, which any reader can open.

FP16   an F16 tensor; BF16 likewise.
QINT8  an I8 tensor, and its F32 scales as `NAME:scales`; QINT8_AXIS0 likewise.
Others a U8 tensor with a row for each block. The weight's own shape is in the file's record.
"""

from collections.abc import Iterable, Mapping
from functools import partial

from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.weight_file import DTYPES, Chunks, StoredTensor, WeightFile
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.tensor import Array, Shape


def entries(name: str, encoding: Encoding) -> dict[str, tuple[Shape, str]]:
    """The shapes and types of the tensors that hold one weight, in the order of writing."""
    kind = encoding.type
    block_shape = (encoding.code_bytes // kind.block_bytes, kind.block_bytes)
    codes = {name: (block_shape if kind.block_size > 1 else encoding.shape, kind.safetensors_dtype)}
    return codes | ({f"{name}:scales": ((encoding.scale_count,), "F32")} if encoding.scale_count else {})


def encoding_chunks(chunks: Chunks, encodings: Mapping[str, Encoding]) -> Chunks:
    """The pieces of the `entries`, from those of the values."""
    waiting: dict[str, Array] = {}

    def encoded(name: str) -> Iterable[Array]:
        if name in waiting:
            return [waiting.pop(name)]
        if name not in encodings:
            return chunks(name)
        waiting[f"{name}:scales"], codes = encodings[name].encode(partial(chunks, name), f"'{name}'")
        dtype = DTYPES[encodings[name].type.safetensors_dtype]
        return (chunk.view(dtype) for chunk in codes)

    return encoded


def join_entries(file: WeightFile, name: str, encoding: Encoding) -> None:
    """Replace the `entries` of a weight in `file.tensors` by the weight."""
    parts = []
    for part, (shape, dtype) in entries(name, encoding).items():
        stored = file.tensors.pop(part, None)
        if stored is None or (stored.shape, stored.dtype) != (shape, dtype):
            raise InputError(
                f"{file.path}: its record says that '{name}' is {encoding.storage} of shape {encoding.shape}, "
                f"which needs a tensor '{part}' of type {dtype} and shape {shape}"
            )
        parts.append(stored)
    scales = parts[-1].offset_bytes, encoding.scale_count
    file.tensors[name] = StoredTensor(encoding.shape, encoding.type.file_dtype, parts[0].offset_bytes, scales)
