"""Has a release write one small file of every kind that users keep, and records what it computes from each.

    python -m tests.released.write CHECKOUT_OF_THE_RELEASE tests/released/COMMIT

It uses only the release's commands and `Model`. It requires a C compiler and LiteRT. Subdirectories that exist are
left as they are.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tests.released import exports, model_api, pretrained
from tests.released.checkout import Checkout
from tests.released.projects import MODEL_FILE, PROJECTS
from tests.released.results import parse_output
from tests.released.weight_files import PORTABLE, write_weight_files

TRAINING_OVERRIDES = ["model.epochs=2", "model.batch_size=4", "LearningRateScheduler.max_learning_rate=0.02"]
#: Between them they have dropout, bins, windows, running statistics, frozen weights and a threshold.
STATE_BLOCK_PROJECTS = ("table_classification", "grouped_windows", "anomaly", "images", "image_tflite")
C_EXPORT = ["export", MODEL_FILE, "-o", "c", "--format=c", "--target=portable", "--prefix=model"]


def record_commands(release, directory, commands):
    """Return each command's arguments with its parsed output."""
    return [
        {
            "arguments": command,
            "output": parse_output(command, release.run_command(directory, *command, *PORTABLE)),
        }
        for command in commands
    ]


def record_model(release, directory, commands, inference_input, weight_file="model/model.safetensors"):
    """Return what the `commands`, `Model` and the ONNX exports compute from the model in `directory`."""
    arguments = [MODEL_FILE, weight_file, *([inference_input] if inference_input else [])]
    results = json.loads(release.run_python(directory, model_api.__file__, *arguments).stdout)
    expected = {
        "commands": record_commands(release, directory, commands),
        "model_api": {"arguments": arguments, "output": results},
        "onnx": [],
    }
    for options in ([], ["--with-preprocessing"]) if inference_input else ():
        command = ["-m", "nntrainer_cli", "export", MODEL_FILE, "-o", "model.onnx", *options]
        if release.run_python(directory, *command, check=not options).returncode:
            continue  # a tokenizer and a table of files have no ONNX form
        expected["onnx"].append(
            {"options": options, "output": exports.run_onnx_model(directory / "model.onnx")}
        )
        (directory / "model.onnx").unlink()
    return expected


def write_expected(directory, expected):
    text = json.dumps(expected, ensure_ascii=False, separators=(",", ":"))
    (directory / "expected.json").write_text(text + "\n", encoding="utf-8")


def remove_path(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def remove_absolute_paths(directory):
    """An imported config.json records the absolute path of its source. Make that relative to `directory`."""
    for path in directory.rglob("config.json"):
        path.write_text(path.read_text().replace(f"{directory.resolve()}/", ""))


def train_project(release, directory):
    """Train to the end, and keep mid-epoch.ckpt of the same run, one update into its second epoch."""
    train = partial(release.run_command, directory, "train", MODEL_FILE, *PORTABLE, "--json")

    def remove_run_files():
        for name in ("model.safetensors", "last.safetensors", "last.safetensors.ckpt"):
            (directory / "model" / name).unlink()

    steps_per_epoch = json.loads(train("--epochs=1"))["steps"]
    remove_run_files()
    train(f"--steps={steps_per_epoch + 1}")
    shutil.copyfile(directory / "model/last.safetensors.ckpt", directory / "mid-epoch.ckpt")
    remove_run_files()
    train()
    return {"steps_per_epoch": steps_per_epoch}


def record_state_block(release, directory):
    """Have the exported C program train, and save its state in both forms. Return its predictions from them."""
    project_directory = directory / "c"
    release.run_command(directory, *C_EXPORT)
    subprocess.run(["make", "-s", "-j2", "-C", project_directory, "CFLAGS=-O0"], check=True)
    exports.write_c_samples(project_directory, directory / "c/samples.dat")
    predictions = {"exported": exports.predict_in_c(project_directory)}
    for name in ("device.state", "device.safetensors"):
        exports.run_c_program(project_directory, "train", "c/samples.dat", "-o", name, "--epochs", 2)
        predictions[name] = exports.predict_in_c(project_directory, "--weights", name)
    shutil.rmtree(project_directory)
    return predictions


def write_project(release, directory, project):
    project.write_inputs(directory)
    if not project.model_text:
        overrides = [f"--set={each}" for each in (*TRAINING_OVERRIDES, *project.tiny_overrides.split())]
        release.run_command(directory, *project.get_init_command(), *overrides)
    if project.write_pretrained:
        remove_path(directory / project.pretrained_path)
        remove_absolute_paths(directory)
    expected = {"training": train_project(release, directory) | {"data": project.training_data}}
    commands = project.get_reading_commands()
    if directory.name in STATE_BLOCK_PROJECTS:
        expected["c"] = record_state_block(release, directory)
        commands.append(["infer", MODEL_FILE, project.new_data, "--weights=device.safetensors", "--json"])
    expected["training"]["evaluation"] = record_commands(release, directory, [["eval", MODEL_FILE, "--json"]])
    write_expected(directory, expected | record_model(release, directory, commands, project.inference_input))


def write_adapter_import(release, directory):
    directory.mkdir()
    pretrained.write_llama(directory / "source")
    pretrained.write_peft_adapter(directory / "source/peft")
    release.run_command(directory, "import", "source", "-o", "base", "--quantize=BF16")
    release.run_command(directory, "import", "source/peft", "base/model.ini", "-o", "model")
    shutil.rmtree(directory / "source")
    remove_absolute_paths(directory)
    PROJECTS["chats"].write_data(directory / "new.jsonl", 4, np.random.default_rng(0))
    write_expected(
        directory, record_model(release, directory, PROJECTS["chats"].get_reading_commands(), None)
    )


def write_gguf_project(release, directory):
    """Write an adapter on an imported GGUF model. Its base exceeds the 128 KiB that a fingerprint may sample."""

    def write_gguf(path):
        source = directory / "source"
        pretrained.write_llama(source, width=256, attention_width=32, intermediate_width=32)
        release.run_command(source, "import", ".", "-o", "imported")
        for name in set(pretrained.GGUF_TYPES.values()):
            release.run_command(
                source, "export", "imported/model.ini", "-o", f"{name}.gguf", "--quantize", name
            )
        pretrained.merge_gguf_files(source, path)
        shutil.rmtree(source)

    overrides = "model.lora_rank=1 model.lora_targets=v_proj"
    options = {"write_pretrained": write_gguf, "pretrained_path": "source.gguf", "tiny_overrides": overrides}
    write_project(release, directory, replace(PROJECTS["chats"], **options))


def write_tflite_import(release, directory):
    directory.mkdir()
    pretrained.write_tflite(directory / "source.tflite", "int8")
    release.run_command(directory, "import", "source.tflite", "-o", "model")
    (directory / "source.tflite").unlink()
    np.save(directory / "new.npy", exports.generate_values(2, 3, 8, 8) / 4)
    commands = [["infer", MODEL_FILE, "new.npy", "--json"]]
    write_expected(directory, record_model(release, directory, commands, "new.npy"))


def write_release(release, output_directory):
    release.verify_import()
    output_directory.mkdir(exist_ok=True)
    writers = {name: partial(write_project, project=project) for name, project in PROJECTS.items()}
    writers |= {
        "chats_gguf": write_gguf_project,
        "imported_adapter": write_adapter_import,
        "imported_tflite": write_tflite_import,
        "weight_files": write_weight_files,
    }
    for name, write in writers.items():
        directory = output_directory / name
        if not directory.exists():
            print(f"writing {directory}", flush=True)
            with tempfile.TemporaryDirectory() as temporary_directory:
                write(release, Path(temporary_directory, name))
                shutil.move(Path(temporary_directory, name), directory)


if __name__ == "__main__":
    write_release(Checkout(Path(sys.argv[1]).resolve()), Path(sys.argv[2]).resolve())
