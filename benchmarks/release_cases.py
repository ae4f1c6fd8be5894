"""The cases of `benchmarks.release`: which commands each runs in a checkout, and what it records of them."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tests.released import model_api
from tests.released.checkout import Checkout
from tests.released.projects import MODEL_FILE, PROJECTS, Project
from tests.released.results import remove_measurements

ROOT = Path(__file__).resolve().parent.parent
#: Multiplies the sample counts of `PROJECTS`.
DATA_SCALE = 4
#: A time or a memory size in text.
MEASUREMENT = re.compile(r" *\d[\d,.]* (s|ms|B|KiB|MiB|GiB|bytes|tokens/s)\b")


@dataclass
class Result:
    #: JSON values or lists of lines that must be equal, by name.
    outputs: dict[str, Any] = field(default_factory=dict)
    #: Predictions of exported models, which may differ by rounding.
    predictions: dict[str, Any] = field(default_factory=dict)
    #: The peak resident memory, by command.
    peak_bytes: dict[str, int] = field(default_factory=dict)
    cpu_seconds: float = 0.0
    step_ms: float | None = None


class Recorder:
    """Runs commands of `checkout` in `directory`, and collects their `result`."""

    def __init__(self, checkout: Checkout, directory: Path) -> None:
        self.checkout = checkout
        self.directory = directory
        self.result = Result()

    def replace_paths(self, text: str) -> str:
        return text.replace(str(self.directory), "WORK").replace(str(ROOT), "ROOT")

    def split_lines(self, text: str) -> list[str]:
        return MEASUREMENT.sub(r" #", self.replace_paths(text)).splitlines()

    def run_command(self, name: str, *arguments: object, record_stdout: bool = True) -> bool:
        """Record the status, output and peak of `nntrainer ARGUMENTS` under `name`. Return whether it succeeded."""
        with tempfile.NamedTemporaryFile("r") as usage_file:
            launcher = ["/usr/bin/time", "-q", "-f", "%M %U %S", "-o", usage_file.name]
            command = ["-m", "nntrainer_cli", *arguments]
            process = self.checkout.run_python(self.directory, *command, check=False, launcher=launcher)
            peak_kib, user_seconds, system_seconds = usage_file.read().split()
        self.result.peak_bytes[name] = int(peak_kib) << 10
        self.result.cpu_seconds += float(user_seconds) + float(system_seconds)
        outputs = self.result.outputs
        outputs[f"{name}: status"] = process.returncode
        outputs[f"{name}: stderr"] = self.split_lines(process.stderr)
        if "--json" in arguments and process.returncode == 0:
            document = json.loads(self.replace_paths(process.stdout))
            self.result.step_ms = self.result.step_ms or document.get("step_ms")
            outputs[f"{name}: JSON"] = remove_measurements(document)
        elif record_stdout:
            outputs[f"{name}: stdout"] = self.split_lines(process.stdout)
        return process.returncode == 0

    def record_files(self, *patterns: str) -> None:
        for path in sorted(path for pattern in patterns for path in self.directory.glob(pattern)):
            self.result.outputs[str(path.relative_to(self.directory))] = self.describe_file(path)

    def describe_file(self, path: Path) -> Any:
        if path.suffix == ".safetensors":
            return describe_tensors(path)
        if path.suffix == ".npy":
            return np.load(path).tolist()
        if path.suffix == ".png":
            from PIL import Image

            with Image.open(path) as image:
                return np.asarray(image.convert("RGBA")).tolist()
        return self.replace_paths(path.read_text(encoding="utf-8")).splitlines()


def describe_tensors(path: Path) -> dict[str, str]:
    """Return each tensor's type, shape and hash, with a norm that tells rounding from a larger change."""
    descriptions = {}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_offset = file.tell()
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            file.seek(data_offset + start)
            content = file.read(end - start)
            descriptions[name] = (
                f"{entry['dtype']} {entry['shape']} {hashlib.sha256(content).hexdigest():.12}"
            )
            if entry["dtype"] == "F32":
                descriptions[name] += (
                    f" norm {np.linalg.norm(np.frombuffer(content, '<f4').astype(float)):.8g}"
                )
    return descriptions


def record_model_file(recorder: Recorder, path: Path) -> None:
    """Train a config for two epochs. Train a workload, or a config whose data is absent, on synthetic data."""
    saving = [
        "--save",
        "last.safetensors",
        "--set",
        f"model.save_best_path={recorder.directory}/best.safetensors",
    ]
    train = ["train", path, *saving, "--json"]
    is_config = path.is_relative_to(ROOT / "configs")
    if not (is_config and recorder.run_command("train", *train, "--epochs=2")):
        recorder.run_command("train --smoke", *train, "--smoke", "--steps=9")
    recorder.record_files("*.safetensors")


def record_inference(recorder: Recorder, project: Project) -> None:
    infer = ["infer", MODEL_FILE, project.inference_input, "--threads=1"]
    for options in ("--json", "--format=text", "--format=csv", "--format=jsonl", "--output=outputs.npy"):
        recorder.run_command(f"infer {options}", *infer, options)
    has_masks = (recorder.directory / project.new_data / "masks").exists()
    for options in ("--top=2 --output=top.csv", "--masks=masks" if has_masks else "--embeddings --json"):
        recorder.run_command(f"infer {options}", *infer, *options.split())
    recorder.record_files("outputs.npy", "top.csv", "masks/**/*.png")


def record_exports(recorder: Recorder, project: Project) -> None:
    from tests.interchange.c import support as c_support
    from tests.released import exports

    def export_model(output_name: str, *options: str) -> bool:
        command = ["export", MODEL_FILE, "-o", output_name, *options]
        return recorder.run_command(f"export {output_name}", *command, record_stdout=False)

    predictions = recorder.result.predictions
    if project.inference_input:
        for name, options in {"plain.onnx": [], "preprocessing.onnx": ["--with-preprocessing"]}.items():
            if export_model(name, *options):
                predictions[name] = exports.run_onnx_model(recorder.directory / name)
    else:
        export_model("peft", "--format=peft")
        export_model("hf", "--format=hf")
        recorder.record_files("peft/*.safetensors", "hf/*.safetensors")
        if export_model("model.gguf"):
            recorder.run_command("import model.gguf", "import", "model.gguf", "-o", "gguf", "--json")
            recorder.record_files("gguf/model.*")
    if export_model("c", "--format=c", "--target=portable", "--prefix=model"):
        directory = recorder.directory / "c"
        c_support.Project(directory, {}).build()
        exports.run_c_program(directory, "test")
        if project.inference_input:
            predictions["C model_predict"] = exports.predict_in_c(directory)
            predictions["C model_encode"] = exports.encode_in_c(directory)


def record_project(recorder: Recorder, project: Project, with_exports: bool) -> None:
    """Run `init` with its default network, train for two epochs, and then read the model in every way."""
    if not project.model_text:
        recorder.run_command("init --json", *project.get_init_command(), "--json")
        shutil.rmtree(recorder.directory / "model", ignore_errors=True)
        recorder.run_command("init", *project.get_init_command())
        recorder.record_files("model/**/*.ini", "model/tokenizer.json", "model/pretrained/*.safetensors")
    if not recorder.run_command("train", "train", MODEL_FILE, "--epochs=2", "--threads=1", "--json"):
        return
    recorder.record_files("model/*.safetensors")
    recorder.run_command("eval", "eval", MODEL_FILE, "--threads=1")
    recorder.run_command(
        "eval --data", "eval", MODEL_FILE, "--data", project.new_data, "--threads=1", "--json"
    )
    api_arguments = [MODEL_FILE, "model/model.safetensors"]
    if project.inference_input:
        api_arguments.append(project.inference_input)
        record_inference(recorder, project)
    else:
        for options in ("--temperature=0", "--temperature=1", "--raw"):
            command = ["generate", MODEL_FILE, "the tea", "--max-tokens=8", "--threads=1", "--json", options]
            recorder.run_command(f"generate {options}", *command)
    process = recorder.checkout.run_python(
        recorder.directory, model_api.__file__, *api_arguments, check=False
    )
    recorder.result.outputs["Model"] = json.loads(process.stdout or "null") or process.stderr.splitlines()
    if with_exports:
        record_exports(recorder, project)


@dataclass(frozen=True)
class Case:
    #: Creates the directory in which `record` runs.
    write_inputs: Callable[[Path], None]
    record: Callable[[Recorder], None]


def copy_model_file(path: Path, directory: Path) -> None:
    """The copy is only for the cache key: the original runs, because its paths are relative."""
    directory.mkdir()
    shutil.copy(path, directory)


def list_cases(with_exports: bool) -> dict[str, Case]:
    """Return the cases by names such as init/audio, workloads/lenet and configs/pumps."""
    cases = {
        f"init/{name}": Case(
            partial(project.write_inputs, scale=DATA_SCALE),
            partial(record_project, project=project, with_exports=with_exports),
        )
        for name, project in PROJECTS.items()
    }
    for directory in (ROOT / "benchmarks/workloads", ROOT / "configs"):
        for path in sorted(directory.rglob("*.ini")):
            name = path.relative_to(directory.parent).with_suffix("").as_posix()
            cases[name] = Case(partial(copy_model_file, path), partial(record_model_file, path=path))
    return cases
