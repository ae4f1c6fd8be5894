"""The table of storage types. A new type is a row here, its codec, and its decoder in each engine's kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from nntrainer_cli.quantization import codecs
from nntrainer_cli.quantization.codecs import Array

_FP32_MAX, _FP16_MAX, _BF16_MAX = 3.4028234663852886e38, 65504, 3.3895313e38


@dataclass(frozen=True)
class QuantizationType:
    """A tensor is stored as blocks of its values in row-major order, the last one padded with zeros."""

    name: str
    block_size: int
    block_bytes: int
    #: From float32 [blocks, block_size] to flat bytes, and from bytes [blocks, block_bytes] to float32.
    encode: Callable[[Array], Array]
    decode: Callable[[Array], Array]
    #: The largest magnitude that `encode` accepts.
    max_value: float
    #: The value of `Storage` in the native engine's csrc/packed.h.
    native_id: int
    #: The value of `ggml_type`, if a GGUF file can hold it.
    ggml_id: int | None = None
    #: That of its codes. U8 stands for a tensor with one row of bytes for each block.
    safetensors_dtype: str = "U8"
    #: Whether NNTrainer's `.bin` can hold it.
    in_nntrainer: bool = False
    #: 0 or -1, if the values are multiplied by a float32 scale for each index of that axis, stored apart.
    scale_axis: int | None = None
    #: The 16-bit floats of a block, counted in such floats, and their bits for infinity. Loading checks them.
    float16_fields: slice | None = slice(0, 1)
    infinity_bits: int = 0x7C00
    #: The type of a matrix whose rows are not whole blocks, as in llama.cpp.
    fallback: str | None = None

    @property
    def is_quantized(self) -> bool:
        """Whether its codes are integers, as opposed to floats."""
        return self.block_size > 1 or self.scale_axis is not None

    @property
    def file_dtype(self) -> str:
        """The `dtype` of a `StoredTensor` of this type."""
        return self.name if self.is_quantized else self.safetensors_dtype


def _run_k_codec(function_name: str, blocks: Array) -> Array:
    """The module is imported on first use, because every module is resident memory."""
    from nntrainer_cli.quantization import k_quants

    result: Array = getattr(k_quants, function_name)(blocks)
    return result


def _get_k_codec(name: str) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    return partial(_run_k_codec, f"encode_{name}"), partial(_run_k_codec, f"decode_{name}")


# fmt: off
QUANTIZATION_TYPES = {each.name: each for each in (
    QuantizationType("FP32", 1, 4, partial(codecs.encode_as, "<f4"), partial(codecs.decode_as, "<f4"), _FP32_MAX,
                     native_id=9, ggml_id=0, safetensors_dtype="F32", in_nntrainer=True, float16_fields=None),
    QuantizationType("FP16", 1, 2, partial(codecs.encode_as, "<f2"), partial(codecs.decode_as, "<f2"), _FP16_MAX,
                     native_id=0, ggml_id=1, safetensors_dtype="F16", in_nntrainer=True),
    QuantizationType("BF16", 1, 2, codecs.encode_bf16, codecs.decode_bf16, _BF16_MAX,
                     native_id=3, ggml_id=30, safetensors_dtype="BF16", infinity_bits=0x7F80),
    QuantizationType("QINT8", 1, 1, codecs.encode_int8, partial(codecs.decode_as, "i1"), _FP32_MAX, native_id=1,
                     safetensors_dtype="I8", in_nntrainer=True, scale_axis=-1, float16_fields=None),
    QuantizationType("Q8_0", 32, 34, codecs.encode_q8_0, codecs.decode_q8_0, 127 * _FP16_MAX,
                     native_id=4, ggml_id=8),
    QuantizationType("Q5_0", 32, 22, codecs.encode_q5_0, codecs.decode_q5_0, 16 * _FP16_MAX,
                     native_id=5, ggml_id=6),
    QuantizationType("Q4_0", 32, 18, codecs.encode_q4_0, codecs.decode_q4_0, 8 * _FP16_MAX,
                     native_id=2, ggml_id=2, in_nntrainer=True),
    QuantizationType("Q5_1", 32, 24, codecs.encode_q5_1, codecs.decode_q5_1, _FP16_MAX,
                     native_id=11, ggml_id=7, float16_fields=slice(0, 2)),
    QuantizationType("Q4_1", 32, 20, codecs.encode_q4_1, codecs.decode_q4_1, _FP16_MAX,
                     native_id=10, ggml_id=3, float16_fields=slice(0, 2)),
    QuantizationType("Q6_K", 256, 210, *_get_k_codec("q6_k"), 4096 * _FP16_MAX,
                     native_id=8, ggml_id=14, float16_fields=slice(104, 105), fallback="Q8_0"),
    QuantizationType("Q5_K", 256, 176, *_get_k_codec("q5_k"), 63 * _FP16_MAX,
                     native_id=7, ggml_id=13, float16_fields=slice(0, 2), fallback="Q5_1"),
    QuantizationType("Q4_K", 256, 144, *_get_k_codec("q4_k"), 63 * _FP16_MAX,
                     native_id=6, ggml_id=12, float16_fields=slice(0, 2), fallback="Q5_0"),
    QuantizationType("Q3_K", 256, 110, *_get_k_codec("q3_k"), 128 * _FP16_MAX,
                     native_id=13, ggml_id=11, float16_fields=slice(54, 55), fallback="Q4_0"),
    QuantizationType("Q2_K", 256, 84, *_get_k_codec("q2_k"), 15 * _FP16_MAX,
                     native_id=12, ggml_id=10, float16_fields=slice(40, 42), fallback="Q4_0"),
    QuantizationType("IQ4_NL", 32, 18, *_get_k_codec("iq4_nl"), 113 * _FP16_MAX,
                     native_id=14, ggml_id=20),
    QuantizationType("IQ4_XS", 256, 136, *_get_k_codec("iq4_xs"), 3616 * _FP16_MAX,
                     native_id=15, ggml_id=23, fallback="IQ4_NL"),
)}
# fmt: on
#: The types whose weights are held as bytes, which kernels decode: all but FP32.
ENCODED_TYPES = {name: each for name, each in QUANTIZATION_TYPES.items() if name != "FP32"}
#: The types that a weight file's record may name. No kernel decodes QINT8_AXIS0, which is for int8 layers.
RECORDED_TYPES = ENCODED_TYPES | {
    "QINT8_AXIS0": replace(ENCODED_TYPES["QINT8"], name="QINT8_AXIS0", scale_axis=0, in_nntrainer=False)
}


class Mixture(NamedTuple):
    """One of llama.cpp's choices of a type for each matrix, which `mixtures.py` makes."""

    #: The type of most matrices.
    storage: str
    #: The value of `general.file_type` in a GGUF file.
    file_type: int


MIXTURES = {"Q4_K_M": Mixture("Q4_K", 15), "Q5_K_M": Mixture("Q5_K", 17)}
