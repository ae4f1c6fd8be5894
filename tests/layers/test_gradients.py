"""Every gradient against float64 finite differences, and the native engine against the reference."""

import importlib
import pkgutil

import numpy as np
import pytest

import nntrainer_cli.ops
from nntrainer_cli.ops.kernel import Kernel
from tests.layers.cases import CASES, DECODER_CASES, LOSS_CASES, TYPES
from tests.support import needs_native

ALL = CASES + DECODER_CASES + LOSS_CASES
#: What has no gradient, or one that is not the derivative of its forward. test_values.py and test_log_mel.py pin these.
TYPES_BY_VALUE = {"centroid_knn", "constant_derivative", "log_mel"}
KERNELS_BY_VALUE = {"ConstantLoss", "RoundToHalf", "FakeQuantize", "RoundChannels"}
#: tests/interchange/huggingface/decoders/test_families.py holds their gradients to those of Transformers and PEFT.
#: tests/training/batching/test_preference.py does the same with TRL.
KERNELS_BY_REFERENCE = {"PreferenceLoss", "Score", "TokenLoss"}
#: Only ranks run it. tests/scaffold/test_similarity.py holds their updates to those of one process.
KERNELS_BY_RANKS = {"GatherBatch"}
STEP = 1e-6


def gradients(probe):
    """By weight name or input number."""
    probe.run()
    found = {name: probe.weight_gradient(name) for name in probe.graph.weights}
    found |= {index: probe.input_gradient(index) for index in range(len(probe.inputs))}
    return {key: None if gradient is None else gradient.copy() for key, gradient in found.items()}


def check_gradients(case, probe):
    """A wrong element changes the slope along a random direction, so two directions test a whole tensor."""
    random = np.random.default_rng(1)
    suffixes = [suffix for _, suffix in case.input_buffers.values()]
    for key, gradient in gradients(probe).items():
        is_weight = isinstance(key, str)
        if is_weight and not probe.graph.weights[key].trainable:
            assert gradient is None, key
            continue
        if not is_weight and suffixes[key].startswith("<"):
            continue
        start = probe.weight(key) if is_weight else probe.inputs[key].copy()

        def objective(values, key=key, is_weight=is_weight):
            probe.set_weight(key, values) if is_weight else np.copyto(probe.inputs[key], values)
            return probe.run()

        for direction in random.standard_normal((2, *start.shape)):
            derivative = (objective(start + STEP * direction) - objective(start - STEP * direction)) / (
                2 * STEP
            )
            actual = 0 if gradient is None else np.vdot(gradient, direction)  # an input may only select
            assert actual == pytest.approx(derivative, rel=1e-6, abs=1e-6), key
        objective(start)


def test_every_layer_type_has_a_case():
    assert {case.type for case in ALL} | TYPES_BY_VALUE == TYPES


def test_every_gradient_rule_is_reached():
    for module in pkgutil.iter_modules(nntrainer_cli.ops.__path__):
        importlib.import_module(f"nntrainer_cli.ops.{module.name}")

    def descendants(cls):
        return {each for child in cls.__subclasses__() for each in (child, *descendants(child))}

    rules = {
        cls.__name__
        for cls in descendants(Kernel)
        if cls.__module__.startswith("nntrainer_cli.ops.")
        and cls.run is not Kernel.run
        and "gradient" in vars(cls)
    }
    reached = {
        cls.__name__
        for case in ALL
        for call in case.probe(3, differentiate=None).program.schedule.calls
        for cls in type(call.kernel).__mro__
    }
    assert rules - reached == KERNELS_BY_VALUE | KERNELS_BY_REFERENCE | KERNELS_BY_RANKS


@pytest.mark.parametrize("case", ALL, ids=str)
def test_gradients(case):
    check_gradients(case, case.probe(1, fan_out=True, dtype=np.float64))
    probe = case.probe(3, fan_out=not case.inputs, dtype=np.float64)
    check_gradients(case, probe)
    if probe.graph.weights:
        check_gradients(case, case.probe(3, "trainable=false", fan_out=True, dtype=np.float64))
        check_gradients(case, case.probe(3, shared=True, fan_out=True, dtype=np.float64))


@pytest.mark.parametrize(
    "case", [c for c in ALL if c.inputs.startswith("1:") and " " not in c.inputs], ids=str
)
def test_distributed_gradients(case):
    check_gradients(case, case.probe(3, "distribute=true", fan_out=True, dtype=np.float64))


@needs_native
@pytest.mark.parametrize("case", ALL, ids=str)
def test_native_engine_agrees(case):
    reference = case.probe(5, shared=True, fan_out=True, dtype=np.float64)
    native = case.probe(5, shared=True, fan_out=True, engine="native")
    expected = gradients(reference) | {f"output {i}": y for i, y in enumerate(reference.outputs)}
    found = gradients(native) | {f"output {i}": y for i, y in enumerate(native.outputs)}
    for key, values in expected.items():
        if values is None:
            assert found[key] is None, key
        else:
            tolerance = 2e-5 * (1 + np.abs(values).max())
            np.testing.assert_allclose(found[key], values, rtol=0, atol=tolerance, err_msg=str(key))
