"""The budget holds for the whole process, so these run the command in processes of its own."""

import json
import re
import resource
import signal
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from nntrainer_cli.memory import process
from tests.interchange.huggingface.decoders.support import imported
from tests.support import (
    COMMAND,
    ENVIRONMENT,
    ROOT,
    at_minimum,
    get_stated_minimum,
    measured,
    needs_native,
    nntrainer,
    nntrainer_process,
    write_ini,
)
from tests.training.distributed.test_mpi import mpiexec, needs_mpi

MIB = 2**20
#: 12 MiB of weights, twice that of Adam's moments, and about as much of activations.
DEEP = (
    "[Model]\nbatch_size = 1024\nloss = mse\n[Optimizer]\ntype = adam\n[in]\ntype = input\ninput_shape = 8\n"
    + "".join(f"[fc{index}]\ntype = fully_connected\nunit = 512\nactivation = tanh\n" for index in range(13))
    + "[out]\ntype = fully_connected\nunit = 2\n"
)
pytestmark = [needs_native, pytest.mark.filterwarnings("ignore:the swap directory")]


@pytest.fixture
def deep(tmp_path):
    return write_ini(tmp_path, DEEP)


def minimum_of(*arguments):
    outcome = nntrainer_process("inspect-memory", *arguments, "--json", "--memory-budget", 1, status=3)
    return outcome.json["minimum_budget_bytes"]


def test_the_prediction_is_close_to_the_peak(deep, tmp_path):
    """The margin is that of a tiny model. The page cache decides whether 4 MiB of library code are resident."""
    library_code_bytes = 4 * MIB
    margins = []
    for model in (
        write_ini(
            tmp_path, DEEP.partition("[fc0]")[0] + "[out]\ntype = fully_connected\nunit = 2\n", "tiny.ini"
        ),
        deep,
    ):
        result = nntrainer_process("train", model, "--smoke", "--json", "--save", tmp_path / "w.bin").json
        margins.append(result["predicted_peak_rss_bytes"] - result["peak_rss_bytes"])
    assert abs(margins[1] - margins[0]) <= 2 * MIB
    assert 0 <= margins[1] <= 6 * MIB + library_code_bytes


@pytest.mark.parametrize("swaps", [False, True])
def test_the_stated_minimum_runs_and_a_byte_less_is_rejected(deep, tmp_path, swaps):
    (tmp_path / "swap").mkdir()
    options = [deep, "--smoke", "--steps", 2, *(["--swap", tmp_path / "swap"] if swaps else [])]
    free = nntrainer_process("train", *options[:4], "--json", "--save", tmp_path / "free.bin").json
    assert free["peak_rss_bytes"] <= free["predicted_peak_rss_bytes"]
    minimum = minimum_of(*options)
    assert minimum < free["predicted_peak_rss_bytes"] - (40 if swaps else 8) * MIB

    rejected = nntrainer_process(
        "train", *options, "--memory-budget", minimum - 1, "--save", tmp_path / "w.bin", status=3
    )
    assert f"--memory-budget {minimum}" in rejected.err and "--batch-size" in rejected.err
    assert not (tmp_path / "w.bin").exists()

    tight = nntrainer_process(
        "train", *options, "--memory-budget", minimum, "--save", tmp_path / "w.bin", "--json"
    )
    assert tight.json["peak_rss_bytes"] <= minimum
    assert (
        re.search("to swap" if swaps else r"recomputing \d+ calls", tight.err)
        and "times as long" in tight.err
    )
    assert (tmp_path / "w.bin").read_bytes() == (tmp_path / "free.bin").read_bytes()
    assert not list((tmp_path / "swap").iterdir())


@pytest.mark.slow
def test_reading_validating_and_saving_stay_inside_it(deep, tmp_path):
    for split_name, count in (("train", 130), ("valid", 13_000)):
        np.random.default_rng(0).random((count, 10), np.float32).tofile(tmp_path / f"{split_name}.dat")
        deep.write_text(deep.read_text() + f"[{split_name}_set]\ntype = file\npath = {split_name}.dat\n")
    options = [deep, "--batch-size", 100, "--swap", tmp_path, "--save", tmp_path / "w.safetensors"]
    minimum = minimum_of(*options)
    result = nntrainer_process("train", *options, "--memory-budget", minimum, "--json").json
    assert result["valid"]["samples"] == 13_000
    assert result["peak_rss_bytes"] <= minimum


@pytest.mark.slow
def test_the_minimum_is_the_same_without_cached_bytecode_and_holds(tmp_path):
    arguments = ["train", ROOT / "benchmarks/workloads/transformer.ini", "--smoke", "--steps", 1, "--json"]
    arguments += ["--save", tmp_path / "w.safetensors"]
    minimum = get_stated_minimum(*arguments)
    uncached = ENVIRONMENT | {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONPYCACHEPREFIX": str(tmp_path / "empty")}
    for environment in (ENVIRONMENT, uncached):
        rejection = nntrainer_process(*arguments, "--memory-budget", minimum - 1, status=3, env=environment)
        assert f"--memory-budget {minimum}\n" in rejection.err
        result = nntrainer_process(*arguments, "--memory-budget", minimum, env=environment).json
        assert result["peak_rss_bytes"] <= minimum


#: A plug-in that allocates 64 MiB in the last rank once the plan is made.
ALLOCATING_PLUGIN = """
import os, sys
blocks = []
def allocate_on_save(event, arguments):
    if event == "import" and arguments[0].endswith(".checkpointer") and os.environ.get("PMI_RANK") != "0":
        blocks.append(b"x" * (64 << 20))
sys.addaudithook(allocate_on_save)
"""


@pytest.mark.parametrize("rank_count", [1, pytest.param(2, marks=needs_mpi)])
def test_a_peak_over_the_budget_gives_status_3_after_saving(rank_count, deep, tmp_path):
    (plugin := tmp_path / "allocating.py").write_text(ALLOCATING_PLUGIN)
    arguments = ["train", deep, "--smoke", "--batch-size", 4, "--threads", 1, "--json", "--save"]
    limited = [*arguments, tmp_path / "over.bin", "--plugin", plugin, "--memory-budget", "128MiB"]
    if rank_count == 1:
        nntrainer_process(*arguments, tmp_path / "free.bin")
        outcome = nntrainer_process(*limited, status=3)
    else:
        mpiexec((rank_count, *arguments, tmp_path / "free.bin"))
        outcome = mpiexec((rank_count, *limited), status=3)
    assert outcome.json["predicted_peak_rss_bytes"] <= 128 * MIB < outcome.json["peak_rss_bytes"]
    assert outcome.err.count("over the budget of 128.0 MiB") == 1
    assert (tmp_path / "over.bin").read_bytes() == (tmp_path / "free.bin").read_bytes()


@pytest.mark.parametrize(
    ("emoji_count", "message"), [(3_000_000, "over 3072 characters"), (3000, "tokens, which leaves")]
)
def test_generate_rejects_a_long_line_inside_its_minimum(emoji_count, message, tmp_path):
    arguments = ["generate", imported(tmp_path), "--max-tokens", 2, "--set", "model.max_length=128"]
    outcome = at_minimum(*arguments, stdin="hi\n" + "\U0001f600" * emoji_count + "\n", status=2)
    assert message in outcome.err


def test_infer_reads_weights_from_the_file_when_they_do_not_fit(tmp_path):
    path = write_ini(tmp_path, DEEP.replace("512", "1200").replace("1024", "2").replace("adam", "sgd"))
    nntrainer("train", path, "--smoke", "--steps", 1, "--save", tmp_path / "w.bin")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((5, 8), np.float32))
    options = ["infer", path, tmp_path / "x.npy", "--weights", tmp_path / "w.bin", "--output"]
    nntrainer(*options, tmp_path / "free.npy")
    budget = (tmp_path / "w.bin").stat().st_size - MIB
    assert measured(*options, tmp_path / "tight.npy", "--memory-budget", budget)[1] <= budget
    assert (tmp_path / "tight.npy").read_bytes() == (tmp_path / "free.npy").read_bytes()


def test_fsu_without_a_budget_lowers_the_peak(deep):
    on, off = (
        nntrainer_process("train", deep, "--smoke", "--steps=2", "--json", f"--set=model.fsu={v}").json
        for v in (True, False)
    )
    assert on["peak_rss_bytes"] < off["peak_rss_bytes"] - 30 * MIB
    assert on["train"] == off["train"]


def test_no_room_for_swap_fails_before_the_first_step(deep, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))

    outcome = nntrainer_process(
        "train", deep, "--smoke", "--swap", tmp_path, status=1, preexec_fn=limit_files
    )
    assert "cannot reserve" in outcome.err and "epoch" not in outcome.err
    assert (
        "cannot swap to" in nntrainer("train", deep, "--smoke", "--swap", tmp_path / "absent", status=2).err
    )


def test_a_kill_leaves_no_swap_file(deep, tmp_path):
    np.zeros((4, 10), np.float32).tofile(tmp_path / "train.dat")
    (tmp_path / "swap").mkdir()
    command = [*COMMAND, "train", deep, "--swap", tmp_path / "swap", "--epochs", "100000"]
    command += ["--set", "train_set.type=file", "--set", "train_set.path=train.dat"]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as child:
        assert any(line.startswith("epoch") for line in child.stderr)
        child.send_signal(signal.SIGKILL)
    assert not list((tmp_path / "swap").iterdir())


def test_a_swap_directory_in_ram_is_reported(deep):
    with open("/proc/self/mounts") as mounts:
        if not any(line.split()[1:3] == ["/dev/shm", "tmpfs"] for line in mounts):
            pytest.skip("/dev/shm is not a tmpfs")
    assert "is in RAM" in nntrainer("train", deep, "--smoke", "--batch-size", 2, "--swap", "/dev/shm").err


def test_a_plan_larger_than_the_machine_is_rejected(deep):
    outcome = nntrainer("train", deep, "--smoke", "--batch-size", 10**9, status=3)
    assert "of memory is available" in outcome.err and "The minimum is" in outcome.err


def test_the_tightest_cgroup_counts(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "proc/self/cgroup": "0::/outer/inner\n",
        "sys/fs/cgroup/outer/inner/memory.max": "max\n",
        "sys/fs/cgroup/outer/memory.max": "5000\n",
        "sys/fs/cgroup/outer/memory.current": "3000\n",
        "sys/fs/cgroup/outer/memory.stat": "anon 2500\ninactive_file 400\nactive_file 100\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert process.available_bytes(tmp_path) == 2500


def test_the_gate_names_the_layers_that_grew(deep, tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(nntrainer("inspect-memory", deep, "--json").json))
    gate = ["inspect-memory", deep, "--baseline", tmp_path / "old.json", "--max-growth", "2%"]
    nntrainer(*gate, "--set", "fc3.unit=520")
    complaint = nntrainer(*gate, "--set", "fc3.unit=1024", status=3).err
    assert "fc3: +" in complaint and "fc4: +" in complaint and "fc7" not in complaint
    assert "baseline" in nntrainer("inspect-memory", deep, "--baseline", deep, status=2).err


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    path = write_ini(tmp_path, DEEP, "<img src=x>&$width.ini")
    plan = nntrainer("inspect-memory", path, "--json", "--html", tmp_path / "plan.html").json
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page := (tmp_path / "plan.html").read_text())
    assert "&lt;img src=x&gt;&amp;$width.ini" in page
    assert not [tag for tag, attributes in tags if {"src", "href"} & attributes.keys()]
    shown = [attributes["data-details"].split("\n")[0] for tag, attributes in tags if tag == "rect"]
    assert shown == [tensor["name"] for tensor in plan["tensors"]]
