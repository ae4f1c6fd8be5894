"""Whatever stops a run, and whenever, resuming ends on the bytes of an unbroken one."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from nntrainer_cli.formats import checkpoint
from nntrainer_cli.runtime.metrics import MetricAccumulator
from tests.oracles import import_oracle
from tests.support import COMMAND, ENVIRONMENT, nntrainer, nntrainer_process
from tests.training.runs import SAVES, UNCOUPLED, assert_close, files_in, settings, write_run, write_set

KEPT = Path(__file__).parent / "checkpoints"


def arguments(directory, *more, text=SAVES):
    model = directory / "model.ini" if (directory / "model.ini").exists() else write_run(directory, text)
    return ["train", str(model), "--log", str(directory / "out/log.jsonl"), *map(str, more)]


def results(directory):
    """Every file that the run left; of the log, all but the times and the commands' settings."""
    files = files_in(directory / "out")
    return files | {
        "log.jsonl": [
            json.loads(line) | {"seconds": 0, "settings": 0} for line in files["log.jsonl"].splitlines()
        ]
    }


def unbroken(tmp_path, *more):
    nntrainer(*arguments(tmp_path / "unbroken", *more))
    return results(tmp_path / "unbroken")


def start(command):
    """A run that has finished one more epoch."""
    process = subprocess.Popen([*COMMAND, *command], env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)
    while (line := process.stderr.readline()) and not line.startswith("epoch"):
        pass
    return process


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"model_tensor_type": "FP16-FP16", "loss_scale": 2**24},
        {
            "micro_batch": 3,
            "micro_batch_statistics": True,
            "class_weights": "balanced",
            "train_set__flip": True,
        },
        {
            "conv__trainable": False,
            "conv__weight_dtype": "QINT8",
            "optimizer__type": "sgd",
            "optimizer__momentum": 0.9,
        },
        {"fsu": True, "epochs": 30, "patience": 1, "early_stopping_min_delta": 0.2},
    ],
    ids=["plain", "half", "parts", "quantised", "swap-and-patience"],
)
def test_a_run_in_instalments_equals_an_unbroken_one(tmp_path, engine, keys):
    options = ["--engine", engine, *settings(**keys)]
    for limit in (["--steps", 2], ["--steps", 6], ["--steps", 7], ["--epochs", 2], []):
        nntrainer(*arguments(tmp_path, "--resume", *options, *limit))
    assert results(tmp_path) == unbroken(tmp_path, *options)


@pytest.mark.slow
def test_killed_at_random_moments(tmp_path):
    options, moments = settings(epochs=25, checkpoint_steps=1), random.Random(0)
    for _ in range(6):
        with start(arguments(tmp_path, "--resume", *options)) as process:
            time.sleep(moments.uniform(0, 0.02))
            process.kill()
        nntrainer("eval", tmp_path / "model.ini", "--weights", tmp_path / "out/last.bin")
    nntrainer(*arguments(tmp_path, "--resume", *options))
    assert results(tmp_path) == unbroken(tmp_path, *options)


class PowerCut(BaseException):
    pass


@pytest.mark.parametrize("renames", range(11))
def test_cut_off_between_any_two_renames(tmp_path, monkeypatch, renames):
    options, replace, left = settings(epochs=2, train_set__classes="a,b,c"), os.replace, iter(range(renames))

    def failing(source, target):
        if next(left, None) is None:
            raise PowerCut
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(PowerCut):
        patch.setattr(os, "replace", failing)
        nntrainer(*arguments(tmp_path, *options))
    nntrainer(*arguments(tmp_path, "--resume", *options))
    assert results(tmp_path) == unbroken(tmp_path, *options)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("batch", [3, 6, 7, 16])
def test_a_signal_in_training_or_validation_saves_the_run(tmp_path, monkeypatch, number, batch):
    add, batches = MetricAccumulator.add, iter(range(1, 1000))

    def signalling(*given):
        if next(batches) == batch:
            signal.raise_signal(number)
        add(*given)

    before = signal.getsignal(number)
    with monkeypatch.context() as patch:
        patch.setattr(MetricAccumulator, "add", signalling)
        stopped = nntrainer(*arguments(tmp_path, "--json"), status=128 + number)
    assert signal.getsignal(number) == before
    assert (stopped.json["steps"], stopped.json["signal"]) == ({3: 3, 6: 6, 7: 6, 16: 12}[batch], number)
    assert nntrainer(*arguments(tmp_path, "--resume", "--json")).json["steps"] == 18 - stopped.json["steps"]
    assert results(tmp_path) == unbroken(tmp_path)


def test_two_runs_cannot_write_one_checkpoint(tmp_path):
    command = arguments(tmp_path, "--resume", "--epochs", 10**6)
    with start(command) as first:
        try:
            assert "another run is writing it" in nntrainer(*command, status=2).err
        finally:
            first.terminate()
        assert "--resume continues it" in first.stderr.read()
    assert first.returncode == 143
    assert not list((tmp_path / "out").glob(".*"))


def test_resume_starts_afresh_and_says_when_nothing_is_left(tmp_path):
    first = nntrainer(*arguments(tmp_path, "--resume", "--json"))
    assert "starting afresh" in first.err
    files = files_in(tmp_path / "out")
    again = nntrainer(*arguments(tmp_path, "--resume", "--json"))
    assert "nothing is left to train: epoch 3 is done" in again.err
    assert (again.json["steps"], again.json["valid"]) == (0, first.json["valid"])
    assert files_in(tmp_path / "out") == files
    assert (
        nntrainer(*arguments(tmp_path, "--json", "--weights", tmp_path / "out/last.bin")).json["steps"] == 18
    )


def test_resume_needs_a_place(tmp_path):
    assert "needs 'save_path'" in nntrainer("train", write_run(tmp_path, UNCOUPLED), "--resume", status=2).err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (settings(conv__filters=5), "[conv] filters: was 4, is 5"),
        (settings(optimizer__learning_rate=0.1), "learning_rate: was 0.02, is 0.1"),
        (settings(optimizer__type="sgd"), "[optimizer]: was adam, is sgd"),
        (settings(compute_type="BF16"), "[model] compute_type: was not given, is BF16"),
        (settings(freeze="conv"), "is frozen conv2d"),
        (settings(train_set__flip=True), "[train_set] flip"),
        (settings(train_set__scale=2), "scale"),
        (settings(train_set__path="other.npz"), "the train set's input image (checksum)"),
        (settings(valid_set__path="other.npz"), "the valid set's number of samples: was 11, is 42"),
        (["--batch-size", 4], "the batch size: was 8, is 4"),
        (["--seed", 1], "the seed"),
        (["--no-shuffle"], "shuffling"),
    ],
)
def test_resume_says_what_changed(tmp_path, options, words):
    nntrainer(*arguments(tmp_path, "--steps", 2))
    write_set(tmp_path / "other.npz", 42, first=1)
    files = files_in(tmp_path / "out")
    assert words in nntrainer(*arguments(tmp_path, "--resume", *options), status=2).err
    assert files_in(tmp_path / "out") == files


def test_moving_and_retyping_a_run_changes_nothing(tmp_path):
    nntrainer(*arguments(tmp_path / "old", "--steps", 4))
    directory = (tmp_path / "old").rename(tmp_path / "new")
    retyped = settings(optimizer__learning_rate="2e-2", norm__epsilon=0.001, conv__kernel_size="3, 3")
    nntrainer(*arguments(directory, "--resume", "--planner", "basic", *retyped))
    assert results(directory) == unbroken(tmp_path)


def test_a_corrupt_checkpoint_is_rejected_and_kept(tmp_path):
    nntrainer(*arguments(tmp_path, "--steps", 2))
    path = tmp_path / "out/last.bin.ckpt"
    whole = path.read_bytes()
    flipped = [
        whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in (0, 200, len(whole) - 50, len(whole) - 1)
    ]
    for data in (b"", whole[:-1], whole + b"\0", *flipped):
        path.write_bytes(data)
        assert "the checkpoint is corrupt" in nntrainer(*arguments(tmp_path, "--resume"), status=2).err
        assert path.read_bytes() == data


def test_a_later_format_is_rejected(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", checkpoint.FORMAT_VERSION + 1)
        nntrainer(*arguments(tmp_path, "--steps", 2))
    assert "later release" in nntrainer(*arguments(tmp_path, "--resume"), status=2).err


@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT_VERSION + 1))
def test_every_format_version_resumes(tmp_path, version):
    """Each was made by `train --steps 8` on `runs.MODEL`."""
    common = ["train", write_run(tmp_path), "--json", "--save"]
    shutil.copy(KEPT / f"version{version}.ckpt", tmp_path / "resumed.safetensors.ckpt")
    assert nntrainer(*common, tmp_path / "resumed.safetensors", "--resume").json["steps"] == 10
    nntrainer(*common, tmp_path / "whole.safetensors")
    assert_close(tmp_path / "resumed.safetensors", tmp_path / "whole.safetensors")


def test_a_fresh_run_sets_an_unfinished_checkpoint_aside(tmp_path):
    with start(arguments(tmp_path, "--epochs", 10**6)) as process:
        process.kill()
    unfinished = (tmp_path / "out/last.bin.ckpt").read_bytes()
    assert "unfinished run" in nntrainer(*arguments(tmp_path)).err
    assert "unfinished run" not in nntrainer(*arguments(tmp_path)).err
    assert (tmp_path / "out/last.bin.ckpt.1").read_bytes() == unfinished


def test_a_full_disk_leaves_the_files_as_they_were(tmp_path):
    nntrainer(*arguments(tmp_path, "--epochs", 1))
    files = files_in(tmp_path / "out")
    capacity = len(files["last.bin"]) + 8
    assert capacity < len(files["last.bin.ckpt"])
    failed = nntrainer_process(
        *arguments(tmp_path, "--resume"),
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (capacity, capacity)),
    )
    assert "cannot write" in failed.err
    assert files_in(tmp_path / "out") == files


def test_a_nan_names_its_layer_and_keeps_the_last_good_weights(tmp_path, engine):
    rates = {"type": "step", "learning_rate": "0.02,1e30", "iteration": 7}
    options = settings(**{f"learningratescheduler__{key}": value for key, value in rates.items()})
    command = arguments(tmp_path, "--engine", engine, *options, *settings(norm__trainable=False))
    failed = nntrainer(*command, status=1).err
    assert "the layer 'classes' is the first" in failed
    assert "keeps the weights of update 6" in failed
    good = (tmp_path / "out/last.bin").read_bytes()
    nntrainer(*command, "--epochs", 1)
    assert (tmp_path / "out/last.bin").read_bytes() == good


def test_weights_that_fail_validation_are_not_saved(tmp_path):
    options = settings(optimizer__learning_rate=1e30, norm__trainable=False)
    failed = nntrainer(*arguments(tmp_path, "--steps", 1, *options), status=1).err
    assert "the loss on the valid set is not finite: the layer 'classes'" in failed
    assert not (tmp_path / "out").exists()


def test_the_safetensors_library_reads_a_checkpoint():
    tensors = import_oracle("safetensors.numpy").load_file(KEPT / "version1.ckpt")
    assert tensors["history"].shape == (1, 8)
    assert tensors["classes:weight:m"].dtype == np.float32
