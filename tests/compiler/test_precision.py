"""Running and training with FP16 and quantised weights, and with FP16 activations."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrainer_cli import Model
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.persistence.weights import load_weights, save
from nntrainer_cli.jobs.train import TrainRequest, train
from nntrainer_cli.ops.control import GradientOverflowError
from nntrainer_cli.ops.kernel import Step
from nntrainer_cli.training.arrays import ArraySamples
from nntrainer_cli.training.batching import create_batcher
from nntrainer_cli.training.loop import Observer
from tests.formats.support import DENSE, HEAD, STORAGES, assert_same
from tests.memory.test_same_bits import squeeze, trained
from tests.random_graphs import models
from tests.support import ENGINES, ROOT, needs_native, nntrainer, plan_of, run_of, write_ini

pytestmark = pytest.mark.filterwarnings("ignore:the swap directory")
#: Only the LoRA factors train, and their gradients pass through every kind of frozen matrix.
LORA = """\
[Model]
batch_size = 5
loss = cross
freeze = words, conv, lstm, attention, norm
[Optimizer]
type = sgd
learning_rate = 0.1
[in]
type = input
input_shape = 1:1:6
[words]
type = embedding
in_dim = 50
out_dim = 37
weight_initializer = he_normal
[first]
type = fully_connected
unit = 64
lora_rank = 2
[lstm]
type = lstm
unit = 12
return_sequences = true
[attention]
type = multi_head_attention
input_layers = lstm, lstm, lstm
num_heads = 2
[conv]
type = conv2d
filters = 11
kernel_size = 3
[norm]
type = batch_normalization
activation = relu
flatten = true
[out]
type = fully_connected
unit = 3
lora_rank = 2
activation = softmax
"""
WORDS = np.random.default_rng(0).integers(0, 50, (12, 6)).astype(np.float32), np.arange(12) % 3


def typed(tensor_type, **others):
    return {"model.model_tensor_type": tensor_type} | {key.replace("__", "."): v for key, v in others.items()}


@STORAGES
def test_lora_trains_as_on_the_expanded_weights(tmp_path, engine, storage):
    path = write_ini(tmp_path, LORA)
    small = Model.load(path, typed(f"{storage}-FP32"), engine=engine)
    start = small.get_weights()
    plain = Model.load(path, engine=engine).set_weights(start)
    for model in (small, plain):
        model.train(*WORDS, epochs=2)
    for name, values in small.get_weights().items():
        assert (values != start[name]).any() == ("lora" in name)
        np.testing.assert_allclose(values - start[name], plain.get_weights()[name] - start[name], 1e-3, 2e-7)
    np.testing.assert_allclose(small.infer(WORDS[0]), plain.infer(WORDS[0]), atol=1e-6)
    with pytest.raises(InputError, match=r"words.*index 50"):
        small.infer(np.full((1, 6), 50, np.float32))


@pytest.mark.parametrize(("storage", "share"), [("FP16", 1 / 2), ("QINT8", 1 / 4), ("Q4_0", 18 / 128)])
def test_a_matrix_is_never_whole_in_the_arena(engine, storage, share):
    text = HEAD.replace("1:1:3", "1:1:2048") + "".join(
        f"[fc{index}]\ntype = fully_connected\nunit = 2048\nlora_rank = 2\n" for index in range(2)
    )
    for mode in ("train", "infer"):
        plan = plan_of(text, [mode], typed(f"{storage}-FP32"), engine=engine, threads=2)
        assert 0 < plan.layout.arena_bytes - share * 32 * 2**20 < 1.5 * 2**20


def test_expanded_filters_do_not_wait_for_the_backward_pass(engine):
    text = HEAD.replace("1:1:3", "128:1:1") + "".join(
        f"[conv{index}]\ntype = conv2d\nfilters = 128\nkernel_size = 3\npadding = same\n"
        for index in range(20)
    )
    overrides = typed(
        "QINT8-FP32", model__freeze="conv*", model__unfreeze="conv0", conv0__weight_dtype="FP32"
    )
    assert (
        plan_of(text, ["train"], overrides, engine=engine, threads=1).layout.transient_bytes
        < 4 * 128 * 128 * 9 * 4
    )


@pytest.mark.parametrize("storage", ["QINT8", "Q4_0"])
def test_a_trainable_quantised_weight_is_rejected_for_training_only(tmp_path, storage):
    path = write_ini(tmp_path, DENSE + f"weight_dtype = {storage}\n")
    error = nntrainer("train", path, "--smoke", status=2).err
    assert all(
        part in error for part in ("'out:weight'", storage, "lora_rank", "trainable = false", "model.ini:18")
    )
    assert Model.load(path).compile(training=False).infer(np.ones((2, 3))).shape == (2, 1, 1, 2)


@STORAGES
def test_encoded_weights_swap_and_stream_bit_for_bit(tmp_path, engine, storage):
    def start(mode, **options):
        return run_of(LORA, [mode], typed(f"{storage}-FP16"), engine=engine, checked=True, **options)

    def outputs(run, name):
        run.start_from(load_weights(run.plan.model, tmp_path / name))
        batches = create_batcher(run).run_pass("infer", ArraySamples(run.plan.model.signature, WORDS[0]))
        return [program.results["output0"].tobytes() for program in batches]

    swapped = squeeze(start("train", swap=tmp_path), 0, -1)
    assert "out:weight" in {buffer.name for buffer in swapped.plan.layout.strategy.off_arena}
    for name, each in (("free.bin", start("train")), ("swapped.bin", swapped)):
        train(each, TrainRequest(1), Observer(), {"train": ArraySamples(each.plan.model.signature, *WORDS)})
        save(each, tmp_path / name)
    assert (tmp_path / "free.bin").read_bytes() == (tmp_path / "swapped.bin").read_bytes()
    save(run_of(LORA), tmp_path / "float.safetensors")
    for name in ("free.bin", "float.safetensors"):
        assert outputs(squeeze(start("infer"), 0, -1), name) == outputs(start("infer"), name)


def test_an_fp16_weight_has_a_master_and_is_seen_rounded(tmp_path, engine):
    path = write_ini(
        tmp_path, HEAD.replace("adam", "sgd") + "[x]\ntype = fully_connected\nunit = 1\ndisable_bias = true\n"
    )
    overrides = typed("FP16-FP32", optimizer__learning_rate="1e-4")
    model = Model.load(path, overrides, engine=engine).set_weights({"x:weight": np.ones((3, 1))})
    x = np.float32([[1, 0, 0]])
    for steps, seen in ((1, 1), (2, 1 - 2**-11)):  # a step is 2e-4, under half of float16's spacing
        model.train(x, np.zeros((1, 1)), epochs=1)
        assert model.get_weights()["x:weight"][0, 0] == pytest.approx(1 - steps * 2e-4, abs=2e-7)
        assert model.infer(x).item() == seen
    assert plan_of(path, ["infer"], overrides).layout.persistent[1].size_bytes == 3 * 2


def one_step(text, tensor_type, engine, scale):
    """The program of an update on random data, and what gives all persistent tensors."""
    run = run_of(text, ["train"], typed(tensor_type), engine=engine, checked=True)
    program = run.program("train", run.plan.workload.rows)
    run.set_step({Step.LEARNING_RATE: 1, Step.SAMPLES: run.plan.workload.rows, Step.LOSS_SCALE: scale})
    for feed in (*program.inputs, *program.labels):
        feed[...] = np.random.default_rng(0).uniform(-1, 1, feed.shape)
    return program, lambda: {name: run.weights.copy(name) for name in run.weights.parameters.tensors}


#: The gradient of `wide` is larger than what it is made from, and that of `out` is not.
WIDE = (
    DENSE.replace("1:1:3", "1:1:40")
    .replace("unit = 5", "unit = 30\nactivation = tanh")
    .replace("hidden", "wide")
)


@pytest.mark.parametrize("text", [WIDE, WIDE + "clip_grad_by_norm = 0.01\n"])
def test_an_overflow_changes_nothing_and_the_scale_is_taken_out_once(engine, text):
    text = text.replace("adam", "sgd").replace("batch_size = 4", "batch_size = 16")
    program, tensors = one_step(text, "FP32-FP16", engine, 2.0**24)
    before = tensors()
    with pytest.raises(GradientOverflowError):
        program.run()
    assert_same(tensors(), before)
    after = []
    for tensor_type, scale in (("FP32-FP32", 1), ("FP32-FP16", 1024)):
        program, tensors = one_step(text, tensor_type, engine, scale)
        program.run()
        after.append(tensors())
    for name in before.keys() - {"step"}:
        exact, rounded = (each[name] - before[name] for each in after)
        assert np.abs(rounded - exact).max() <= 5e-3 * np.abs(exact).max(), name


def test_masks_and_large_indices_are_not_rounded(tmp_path, engine):
    """Index 4097 is not a float16, and -1e9 is beyond its range."""
    text = HEAD.replace("adam", "sgd").replace("1:1:3", "1:1:4") + (
        "[shifted]\ntype = slice\naxis = 3\nstart_index = 1\nend_index = 4\n"
        "[words]\ntype = embedding\nin_dim = 4100\nout_dim = 4\n"
        "[mask]\ntype = input\ninput_shape = 1:3:3\n"
        "[attention]\ntype = multi_head_attention\ninput_layers = words, words, words, mask\n"
    )
    inputs = [np.full((4, 1, 1, 4), 4097.0), np.broadcast_to(np.triu(np.full((3, 3), -1e9), 1), (4, 1, 3, 3))]
    changes = []
    for tensor_type in ("FP32-FP32", "FP32-FP16"):
        overrides = typed(tensor_type, model__input_layers="in, mask")
        model = Model.load(write_ini(tmp_path, text), overrides, engine=engine)
        start = model.get_weights()["words:Embedding"]
        model.train(inputs, np.ones((4, 1, 3, 4)))
        changes.append(model.get_weights()["words:Embedding"] - start)
    assert np.flatnonzero(changes[1].any(axis=1)).tolist() == [4097]
    np.testing.assert_allclose(*changes, atol=5e-3 * np.abs(changes[0]).max())


@pytest.mark.parametrize("engine", ENGINES)
@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(text=models(6), share=st.floats(0, 1), choice=st.sampled_from([0, 1, -1]))
def test_fp16_with_recomputation_and_swap_gives_the_same_weights(engine, text, share, choice):
    expected = trained(run_of(text, overrides=typed("FP16-FP16"), engine=engine, planner="basic"))
    with tempfile.TemporaryDirectory() as directory:
        run = run_of(text, overrides=typed("FP16-FP16"), engine=engine, checked=True, swap=Path(directory))
        assert trained(squeeze(run, share, choice)) == expected


@needs_native
@pytest.mark.parametrize(("workload", "share"), [("resnet18", 0.56), ("wide_linear", 1.05)])
def test_fp16_activations_shrink_the_step_although_updates_wait(workload, share):
    path = ROOT / "benchmarks" / "workloads" / f"{workload}.ini"
    full, half = (
        plan_of(path, ["train"], typed(f"FP32-{kind}"), threads=2).layout for kind in ("FP32", "FP16")
    )
    assert half.transient_bytes < share * full.transient_bytes
