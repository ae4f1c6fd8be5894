"""The native engine runs no call of a built-in layer or optimizer through NumPy, so every plan can be exported."""

import importlib
import itertools
import pkgutil

import pytest

import nntrainer_cli.ops
from nntrainer_cli.graph.layer import LAYERS
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.workloads import plain_workload
from nntrainer_cli.memory.plan import make_plan
from nntrainer_cli.ops.kernel import Composite, Kernel
from nntrainer_cli.optimizers.rules import OPTIMIZERS
from nntrainer_cli.training.batching.generation import add_generation
from tests.interchange.huggingface.decoders import support as language
from tests.layers.cases import CASES, DECODER_CASES, LOSS_CASES, TYPES, Case
from tests.support import compiled, needs_native, plan_of

pytestmark = needs_native

ALL = [
    *CASES,
    *DECODER_CASES,
    *LOSS_CASES,
    Case("centroid_knn", "num_class=2"),
    Case("constant_derivative"),
    Case("log_mel", "", "1:1:2000"),
    Case("input", "normalization=true"),
    Case("pooling2d", "pooling=max pool_size=16", "1:17:17"),
    Case("cast", "tensor_dtype=FP16"),
    Case("embedding", "in_dim=4 out_dim=32 weight_dtype=Q8_0", "1:1:6<4"),
    Case("conv2d", "filters=3 kernel_size=2 weight_dtype=FP16"),
]
#: `Convolve` and `Pool` take their place. `OfRounded` only wraps the first three.
REPLACED = {
    *("Conv2d", "Conv2dInputGradient", "Conv2dFilterGradient", "OfRounded"),
    *("AveragePool2d", "AveragePool2dGradient", "GlobalAveragePool", "GlobalAveragePoolGradient"),
}
TRAINER = """
[model]
batch_size = 4
loss = cross
{model}
[optimizer]
{optimizer}
[in]
type = input
input_shape = 1:1:6
[hidden]
type = fully_connected
unit = 32
activation = relu
weight_regularizer = l2norm
weight_regularizer_constant = 0.1
{layer}
[out]
type = fully_connected
unit = 3
activation = softmax
"""


def left_to_numpy(*schedules):
    return {call.kernel.name for schedule in schedules for call in schedule.calls if call.launches is None}


def test_every_layer_type_has_a_case():
    assert {case.type for case in ALL} == TYPES


def test_every_kernel_with_a_numpy_body_has_routines():
    from nntrainer_cli.engines.native import lowerings
    from nntrainer_cli.engines.native.routines import ROUTINES

    for package in (nntrainer_cli.ops, lowerings):
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")

    def descendants(cls):
        return {each for child in cls.__subclasses__() for each in (child, *descendants(child))}

    built_in = {cls for cls in descendants(Kernel) if cls.__module__.startswith("nntrainer_cli.ops.")}
    bases = {base for cls in ROUTINES.implementations for base in cls.__mro__}
    missing = {cls.__name__ for cls in built_in - bases if "run" in vars(cls)}
    assert missing - {cls.__name__ for cls in descendants(Composite)} == REPLACED


@pytest.mark.parametrize("case", ALL, ids=str)
def test_a_layer_in_training_and_inference(case):
    derives = case.type not in ("centroid_knn", "log_mel") and "normalization=true" not in case.keys
    probe = case.probe(3, engine="native", differentiate="all" if derives else None)
    assert not left_to_numpy(probe.program.schedule)
    # Here inputs and labels have the types that they are fed as.
    modes = ("train", "eval", "infer") if LAYERS.classes[case.type].takes_label else ("infer",)
    text = case.model() + "[optimizer]\ntype=sgd"
    plan = plan_of(text.replace("[model]", "[model]\nbatch_size=2"), modes, engine="native")
    assert not left_to_numpy(*plan.schedules.values())


@pytest.mark.parametrize(
    "optimizer", [*(f"type = {name}" for name in OPTIMIZERS.classes), "type = sgd\nmomentum = 0.9"]
)
def test_an_optimizer_with_every_way_to_reach_it(optimizer):
    for (model, layer), modes in itertools.product(
        (("", ""), ("", "clip_grad_by_norm = 1"), ("model_tensor_type = FP16-FP16", "")),
        (("train", "eval"), ("accumulate", "apply")),
    ):
        plan = plan_of(TRAINER.format(model=model, optimizer=optimizer, layer=layer), modes, engine="native")
        assert not left_to_numpy(*plan.schedules.values())


@pytest.mark.parametrize(
    ("family", "options", "keys"),
    [("gemma3", (), {}), ("qwen3", ("--quantize", "Q8_0"), {"lora_rank": 2})],
)
def test_a_language_model(tmp_path, family, options, keys):
    language.imported(tmp_path, family, *options)
    model, memory_options = compiled(language.tuning(tmp_path, **keys)), Options(engine="native")
    workload = add_generation(plain_workload(model, "train", "eval"), model)
    plan = make_plan(model, workload, memory_options.target(model), memory_options.memory_options(model))
    assert not left_to_numpy(*plan.schedules.values())
