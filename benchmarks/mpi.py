"""The speed-up of MPI ranks with one thread each over one such process, at the same global batch.

    python -m benchmarks.mpi [--ranks 2] [--repeats 3] [WORKLOAD...]

A figure is the lowest `step_ms` of `train --smoke` over the repeats, which alternate between the settings.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.memory import WORKLOADS, header, row

#: Updates in one run, so that each takes a second or a few.
STEPS = {"lenet": 500, "mlp": 300, "lstm": 30, "transformer": 8, "resnet18": 4, "vgg16": 4}


def step_ms(launcher: list[str], workload: str, threads: int) -> float:
    command = [sys.executable, "-m", "nntrainer_cli", "train", str(WORKLOADS / f"{workload}.ini"), "--json"]
    command += ["--smoke", "--steps", str(STEPS.get(workload, 4)), "--threads", str(threads)]
    result = subprocess.run([*launcher, *command], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return float(json.loads(result.stdout)["step_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(STEPS), metavar="WORKLOAD")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not mpiexec:
        sys.exit("mpiexec is missing; install the extra 'mpi'")
    ranks = options.ranks
    settings = [([], 1), ([mpiexec, "-n", str(ranks)], 1), ([], ranks)]
    header("Workload", "1 thread, ms", f"{ranks} ranks, ms", "Speed-up", f"{ranks} threads, ms")
    for workload in options.workloads:
        rounds = [
            [step_ms(launcher, workload, threads) for launcher, threads in settings]
            for _ in range(options.repeats)
        ]
        alone, shared, threaded = map(min, zip(*rounds, strict=True))
        row(workload, f"{alone:.4g}", f"{shared:.4g}", f"{alone / shared:.2f}", f"{threaded:.4g}")


if __name__ == "__main__":
    main()
