"""The comparison with ONNX Runtime: by default, under `--verify` and under `--no-verify`."""

import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto

from nntrainer_cli.interchange.onnx.reading.walk import RULES
from tests.interchange.support import Graph, needs_onnx_runtime
from tests.support import needs_native, nntrainer


def run_import(g, output, directory, *options, status=0):
    path = g.save(directory / "m.onnx", output)
    result = nntrainer("import", path, "-o", directory / "out", "--force", *options, status=status)
    assert (directory / "out").exists() == (status == 0)
    return result


@needs_onnx_runtime
def test_it_is_made_by_default_and_says_no_more(tmp_path):
    g = Graph((4,))
    y = g.Tanh("x0")
    result = run_import(g, y, tmp_path)
    assert "verified" in result.out and result.err == ""
    assert run_import(g, y, tmp_path, "--no-verify", "--json").json["max_difference"] is None


@pytest.mark.parametrize("mask", [0.0, -1e9, float(np.finfo(np.float32).min), -np.inf])
@needs_onnx_runtime
def test_a_mismatch_writes_nothing_even_beside_a_mask(mask, tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "Tanh", RULES["Neg"])
    g = Graph((4,))
    y = g.Add(g.Tanh("x0"), [0.0, mask, mask, mask])
    for options in ([], ["--verify"]):
        assert "differs from ONNX" in run_import(g, y, tmp_path, *options, status=1).err
    run_import(g, y, tmp_path, "--no-verify")


@needs_native
@needs_onnx_runtime
def test_a_result_that_rests_on_a_denormal_number_is_a_mismatch(tmp_path):
    g = Graph((4,))
    y = g.Div(g.Sub("x0", "x0"), [1e-40, 1.0, 2.0, 3.0])
    assert "differs from ONNX" in run_import(g, y, tmp_path, status=1).err


@needs_onnx_runtime
def test_an_infinity_of_the_wrong_sign_is_a_mismatch(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "Identity", RULES["Neg"])
    g = Graph((4,))
    y = g.Concat("x0", g.Identity(g.Add("x0", np.inf)), axis=1)
    assert "differs from ONNX" in run_import(g, y, tmp_path, status=1).err


@pytest.mark.parametrize(
    ("options", "build", "reason", "status"),
    [
        ({"opset": 6}, lambda g: g.PRelu("x0", g.random(4)), "ONNX Runtime cannot run it", 2),
        ({}, lambda g: g.Sqrt(g.Sub(g.Tanh("x0"), 2.0)), "not finite for random input", 1),
        ({"element": TensorProto.INT64}, lambda g: g.Gather(g.random(9, 2), g.Add("x0", 8)), "index", 2),
    ],
)
@needs_onnx_runtime
def test_what_cannot_be_compared_imports_with_a_warning(options, build, reason, status, tmp_path):
    g = Graph((4,), **options)
    y = build(g)
    assert reason in run_import(g, y, tmp_path, "--verify", status=status).err
    result = run_import(g, y, tmp_path)
    (line,) = result.err.splitlines()
    assert line.startswith("warning: ") and reason in line and "verified" not in result.out
    assert run_import(g, y, tmp_path, "--no-verify").err == ""


@needs_onnx_runtime
def test_a_nan_that_one_side_drops_is_no_mismatch(tmp_path):
    g = Graph((2, 6, 6))
    run_import(g, g.GlobalMaxPool(g.Relu(g.MaxPool(g.Sqrt("x0"), kernel_shape=[2, 2]))), tmp_path)


@needs_onnx_runtime
def test_a_huge_batch_is_not_run_unasked(tmp_path):
    g = Graph((1000,), batch=10**9)
    assert "only under --verify" in run_import(g, g.Relu("x0"), tmp_path).err


@pytest.mark.parametrize("version", [(3, 14), (3, 15)])
def test_a_missing_runtime_is_reported_in_one_line(version, tmp_path, monkeypatch):
    monkeypatch.setattr("nntrainer_cli.interchange.ir.verify.sys", SimpleNamespace(version_info=version))
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "onnxruntime" else find(name)
    )
    g = Graph((4,))
    y = g.Tanh("x0")
    for options, status in ((["--verify"], 2), ([], 0)):
        result = run_import(g, y, tmp_path, *options, status=status)
        (line,) = result.err.splitlines()
        assert "onnxruntime is not installed" in line and "verified" not in result.out
        assert ("no build for Python 3.15" in line) == (version == (3, 15))
    assert run_import(g, y, tmp_path, "--no-verify").err == ""


def test_no_option_is_accepted_and_ignored(tmp_path):
    g, plugin = Graph((4,)), tmp_path / "own.py"
    y = g.Tanh("x0")
    plugin.touch()
    assert "contradict" in run_import(g, y, tmp_path, "--verify", "--no-verify", status=2).err
    assert "--plugin has no effect" in run_import(g, y, tmp_path, "--plugin", plugin).err
    error = nntrainer("import", "w.safetensors", "m.ini", "-o", tmp_path / "out", "--no-verify", status=2).err
    assert "for an ONNX model" in error
