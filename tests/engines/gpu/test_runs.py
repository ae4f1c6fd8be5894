"""Whole runs on a device. The conformance tests and those of `tests/memory/test_same_bits.py` run there too."""

import re
from dataclasses import replace

import numpy as np
import pytest

from nntrainer_cli.engines.gpu import devices
from nntrainer_cli.model import Model
from tests.engines.native import test_image_passes as images
from tests.engines.native.harness import assert_close
from tests.support import ENVIRONMENT, GPU_ENGINE, ROOT, Probe, nntrainer, nntrainer_process, write_ini

pytestmark = pytest.mark.opencl
MODEL = """
    [Model]
    batch_size = 16
    epochs = 2
    loss = cross
    [Optimizer]
    type = adam
    learning_rate = 0.01
    [train_set]
    type = numpy
    path = data.npz
    [in]
    type = input
    input_shape = 1:300:12
    """ + "".join(
    f"[{name}]\n    type = fully_connected\n    unit = 48\n    activation = relu\n    " for name in "abcdefgh"
) + """[thin]
    type = fully_connected
    unit = 4
    [drop]
    type = dropout
    dropout_rate = 0.2
    flatten = true
    [out]
    type = fully_connected
    unit = 3
    activation = softmax
    """  # fmt: skip


@pytest.fixture
def model(tmp_path):
    random = np.random.default_rng(0)
    np.savez(
        tmp_path / "data.npz", x=random.normal(size=(21, 300, 12)).astype("f4"), y=random.integers(0, 3, 21)
    )
    return write_ini(tmp_path, MODEL)


def trained(model, name, *options, engine=GPU_ENGINE, run=nntrainer):
    path = model.with_name(f"{name}.bin")
    outcome = run("train", model, "--engine", engine, "--seed", 5, "--save", path, *options)
    return path.read_bytes(), outcome


def test_runs_repeat_and_resume_and_a_budget_changes_no_bit(model):
    expected, outcome = trained(model, "first")
    assert "warning" not in outcome.err and "on the device" in outcome.out
    trained(model, "broken", "--steps", 3)
    assert trained(model, "broken", "--resume")[0] == expected
    rejection = nntrainer_process("train", model, "--engine", GPU_ENGINE, "--memory-budget", 1, status=3).err
    held, outcome = trained(
        model,
        "held",
        "--memory-budget",
        re.search(r"budget (\d+)", rejection)[1],
        "--check-memory",
        run=nntrainer_process,
    )
    assert held == expected and "recomputing" in outcome.err


def test_an_arena_in_pieces_changes_no_bit(model, monkeypatch):
    expected, _ = trained(model, "whole")
    small = replace(devices.find_device(GPU_ENGINE, None), allocation_bytes=3 << 20)
    monkeypatch.setattr(devices, "list_devices", lambda _: [small])
    assert nntrainer("inspect-memory", model, "--engine", GPU_ENGINE, "--device", 0, "--json").json[
        "overhead_bytes"
    ]["cuts in the arena"]
    assert trained(model, "cut", "--check-memory")[0] == expected


@pytest.mark.parametrize(("first", "second"), [("numpy", GPU_ENGINE), (GPU_ENGINE, "numpy")])
def test_a_checkpoint_moves_between_engines(model, first, second):
    sgd = ("--set", "optimizer.type=sgd", "--set", "optimizer.momentum=0.9")
    expected, _ = trained(model, "unbroken", *sgd, engine="numpy")
    trained(model, "moved", *sgd, "--steps", 2, engine=first)
    moved, _ = trained(model, "moved", *sgd, "--resume", engine=second)
    np.testing.assert_allclose(np.frombuffer(moved, "f4")[:-2], np.frombuffer(expected, "f4")[:-2], atol=1e-5)


def test_relu6_joined_to_convolutions_and_a_normalisation():
    text = images.ini(images.MODELS["relu6"])
    expected = images.outcome(Probe(text, 3, "numpy", np.float64))
    assert_close(images.outcome(Probe(text, 3, GPU_ENGINE)), expected, medians=20)


def test_a_nan_stops_the_step_before_any_update(model):
    loaded = Model.load(model, engine=GPU_ENGINE)
    before = loaded.get_weights()
    with pytest.raises(Exception, match=r"not finite at update 1: the layer '\w+' is the first"):
        loaded.train(np.full((16, 1, 300, 12), 3e38, "f4"), np.zeros(16, int))
    assert all((values == before[name]).all() for name, values in loaded.get_weights().items())
    assert np.isfinite(loaded.train(np.ones((16, 1, 300, 12), "f4"), np.zeros(16, int), epochs=1).train.loss)


def test_a_layer_asks_for_the_device_and_an_option_overrules_it(model):
    asking = ("inspect-memory", model, "--set", "b.engine=gpu", "--json")
    assert nntrainer(*asking).json["engine"] == GPU_ENGINE
    assert nntrainer(*asking, "--engine", "numpy").json["engine"] == "numpy"


def test_a_plug_ins_kernel_runs_on_the_host_and_is_named():
    example = ROOT / "examples"
    command = (
        "train",
        example / "plugin.ini",
        "--plugin",
        example / "plugin.py",
        "--smoke",
        "--json",
        "--engine",
    )
    on_device, on_host = (nntrainer_process(*command, engine) for engine in (GPU_ENGINE, "numpy"))
    assert on_device.json["train"]["loss"] == pytest.approx(on_host.json["train"]["loss"], rel=1e-5)
    assert re.search(r"warning: the layer '\w+' uses \w+, which has no OpenCL kernel", on_device.err)


def test_the_work_group_limit_of_each_kernel_is_respected(model, monkeypatch):
    import pyopencl as cl

    def get_limit(kernel, *_):
        return 48 if kernel.function_name.startswith("run_dense") else 24

    def enqueue_checked(queue, kernel, items, threads):
        assert threads[0] <= get_limit(kernel)
        return enqueue(queue, kernel, items, threads)

    options = ("--set", "optimizer.type=sgd")
    expected, _ = trained(model, "numpy", *options, "--steps", 1, engine="numpy")
    enqueue = cl.enqueue_nd_range_kernel
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", enqueue_checked)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", get_limit)
    actual, _ = trained(model, "limited", *options, "--steps", 1)
    np.testing.assert_allclose(
        np.frombuffer(actual, "f4")[:-2], np.frombuffer(expected, "f4")[:-2], atol=1e-5
    )
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 8)
    [line] = nntrainer("train", model, "--engine", GPU_ENGINE, status=1).err.splitlines()
    assert "allows 8 threads in a work-group" in line


def test_a_failed_build_is_one_line(model, monkeypatch):
    monkeypatch.setattr("nntrainer_cli.engines.gpu.queue.program_text", lambda *_: "this is no program")
    [line] = nntrainer("train", model, "--engine", GPU_ENGINE, status=1).err.splitlines()
    assert "cannot build the kernel dense.gemm" in line


def test_no_driver_is_one_line(model, tmp_path):
    (tmp_path / "none").mkdir()
    environment = ENVIRONMENT | {"OCL_ICD_VENDORS": str(tmp_path / "none"), "OCL_ICD_FILENAMES": ""}
    [line] = nntrainer_process(
        "train", model, "--engine", GPU_ENGINE, status=2, env=environment
    ).err.splitlines()
    assert "no OpenCL driver" in line
