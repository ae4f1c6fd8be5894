"""Online learning with `Model.learn`: what a stream of one class costs, and what is regained after a sensor shifts.

    pip install --no-deps seglearn
    git clone https://github.com/Jakobovski/free-spoken-digit-dataset
    python -m benchmarks.device_learning runs/device [--watch] [--digits free-spoken-digit-dataset/recordings]
    python -m benchmarks.device_learning runs/device --voices free-spoken-digit-dataset/recordings

The pumps are simulated. The smartwatch exercises (Burns and others, in seglearn) and the spoken digits (Jackson and
others, CC BY-SA 4.0) are real. Each model is `init`'s, untouched. Its stream and its test set are disjoint from each
other and from its training data, except that the pumps' stream is their training data. The C export learns the same
weights, which tests/interchange/c/test_guard.py checks.

--voices instead runs examples/firmware/keywords.c on QEMU's Cortex-M4, with each speaker held out in turn.
"""

import argparse
import csv
import importlib.metadata
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.processes import run_command, run_nntrainer
from nntrainer_cli import Model

PUMPS = Path(__file__).parents[1] / "datasets/pumps"
FIRMWARE = Path(__file__).parents[1] / "examples/firmware"
WINDOW = 32
SHIFTED_SAMPLE_COUNT = 400
UPDATE_COUNTS = 10, 300

type Array = NDArray[Any]
#: Raw inputs, and their class names.
type Samples = tuple[Array, Array]
type Shift = Callable[[Array], Array]


@dataclass(frozen=True)
class Task:
    name: str
    model_file: Path
    stream: Samples
    test: Samples
    shifts: dict[str, Shift]


def train_model(directory: Path, data: Path, *options: object) -> Path:
    model_file = directory / "model.ini"
    if not (directory / "model.safetensors").exists():
        run_nntrainer("init", data, "-o", directory, "--force", *options)
        run_nntrainer("train", model_file, "--threads", 1)
    return model_file


def train_on_recordings(directory: Path, recordings: list[tuple[Array, str]]) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "log.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["recording", "label", *(f"sensor{i}" for i in range(recordings[0][0].shape[1]))])
        for index, (rows, label) in enumerate(recordings):
            writer.writerows([f"r{index}", label, *row] for row in rows)
    options = "--label", "label", "--group", "recording", "--window", WINDOW
    return train_model(directory / "model", directory / "log.csv", *options)


def cut_windows(recordings: Iterable[tuple[Array, str]]) -> Samples:
    pairs = [
        (rows[i : i + WINDOW], label)
        for rows, label in recordings
        for i in range(0, len(rows) - WINDOW + 1, WINDOW)
    ]
    windows, labels = zip(*pairs, strict=True)
    return np.array(windows), np.array(labels)


def read_pumps(*paths: Path) -> list[tuple[Array, str]]:
    pumps: dict[tuple[str, str], list[list[float]]] = {}
    for path in paths:
        for row in csv.DictReader(path.read_text().splitlines()):
            readings = [float(row[name]) for name in ("vibration_x", "vibration_y", "pressure")]
            pumps.setdefault((row["pump"], row["condition"]), []).append(readings)
    return [(np.array(rows), condition) for (_, condition), rows in pumps.items()]


def prepare_pumps(directory: Path) -> Task:
    logs = read_pumps(*sorted(PUMPS.glob("logs/*.csv")))
    shifts: dict[str, Shift] = {
        "vibration x 0.4": lambda x: x * np.array([0.4, 0.4, 1]),
        "vibration + 2 mm/s": lambda x: x + np.array([2, 2, 0]),
    }
    test = cut_windows(read_pumps(PUMPS / "test.csv"))
    return Task("Pumps", train_on_recordings(directory, logs), cut_windows(logs), test, shifts)


def prepare_watch(directory: Path) -> Task:
    """Every third subject is held out. The stream is the first half of their recordings, the test set the rest."""
    path = importlib.metadata.distribution("seglearn").locate_file("seglearn/data/watch_dataset.npy")
    data = np.load(str(path), allow_pickle=True).item()
    recordings = [
        (rows[::3], data["y_labels"][index]) for rows, index in zip(data["X"], data["y"], strict=True)
    ]
    is_held_out = data["subject"] % 3 == 0
    training = [each for each, held_out in zip(recordings, is_held_out, strict=True) if not held_out]
    held_out_recordings = [each for each, held_out in zip(recordings, is_held_out, strict=True) if held_out]
    stream = cut_windows((rows[: len(rows) // 2], label) for rows, label in held_out_recordings)
    test = cut_windows((rows[len(rows) // 2 :], label) for rows, label in held_out_recordings)
    shifts: dict[str, Shift] = {
        "gain 0.4": lambda x: 0.4 * x,
        "acceleration + 0.5 g": lambda x: x + np.array([0.5, 0.5, 0.5, 0, 0, 0]),
    }
    return Task("Smartwatch", train_on_recordings(directory, training), stream, test, shifts)


def list_takes(recordings: Path, takes: Iterable[int], speakers: Iterable[str] = ("*",)) -> list[Path]:
    patterns = (f"*_{speaker}_{take}.wav" for speaker, take in product(speakers, takes))
    return sorted(path for pattern in patterns for path in recordings.glob(pattern))


def copy_by_digit(paths: Iterable[Path], directory: Path) -> list[Path]:
    """Copy each recording to the subdirectory of its class, and return the copies."""
    for digit in range(10):
        (directory / str(digit)).mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copy(path, directory / path.name[0])) for path in paths]


def prepare_digits(directory: Path, recordings: Path) -> Task:
    """Of each speaker and digit, takes 0 to 4 are the test set, 5 to 14 the stream, and 15 to 29 the training set."""
    copy_by_digit(list_takes(recordings, range(15, 30)), directory / "train")
    model_file = train_model(directory / "model", directory / "train")
    model = Model.load(model_file)

    def read_clips(paths: list[Path]) -> Samples:
        return np.array([model.preprocess(path)[0] for path in paths]), np.array(
            [path.name[0] for path in paths]
        )

    shifts: dict[str, Shift] = {"gain 0.03": lambda x: 0.03 * x, "offset 0.05": lambda x: x + 0.05}
    stream, test = (read_clips(list_takes(recordings, takes)) for takes in (range(5, 15), range(5)))
    return Task("Spoken digits", model_file, stream, test, shifts)


def measure_accuracy(
    task: Task, indices: Array, batch_size: int, updates: str, shift: Shift = np.asarray
) -> float:
    """Return the test accuracy in percent, after learning from the samples of the stream at `indices`."""
    overrides = {"model.batch_size": batch_size, "model.online_updates": updates}
    model = Model.load(task.model_file, overrides, threads=1)
    if len(indices):
        model.learn(shift(task.stream[0][indices]), task.stream[1][indices])
    predicted = np.array([each["class"] for each in model.predict(shift(task.test[0]))])
    return 100 * float(np.mean(predicted == task.test[1]))


def format_results(task: Task, streams: Callable[[int], list[Array]], shift: Shift = np.asarray) -> str:
    """Return the table cells of guarded and plain updates in batches of 1 and 4, each the worst of its streams."""
    cells = []
    for updates in ("guarded", "plain"):
        for batch_size in (1, 4):
            worst = min(
                measure_accuracy(task, each, batch_size, updates, shift) for each in streams(batch_size)
            )
            cells.append(f"{worst:.1f}")
    return " | ".join(cells)


def report_task(task: Task) -> None:
    labels, no_samples = task.stream[1], np.empty(0, int)
    mixed = np.random.default_rng(0).choice(len(labels), SHIFTED_SAMPLE_COUNT)
    original = measure_accuracy(task, no_samples, 4, "guarded")
    for update_count in UPDATE_COUNTS:

        def list_streams(batch_size: int, update_count: int = update_count) -> list[Array]:
            classes = np.unique(labels)[:3]
            return [np.resize(np.flatnonzero(labels == name), update_count * batch_size) for name in classes]

        cells = format_results(task, list_streams)
        print(f"| {task.name} | One class, {update_count} updates | {original:.1f} | {cells} |")
    for name, shift in {"No shift": np.asarray, **task.shifts}.items():
        before = measure_accuracy(task, no_samples, 4, "guarded", shift)
        cells = format_results(task, lambda _: [mixed], shift)
        print(f"| {task.name} | All classes, {name.lower()} | {before:.1f} | {cells} |", flush=True)


def adapt_on_device(model_file: Path, enrolled: list[Path], test: list[Path]) -> tuple[Array, int, str]:
    """Run the firmware of an int8 model: it predicts the `test` clips, learns from `enrolled`, and predicts again.

    Return its classes [2, clips], how many of those `nntrainer` predicts differently, and all that was printed.
    """
    project, learned = model_file.parent / "firmware", model_file.parent / "learned.safetensors"
    shutil.rmtree(project, ignore_errors=True)
    run_nntrainer("export", model_file, "-o", project, "--format", "c", "--target", "portable")
    for clips in (test, ["--enroll", *enrolled], test):
        run_command(sys.executable, FIRMWARE / "clips.py", model_file, project / "readings.dat", *clips)
    printed = run_command(
        "make", "-s", "-C", FIRMWARE, "run", f"EXPORT={project.resolve()}", "MAIN=keywords.c"
    ).stdout
    classes = np.reshape(re.findall(r"heard: (.*)", printed), (2, len(test)))
    run_command("make", "-s", "-C", project)
    run_command(project / "model", "convert", project / "learned.state", "-o", learned)
    model = Model.load(model_file, threads=1)
    [shape] = model.input_shapes.values()
    records = np.fromfile(
        project / "readings.dat", [("clip", "<i2", shape), ("class_index", "<f4")], len(test)
    )
    before = [each["class"] for each in model.predict(records["clip"] / 32768)]
    after = [each["class"] for each in model.load_weights(learned).predict(records["clip"] / 32768)]
    return classes, int(np.sum(classes != [before, after])), printed


def report_voices(directory: Path, recordings: Path) -> None:
    """The other speakers' takes 15 to 29 train the model, and the new speaker's takes 5 to 7 are enrolled.

    The test sets are that speaker's takes 0 to 4 and 30 to 49, and the others' takes 0 to 4: 250 clips each.
    """
    print(
        "| New voice | Before | After | Other voices, before | After | RAM | Predictions unlike the host's |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    speakers = {path.stem.split("_")[1] for path in recordings.glob("*.wav")}
    for speaker in sorted(speakers):
        others, own = speakers - {speaker}, directory / speaker
        copy_by_digit(list_takes(recordings, range(15, 30), others), own / "train")
        model_file = train_model(own / "model", own / "train")
        run_nntrainer("quantize", model_file, "-o", own / "int8", "--float-head", "--force")
        enrolled = copy_by_digit(list_takes(recordings, range(5, 8), [speaker]), own / "enrolled")
        new_voice = list_takes(recordings, [*range(5), *range(30, 50)], [speaker])
        test = new_voice + list_takes(recordings, range(5), others)
        classes, mismatch_count, printed = adapt_on_device(own / "int8/model.ini", enrolled, test)
        is_correct = classes == [path.name[0] for path in test]
        cells = [
            f"{100 * row.mean():.1f}" for part in np.hsplit(is_correct, [len(new_voice)]) for row in part
        ]
        ram_bytes = re.findall(r"RAM: +(\d+ K?B)", printed)[0]
        print(f"| {speaker} | {' | '.join(cells)} | {ram_bytes} | {mismatch_count} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, help="for the trained models, which later runs reuse")
    parser.add_argument("--watch", action="store_true", help="also run the smartwatch data of seglearn")
    parser.add_argument("--digits", type=Path, help="the recordings of the Free Spoken Digit Dataset")
    parser.add_argument(
        "--voices", type=Path, help="the same recordings, to adapt to each speaker on a device"
    )
    options = parser.parse_args()
    if options.voices:
        return report_voices(options.directory / "voices", options.voices)
    print(
        "| Data | Stream | Before | Guarded, batch 1 | Guarded, batch 4 | Plain, batch 1 | Plain, batch 4 |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    report_task(prepare_pumps(options.directory / "pumps"))
    if options.watch:
        report_task(prepare_watch(options.directory / "watch"))
    if options.digits:
        report_task(prepare_digits(options.directory / "digits", options.digits))


if __name__ == "__main__":
    main()
