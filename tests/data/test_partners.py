"""Inputs and labels meet the right partner, and no option or key is ignored."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

from nntrainer_cli import InputError, Model
from nntrainer_cli.errors import NNTrainerWarning
from tests.data.support import read, sections, signature
from tests.support import compiled, nntrainer, write_ini
from tests.training.runs import settings

HEADS = """
    [Model]
    [Optimizer]
    type = sgd
    learning_rate = 0
    [train_set]
    type = numpy
    path = d.npz
    [a]
    type = input
    input_shape = 1
    [temp]
    type = mse
    [b]
    type = input
    input_shape = 1
    [hum]
    type = mse
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"inputs": "a, b", "labels": "temp, hum"},
        {"inputs": "b, a", "labels": "hum, temp"},
        {"inputs": "a, other", "labels": "Temp, other"},
        {"inputs": "a.npy, b.npy", "labels": "temp.npy, hum.npy"},
        {"inputs": "a, b", "labels": "a, b"},
        {"inputs": "half, b", "scale": "2, 1"},
    ],
)
def test_names_that_match_layers_decide(keys):
    """Each output is its input, so the loss is 0 only if every array finds its place."""
    one = np.ones((3, 1))
    arrays = {"a": one, "half": one / 2, "temp": one, "Temp": one, "b": -one, "hum": -one, "other": -one}
    np.savez("d.npz", **arrays)
    for name in ("a", "b", "temp", "hum"):
        np.save(name, arrays[name])
    options = settings(**{f"train_set__{key}": value for key, value in keys.items()})
    assert nntrainer("train", write_ini(".", HEADS), *options, "--json").json["train"]["loss"] == 0


X = np.random.default_rng(0).random((12, 1, 4, 6), np.float32)


@pytest.mark.parametrize("keys", [{"flip": "true"}, {"shift": 2}, {"flip": "true", "shift": 1}])
@pytest.mark.parametrize("label", ["1:4:6", "24", "4:6:1", "1:24:1"])
def test_whatever_is_shaped_like_the_image_moves_with_it(tmp_path, keys, label):
    vector = X[:, 0, 0]
    np.savez("d.npz", in0=vector, in1=X, in2=X, out0=X.reshape(12, -1), out1=vector)
    model = signature("6 1:4:6 1:4:6", f"{label} 6", False)
    with closing(sections(tmp_path, model, train={"type": "numpy", "path": "d.npz"} | keys).open(0)) as data:
        first, image, second, mask, values = read(data.sets["train"], epoch=1)
    assert (image != X).any()
    assert_array_equal([second, mask.reshape(X.shape)], [image, image])
    assert_array_equal([first[:, 0, 0], values[:, 0, 0]], [vector, vector])


def test_a_class_for_each_pixel_moves_and_a_coarser_mask_is_not_shifted(tmp_path):
    np.savez("d.npz", x=X, y=(3 * X).astype(int).reshape(12, -1))
    keys = {"type": "numpy", "path": "d.npz", "flip": "true", "shift": 1}
    with closing(sections(tmp_path, signature("1:4:6", "4:6:3"), train=keys).open(0)) as data:
        image, classes = read(data.sets["train"], epoch=1)
    assert_array_equal(classes.argmax(axis=3), (3 * image[:, 0]).astype(int))
    with pytest.raises(InputError, match="another resolution"):
        sections(tmp_path, replace(signature("1:4:6", "1:2:3"), classifies=False), train=keys)


MOVING = """
    [Model]
    loss = mse
    batch_size = 5
    [flip]
    type = preprocess_flip
    input_shape = 1:4:6
    [move]
    type = preprocess_translate
    random_translate = 0.3
"""


@pytest.mark.parametrize("flatten", ["false", "true"])
def test_a_label_follows_the_layers_that_move_its_image(engine, flatten):
    model = Model.load(write_ini(".", MOVING), {"move.flatten": flatten}, engine=engine)
    labels = X.reshape(12, *model.label_shapes["mse0"])
    assert model.train(X, labels).train.loss == 0
    assert model.train(X, 1 - labels).train.loss > 0.1


def test_labels_in_a_raw_file_need_a_model_that_has_them():
    model = write_ini(".", "[Model]\n[x]\ntype = input\ninput_shape = 2\n")
    np.zeros(8, "<f4").tofile("x.dat")
    np.save("x.npy", np.zeros((4, 2)))
    assert "the model has no loss" in nntrainer("infer", model, "x.dat", "--with-labels", status=2).err
    assert nntrainer("infer", model, "x.dat", "--with-labels", "--set=model.loss=mse").out.count("\n") == 2
    assert "--with-labels has no effect" in nntrainer("infer", model, "x.npy", "--with-labels").err


DENSE = (
    "[Model]\nloss = mse\n[Optimizer]\ntype = sgd\n[fc]\ntype = fully_connected\nunit = 2\ninput_shape = 2\n"
)


@pytest.mark.parametrize(
    ("command", "idle"),
    [
        ("train --smoke --epochs 2", "--epochs"),
        ("train --smoke --no-shuffle", "--no-shuffle"),
        ("check --memory-budget 1", "--memory-budget"),
    ],
)
def test_an_option_without_effect_is_named(command, idle):
    name, *options = command.split()
    assert f"warning: {idle} has no effect" in nntrainer(name, write_ini(".", DENSE), *options).err


@pytest.mark.parametrize(
    "key",
    [
        "model.early_stopping_min_delta=1",
        "model.micro_batch_statistics=true",
        "model.fsu_path=swap",
        "model.loss_scale=8",
        "fc.weight_regularizer_constant=2",
        "fc.loss_scale=8",
    ],
)
def test_a_key_without_effect_is_named(key):
    target, value = key.split("=")
    with pytest.warns(NNTrainerWarning, match=f"{target.split('.')[1]} = {value}: no effect"):
        compiled(DENSE, {target: value})


@pytest.mark.parametrize(
    ("layer", "stored", "fits"),
    [
        ("conv2d\nkernel_size = 3,1", (2, 1, 3, 1), True),
        ("conv2d\nkernel_size = 3,1", (2, 1, 1, 3), False),
        ("conv2d\nkernel_size = 1,3", (2, 3, 1, 1), False),
        ("conv2d\nkernel_size = 1,3", (2, 1, 3), True),
        ("conv2d\nkernel_size = 1,3", (2, 3, 1), False),
    ],
)
def test_a_filter_of_another_shape_is_rejected(layer, stored, fits):
    model = write_ini(
        ".", f"[Model]\n[c]\ntype = {layer}\nfilters = 2\ndisable_bias = true\ninput_shape = 1:3:3\n"
    )
    for name, file in (("c.weight", "torch"), ("c:filter", "own")):
        save_file({name: np.ones(stored, np.float32)}, f"{file}.safetensors")
    nntrainer("import", "torch.safetensors", model, "-o", "a.bin", status=0 if fits else 2)
    nntrainer("export", model, "--weights", "own.safetensors", "-o", "b.bin", status=0 if fits else 2)
    assert Path("a.bin").exists() == Path("b.bin").exists() == fits


@pytest.mark.parametrize(
    "first", ["embedding\nin_dim = 2\nout_dim = 2", "conv1d\nfilters = 2\nkernel_size = 1", "input"]
)
@pytest.mark.parametrize("sharers", [1, 2])
def test_sharing_with_a_layer_of_another_kind_is_rejected(first, sharers):
    text = f"[Model]\n[first]\ntype = {first}\ninput_shape = 2\n"
    text += "".join(
        f"[fc{n}]\ntype = fully_connected\nunit = 2\nshared_from = first\n" for n in range(sharers)
    )
    with pytest.raises(InputError, match="shared_from = first: would share nothing"):
        compiled(text)
