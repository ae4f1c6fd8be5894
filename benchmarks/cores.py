"""How well the kernels' work divides among more cores than this machine has.

    python -m benchmarks.cores [--cores 4 8 16] [--models NAME or FILE.ini...] [--worst 5]

It builds the kernels with `simulated_pool.c`, plans a training step for each number of threads, and runs every task
on one core. The speed-up that it prints counts uneven tasks, work that a split repeats, and whatever runs on one
thread. It assumes that memory keeps up with the cores, so a real machine gains less.
"""

import argparse
import ctypes
import io
import os
import shlex
import subprocess
import sysconfig
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.speed import HERE, WORKLOADS, figure, print_heading, print_row
from nntrainer_cli import Model
from nntrainer_cli.cli.main import cli
from nntrainer_cli.engines.native import library

SOURCES = Path(library.__file__).with_name("csrc")
FLAGS = "-std=gnu11 -O3 -march=native -ffp-contract=fast -fno-math-errno -fPIC -pthread -w -DMODULE=simulated"
STEPS = 3


def build(directory):
    includes = f"-I{SOURCES}", f"-I{sysconfig.get_path('include')}"
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS.split(), *includes]
    files = [file for file in (*SOURCES.glob("*.c"), *SOURCES.glob("runtime/*.c")) if file.name != "pool.c"]
    files += SOURCES / "python/module.c", HERE / "simulated_pool.c"
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda file: subprocess.run([*compiler, "-c", file], cwd=directory, check=True), files))
    subprocess.run(
        [*compiler, "-shared", *directory.glob("*.o"), "-lm", "-o", directory / "kernels.so"], check=True
    )
    return directory / "kernels.so"


class TimedKernels:
    """Stands in for the engine's compiled module, and keeps the shortest time of each bound call."""

    def __init__(self, path):
        spec = spec_from_file_location("simulated", path)
        self._module = module_from_spec(spec)
        self._saved = ctypes.c_double.in_dll(ctypes.CDLL(path), "seconds_saved")
        self._seconds = {}

    def __getattr__(self, name):
        return getattr(self._module, name)

    def bind(self, routine, *arguments):
        return routine, self._module.bind(routine, *arguments)

    def run(self, *calls):
        for call in calls:
            self._saved.value, began = 0, time.perf_counter()
            self._module.run(call[1])
            seconds = time.perf_counter() - began - self._saved.value
            self._seconds[call] = min(seconds, self._seconds.get(call, seconds))
        return len(calls)

    def step(self, job, model, cores):
        """The seconds of a step, by routine."""
        with patch.object(library, "load", lambda _: self):
            job(model, cores)
        totals = Counter()
        while self._seconds:
            (routine, _), seconds = self._seconds.popitem()
            totals[routine] += seconds
        return totals


def train(model, cores):
    arguments = "train", model, "--smoke", "--steps", STEPS, "--engine", "native", "--threads", cores
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        cli(list(map(str, arguments)), standalone_mode=False)


def predict(path, cores):
    model = (
        Model.load(path, engine="native", threads=cores)
        .compile(training=False)
        .initialize()
        .set_batch_size(1)
    )
    for _ in range(10 * STEPS):
        model.infer([np.zeros((1, *shape), np.float32) for shape in model.input_shapes.values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", default=WORKLOADS, help="workloads, or model files")
    parser.add_argument("--cores", nargs="+", type=int, default=[4, 8, 16])
    parser.add_argument("--worst", type=int, default=0, help="list so many routines that lose the most time")
    parser.add_argument(
        "--predict", action="store_true", help="a prediction at batch 1, in place of a training step"
    )
    options = parser.parse_args()
    job = predict if options.predict else train
    with tempfile.TemporaryDirectory() as directory:
        kernels = TimedKernels(build(Path(directory)))
    print_heading(*(f"Speed-up on {cores}" for cores in options.cores))
    for name in options.models:
        model = HERE / "workloads" / f"{name}.ini" if name in WORKLOADS else name
        alone, *shared = (kernels.step(job, model, cores) for cores in (1, *options.cores))
        print_row(name, *(figure(alone.total() / each.total()) for each in shared))
        lost = Counter(
            {routine: time - alone[routine] / options.cores[-1] for routine, time in shared[-1].items()}
        )
        for routine, _ in lost.most_common(options.worst):
            share = f"{routine}, {shared[-1][routine] / shared[-1].total():.0%} of the step"
            print_row(share, *(figure(alone[routine] / (each[routine] or float("nan"))) for each in shared))


if __name__ == "__main__":
    main()
