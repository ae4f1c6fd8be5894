"""Writing the GGUF container. The `gguf` library writes the header.

It takes whole tensors, which would count as resident memory, so their bytes are streamed from here in chunks.
"""

import struct
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from io import BufferedWriter
from typing import Any, BinaryIO, cast

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.tensor import Array, Shape


class _Writer(gguf.GGUFWriter):
    """The library rejects an empty array, but llama.cpp requires the key `merges` even if a tokenizer has none."""

    def _pack_val(self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: Any = None) -> bytes:
        if val == []:
            return struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, 0)
        return super()._pack_val(val, vtype, add_vtype, sub_type)


def write_gguf(
    file: BinaryIO,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, tuple[Shape, str]],
    chunks: Callable[[str], Iterable[Array]],
) -> None:
    """`tensors` gives the shape and the storage type of each, and `chunks` its values."""
    encodings = {name: Encoding(storage, shape) for name, (shape, storage) in tensors.items()}
    writer = _Writer(None, arch="")  # `metadata` has the architecture
    for key, value in metadata.items():
        value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        item_type = GGUFValueType.get_type(value[0]) if value and isinstance(value, list) else None
        writer.add_key_value(key, value, value_type, item_type)
    for name, encoding in encodings.items():
        assert encoding.type.ggml_id is not None
        ggml_type = GGMLQuantizationType(encoding.type.ggml_id)
        writer.add_tensor_info(name, encoding.shape, np.dtype(np.float32), encoding.code_bytes, ggml_type)
    # `file` belongs to the output transaction, so the library must not open one.
    writer.fout, writer.state = [cast(BufferedWriter, file)], gguf.WriterState.EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, encoding in encodings.items():
        writer.write_padding(file, file.tell())
        _, codes = encoding.encode(partial(chunks, name), f"'{name}'")
        file.writelines(chunk.data for chunk in codes)
    writer.write_padding(file, file.tell())
