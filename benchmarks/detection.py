"""Measures the detectors that `init` writes for a data set with a test split, such as BCCD.

    python -m benchmarks.detection DATA [--parts accuracy speed microcontroller] [--torch-python PYTHON]

accuracy: trains `init --from hf:timm/resnet18.a1_in1k`, and evaluates it in float32 and in int8.
speed: times an update of that network beside PyTorch.
microcontroller: trains `init --task locate`, and runs its int8 C library on the test split on an emulated Cortex-M4.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from unicorn import arm_const

from benchmarks.cortex_m4 import EmulatedModel
from benchmarks.microcontroller import export_model
from benchmarks.processes import run_command, run_nntrainer
from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.errors import quietly
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.tasks.metrics.boxes import CentreScores, Detector

BACKBONE = "hf:timm/resnet18.a1_in1k"
PEER_MODES = ("eager", "channels-last", "compile")
DETECTION = np.dtype([("class_index", "<i4"), ("values", "<f4", 5)])
#: The detections for which the microcontroller has memory.
CAPACITY = 64
MIB = 1 << 20


def create_model(options, directory, *init_options):
    run_nntrainer("init", options.data, "-o", directory, *init_options)
    return directory / "model.ini"


def train_and_quantize(options, path, metric_names):
    """Print the cost of training and the test metrics. Returns the path of the int8 model."""
    threads, int8_path = ("--threads", options.threads), path.parent / "int8/model.ini"
    start = time.perf_counter()
    peak_bytes = run_nntrainer("train", path, *threads)["peak_rss_bytes"]
    print(f"  trained in {time.perf_counter() - start:.0f} s and {peak_bytes / MIB:.0f} MiB")
    run_nntrainer("quantize", path, "-o", int8_path.parent, *threads)
    for name, each in (("float32", path), ("int8", int8_path)):
        metrics = run_nntrainer("eval", each, *threads)
        print(f"  {name}:", ", ".join(f"{key} {metrics[key]:.3f}" for key in metric_names))
    return int8_path


def measure_accuracy(options, directory):
    train_and_quantize(options, create_model(options, directory, "--from", BACKBONE), ("map50", "map", "f1"))


def measure_speed(options, directory):
    """Each side has the time of its best round."""
    path, flat_path = create_model(options, directory, "--from", BACKBONE), directory / "flat.ini"
    run_nntrainer("export", path, "-o", flat_path)
    threads, times = ("--threads", options.threads), {}
    peer = options.torch_python, Path(__file__).with_name("detection_peer.py"), flat_path, *threads
    for _ in range(options.rounds):
        reports = {"nntrainer": run_nntrainer("train", path, "--smoke", "--steps", 12, *threads)}
        reports |= {
            mode: json.loads(run_command(*peer, "--mode", mode).stdout) for mode in options.peer_modes
        }
        times = {name: min(each["step_ms"], times.get(name, np.inf)) for name, each in reports.items()}
    for name, step_ms in times.items():
        print(f"  {name}: {step_ms:.0f} ms an update, {step_ms / times['nntrainer']:.2f} times ours")


def read_test_samples(model):
    """Yield each image as the network reads it, and its label without the padding."""
    (input_dims,), (label_dims,) = model.signature.inputs.values(), model.signature.labels.values()
    image, label = np.empty((1, *input_dims), np.float32), np.empty((1, *label_dims), np.float32)
    with quietly(), closing(model.data.open(0)) as data:
        for index in range(data.sets["test"].samples):
            data.sets["test"].read(np.array([index]), [image], [label], None)
            yield image[0], label[label[..., 5] > 0]


def measure_microcontroller(options, directory):
    path = train_and_quantize(options, create_model(options, directory, "--task", "locate"), ("f1",))
    entry_points = "model_get_int8_input", "model_predict_int8", "model_decode_detections_int8"
    device = EmulatedModel(export_model(path, directory), entry_points)
    model, threshold = compile_with_backbones(read_model_file(path)), device.get_constant("THRESHOLD")
    scores = CentreScores(Detector([""] * device.get_constant("CLASSES"), False, CAPACITY), threshold)
    output_bytes, stack_bytes, instruction_count = device.get_constant("OUTPUT_SIZE"), 0, 0
    output, detections = device.allocate(bytes(output_bytes)), device.allocate(np.zeros(CAPACITY, DETECTION))
    for image, boxes in read_test_samples(model):
        address = device.call_function("model_get_int8_input", device.arena)
        device.cpu.mem_write(
            address, device.get_quantization("INPUT").quantize(image.transpose(1, 2, 0)).tobytes()
        )
        device.call_model("model_predict_int8", address, output)
        prediction_count, stack_bytes = (
            device.count_instructions(),
            max(stack_bytes, device.measure_stack_bytes()),
        )
        device.cpu.reg_write(arm_const.UC_ARM_REG_S0, int(np.float32(threshold).view(np.uint32)))
        count = device.call_function("model_decode_detections_int8", output, detections, CAPACITY)
        instruction_count = max(instruction_count, prediction_count + device.count_instructions())
        rows = device.read_array(detections, DETECTION, CAPACITY)[:count]
        scores.add_image(np.column_stack([rows["class_index"].astype(np.float32), rows["values"]]), boxes)
    ram_bytes = (
        device.arena_bytes + device.static_bytes + stack_bytes + output_bytes + CAPACITY * DETECTION.itemsize
    )
    print(
        f"  Cortex-M4: f1 {scores.compute(None)['f1']:.3f}, at most {instruction_count:,} instructions an image"
    )
    print(f"  {ram_bytes:,} bytes of RAM with the image and the results, {device.flash_bytes:,} of flash")


PARTS = {"accuracy": measure_accuracy, "speed": measure_speed, "microcontroller": measure_microcontroller}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has PyTorch")
    parser.add_argument("--peer-modes", nargs="+", choices=PEER_MODES, default=PEER_MODES)
    parser.add_argument("--rounds", type=int, default=2, help="how often each side is timed")
    options = parser.parse_args()
    for name in options.parts:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as directory:
            PARTS[name](options, Path(directory))


if __name__ == "__main__":
    main()
