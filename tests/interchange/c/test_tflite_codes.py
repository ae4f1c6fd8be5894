"""An imported int8 file, exported as C, gives TFLite Micro's codes on an emulated Cortex-M4."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings

from benchmarks.cortex_m4 import EmulatedModel
from benchmarks.microcontroller import measure_prediction
from nntrainer_cli.interchange.tflite.file import read_tflite
from tests.interchange.c.support import export
from tests.interchange.tflite.int8_graphs import draw_int8_file
from tests.interchange.tflite.lite import channels_first
from tests.interchange.tflite.test_int8_import import draw_samples, run_micro, to_values
from tests.support import nntrainer

pytestmark = [
    pytest.mark.firmware,
    pytest.mark.filterwarnings("ignore::nntrainer_cli.errors.NNTrainerWarning"),
]

#: The bytes of the arena, and the instructions of `model_predict`.
LIMITS = {
    "kws_ref_model": (12_000, 5_000_000),
    "pretrainedResnet_quant": (37_000, 19_000_000),
    "vww_96_int8": (45_000, 10_500_000),
    "ad01_int8": (2_000, 480_000),
}


def check_codes(path, directory):
    """Compare both functions of the export with TFLite Micro, and return the emulated model."""
    nntrainer("import", path, "-o", directory / "imported", "--no-verify")
    project = export(directory / "imported/model.ini", "--set", "model.compute_type=INT8")
    takes_codes = project.metadata["predicts_int8"]
    model = EmulatedModel(
        project.directory, ["model_self_test", "model_predict", *["model_predict_int8"] * takes_codes]
    )
    model.call_model("model_self_test")
    graph, codes = read_tflite(path), draw_samples(path, 2)
    inputs, outputs = run_micro(path, codes)
    for index, sample in enumerate(channels_first(inputs)):
        expected = np.concatenate([channels_first(y)[index].ravel() for y in outputs])
        np.testing.assert_array_equal(model.predict(sample), expected)
        assert model.measure_stack_bytes() <= project.metadata["stack_bytes"]
        if takes_codes and all(each.type == "int8" for each in (*graph.inputs, *graph.outputs)):
            address = model.allocate(np.zeros(expected.size, np.int8))
            model.call_model("model_predict_int8", model.allocate(codes[index]), address)
            for tensor, y in zip(graph.outputs, outputs, strict=True):
                actual = to_values(tensor, model.read_array(address, np.int8, y[index].size))
                np.testing.assert_array_equal(actual, y[index].ravel())
                address += y[index].size
    return model


@pytest.mark.parametrize("name", LIMITS)
def test_mlperf_tiny_keeps_to_its_arena_flash_and_instructions(name, shared, tmp_path):
    path = shared / f"examples/mlperf-tiny/{name}.tflite"
    model = check_codes(path, tmp_path)
    measurement, (max_arena_bytes, max_instruction_count) = measure_prediction(model), LIMITS[name]
    assert measurement.arena_bytes <= max_arena_bytes
    assert measurement.instruction_count <= max_instruction_count
    assert model.flash_bytes <= path.stat().st_size + (24 << 10)


def test_drawn_graphs(tmp_path_factory):
    @settings(
        max_examples=15,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=HealthCheck,
        phases=[Phase.generate],
    )
    @given(draw_int8_file())
    def check(content):
        directory = tmp_path_factory.mktemp("drawn")
        (directory / "m.tflite").write_bytes(content)
        check_codes(directory / "m.tflite", directory)

    check()
