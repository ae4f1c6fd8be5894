"""Running the programs that the benchmarks measure."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

#: The first two hold a BLAS library to slow kernels. The last makes a checkout compile its Python at every start.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in _UNSET}
NNTRAINER = (sys.executable, "-m", "nntrainer_cli")


def run_command(*command, cwd=None, statuses=(0,)):
    """Return the finished process, or raise an error with its output unless its status is among `statuses`."""
    process = subprocess.run(
        list(map(str, command)), env=ENVIRONMENT, cwd=cwd, capture_output=True, text=True
    )
    if process.returncode not in statuses:
        raise RuntimeError(f"{' '.join(process.args)} failed:\n{process.stdout}{process.stderr}")
    return process


def run_nntrainer(*arguments):
    """Return the command's JSON."""
    return json.loads(run_command(*NNTRAINER, *arguments, "--json").stdout)


def rerun_on_avx2(module, *extra_arguments):
    """Return the exit status of the benchmark `module` in a process that has preloaded avx2_only.c."""
    with tempfile.TemporaryDirectory() as directory:
        preloaded = f"{directory}/avx2_only.so"
        run_command("cc", "-O2", "-shared", "-fPIC", Path(__file__).with_name("avx2_only.c"), "-o", preloaded)
        arguments = [argument for argument in sys.argv[1:] if argument != "--avx2-only"]
        command = [sys.executable, "-m", module, *arguments, *extra_arguments]
        return subprocess.run(command, env=os.environ | {"LD_PRELOAD": preloaded}).returncode
