"""BF16 and GGML's block formats, against the gguf package."""

import gguf
import numpy as np
import pytest

from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES

#: The root of the mean squared error that each may leave of standard normal values.
ERRORS = {
    "BF16": 0.002,
    "Q8_0": 0.006,
    "Q6_K": 0.02,
    "Q5_0": 0.045,
    "Q5_K": 0.04,
    "Q4_0": 0.09,
    "Q4_K": 0.071,
    "Q5_1": 0.04,
    "Q4_1": 0.08,
    "IQ4_NL": 0.076,
    "IQ4_XS": 0.076,
    "Q3_K": 0.15,
    "Q2_K": 0.3,
}
VALUES = np.random.default_rng(0).standard_normal((12, 512), np.float32)
VALUES[3], VALUES[4, :32] = 0, 1


def encoded(storage, values):
    return np.concatenate(list(Encoding(storage, values.shape).encode(lambda: [values.reshape(-1)], "x")[1]))


@pytest.mark.parametrize("storage", ERRORS)
def test_bytes_mean_what_they_do_in_a_gguf_file(storage):
    kind, packed = gguf.GGMLQuantizationType[storage], encoded(storage, VALUES)
    row = QUANTIZATION_TYPES[storage]
    assert (row.ggml_id, row.block_size, row.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    ours = Encoding(storage, VALUES.shape).over(packed)(0, VALUES.size).reshape(VALUES.shape)
    np.testing.assert_array_equal(ours, gguf.dequantize(packed.reshape(12, -1), kind))
    assert np.sqrt(np.mean((ours - VALUES) ** 2)) < ERRORS[storage]
    if not storage.endswith(("K", "NL", "XS")):  # the package cannot write those
        np.testing.assert_array_equal(packed, gguf.quantize(VALUES, kind).reshape(-1))


@pytest.mark.parametrize("storage", ERRORS)
def test_a_nan_is_rejected_both_ways(storage):
    with pytest.raises(InputError, match="x holds nan"):
        encoded(storage, np.full((1, 256), np.nan, np.float32))
    encoding = Encoding(storage, (1, 256))
    with pytest.raises(InputError, match="x holds a NaN"):
        encoding.over(np.full(encoding.size_bytes, 255, np.uint8), "x")(0, 256)
