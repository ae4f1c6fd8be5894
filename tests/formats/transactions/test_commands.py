"""Each writing command, failed or killed at its file system operations, leaves the old files or the new ones."""

import math
import re
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from nntrainer_cli.formats.atomic import hold_locks, reserve_file
from tests.data import test_masks
from tests.formats.transactions.faults import (
    FAULTS,
    intercept_operations,
    list_leftovers,
    read_visible_files,
    run_with_fault,
)
from tests.interchange.huggingface.decoders import support as language
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.tflite import lite
from tests.support import ROOT, needs_native, nntrainer, nntrainer_process, write_ini
from tests.training.runs import SAVES, write_run

ONNX_MODELS = ROOT / "tests/interchange/onnx/exported"
NAMED = "--set train_set.classes=a,b,c"
TRAIN = f"train run/model.ini --epochs 1 --engine numpy --save out/w.bin {NAMED}"
TABLE = "init table.csv --label y -o out --force"
C_EXPORT = "export run/model.ini --format c --target portable -o out --force"
#: The commands that make the old state of `out`, the command under test, and a file that it locks.
CASES = {
    "init": ([TABLE, "train out/model.ini --epochs 1"], f"{TABLE} --set model.epochs=2", "model.ini"),
    "init-new": ([], TABLE, "last.safetensors"),
    "init-from": (
        ["init chats.jsonl --from source -o out"],
        "init chats.jsonl --from second -o out --force",
        "model.ini",
    ),
    "import-hf": (["import source -o out"], "import second -o out --force", "model.safetensors"),
    "import-gguf": (["import second -o out"], "import base.gguf -o out --force", "model.ini"),
    "import-adapter": (["import second -o out"], "import peft base/model.ini -o out --force", "model.ini"),
    "import-onnx": (["import second -o out"], "import encoder.onnx -o out --force --no-verify", "model.ini"),
    "import-tflite": (["import second -o out"], "import net.tflite -o out --force --no-verify", "model.ini"),
    "export-c": ([f"{C_EXPORT} --prefix old"], f"{C_EXPORT} --inference-only", "Makefile"),
    "export-hf": (
        ["export base/model.ini --format hf -o out"],
        "export lora/model.ini --format hf -o out --force --quantize FP16",
        "config.json",
    ),
    "export-peft": ([], "export lora/model.ini --format peft -o out --force", "adapter_config.json"),
    "export-gguf": (
        ["export base/model.ini -o out/m.gguf"],
        "export lora/model.ini -o out/m.gguf --force",
        "m.gguf",
    ),
    "export-onnx": ([], "export run/model.ini -o out/m.onnx --force", "m.onnx"),
    "export-ini": ([], "export run/model.ini -o out/m.ini --force", "m.ini"),
    "export-bin": (
        ["export run/model.ini -o out/w.bin"],
        "export run/model.ini -o out/w.bin --force --quantize FP16",
        "w.bin.json",
    ),
    "infer-output": ([], "infer run/model.ini run/valid.npz -o out/p.csv --engine numpy", "p.csv"),
    "infer-masks": (
        [],
        "infer masks/model.ini masks/data/images --masks out/masks --engine numpy",
        "masks/mask.png",
    ),
    "train": ([f"{TRAIN} --seed 1"], f"{TRAIN} --log out/log.jsonl", "w.best.bin"),
    "memory-page": ([], "inspect-memory run/model.ini --html out/page.html", "page.html"),
}
#: Only a C project has more operations, which repeat for each of its files.
MAX_FAULT_INDEXES = 150
EVERY_CASE = [pytest.param(name, marks=[needs_native] if name == "export-c" else []) for name in CASES]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("transactions")
    nntrainer("train", write_run(directory / "run", SAVES), *NAMED.split())
    (directory / "table.csv").write_text(
        "a,y\n" + "".join(f"{row % 7}.5,{'pq'[row % 2]}\n" for row in range(40))
    )
    language.adapted(directory, "llama")
    tiny.write_chats(directory / "chats.jsonl", tiny.CHATS * 4)
    language.checkpoint(directory / "second", "qwen3")
    nntrainer("export", directory / "base/model.ini", "-o", directory / "base.gguf")
    shutil.copy(ONNX_MODELS / "encoder_script.onnx", directory / "encoder.onnx")
    for name in ("a", "b", "deep/c"):
        for kind in ("images", "masks"):
            test_masks.save(directory / f"masks/data/{kind}/{name}.png", test_masks.COLOURS[test_masks.LARGE])
    nntrainer("train", write_ini(directory / "masks", test_masks.INI), "--epochs", 1)
    return directory


class Case:
    """A command, with the states of `out` before and after it."""

    def __init__(self, name, inputs, tmp_path, patch):
        setup, command, self.locked_name = CASES[name]
        self.arguments, self.directory, self._backup = command.split(), inputs / "out", tmp_path / "old"
        patch.chdir(inputs)
        if name == "import-tflite":
            graph = lite.Lite((4,))
            graph.save(inputs / "net.tflite", graph.dense(0, 4, 3))
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir()
        for line in setup:
            nntrainer(*line.split())
        (self.directory / "notes.txt").write_text("the user's own file")
        shutil.copytree(self.directory, self._backup)
        self.old = self.read_state()

    def read_state(self):
        """The log's times and the page's measured memory differ between runs."""
        files = read_visible_files(self.directory)
        return {
            name: re.sub(rb"[\d.e-]+", b"", content)[:200] if name.endswith(("jsonl", "html")) else content
            for name, content in files.items()
        }

    def restore_old_state(self):
        shutil.rmtree(self.directory)
        shutil.copytree(self._backup, self.directory)

    def run_command(self):
        return nntrainer(*self.arguments, status=None).status

    def run_failing_command(self):
        outcome = nntrainer(*self.arguments, status=None)
        assert outcome.status in (0, 143) or re.search(r"cannot write (to )?(\S*/)?out/", outcome.err), (
            outcome.err
        )
        return outcome.status


def check_faults(case, patch, is_exhaustive):
    states = []
    with patch.context() as observing:
        intercept_operations(
            observing, case.directory, lambda: states.append(hash(frozenset(case.read_state().items())))
        )
        assert case.run_command() == 0
    new = case.read_state()
    assert new != case.old and new["notes.txt"] == case.old["notes.txt"]
    assert not list_leftovers(case.directory)
    old_hash, new_hash = (hash(frozenset(state.items())) for state in (case.old, new))
    switch_index = states.index(new_hash)
    assert states == [old_hash] * switch_index + [new_hash] * (len(states) - switch_index)

    stride = math.ceil(len(states) / MAX_FAULT_INDEXES)
    points = list(zip(cycle(FAULTS), range(0, len(states), stride)))
    if not is_exhaustive:
        points = [
            ("sigkill", switch_index - 1),
            ("full_disk", switch_index // 2),
            ("sigterm", switch_index // 2),
        ]
    for fault, index in points:
        case.restore_old_state()
        status = run_with_fault(patch, case.directory, case.run_failing_command, fault, index)
        state = case.read_state()
        assert status in FAULTS[fault], (fault, index)
        assert state == new or (status and state == case.old), (fault, index)
        if state == case.old:
            assert fault == "sigkill" or not list_leftovers(case.directory), (fault, index)
            assert case.run_command() == 0 and case.read_state() == new, (fault, index)
        else:
            assert case.run_command() == (2 if "--masks" in case.arguments else 0), (fault, index)
        assert not list_leftovers(case.directory), (fault, index)


@pytest.mark.parametrize("name", EVERY_CASE)
def test_a_reader_finds_the_old_or_the_new_files_before_every_operation(name, inputs, tmp_path, monkeypatch):
    case = Case(name, inputs, tmp_path, monkeypatch)
    with hold_locks(), ThreadPoolExecutor(1) as second_writer:
        reserve_file(case.directory / case.locked_name)
        assert (
            "another run is writing it"
            in second_writer.submit(nntrainer, *case.arguments, status=2).result().err
        )
    assert case.read_state() == case.old
    check_faults(case, monkeypatch, is_exhaustive=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_CASE)
def test_a_fault_at_every_operation(name, inputs, tmp_path, monkeypatch):
    """The kinds of fault take turns. `test_mechanism.py` has each kind at each operation."""
    check_faults(Case(name, inputs, tmp_path, monkeypatch), monkeypatch, is_exhaustive=True)


def test_a_rejection_by_the_budget_changes_nothing(inputs, tmp_path, monkeypatch):
    case = Case("init-from", inputs, tmp_path, monkeypatch)
    nntrainer(*case.arguments, "--memory-budget", "30MiB", status=3)
    assert case.read_state() == case.old and not list_leftovers(case.directory)


def test_a_full_disk_is_attributed_to_the_output(inputs, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    command = ["init", inputs / "table.csv", "--label", "y", "-o", tmp_path / "out"]
    message = nntrainer_process(*command, status=1, preexec_fn=limit_file_size).err
    assert f"cannot write {tmp_path}/out/model.ini" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", [pytest.param("export-c", marks=needs_native), "export-hf", "import-gguf"])
def test_a_forced_command_leaves_no_file_of_the_older_output(name, inputs, tmp_path, monkeypatch):
    case = Case(name, inputs, tmp_path, monkeypatch)
    if name != "export-c":
        (case.directory / "special_tokens_map.json").write_text("{}")
    assert case.run_command() == 0
    replaced = case.read_state()
    shutil.rmtree(case.directory)
    assert case.run_command() == 0
    assert replaced == case.read_state() | {"notes.txt": case.old["notes.txt"]}
