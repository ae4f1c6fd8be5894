"""Exports each workload as C, and sets `model train` beside `nntrainer train --no-shuffle` on the same file.

It prints peak memory, the time of an update, and whether the two wrote the same weights. Needs Linux, make, a C
compiler and GNU time. Times are those of each side's best epoch, and include reading the samples.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from benchmarks.processes import run_command
from benchmarks.speed import HERE, MIB, WORKLOADS, figure, print_heading, print_row, processor, run_json

#: An epoch has at most this many bytes of samples.
MAX_DATA_BYTES = 200 * MIB


def nntrainer(*arguments):
    return run_json(sys.executable, "-m", "nntrainer_cli", *arguments, "--json")


def write_samples(header, batches, path):
    """Random inputs and classes, as large as the exported header says. Returns the number of batches."""
    inputs, labels, batch = (
        int(re.search(rf"#define MODEL_{name}_SIZE (\d+)", header)[1]) for name in ("INPUT", "LABEL", "BATCH")
    )
    batches = max(1, min(batches, MAX_DATA_BYTES // (4 * batch * (inputs + labels))))
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(batches):
            classes = np.arange(labels) == random.integers(labels, size=(batch, 1))
            np.hstack([random.random((batch, inputs), np.float32), classes]).tofile(file)
    return batches


def measure(workload, directory, options):
    ini, project, data = directory / "model.ini", directory / "c", directory / "data.dat"
    text = (HERE / "workloads" / f"{workload}.ini").read_text(encoding="utf-8")
    ini.write_text(text, encoding="utf-8")
    threads = "--threads", options.threads
    arena_bytes = nntrainer("export", ini, "-o", project, "--format", "c", *threads)["arena_bytes"]
    run_command("make", "-C", project, "-j", options.threads)
    batches = 1
    if options.seconds:
        step_ms = nntrainer("train", ini, "--smoke", "--steps", 3, *threads)["step_ms"]
        batches = round(1000 * options.seconds / step_ms)
    batches = write_samples((project / "include/model.h").read_text(), batches, data)
    ini.write_text(f"{text}\n[train_set]\ntype = file\npath = data.dat\n", encoding="utf-8")

    by_c, by_python = directory / "c.safetensors", directory / "python.safetensors"
    epochs, seconds, python_seconds = ("--epochs", 2), [], []
    for _ in range(options.rounds):
        # A child of this process would inherit its high-water mark, and one of `time` does not.
        done = run_command("time", "-f", "%M", project / "model", "train", data, "-o", by_c, *epochs)
        seconds += map(float, re.findall(r"in (\S+) s", done.stdout))
        report = nntrainer("train", ini, "--no-shuffle", "--save", by_python, *epochs, *threads)
        python_seconds += [epoch["seconds"] for epoch in report["history"]]
    ours, theirs = load_file(by_c), load_file(by_python)
    same = ours.keys() == theirs.keys() and all(ours[n].tobytes() == theirs[n].tobytes() for n in ours)
    peak_bytes = int(done.stderr) << 10
    sizes = arena_bytes, peak_bytes, peak_bytes - arena_bytes, report["peak_rss_bytes"]
    times = [1000 * min(each) / batches for each in (seconds, python_seconds)]
    return [
        *(f"{size / MIB:.1f}" for size in sizes),
        "yes" if same else "NO",
        *(map(figure, (*times, times[1] / times[0])) if options.seconds else ()),
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME", help="which to run")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for both")
    add("--seconds", type=float, default=1.0, help="the length of an epoch; 0 is one batch, and no timing")
    add("--rounds", type=int, default=3, help="how often each side runs its two epochs")
    options = parser.parse_args()
    print(f"{processor()}, {options.threads} threads.")
    print_heading(
        *("Arena MiB", "Peak MiB", "Beyond the arena", "Peak of `nntrainer train`", "Same bits"),
        *(("Update ms", "`nntrainer train` ms", "Ratio") if options.seconds else ()),
    )
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as directory:
            print_row(workload, *measure(workload, Path(directory), options))


if __name__ == "__main__":
    main()
