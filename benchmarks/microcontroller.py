"""Counts the instructions of `model_predict` on an emulated Cortex-M4, and measures its arena, stack and flash.

    python -m benchmarks.microcontroller [MODEL...] [--functions 10]

A model is an int8 .tflite file, a model file with weights, or a directory from `export --format c --target portable
--prefix model`. By default they are those of `init` for the example data, trained for two epochs and quantized.
The outputs of a file's model are compared with those of this machine, on random inputs.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.cortex_m4 import EmulatedModel
from benchmarks.processes import NNTRAINER, run_command
from nntrainer_cli import Model

DATASETS = Path(__file__).absolute().parent.parent / "datasets"
INIT_ARGUMENTS = {
    "keywords": [DATASETS / "keywords"],
    "pumps": [DATASETS / "pumps/logs", "--label", "condition", "--group", "pump", "--window", 32],
    "penguins": [DATASETS / "penguins/penguins.csv", "--label", "species"],
    "fashion": [DATASETS / "fashion"],
}
SAMPLE_COUNT = 8


class Measurement(NamedTuple):
    instruction_count: int
    arena_bytes: int
    stack_bytes: int
    flash_bytes: int
    code_bytes: int


def run_nntrainer(*arguments):
    run_command(*NNTRAINER, *arguments)


def create_model_file(source, directory):
    """Return the path of an int8 model file for `source`: a .tflite file, or a key of INIT_ARGUMENTS."""
    if source in INIT_ARGUMENTS:
        run_nntrainer("init", *INIT_ARGUMENTS[source], "-o", directory / "float")
        run_nntrainer("train", directory / "float/model.ini", "--epochs", 2, "--threads", 1)
        run_nntrainer("quantize", directory / "float/model.ini", "-o", directory / "int8", "--threads", 1)
        return directory / "int8/model.ini"
    run_nntrainer("import", source, "-o", directory / "int8", "--no-verify")
    path = directory / "int8/model.ini"
    text = path.read_text("utf-8").replace("\n[Model]\n", "\n[Model]\ncompute_type = INT8\n")
    path.write_text(text, "utf-8")
    return path


def export_model(model_path, directory):
    options = "--format", "c", "--target", "portable", "--prefix", "model", "--inference-only"
    run_nntrainer("export", model_path, "-o", directory / "c", *options)
    return directory / "c"


def measure_prediction(device):
    device.predict(np.random.default_rng(0).random(device.get_constant("INPUT_SIZE")))
    sizes = device.arena_bytes, device.measure_stack_bytes(), device.flash_bytes, device.code_bytes
    return Measurement(device.count_instructions(), *sizes)


def count_equal_outputs(project_directory, model_path):
    """Return for how many of SAMPLE_COUNT inputs the device's output is that of `Model.infer`, bit for bit.

    Codes go in and out where the model takes them, because `model_predict` would first scale its input.
    """
    takes_codes = "model_predict_int8" in (project_directory / "include/model.h").read_text("utf-8")
    device = EmulatedModel(project_directory, ["model_predict_int8" if takes_codes else "model_predict"])
    host, generator = Model.load(model_path, threads=1), np.random.default_rng(0)
    [(channels, height, width)] = host.input_shapes.values()
    amplitudes = np.geomspace(0.1, 1, SAMPLE_COUNT).reshape(-1, 1, 1, 1)
    inputs = (amplitudes * generator.uniform(-1, 1, (SAMPLE_COUNT, height, width, channels))).astype(
        np.float32
    )
    samples = inputs = inputs.transpose(0, 3, 1, 2)
    if takes_codes:
        codes = (127 * inputs).astype(np.int8)
        samples, inputs = codes.transpose(0, 2, 3, 1), device.get_quantization("INPUT").dequantize(codes)
    expected = host.infer(inputs)
    if takes_codes:
        expected = device.get_quantization("OUTPUT").quantize(expected).transpose(0, 2, 3, 1)
    outputs = map(device.predict_codes if takes_codes else device.predict, samples)
    return sum(np.array_equal(y, each.ravel()) for y, each in zip(outputs, expected, strict=True))


def print_model(source, directory, function_count):
    project_directory, comparison = source, "not compared"
    if source in INIT_ARGUMENTS or not source.is_dir():
        is_model_file = isinstance(source, Path) and source.suffix == ".ini"
        model_path = source if is_model_file else create_model_file(source, directory)
        project_directory = export_model(model_path, directory)
        comparison = f"{count_equal_outputs(project_directory, model_path)} of {SAMPLE_COUNT}"
    device = EmulatedModel(project_directory)
    figures = (f"{figure:,} |" for figure in measure_prediction(device))
    print(f"| {Path(*Path(source).parts[-2:])} |", *figures, comparison, "|")
    for name, count in list(device.count_by_function().items())[:function_count]:
        print(f"| - `{name}` | {count:,} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument(
        "--functions", type=int, default=0, help="how many of the costliest functions to list"
    )
    options = parser.parse_args()
    print("| Model | Instructions | Arena | Stack | Flash | Code in flash | Outputs equal to the host's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for source in options.models or INIT_ARGUMENTS:
        with tempfile.TemporaryDirectory() as directory:
            print_model(source, Path(directory), options.functions)


if __name__ == "__main__":
    main()
