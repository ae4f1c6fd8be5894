"""Ranks under `mpiexec` give the weights of one process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nntrainer_cli.training.distributed.group import ProcessGroup
from tests.support import COMMAND, ENVIRONMENT, Outcome, nntrainer
from tests.training.runs import (
    MODEL,
    SAVES,
    UNCOUPLED,
    assert_close,
    files_in,
    settings,
    write_run,
    write_set,
)

MPIEXEC = shutil.which(
    "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
)
needs_mpi = pytest.mark.skipif(not MPIEXEC and not os.environ.get("CI"), reason="the extra 'mpi' is absent")


def launch(*groups, options=()):
    """Each group is a number of ranks and their arguments."""
    parts = [word for ranks, *rest in groups for word in (":", "-n", ranks, *COMMAND, *rest)]
    return [MPIEXEC, *options, *map(str, parts[1:])]


def mpiexec(*groups, status=0, options=()):
    result = subprocess.run(
        launch(*groups, options=options),
        env=ENVIRONMENT,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return Outcome(result.returncode, result.stdout, result.stderr)


@pytest.mark.parametrize("samples", range(8))
def test_shares_cover_a_batch_in_order(samples):
    assert [i for rank in range(3) for i in ProcessGroup(rank, 3).get_shard(samples)] == list(range(samples))


@needs_mpi
@pytest.mark.parametrize(
    ("ranks", "text", "options"),
    [
        (2, MODEL, settings(clip_grad_by_norm=0.5, class_weights="balanced")),
        (2, MODEL, ["--engine", "numpy", *settings(fsu=True, batch_size=41)]),
        (3, MODEL, settings(epochs=1)),
        (2, UNCOUPLED, settings(micro_batch=7, epochs=1)),
    ],
    ids=["two", "an-idle-rank-and-swap", "three", "parts"],
)
def test_ranks_match_one_process(tmp_path, ranks, text, options):
    common = ["train", write_run(tmp_path, text), "--json", *options, "--save"]
    alone = nntrainer(*common, tmp_path / "alone.safetensors")
    shared = mpiexec((ranks, *common, tmp_path / "shared.safetensors"))
    assert_close(tmp_path / "shared.safetensors", tmp_path / "alone.safetensors")
    for key in ("train", "valid", "steps"):
        assert shared.json[key] == pytest.approx(alone.json[key], rel=1e-4)
    assert shared.err.count("epoch 1/") == 1
    assert shared.json["peak_rss_bytes"] <= shared.json["predicted_peak_rss_bytes"]


@pytest.mark.slow
@needs_mpi
def test_stopped_ranks_resume_from_the_leaders_checkpoint(tmp_path):
    common = ["train", write_run(tmp_path), "--resume", "--save"]
    command = launch((2, *common, tmp_path / "broken/w.bin", "--epochs", 10**6))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=ENVIRONMENT, text=True, **pipes) as process:
        while (line := process.stderr.readline()) and not line.startswith("epoch"):
            pass
        process.terminate()
        words = process.communicate(timeout=300)[1]
    last = ["--epochs", int(words.split("stopped by a signal at update ")[1].split(";")[0]) // 6 + 2]
    mpiexec((1, *common, tmp_path / "broken/w.bin", *last), (1, *common, tmp_path / "unseen/w.bin", *last))
    mpiexec((2, *common, tmp_path / "whole/w.bin", *last))
    assert files_in(tmp_path / "broken") == files_in(tmp_path / "whole")
    assert not (tmp_path / "unseen").exists()


@needs_mpi
def test_a_launcher_that_names_no_size_gives_one_training(tmp_path):
    shared = mpiexec((2, "train", write_run(tmp_path), "--steps", 2), options=["-pmi-port"])
    assert shared.out.count("updates") == shared.out.count("in each of 2 ranks") == 1


@needs_mpi
def test_each_rank_predicts_its_own_shard(tmp_path):
    model, names = write_run(tmp_path, SAVES), ("train", "valid")
    nntrainer("train", model)
    mpiexec(*((1, "infer", model, tmp_path / f"{n}.npz", "-o", tmp_path / f"{n}.npy") for n in names))
    assert [len(np.load(tmp_path / f"{name}.npy")) for name in names] == [42, 11]


@needs_mpi
def test_one_failing_rank_ends_them_all(tmp_path):
    common = ["train", write_run(tmp_path)]
    failed = mpiexec((1, *common), (1, *common, *settings(train_set__path="absent.npz")), status=2)
    assert "error: rank 1: " in failed.err
    assert "absent.npz" in failed.err


@needs_mpi
def test_ranks_with_other_data_are_rejected(tmp_path):
    common = ["train", write_run(tmp_path)]
    write_set(tmp_path / "other.npz", 42, first=1)
    failed = mpiexec((1, *common), (1, *common, *settings(train_set__path="other.npz")), status=2)
    assert failed.err.count("rank 1 has another model or other data") == 1


@needs_mpi
def test_a_nan_is_reported_once(tmp_path):
    options = settings(optimizer__learning_rate=1e30, norm__trainable=False)
    failed = mpiexec((2, "train", write_run(tmp_path), *options), status=1)
    assert failed.err.count("the layer 'classes' is the first") == 1


def test_scaling_by_the_whole_batch_cannot_be_shared(tmp_path, monkeypatch):
    monkeypatch.setenv("PMI_RANK", "0")
    monkeypatch.setenv("PMI_SIZE", "2")
    rejected = nntrainer("inspect-memory", write_run(tmp_path), "--set=image.normalization=true", status=2)
    assert "'normalization' in [image]" in rejected.err and "processes cannot share one" in rejected.err


def test_nothing_of_mpi_is_imported_without_a_launcher(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        *COMMAND[1:],
        "train",
        write_run(tmp_path),
        "--save",
        tmp_path / "w",
    ]
    imports = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True).stderr
    assert "training.loop" in imports
    assert "mpi4py" not in imports
    assert "training.distributed.mpi" not in imports


@needs_mpi
def test_all_ranks_test_the_best_weights(tmp_path):
    model = write_run(tmp_path, SAVES + "    [test_set]\n    type = numpy\n    path = train.npz\n")
    valid = dict(np.load(tmp_path / "valid.npz"))
    np.savez(tmp_path / "valid.npz", x=valid["x"], y=(valid["y"] + 1) % 3)
    result = mpiexec((2, "train", model, "--json")).json
    assert result["best_epoch"] < 3
    assert result["best_test"]["loss"] == pytest.approx(nntrainer("eval", model, "--json").json["loss"])
