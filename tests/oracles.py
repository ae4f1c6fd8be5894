"""The outside libraries, programs and published models that tests compare against, and when one may be absent."""

import os
import pickle
import shutil
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

#: Packages that have no build for Python 3.15 or later.
PYTHON_3_14_ONLY = {"onnxruntime", "ai_edge_litert", "tflite_micro"}
ROOT = Path(__file__).absolute().parent.parent
PEER_PYTHON = ROOT / ".venv-peers/bin/python"


def report_missing_oracle(name):
    """Skip the test, or fail it under CI if `name` can be installed on this Python."""
    if sys.version_info >= (3, 15) and name in PYTHON_3_14_ONLY:
        pytest.skip(f"{name} has no build for this Python", allow_module_level=True)
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed, and CI requires it", pytrace=False)
    pytest.skip(f"{name} is not installed", allow_module_level=True)


def import_oracle(module_name):
    """Import a module. A package that is installed but fails to import is an error, never a skip."""
    package_name = module_name.partition(".")[0]
    if find_spec(package_name) is None:
        report_missing_oracle(package_name)
    return import_module(module_name)


def find_oracle_program(program_name):
    """Return the path of a program on PATH."""
    return shutil.which(program_name) or report_missing_oracle(program_name)


@cache
def _start_peer_worker():
    command = [PEER_PYTHON, "-m", "tests.peers"]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def call_peer(function_name, *arguments, **keywords):
    """Call `module:function` of `tests.peers` in the environment that has Transformers, and return its result.

    Arguments and results are pickled, so they may be built-in types, absolute paths and NumPy arrays.
    """
    if not PEER_PYTHON.exists():
        report_missing_oracle("transformers")
    worker = _start_peer_worker()
    pickle.dump((f"tests.peers.{function_name}", arguments, keywords), worker.stdin)
    worker.stdin.flush()
    result, error = pickle.load(worker.stdout)
    assert error is None, error
    return result


def download_or_skip(repository, *patterns):
    """Return the cached directory of a Hub model, or of its files that match `patterns`.

    Skips the test only if the Hub responds with status 401, 403 or 404. Any other error propagates.
    """
    import_oracle("huggingface_hub")
    from nntrainer_cli.interchange.huggingface.hub import download_files, download_model

    try:
        return download_files(repository, *patterns) if patterns else download_model(repository)
    except Exception as error:
        cause = error
        while cause:
            if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403, 404):
                pytest.skip(str(error))
            cause = cause.__cause__
        raise
