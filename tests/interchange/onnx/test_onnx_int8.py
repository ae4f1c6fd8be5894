"""An int8 model as ONNX, against the int8 engine."""

import numpy as np
import onnx
import pytest

from tests.compiler.int8.support import SIMULATED, infer, start_run, write_model
from tests.compiler.int8.test_pass import CASES
from tests.oracles import import_oracle
from tests.support import nntrainer

pytestmark = pytest.mark.filterwarnings("ignore::nntrainer_cli.errors.NNTrainerWarning")


def export_case(directory, name):
    (path, weights), output = write_model(directory, CASES[name][0]), directory / "model.onnx"
    nntrainer("export", path, "--weights", weights, "-o", output)
    onnx.checker.check_model(output, full_check=True)
    return path, weights, output


def create_session(path, level, optimized_path=""):
    runtime = import_oracle("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, level)
    options.intra_op_num_threads, options.optimized_model_filepath = 1, str(optimized_path)
    return runtime.InferenceSession(path, options)


@pytest.mark.parametrize("name", CASES)
def test_outputs_are_within_two_codes_and_mostly_those_of_the_simulation(tmp_path, name):
    """Without fusion, since the integer operators of some processors saturate. ONNX rounds ties to even."""
    ini, weights, path = export_case(tmp_path, name)
    run, session = start_run(ini, weights), create_session(path, "ORT_DISABLE_ALL")
    inputs = {
        each.name: np.random.default_rng(index).normal(size=(3, *each.shape[1:])).astype(np.float32)
        for index, each in enumerate(session.get_inputs())
    }
    max_scale = max(
        node.layer.quantization[0] for node in run.plan.model.graph.nodes if node.layer.quantization
    )
    simulation = start_run(ini, weights, overrides=SIMULATED)
    for actual, exact, simulated in zip(
        session.run(None, inputs), infer(run), infer(simulation), strict=True
    ):
        np.testing.assert_allclose(actual, exact, atol=2.01 * max_scale)
        assert np.isclose(actual, simulated, atol=1e-5).mean() > 0.7


def test_onnx_runtime_fuses_it_into_integer_operators(tmp_path):
    *_, path = export_case(tmp_path, "flatten")
    largest = max(onnx.load(path).graph.initializer, key=lambda each: np.prod(each.dims))
    assert largest.data_type == onnx.TensorProto.INT8
    create_session(path, "ORT_ENABLE_EXTENDED", tmp_path / "optimized.onnx")
    operators = {node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node}
    assert {"QLinearConv", "QGemm"} <= operators
