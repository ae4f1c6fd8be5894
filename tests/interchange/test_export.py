"""`export` of weights and of the compiled model."""

import json
import os
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntrainer_cli import Model
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.formats.nntrainer_bin import stored_order
from tests.interchange.support import assert_same, infer, random_weights
from tests.support import ROOT, SHARED, compiled, nntrainer, write_ini

MODELS = sorted(
    [
        *SHARED.glob("conformance/models/*/model.ini"),
        *SHARED.glob("examples/*/*.ini"),
        *ROOT.glob("configs/*.ini"),
    ]
)
DENSE = """
    [model]
    loss = cross
    [hidden]
    type = fully_connected
    input_shape = 64
    unit = 64
    activation = relu
    [out]
    type = fully_connected
    unit = 2
    activation = softmax
"""


def values_of(configurable, *ignored):
    return {key: getattr(configurable, key) for key in configurable.properties() if key not in ignored}


def essence(path):
    """All that decides a model's numbers and the layout of its files."""
    with warnings.catch_warnings(action="ignore"):
        model = compiled(path)
    graph, spelt_out = model.graph, ("name", "input_layers", "input_shape", "flatten", "shared_from")
    paths = ("save_path", "save_best_path", "fsu_path")
    return {
        "nodes": [
            (
                n.name,
                n.type,
                n.inputs,
                n.model_input_dims,
                n.output_dims,
                n.layer.owns_activation and n.layer.activation,
            )
            for n in graph.nodes
        ],
        "keys": [values_of(node.layer, "activation", *spelt_out) for node in graph.nodes],
        "ends": [[node.name for node in nodes] for nodes in (graph.inputs, graph.labels, graph.outputs)],
        "file": [(w.name, w.shape, w.trainable, w.clip) for w in stored_order(graph.nodes, "last")],
        "settings": values_of(model.settings, "label_layers", "freeze", "unfreeze", *paths),
        "paths": [os.path.realpath(path) for key in paths if (path := getattr(model.settings, key))],
        "optimizer": model.optimizer and (type(model.optimizer), values_of(model.optimizer)),
        "rates": [
            model.rate_schedule and model.rate_schedule(iteration) for iteration in (0, 1, 10, 1000, 100_000)
        ],
        "data": model.data.split_names,
    }


def test_the_reference_models_are_there(shared):
    assert len(MODELS) > 130


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_compiled_model_loads_to_the_same_graph(path, tmp_path):
    nntrainer("export", path, "-o", tmp_path / "compiled.ini")
    assert essence(tmp_path / "compiled.ini") == essence(path)


def test_everything_indirect_is_spelt_out(tmp_path):
    block = (
        "[a]\ntype=fully_connected\nunit=3\nactivation=tanh\n[b]\ntype=fully_connected\nunit=3\nshared_from=a"
    )
    write_ini(tmp_path, block, "block.ini")
    write_ini(tmp_path, "[model]\nloss=mse\noptimizer=sgd\nlearning_rate=0.123456789012", "base.ini")
    text = """
        [model]
        extends = base.ini
        freeze = two/*
        label_layers = left, right
        [in]
        type = input
        input_shape = 2:1:3
        [one]
        backbone = block.ini
        [two]
        backbone = block.ini
        [left]
        type = fully_connected
        unit = 1
        activation = relu
        flatten = true
        [right]
        type = addition
        input_layers = one, two
    """
    ini, compiled = write_ini(tmp_path, text), tmp_path / "elsewhere" / "compiled.ini"
    nntrainer("export", ini, "-o", compiled)
    assert essence(compiled) == essence(ini)
    written = compiled.read_text()
    assert "0.123456789012" in written and "[left/flatten_realized]" in written
    assert not any(key in written for key in ("backbone", "extends", "freeze"))


def test_paths_hold_from_the_new_place(tmp_path):
    home = tmp_path / "run #1; old"
    home.mkdir()
    np.random.default_rng(0).random((4, 66), np.float32).tofile(home / "my data.dat")
    ini = write_ini(home, DENSE.replace("[hidden]", "[dataset]\nTrainData = my data.dat\n[hidden]"))
    compiled = tmp_path / "new" / "compiled.ini"
    nntrainer("export", ini, "-o", compiled, "--set", "optimizer.type=sgd", "--set", "model.save_path=w.bin")
    assert nntrainer("train", compiled, "--json").json["train"]["samples"] == 4
    assert (home / "w.bin").exists()


def test_weights_go_there_and_back_with_their_record(tmp_path):
    ini, record = write_ini(tmp_path, DENSE), {"classes": ["cat", "dog"], "scale": [0.5]}
    values = random_weights(ini, tmp_path / "a.bin")
    (tmp_path / "a.bin.json").write_text(json.dumps({"version": 1, "preprocessing": record}))
    nntrainer("export", ini, "--weights", tmp_path / "a.bin", "-o", tmp_path / "b.safetensors")
    np.testing.assert_equal(load_file(tmp_path / "b.safetensors"), values)
    nntrainer("export", ini, "--weights", tmp_path / "b.safetensors", "-o", tmp_path / "c.bin")
    assert (tmp_path / "c.bin").read_bytes() == (tmp_path / "a.bin").read_bytes()
    stored = json.loads((tmp_path / "c.bin.json").read_text())["preprocessing"]
    assert Preprocessing.from_record(stored, "c.bin").to_keys() == record


def guaranteed_error(storage, values):
    """The most by which the format may change each value."""
    if storage == "FP16":  # half a unit in the last of 11 bits, or of the least subnormal
        return np.maximum(np.abs(values) * 2.0**-11, 2.0**-25)
    if storage == "QINT8":  # half a step, of which 127 reach a column's largest value; and float32's rounding
        return np.abs(values).max(axis=0) / 127 * (0.5 + 127 * 2.0**-22)
    # Eight steps reach a block's extreme, but only seven go the other way. The step is stored as FP16.
    blocks = values.reshape(-1, 32)
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1) / -8
    steps = np.maximum(0.5, blocks / step - 7) + 8 * 2.0**-11
    return (steps * np.abs(step)).reshape(values.shape)


@pytest.mark.parametrize("suffix", [".bin", ".safetensors"])
@pytest.mark.parametrize(("storage", "share"), [("FP16", 0.6), ("QINT8", 0.4), ("Q4_0", 0.3)])
def test_quantize(storage, share, suffix, tmp_path):
    ini, full, small = (
        write_ini(tmp_path, DENSE.partition("[out]")[0].replace("cross", "mse")),
        tmp_path / "w.bin",
        tmp_path / f"small{suffix}",
    )
    values = random_weights(ini, full)
    result = nntrainer("export", ini, "--weights", full, "-o", small, "--quantize", storage.lower())
    assert f"model_tensor_type = {storage}-FP32" in result.err
    assert small.stat().st_size < share * full.stat().st_size
    nntrainer("export", ini, "-o", tmp_path / "small.ini", "--quantize", storage)
    assert f"model_tensor_type = {storage}-FP32" in (tmp_path / "small.ini").read_text()
    x = np.random.default_rng(0).random((3, 64), np.float32)
    assert_same(infer(tmp_path / "small.ini", small, x), infer(ini, small, x))
    stored = Model.load(ini).compile(training=False).load_weights(small).get_weights()
    errors = {name: np.abs(stored[name] - array) for name, array in values.items()}
    assert (errors["hidden:weight"] <= guaranteed_error(storage, values["hidden:weight"])).all()
    halved = (storage, suffix) == ("FP16", ".bin")  # NNTrainer's layout for it; elsewhere a bias stays FP32
    assert (errors["hidden:bias"] <= (guaranteed_error("FP16", values["hidden:bias"]) if halved else 0)).all()


def test_no_input_is_ever_replaced_and_no_other_file_unasked(tmp_path):
    base, weights = write_ini(tmp_path, DENSE, "base.ini"), tmp_path / "w.bin"
    ini = write_ini(tmp_path, "[model]\nextends = base.ini\nsave_path = w.bin")
    random_weights(ini, weights)
    (tmp_path / "link.bin").symlink_to(weights)
    (tmp_path / "old.onnx").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for target in (ini, base, weights, tmp_path / "link.bin"):
        assert "is an input" in nntrainer("export", ini, "-o", target, "--force", status=2).err
    assert "--force" in nntrainer("export", ini, "-o", tmp_path / "old.onnx", status=2).err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    result = nntrainer("export", ini, "-o", tmp_path / "old.onnx", "--force", "--json").json
    assert result["size_bytes"] == (tmp_path / "old.onnx").stat().st_size > 4 * 64 * 64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "model.pt"], "expected .bin, .safetensors, .onnx, .tflite, .gguf or .ini"),
        (["-o", "model.onnx"], "no trained weights"),
        (["-o", "model.onnx", "--quantize", "FP16"], "an ONNX model is float32"),
        (["-o", "new.bin", "--weights", "short.bin"], "cut short"),
    ],
)
def test_mistakes(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.bin").write_bytes(bytes(8))
    assert message in nntrainer("export", write_ini(tmp_path, DENSE), *arguments, status=2).err
    assert {path.name for path in tmp_path.iterdir()} == {"model.ini", "short.bin"}
