"""`init --task anomaly`'s untouched model on directories, with each class in turn as the normal one.

    python -m benchmarks.anomalies runs/anomalies [--from MODEL] [--classes N] [--fsdd TRAIN TEST]

Without `--fsdd` the samples are the images of datasets/fashion. With it they are the recordings of the Free Spoken
Digit Dataset under the directories TRAIN and TEST, and the classes are the speakers, and then the digits. A model
trains on at most 250 normal files. Its test set has at most 100 other normal files, and 8 of each other class.
"""

import argparse
import shutil
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.processes import run_nntrainer

#: By class, the files for training and those for testing.
type Files = list[dict[str, list[Path]]]


def write_fashion(directory: Path) -> Files:
    files: Files = [defaultdict(list), defaultdict(list)]
    directory.mkdir(parents=True, exist_ok=True)
    for name, by_class in zip(("train", "test"), files, strict=True):
        arrays = np.load(Path(__file__).parents[1] / f"datasets/fashion/{name}.npz")
        for index, (pixels, label) in enumerate(zip(arrays["x"], arrays["y"].ravel(), strict=True)):
            if len(paths := by_class[str(label)]) < 250:
                paths.append(directory / f"{name}{index}.png")
                Image.fromarray(pixels.reshape(28, 28)).save(paths[-1])
    return files


def list_recordings(directories: list[Path], field: int) -> Files:
    """A file is named DIGIT_SPEAKER_TAKE.wav. They are ordered by take, so that the first few differ most."""
    files: Files = [defaultdict(list), defaultdict(list)]
    for directory, by_class in zip(directories, files, strict=True):
        for path in sorted(
            directory.rglob("*.wav"), key=lambda path: (int(path.stem.split("_")[2]), path.name)
        ):
            by_class[path.stem.split("_")[field]].append(path)
    return files


def measure_class(files: Files, normal: str, directory: Path, options: list[str]) -> dict[str, Any]:
    shutil.rmtree(directory, ignore_errors=True)
    parts = {"train/good": files[0][normal][:250], "test/good": files[1][normal][:100]}
    parts |= {f"test/other{name}": paths[:8] for name, paths in files[1].items() if name != normal}
    for name, paths in parts.items():
        (target := directory / "data" / name).mkdir(parents=True)
        for path in paths:
            shutil.copy(path, target)
    run_nntrainer("init", directory / "data", "--task", "anomaly", "-o", directory / "model", *options)
    run_nntrainer("train", directory / "model/model.ini", "--threads", 1)
    return run_nntrainer("eval", directory / "model/model.ini", "--threads", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path, help="For the files and the models.")
    parser.add_argument("--from", dest="pretrained", metavar="MODEL", help="A backbone for the images.")
    parser.add_argument("--classes", type=int, metavar="N", help="Take only the first N classes as normal.")
    parser.add_argument("--fsdd", type=Path, nargs=2, metavar=("TRAIN", "TEST"))
    arguments = parser.parse_args()
    root, options = (
        arguments.output_directory,
        ["--from", arguments.pretrained] if arguments.pretrained else [],
    )
    if arguments.fsdd:
        jobs = {"speaker": list_recordings(arguments.fsdd, 1), "digit": list_recordings(arguments.fsdd, 0)}
    else:
        jobs = {"garment": write_fashion(root / "images")}
    print(
        "| Normal | Classes | ROC AUC | Lowest | False alarms | Anomalies found |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, files in jobs.items():
        classes = sorted(files[0])[: arguments.classes]
        results = [measure_class(files, each, root / f"{name}-{each}", options) for each in classes]
        area, false_alarms, found = (
            statistics.mean(each[key] for each in results)
            for key in ("roc_auc", "false_alarm_rate", "detection_rate")
        )
        lowest = min(each["roc_auc"] for each in results)
        print(
            f"| One {name} | {len(classes)} | {area:.3f} | {lowest:.3f} | {false_alarms:.1%} | {found:.0%} |"
        )


if __name__ == "__main__":
    main()
