"""A detector in every export format, and the C library's decoder against Python's."""

import ctypes

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.tasks.box_decoding import decode_detections
from tests.interchange.c.support import export, run
from tests.interchange.tflite.runtimes import create_micro_runner, predict
from tests.layers.cases import section
from tests.support import needs_native, nntrainer, write_ini

pytestmark = [needs_native, pytest.mark.filterwarnings("ignore::nntrainer_cli.errors.NNTrainerWarning")]

DETECTION = np.dtype([("class_index", "<i4"), ("values", "<f4", 5)])
CLASS_COUNT, GRID = 2, (6, 9)


def write_detector(directory, finds_boxes=True):
    """Train a detector for one epoch on random images with one box each. Returns its model file."""
    text = section("model", "batch_size=4 epochs=1 save_path=model.safetensors")
    text += section("optimizer", "type=adam learning_rate=0.01")
    text += section("train_set", "type=file path=data.dat")
    text += section("input", "type=input input_shape=3:12:18")
    text += section("body", "type=conv2d filters=8 kernel_size=3 stride=2 padding=1 activation=relu")
    text += section("scores", f"type=conv2d filters={CLASS_COUNT} kernel_size=1")
    text += section("boxes", "type=conv2d filters=4 kernel_size=1 input_layers=body") if finds_boxes else ""
    text += section(
        "output", f"type=detection max_boxes=1 input_layers=scores{',boxes' if finds_boxes else ''}"
    )
    images = np.random.default_rng(0).random((8, 3 * 12 * 18))
    np.hstack([images, [[1, 0.2, 0.3, 0.6, 0.9, 1]] * 8]).astype("<f4").tofile(directory / "data.dat")
    ini = write_ini(directory, text)
    nntrainer("train", ini)
    return ini


def load_decoder(project, name):
    """Return the C function `name` as one that takes and returns what `decode_detections` does."""
    library = project.directory / "decoder.so"
    source = project.directory / "library/detections.c"
    run("cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", source, "-o", library)
    function = getattr(ctypes.CDLL(library), name)
    function.argtypes = ctypes.c_void_p, ctypes.c_float, ctypes.c_void_p, ctypes.c_size_t
    function.restype = ctypes.c_size_t

    def decode_in_c(output, threshold, capacity):
        rows = np.zeros(capacity + 1, DETECTION)
        count = function(output.ctypes.data, threshold, rows.ctypes.data, capacity)
        assert not rows["values"][capacity].any()
        return np.column_stack([rows["class_index"], rows["values"]])[:count]

    return decode_in_c


def assert_decoders_agree(decode_in_c, c_output, output):
    for threshold, capacity in ((0, 100), (0.7, 100), (0.3, 3), (0.3, 0), (2, 5)):
        expected = decode_detections(output, CLASS_COUNT, threshold, capacity)
        np.testing.assert_allclose(decode_in_c(c_output, threshold, capacity), expected, atol=1e-6)


@pytest.mark.parametrize("finds_boxes", [True, False])
def test_the_c_decoder_equals_pythons_also_on_tied_scores(tmp_path, finds_boxes):
    decode_in_c = load_decoder(export(write_detector(tmp_path, finds_boxes)), "model_decode_detections")
    for output in np.random.default_rng(1).random((20, CLASS_COUNT + 4 * finds_boxes, *GRID), np.float32):
        output[:CLASS_COUNT] = output[:CLASS_COUNT].round(1)
        assert_decoders_agree(decode_in_c, output, output)


@pytest.mark.slow
def test_a_quantized_detector_is_int8_throughout_and_near_the_float_one(tmp_path):
    float_ini, ini = write_detector(tmp_path), tmp_path / "int8/model.ini"
    nntrainer("quantize", float_ini, "-o", ini.parent)
    images = np.random.default_rng(0).random((8, 3, 12, 18)).astype(np.float32)
    float_outputs, outputs = (
        Model.load(path).load_weights(path.with_suffix(".safetensors")).infer(images)
        for path in (float_ini, ini)
    )
    np.testing.assert_allclose(outputs, float_outputs, atol=0.015)

    nntrainer("export", ini, "-o", tmp_path / "model.tflite")
    np.testing.assert_array_equal(predict(create_micro_runner, tmp_path / "model.tflite", images)[0], outputs)
    project = export(ini).build()
    project.model("test")
    np.testing.assert_array_equal(project.infer(images), outputs.reshape(8, -1))
    assert project.metadata["predicts_int8"]
    assert not project.metadata["float_layers"]
    decode_in_c = load_decoder(project, "model_decode_detections_int8")
    codes = np.random.default_rng(1).integers(-128, 128, (*GRID, CLASS_COUNT + 4), np.int8)
    assert_decoders_agree(decode_in_c, codes, (codes.transpose(2, 0, 1).astype(np.float32) + 128) / 256)
