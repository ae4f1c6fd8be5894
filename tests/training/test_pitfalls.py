"""Faults that were reported against other trainers. The rest of them are tested beside their subject."""

import re

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.memory.planners import PLANNERS
from tests.samples import MODEL, model_with_data
from tests.support import nntrainer, write_ini

DENSE = "type = fully_connected\nunit = 5"
CONVOLUTION = "type = conv2d\nfilters = 3\nkernel_size = 3"
CHAINS = {
    "gelu": [f"{DENSE}\nactivation = gelu", DENSE],
    "dropout": [f"{DENSE}\nactivation = tanh", "type = dropout\ndropout_rate = 0.5"],
    "norm": [f"{CONVOLUTION}\nactivation = relu", "type = batch_normalization"],
}


def chain(directory, layers):
    head = "[Model]\nloss = mse\nbatch_size = 3\n[Optimizer]\n[in]\ntype = input\ninput_shape = 2:5:5\n"
    return write_ini(directory, head + "".join(f"[layer{n}]\n{keys}\n" for n, keys in enumerate(layers)))


@pytest.mark.parametrize("name", CHAINS)
def test_reuse_never_overwrites_what_an_activation_needs(tmp_path, engine, name):
    path, weights = chain(tmp_path, CHAINS[name]), set()
    for planner in PLANNERS:
        options = ["--engine", engine, "--planner", planner, "--check-memory"]
        nntrainer("train", path, "--smoke", *options, "--save", tmp_path / "w.bin")
        weights.add((tmp_path / "w.bin").read_bytes())
    assert len(weights) == 1


def test_weights_of_a_late_epoch_start_a_whole_new_run(tmp_path):
    path, saved = model_with_data(tmp_path, train=4), tmp_path / "old.bin"
    nntrainer("train", path, "--epochs", 50, "--save", saved)
    assert nntrainer("train", path, "--epochs", 5, "--weights", saved, "--json").json["steps"] == 5
    resumed = nntrainer("train", path, "--epochs", 5, "--save", saved, "--resume", "--json")
    assert resumed.json["steps"] == 0 and "nothing is left" in resumed.err


def test_a_budget_never_splits_a_batch_by_itself(tmp_path):
    model = Model.load(chain(tmp_path, CHAINS["norm"]), {"model.batch_size": 500_000}, memory_budget=1)
    minimum = model.memory_report().minimum_budget_bytes
    options = ["inspect-memory", tmp_path / "model.ini", "--batch-size", 500_000, "--json", "--memory-budget"]
    rejected = nntrainer(*options, minimum // 2, status=3)
    assert rejected.json["batch_size"] == 500_000
    assert "differs with batch normalisation" in rejected.err


def test_a_misspelt_key_gets_its_place_and_the_nearest_one(tmp_path):
    path = chain(tmp_path, [CONVOLUTION.replace("kernel_size", "kernal_size")])
    assert re.search(r"model\.ini:11: .*kernal_size.*'kernel_size'", nntrainer("check", path, status=2).err)


def test_a_place_to_save_is_dealt_with_before_the_first_step(tmp_path):
    path = model_with_data(tmp_path, train=4)
    nntrainer("train", path, "--set", "model.save_path=new/folder/w.bin")
    assert (tmp_path / "new/folder/w.bin").exists()
    rejected = nntrainer("train", path, "--set", "model.save_path=train.dat/w.bin", status=2)
    assert "cannot write" in rejected.err and "epoch" not in rejected.err


def test_a_weight_file_four_bytes_short_gives_both_sizes(tmp_path):
    path, weights = write_ini(tmp_path, MODEL), tmp_path / "w.bin"
    count = 6 * 8 + 8 + 8 * 3 + 3
    np.zeros(count - 1, "<f4").tofile(weights)
    message = nntrainer("train", path, "--smoke", "--weights", weights, status=2).err
    assert str(4 * count) in message and str(4 * count - 4) in message
