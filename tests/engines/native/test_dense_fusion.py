"""What the passes join to a matmul, what they must leave alone, and that the numbers stay."""

import numpy as np
import pytest

from nntrainer_cli.compiler.launches import choose_launches
from nntrainer_cli.compiler.matmul_fusion import fuse_into_matmuls, fuse_updates
from nntrainer_cli.ops.activation import Activation, ActivationGradient
from nntrainer_cli.ops.control import GradientFactor
from nntrainer_cli.ops.elementwise import Add, Affine
from nntrainer_cli.ops.fused import FusedMatMul
from nntrainer_cli.ops.kernel import Trace
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Spec, Tensor
from nntrainer_cli.ops.update import AdamUpdate, SgdUpdate
from tests.engines.native.harness import NUMPY, POISON, assert_close, engines, normal, step

BATCH, WIDTH = 5, 19
SGD, ADAM = SgdUpdate(0.1), AdamUpdate(0.0, 0.9, 0.999, 1e-7)


class Given:
    """The tensors that the cases start from."""

    def __init__(self, dtype):
        self.step = Tensor.new("step", "state", Spec(step().shape, np.float64))
        self.x, self.z = (Tensor.new(name, "input", Spec((BATCH, WIDTH), dtype)) for name in "xz")
        self.w, self.m, self.v = (Tensor.new(name, "weight", Spec((WIDTH, WIDTH), dtype)) for name in "wmv")
        self.values = {self.step.buffer: step(0.5)}
        for seed, tensor in enumerate([self.x, self.z, self.w, self.m]):
            self.values[tensor.buffer] = normal(*tensor.shape, seed=seed).astype(dtype)
        self.values[self.v.buffer] = np.ones(self.v.shape, dtype)

    def matmul(self):
        return MatMul()(self.x, self.w, None)

    def gradient(self):
        return MatMul(transpose_a=True)(self.x, self.z, None)


def execute(case, engine, dtype=np.float32):
    """The names of the calls after fusion, and the results with the weight."""
    given = Given(dtype)
    schedule = Schedule(Trace(given.step), training=True)
    with schedule.trace.at("layer", "forward"):
        schedule.results = dict(enumerate(case(given)))
    if engine.supports(FusedMatMul):
        fuse_updates(schedule, engine)
        fuse_into_matmuls(schedule)
    choose_launches(schedule, engine)
    memory = dict(given.values)
    for call in schedule.calls:
        memory |= {
            tensor.buffer: np.full(tensor.buffer.size_bytes, POISON, np.uint8).view(tensor.dtype)
            for tensor in (*call.writes, *call.scratch)
        }
        arrays = [tensor and memory[tensor.buffer].reshape(tensor.shape) for tensor in call.operands]
        engine.bind(call, arrays)()
    results = [memory[tensor.buffer].ravel() for tensor in (*schedule.results.values(), given.w)]
    return " ".join(call.kernel.name for call in schedule.calls), results


def residual_and_activation(t):
    return [Activation("tanh")(Add()(t.z.reshape(-1), t.matmul().reshape(-1)))]


def activation_before_the_sum(t):
    return [Add()(Activation("relu")(t.matmul()), t.z)]


def two_matmuls(t):
    return [Add()(t.matmul(), MatMul()(t.z, t.w, None))]


def own_input_as_residual(t):
    return [Add()(t.matmul(), t.x)]


def result_read_twice(t):
    y = t.matmul()
    return [Add()(y, y)]


def result_kept(t):
    y = t.matmul()
    return [y, Activation("relu")(y)]


def residual_made_later(t):
    return [Add()(t.matmul(), Affine(2)(t.z))]


def matmul_as_the_saved_value(t):
    return [ActivationGradient("relu")(t.z, t.matmul())]


def update_between_matmul_and_gate(t):
    dx = t.matmul()
    SGD.emit(t.gradient(), None, t.step, t.w, None)
    return [ActivationGradient("relu")(dx, t.z)]


def weight_read_after_its_gradient(t):
    gradient, dx = t.gradient(), t.matmul()
    ADAM.emit(gradient, None, t.step, t.w, t.m, t.v)
    return [dx]


def deferred_update(t):
    SGD.emit(t.gradient(), GradientFactor(0)(t.step), t.step, t.w, None)
    return []


def gradient_kept(t):
    gradient = t.gradient()
    SGD.emit(gradient, None, t.step, t.w, None)
    return [gradient]


def weight_in_its_own_gradient(t):
    SGD.emit(MatMul()(t.w, t.m, None), None, t.step, t.w, None)
    return []


CASES = {
    residual_and_activation: "FusedMatMul",
    activation_before_the_sum: "FusedMatMul Add",
    two_matmuls: "MatMul FusedMatMul",
    own_input_as_residual: "MatMul Add",
    result_read_twice: "MatMul Add",
    result_kept: "MatMul Activation",
    residual_made_later: "MatMul Affine Add",
    matmul_as_the_saved_value: "MatMul ActivationGradient",
    update_between_matmul_and_gate: "FusedMatMul UpdateFromMatMul",
    weight_read_after_its_gradient: "MatMul UpdateFromMatMul",
    deferred_update: "MatMul GradientFactor SgdUpdate",
    gradient_kept: "MatMul SgdUpdate",
    weight_in_its_own_gradient: "MatMul SgdUpdate",
}


@pytest.mark.parametrize("case", CASES)
def test_fusion(case):
    names, results = execute(case, engines()[0])
    assert names == CASES[case]
    assert_close(results, execute(case, NUMPY)[1])


@pytest.mark.parametrize("case", [residual_and_activation, update_between_matmul_and_gate])
def test_float64_is_left_to_numpy(case):
    names, results = execute(case, engines()[0], np.float64)
    expected_names, expected = execute(case, NUMPY, np.float64)
    assert names == expected_names
    assert_close(results, expected, tolerance=0)
