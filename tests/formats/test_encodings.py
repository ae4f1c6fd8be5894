"""FP16, QINT8 and Q4_0 as bytes, and in both file formats."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntrainer_cli.errors import InputError
from nntrainer_cli.ops.encoding import Encoding
from tests.formats.support import HEAD, STORAGES, assert_same, joined, model_of, randomised

ONE_LAYER = HEAD + "[x]\ntype = fully_connected\nunit = 2\n"


def packed(encoding, values, pieces=1):
    scales, codes = encoding.encode(lambda: np.array_split(values.reshape(-1), pieces), "x")
    return np.concatenate([scales.view(np.uint8), *codes])


def test_q4_0_has_the_bytes_that_the_gguf_library_gives():
    values = ((np.arange(64) * 37 % 61 - 33) / 7).astype(np.float32)
    assert (
        packed(Encoding("Q4_0", (2, 32)), values).tobytes().hex()
        == "b738a059e38c26b059e48d27b16af49d37c1b73826b059e38c27b15ae48d37c16a049d38"
    )


@STORAGES
@pytest.mark.parametrize("shape", [(1, 1), (7, 5), (4, 3, 3, 3), (9, 64), (2, 9001)])
def test_any_shape_in_any_pieces_is_within_a_step(storage, shape):
    values, encoding = (
        np.random.default_rng(0).normal(size=shape).astype(np.float32),
        Encoding(storage, shape),
    )
    data = packed(encoding, values)
    assert data.size == encoding.size_bytes and data.tobytes() == packed(encoding, values, 11).tobytes()
    decoded = np.concatenate(list(encoding.over(data)))
    step = {"FP16": 2**-11, "QINT8": 1 / 253, "Q4_0": 1 / 7.9}[storage] * np.abs(values).max()
    assert np.abs(decoded - values.reshape(-1)).max() <= step
    start, count = values.size // 3, (values.size + 1) // 2
    np.testing.assert_array_equal(encoding.over(data)(start, count), decoded[start : start + count])
    assert not np.concatenate(list(encoding.over(packed(encoding, 0 * values)))).any()


@pytest.mark.parametrize(("scheme", "scales"), [(1, [0.5, 0.25]), (0, [0.5])])
def test_qint8_in_a_bin_has_a_scheme_codes_and_scales(tmp_path, scheme, scales):
    codes, bias = np.int8([[1, -2], [100, 4], [-128, 0]]), np.float32([7, 8]).tobytes()
    (tmp_path / "w.bin").write_bytes(
        bytes([scheme, 0]) + codes.tobytes() + np.float32(scales).tobytes() + bias
    )
    model = model_of(tmp_path, ONE_LAYER, False, model_tensor_type="QINT8-FP32").load_weights(
        tmp_path / "w.bin"
    )
    assert_same(model.get_weights(), {"x:weight": codes * np.float32(scales), "x:bias": [7, 8]})
    model.save(tmp_path / "again.bin")
    expected = b"\1\0" + codes.tobytes() + np.resize(np.float32(scales), 2).tobytes() + bias
    assert (tmp_path / "again.bin").read_bytes() == expected


def test_an_fp16_bin_has_halves_throughout_and_float32_moments(tmp_path):
    model = randomised(model_of(tmp_path, model_tensor_type="FP16-FP16"))
    model.save(tmp_path / "w.bin")
    assert (tmp_path / "w.bin").read_bytes() == joined(model.get_weights(), dtype="<f2") + b"adam" + bytes(
        8 * 43
    )


def test_the_safetensors_library_opens_quantised_files(tmp_path):
    text = ONE_LAYER + "lora_rank = 2\n[norm]\ntype = layer_normalization\naxis = 2,3\n"
    for storage, dtype, shape in (("FP16", "f2", (3, 2)), ("Q4_0", "u1", (1, 18)), ("QINT8", "i1", (3, 2))):
        model = randomised(model_of(tmp_path, text, model_tensor_type=f"{storage}-FP32"))
        model.save(tmp_path / "w.safetensors")
        tensors = load_file(tmp_path / "w.safetensors")
        matrix = tensors.pop("x:weight")
        assert (matrix.dtype, matrix.shape) == (dtype, shape)
        assert all(others.dtype == np.float32 for others in tensors.values())
    np.testing.assert_array_equal(matrix * tensors["x:weight:scales"], model.get_weights()["x:weight"])


@STORAGES
@pytest.mark.parametrize("name", ["w.bin", "w.safetensors"])
def test_files_load_whatever_the_model_declares(tmp_path, storage, name):
    def typed():
        return model_of(tmp_path, training=False, model_tensor_type=f"{storage}-FP32")

    plain, floats, small = randomised(model_of(tmp_path)), tmp_path / f"float-{name}", tmp_path / name
    plain.save(floats)
    model = typed().load_weights(floats)
    assert_same(model.get_weights(), typed().set_weights(plain.get_weights()).get_weights())
    assert (model.get_weights()["out:weight"] != plain.get_weights()["out:weight"]).any()
    model.save(small)
    content = small.read_bytes()
    again = typed().load_weights(small).set_batch_size(3)
    again.save(small)
    assert small.read_bytes() == content
    assert_same(model_of(tmp_path).load_weights(small).get_weights(), again.get_weights())


@STORAGES
def test_a_bin_without_its_side_file_names_the_key_to_set(tmp_path, storage):
    model_of(tmp_path, training=False, model_tensor_type=f"{storage}-FP32").save(tmp_path / "w.bin")
    (tmp_path / "w.bin.json").unlink()
    with pytest.raises(InputError, match=f"set 'model_tensor_type = {storage}-FP32'"):
        model_of(tmp_path).load_weights(tmp_path / "w.bin")


@pytest.mark.parametrize(("storage", "value"), [("FP16", 7e4), ("Q4_0", 6e5), ("QINT8", np.inf)])
def test_a_value_beyond_the_type_is_rejected(tmp_path, storage, value):
    model = model_of(tmp_path, ONE_LAYER, False, x__weight_dtype=storage).allocate()
    with pytest.raises(InputError, match="'x:weight' holds"):
        model.set_weights({"x:weight": np.full((3, 2), value)})
