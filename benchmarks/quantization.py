"""`nntrainer quantize` with its defaults: the metric of `init`'s models in float32 and in int8, on held-out data.

    python -m benchmarks.quantization runs/int8 [--digits free-spoken-digit-dataset/recordings] [--watch]
        [--table FILE LABEL]... [--backbone hf:timm/resnet18.a1_in1k]... [--only NAME]... [--epochs N]

Each model is `init`'s, untouched, and is trained once and then kept in the directory. The pumps and the shapes are
simulated. `--digits` and `--watch` are the real data of `device_learning.py`, which says where to get them.

A backbone gets a new head on 400 Fashion-MNIST images, and is tested on 1,000. One that is given as an ONNX file must
expect ImageNet's mean and standard deviation. With timm and PyTorch, this writes such a MobileNet:

    model = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True).eval()
    torch.onnx.export(model, torch.zeros(1, 3, 128, 128), "mobilenetv2.onnx", dynamo=False)
"""

import argparse
import csv
import importlib.metadata
import json
import resource
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

DATASETS = Path(__file__).absolute().parents[1] / "datasets"
#: The first of these that a model has is reported, with its format.
METRICS = {"mean_iou": ".2%", "accuracy": ".2%", "roc_auc": ".2%", "mae": ".4g"}
IMAGENET_SCALE = "--set", "train_set.mean=0.485,0.456,0.406", "--set", "train_set.std=0.229,0.224,0.225"

#: Writes the data into a directory. Returns the arguments of `init`, and a test set that `init` does not find itself.
type Preparer = Callable[[Path], tuple[list[object], Path | None]]


def run_nntrainer(*arguments: object) -> dict:
    command = [sys.executable, "-m", "nntrainer_cli", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def use_data(*arguments: object, test: Path | None = None) -> Preparer:
    return lambda directory: (list(arguments), test)


def prepare_shapes(directory: Path) -> tuple[list[object], None]:
    subprocess.run([sys.executable, DATASETS / "shapes/make.py", directory], check=True)
    for table in directory.glob("*.csv"):
        table.unlink()
    return [directory], None


def prepare_digits(recordings: Path, directory: Path) -> tuple[list[object], None]:
    """Of each speaker and digit, takes 0 to 14 are the test set, and 15 to 29 the training set."""
    for path in recordings.glob("*.wav"):
        if (take := int(path.stem.split("_")[2])) < 30:
            (destination := directory / ("test" if take < 15 else "train") / path.name[0]).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(path, destination)
    return [directory], None


def prepare_watch(directory: Path) -> tuple[list[object], Path]:
    """Every third subject is held out."""
    path = importlib.metadata.distribution("seglearn").locate_file("seglearn/data/watch_dataset.npy")
    data = np.load(str(path), allow_pickle=True).item()
    for name, is_held_out in (("log", False), ("held_out", True)):
        with (directory / f"{name}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["recording", "label", *(f"sensor{index}" for index in range(6))])
            for index in np.flatnonzero((data["subject"] % 3 == 0) == is_held_out):
                label = data["y_labels"][data["y"][index]]
                writer.writerows([f"r{index}", label, *row] for row in data["X"][index][::3])
    options = ["--label", "label", "--group", "recording", "--window", 32]
    return [directory / "log.csv", *options], directory / "held_out.csv"


def prepare_photos(backbone: str, directory: Path) -> tuple[list[object], None]:
    from PIL import Image

    for split_name, count in (("train", 40), ("test", 100)):
        data = np.load(DATASETS / "fashion" / f"{split_name}.npz")
        for label in range(10):
            (destination := directory / split_name / f"class{label}").mkdir(parents=True, exist_ok=True)
            for index, pixels in enumerate(data["x"][data["y"] == label][:count]):
                Image.fromarray(pixels).save(destination / f"{index}.png")
    return [directory, "--from", backbone, *(IMAGENET_SCALE if backbone.endswith(".onnx") else ())], None


def list_cases(options: argparse.Namespace) -> dict[str, Preparer]:
    pumps = DATASETS / "pumps/logs", "--label", "condition", "--group", "pump", "--window", 32
    cases = {
        "fashion": use_data(DATASETS / "fashion"),
        "shapes": prepare_shapes,
        "pumps": use_data(*pumps, test=DATASETS / "pumps/test.csv"),
        "alarms": use_data(*pumps, "--task", "anomaly", test=DATASETS / "pumps/test.csv"),
        "weather": use_data(DATASETS / "weather/seattle.csv", "--task", "forecast", "--label", "temp_max"),
        "penguins": use_data(DATASETS / "penguins/penguins.csv", "--label", "species"),
    }
    if options.digits:
        cases["digits"] = partial(prepare_digits, options.digits)
    if options.watch:
        cases["watch"] = prepare_watch
    cases |= {Path(file).stem: use_data(file, "--label", label) for file, label in options.table}
    cases |= {Path(source).stem: partial(prepare_photos, source) for source in options.backbone}
    return {name: prepare for name, prepare in cases.items() if name in (options.only or cases)}


def measure_case(directory: Path, prepare: Preparer, epochs: int | None) -> list[str]:
    (directory / "data").mkdir(parents=True, exist_ok=True)
    arguments, test = prepare(directory / "data")
    model, int8_model = directory / "float32/model.ini", directory / "int8/model.ini"
    if not model.with_suffix(".safetensors").exists():
        run_nntrainer("init", *arguments, "-o", model.parent, "--force")
        run_nntrainer("train", model, "--threads", 1)
    training = ("--epochs", epochs) if epochs else ()
    seconds = -sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    result = run_nntrainer("quantize", model, "-o", int8_model.parent, "--force", "--threads", 1, *training)
    seconds += sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    before, after = result["float32"], result["int8"]
    if test:
        before, after = (run_nntrainer("eval", each, "--data", test) for each in (model, int8_model))
    metric = next(name for name in METRICS if name in before)
    values = (format(each[metric], METRICS[metric]) for each in (before, after))
    return [str(before["samples"]), metric, *values, f"{result['output_error']:.1%}", f"{seconds:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--digits", type=Path)
    parser.add_argument("--watch", action="store_true")
    parser.add_argument("--table", nargs=2, action="append", default=[])
    parser.add_argument("--backbone", action="append", default=[])
    parser.add_argument("--only", action="append")
    parser.add_argument("--epochs", type=int)
    options = parser.parse_args()
    print(
        "| Data | Samples | Metric | Float32 | Int8 | Output error | CPU seconds |\n|---|--:|---|--:|--:|--:|--:|"
    )
    for name, prepare in list_cases(options).items():
        cells = measure_case(options.directory / name, prepare, options.epochs)
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
