"""`tune`, as a user runs it."""

import json
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from nntrainer_cli import Model
from nntrainer_cli.data import DataSections
from nntrainer_cli.data.preprocessing import CALIBRATION_KEYS
from nntrainer_cli.formats.weights import stored_preprocessing
from nntrainer_cli.tuning import trial
from tests.support import COMMAND, ENVIRONMENT, needs_native, nntrainer, nntrainer_process
from tests.training.distributed.test_mpi import mpiexec, needs_mpi
from tests.tuning.support import (
    FORECAST,
    MODEL,
    read_result,
    read_trials,
    run_tune,
    write_project,
    write_table,
)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The directory of a search of 4 trials with one worker, and its JSON."""
    model = write_project(tmp_path_factory.mktemp("project"))
    return model.parent / "tuned", run_tune(model, "--trials", 4).json


def test_the_result_is_a_trained_ensemble_with_a_table_and_a_plot(tuned):
    directory, result = tuned
    rows = read_trials(directory)
    assert [row["trial"] for row in rows] == ["0", "1", "2", "3"]
    assert (rows[0]["status"], rows[0]["width"], rows[0]["folds"]) == ("complete", "16", "5")
    assert sum(int(row["networks"]) for row in rows) == len(result["members"]) >= 5
    assert result["value"] <= result["baseline_value"]
    assert "loss (lower is better)" in "".join(
        ElementTree.parse(directory / "trials.svg").getroot().itertext()
    )
    test = write_table(directory.parent / "test.csv", 200, seed=1)
    assert nntrainer("eval", directory / "model.ini", "--data", test, "--json").json["accuracy"] > 0.85


def test_the_ensemble_averages_the_logits_of_its_members(tuned):
    directory, result = tuned
    inputs = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    logits = []
    for index in range(len(result["members"])):
        output = f"member{index + 1}/output"
        (directory / "member.ini").write_text(
            f"[Model]\n[one]\nbackbone = model.ini\nweights = model.safetensors\noutput_layer = {output}\n"
        )
        logits.append(Model.load(directory / "member.ini").infer(inputs))
    expected = np.exp(np.mean(logits, axis=0))
    actual = Model.load(directory / "model.ini").infer(inputs)
    np.testing.assert_allclose(actual, expected / expected.sum(axis=-1, keepdims=True), atol=1e-5)


def test_eval_scores_the_validation_split_only_with_members_that_did_not_train_on_it(tmp_path):
    model = write_project(tmp_path)
    run_tune(model, "--trials", 1)
    nntrainer("train", model, "--threads", 1)
    outcome = nntrainer("eval", tmp_path / "tuned/model.ini", "--json")
    assert "only 1 of the ensemble's 5 members" in outcome.err
    assert outcome.json["loss"] == pytest.approx(nntrainer("eval", model, "--json").json["loss"], rel=1e-5)


def test_an_ensemble_has_a_calibration_and_thresholds_from_all_folds(tmp_path):
    text = MODEL.replace("loss = cross", "loss = cross\ncalibrate = true\ndecision_threshold = macro_f1")
    run_tune(write_project(tmp_path, text), "--trials", 1)
    ensemble, member = (
        stored_preprocessing(tmp_path / "tuned" / name)["heads"][0]
        for name in ("model.safetensors", "trials/0-0.safetensors")
    )
    assert ensemble.keys() == member.keys() >= {*CALIBRATION_KEYS, "class_thresholds"}
    assert ensemble[CALIBRATION_KEYS[0]] != member[CALIBRATION_KEYS[0]]
    scores = nntrainer("eval", tmp_path / "tuned/model.ini", "--json").json
    assert scores["class_thresholds"] == pytest.approx(ensemble["class_thresholds"])


def test_the_result_does_not_depend_on_the_worker_count(tuned):
    directory, _ = tuned
    nntrainer_process("tune", "model.ini", "-o", "three", "--trials", 4, "--threads", 3, cwd=directory.parent)
    assert read_result(directory.parent / "three")[:2] == read_result(directory)[:2]
    for one, three in zip(read_trials(directory), read_trials(directory.parent / "three"), strict=True):
        assert one | {"peak_bytes": 0} == three | {"peak_bytes": 0}


def test_an_interrupted_search_resumes_without_repeating_a_run(tuned, monkeypatch):
    directory, jobs, run = tuned[0], [], trial.Training.run

    def run_until_interrupted(training):
        jobs.append(training.job[:2])
        if len(jobs) == 7:
            raise KeyboardInterrupt
        return run(training)

    monkeypatch.setattr(trial.Training, "run", run_until_interrupted)
    run_tune(directory.parent / "model.ini", "--trials", 4, output="resumed", status=130)
    with open(directory.parent / "resumed/trials/jobs.jsonl", "a") as journal:
        journal.write('\n[1, 1, {"learning_ra')
    outcome = run_tune(directory.parent / "model.ini", "--trials", 4, output="resumed")
    assert "resuming after 6 finished run(s)" in outcome.err and len(jobs) == len(set(jobs)) + 1
    assert read_result(directory.parent / "resumed")[:2] == read_result(directory)[:2]


def test_the_data_is_read_once_and_the_test_set_never(tmp_path, monkeypatch):
    model, opened, open_sets = (
        write_project(tmp_path, MODEL + "[test_set]\ntype = csv\npath = absent.csv\n"),
        [],
        DataSections.open,
    )

    def record_opening(sections, *arguments):
        opened.append(sections.split_names)
        return open_sets(sections, *arguments)

    monkeypatch.setattr(DataSections, "open", record_opening)
    run_tune(model, "--trials", 2)
    assert opened == [("train", "valid")]
    assert "path = ../absent.csv" in (tmp_path / "tuned/model.ini").read_text()


def test_a_trained_model_is_replaced_only_on_request(tmp_path):
    model, directory = write_project(tmp_path, FORECAST), tmp_path / "tuned"
    assert (
        "is an input of this command" in run_tune(model, "--trials", 1, "--force", output=".", status=2).err
    )
    run_tune(model, "--trials", 1)
    assert "--force to replace it, --resume to continue" in run_tune(model, "--trials", 2, status=2).err
    assert "another model file" in run_tune(model, "--trials", 2, "--resume", "--seed", 1, status=2).err
    assert "resuming after 1 " in run_tune(model, "--trials", 2, "--resume").err
    nntrainer("train", directory / "model.ini", "--threads", 1)
    weights = (directory / "model.safetensors").read_bytes()
    run_tune(model, "--trials", 2, "--resume", status=2)
    run_tune(model, "--trials", 1, "--force")
    assert (directory / "model.previous.safetensors").read_bytes() == weights


def test_windows_are_compared_on_the_same_labels(tmp_path, monkeypatch):
    labels, run = {}, trial.Training.run

    def record_labels(training):
        labels[training.job.point.get("window", 4)] = np.concatenate(
            [*training.sets["valid"].label_chunks()]
        ).tolist()
        return run(training)

    monkeypatch.setattr(trial.Training, "run", record_labels)
    model = write_project(tmp_path, FORECAST)
    result = run_tune(
        model, "--trials", 9, "--range", "train_set.window=2,12", "--only-ranges", "--max-members", 1
    ).json
    assert labels[2] == labels[4] == labels[12] and len(result["trials"]) == 3
    assert result["trials"][result["members"][0]]["settings"] == {"window": 12}
    assert nntrainer("eval", tmp_path / "tuned/model.ini", "--json").json["loss"] == pytest.approx(
        result["value"]
    )


def test_a_range_that_changes_the_loss_ranks_by_a_metric(tmp_path):
    result = run_tune(write_project(tmp_path, FORECAST), "--trials", 3, "--range", "model.loss=mse,mae").json
    assert result["metric"] == "rmse" and {
        each["settings"]["model.loss"] for each in result["trials"][1:]
    } <= {"mse", "mae"}


def test_text_from_the_user_stays_text(tmp_path):
    model = write_project(tmp_path, FORECAST)
    run_tune(model, "--trials", 3, "--range", "output.name==1+1|<script>", "--only-ranges")
    assert {row["output.name"] for row in read_trials(tmp_path / "tuned")} == {"", "'=1+1", "<script>"}
    assert not any("script" in each.tag for each in ElementTree.parse(tmp_path / "tuned/trials.svg").iter())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "pass --time-limit SECONDS, --trials N or both"),
        ("--trials 1 --range hiden.unit=1..9", "did you mean 'hidden'"),
        ("--trials 1 --range hidden.units=1..9", "did you mean 'unit'"),
        ("--trials 1 --range hidden.unit=9..1", "LOW below HIGH"),
        ("--trials 1 --range drop.dropout_rate=0..2", "--range drop.dropout_rate=0..2: expected"),
        ("--trials 1 --range train_set.valid_split=0.1,0.2", "all trials share this key"),
        ("--trials 1 --inference-only", "needs --max-ram or --max-flash"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_directory(tmp_path, options, message):
    assert message in run_tune(write_project(tmp_path), *options.split(), status=2).err
    assert not (tmp_path / "tuned").exists()


def test_when_the_time_ends_in_the_first_trial_its_weights_are_the_result(tmp_path, monkeypatch):
    def end_time(supervisor, record, last_epoch):
        supervisor._deadline = 0

    monkeypatch.setattr(trial.Supervisor, "epoch_done", end_time)
    outcome = run_tune(write_project(tmp_path), "--trials", 1)
    assert "only partly trained" in outcome.err and outcome.json["value"] is None
    assert nntrainer("eval", tmp_path / "tuned/model.ini", "--json").json["samples"] == 30


def test_the_time_limit_covers_reading_the_data(tmp_path):
    outcome = run_tune(write_project(tmp_path), "--time-limit", 0.001, status=1)
    assert "--time-limit ended while" in outcome.err and not (tmp_path / "tuned").exists()


def test_a_trial_that_would_not_end_in_time_is_skipped(tmp_path):
    options = "--time-limit", 3600, "--range", "model.epochs=1,1000000000", "--only-ranges"
    result = run_tune(write_project(tmp_path, FORECAST), *options).json
    assert [each["settings"] for each in result["trials"] if each["status"] == "skipped"] == [
        {"model.epochs": "1000000000"}
    ]


def test_a_search_whose_trials_all_diverge_says_why(tmp_path):
    options = "--trials", 1, "--set", "optimizer.type=sgd", "--set", "optimizer.learning_rate=1e9"
    assert "not finite" in run_tune(write_project(tmp_path, FORECAST), *options, status=1).err


@needs_native
def test_a_model_over_the_export_limits_is_rejected_untrained_and_the_result_keeps_them(tmp_path):
    model = write_project(tmp_path, MODEL.replace("unit = 16", "unit = 512"))
    result = run_tune(model, "--trials", 2, "--max-ram", "48KiB").json
    assert result["trials"][0]["status"] == "rejected" and "needs --max-ram" in result["trials"][0]["reason"]
    assert not list((tmp_path / "tuned/trials").glob("0-*"))
    options = ["--format", "c", "--target", "portable", "--json"]
    assert (
        nntrainer("export", tmp_path / "tuned/model.ini", "-o", tmp_path / "c", *options).json["ram_bytes"]
        <= 48 << 10
    )
    assert (
        "The smallest needs --max-flash"
        in run_tune(model, "--trials", 1, "--max-flash", 99, output="none", status=3).err
    )


def get_tree_rss_bytes(process_id):
    with suppress(OSError, TypeError):
        children = Path(f"/proc/{process_id}/task/{process_id}/children").read_text().split()
        own = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process_id}/status").read_text())[1]
        return (int(own) << 10) + sum(map(get_tree_rss_bytes, children))
    return 0


@pytest.mark.slow
@pytest.mark.parametrize("multiple", [1, 3.2])
def test_the_process_tree_stays_within_the_budget(tmp_path, multiple):
    arguments = "tune", write_project(tmp_path), "-o", tmp_path / "tuned", "--trials", 10, "--threads", 4
    rejection = nntrainer_process(*arguments, "--memory-budget", 1, status=3)
    budget_bytes = int(multiple * int(re.search(r"--memory-budget (\d+)", rejection.err)[1]))
    command, peak_bytes = [*COMMAND, *map(str, arguments), "--memory-budget", str(budget_bytes)], 0
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, get_tree_rss_bytes(process.pid))
            time.sleep(0.005)
    print(f"a peak of {peak_bytes / 2**20:.1f} MiB in {budget_bytes / 2**20:.1f}")
    assert process.returncode == 0 and budget_bytes / 2.5 < peak_bytes <= budget_bytes


@pytest.mark.slow
def test_a_killed_search_leaves_no_worker_and_resumes(tuned):
    directory = tuned[0].parent / "killed"
    arguments = "tune", directory.parent / "model.ini", "-o", directory, "--trials", 4, "--threads", 2
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], env=ENVIRONMENT, stderr=subprocess.PIPE
    ) as process:
        next(line for line in process.stderr if line.startswith(b"trial 0"))
        process.kill()
        process.stderr.read()  # It ends when every worker has.
    assert "resuming after" in nntrainer_process(*arguments, "--resume").err
    assert read_result(directory)[:2] == read_result(tuned[0])[:2]


@needs_mpi
@pytest.mark.slow
def test_ranks_share_the_trials_and_give_the_result_of_one_process(tuned):
    directory = tuned[0].parent / "ranks"
    outcome = mpiexec((2, "tune", directory.parent / "model.ini", "-o", directory, "--trials", 4, "--json"))
    assert json.loads(outcome.out)["members"] == tuned[1]["members"]
    assert read_result(directory)[:2] == read_result(tuned[0])[:2]
