"""Times whole commands on each kind of data, beside the script that a user would write to load it.

    python -m benchmarks.commands DIRECTORY [KIND...]

Run it with a Python that has pandas, PyArrow, openpyxl, Pillow, soundfile, soxr, tokenizers below 1.0, Jinja,
safetensors and huggingface_hub. It needs GNU time. A ratio is the script's time over the command's. The script runs no
model, so the ratio is also given without the time that `Model.infer` takes on as many encoded samples.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.command_inputs import KINDS, Kind, write_input
from benchmarks.memory import header, row

ROOT = Path(__file__).absolute().parent.parent
MODEL = "project/model.ini"
#: The part of the samples that `train --steps 1` validates on.
VALID_FRACTION = 0.15
PREDICT_PROGRAM = "import sys; from nntrainer_cli import Model; Model.load(sys.argv[1]).predict(sys.argv[2])"


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int


def time_process(command: list[object], directory: Path) -> Timing:
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    process = subprocess.run(
        ["/usr/bin/time", "-f", "%M", *map(str, command)],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        sys.exit(f"{directory}: {command}\n{process.stderr}")
    return Timing(time.perf_counter() - start, int(process.stderr.split()[-1]) << 10)


def get_commands(kind: Kind, python: Path) -> dict[str, list[object]]:
    nntrainer, data = [python, "-m", "nntrainer_cli"], kind.file_name
    return {
        "init": [*nntrainer, "init", data, "-o", "project", *kind.init_options],
        "train": [*nntrainer, "train", MODEL, "--steps", "1"],
        "eval": [*nntrainer, "eval", MODEL, "--data", data],
        "infer": [*nntrainer, "infer", MODEL, data, "-o", "project/predictions.csv"],
        "export": [*nntrainer, "export", MODEL, "-o", "project/model.onnx"],
        "Model": [python, "-c", PREDICT_PROGRAM, MODEL, data],
    }


def time_round(kind: Kind, directory: Path, python: Path) -> dict[str, tuple[Timing, Timing | None]]:
    """Return the timing of each command, and of its script. `export` reads no data, so it has none."""
    shutil.rmtree(directory / "project", ignore_errors=True)
    (directory / "vocab.txt").unlink(missing_ok=True)
    script = [sys.executable, ROOT / "benchmarks/command_scripts.py", kind.script, kind.file_name]
    first_read, read = time_process(script, directory), time_process(script, directory)
    scripts = dict.fromkeys(("train", "eval", "Model"), read) | {"init": first_read}
    if "infer" in kind.commands:
        scripts["infer"] = time_process([*script, "scores.csv"], directory)
    commands = get_commands(kind, python)
    return {name: (time_process(commands[name], directory), scripts.get(name)) for name in kind.commands}


def probe_model(kind: Kind, directory: Path, python: Path) -> dict[str, float]:
    if "eval" not in kind.commands:
        return {}
    command = [python, "-m", "benchmarks.command_probe", directory / MODEL, directory / kind.file_name]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def report_kind(name: str, count: int, options: argparse.Namespace) -> None:
    kind, directory = KINDS[name], options.directory.absolute() / f"{name}_{count}_{options.seed}"
    write_input(kind, directory, count, options.seed)
    rounds = [time_round(kind, directory, options.python) for _ in range(options.rounds)]
    probe = probe_model(kind, directory, options.python)
    sample_counts = {"init": 0, "train": VALID_FRACTION * count}
    cells = dict.fromkeys(get_commands(kind, options.python), "")
    for command in kind.commands:
        seconds = min(each[command][0].seconds for each in rounds)
        cells[command] = f"{seconds:.2f} s"
        if rounds[0][command][1]:
            script_seconds = min(each[command][1].seconds for each in rounds)
            model_seconds = probe.get("sample_seconds", 0) * sample_counts.get(command, count)
            cells[command] += f", {script_seconds / seconds:.2f}"
            if 0.05 * seconds < model_seconds < seconds:
                cells[command] += f" ({script_seconds / (seconds - model_seconds):.2f})"
    peak_bytes = max(
        each[command][0].peak_bytes for each in rounds for command in set(each) - {"Model", "export"}
    )
    latency = f"{probe['predict_seconds'] * 1e6:.0f}" if "predict_seconds" in probe else ""
    row(name, f"{count:,}", *cells.values(), latency, peak_bytes >> 20)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path, help="Keeps the generated inputs here.")
    parser.add_argument(
        "kinds", nargs="*", choices=KINDS, metavar="KIND", help=f"Some of {', '.join(KINDS)}."
    )
    parser.add_argument("--python", type=Path, default=ROOT / ".venv/bin/python", help="Runs nntrainer.")
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=("small", "large"))
    parser.add_argument("--rounds", type=int, default=3, help="Takes the best of this many runs.")
    parser.add_argument("--seed", type=int, default=0, help="Draws other inputs.")
    options = parser.parse_intermixed_args()
    header(
        "Data", "Samples", "init", "train --steps 1", "eval", "infer", "export", "Model", "One, us", "Peak"
    )
    for name in options.kinds or KINDS:
        for size, count in zip(("small", "large"), KINDS[name].counts, strict=True):
            if size in options.sizes:
                report_kind(name, count, options)


if __name__ == "__main__":
    main()
