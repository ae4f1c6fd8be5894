"""The optional packages, and the one error for a missing one."""

import importlib.util
from collections.abc import Callable
from types import ModuleType

from nntrainer_cli.errors import InputError

#: The extra in pyproject.toml that installs each top-level module.
EXTRA_BY_MODULE = {
    "arro3": "parquet",
    "python_calamine": "excel",
    "PIL": "images",
    "yaml": "images",
    "soundfile": "sound",
    "soxr": "sound",
    "tokenizers": "text",
    "jinja2": "text",
    "huggingface_hub": "text",
    "gguf": "text",
    "llguidance": "text",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "tflite": "tflite",
    "ai_edge_litert": "tflite",
    "tflite_micro": "tflite",
    "pyopencl": "opencl",
    "matplotlib": "plot",
    "mpi4py": "mpi",
    "uvicorn": "serve",
    "uvloop": "serve",
    "httptools": "serve",
    "multipart": "serve",
}


def _format_error(module: str, problem: str) -> str:
    """The command installs from the source directory: on PyPI, this project's name may be someone else's."""
    extra = EXTRA_BY_MODULE[module.partition(".")[0]]
    return (
        f'the package {module} {problem}; in the source directory of nntrainer, run pip install ".[{extra}]"'
    )


def require_extra(module: str, create_error: Callable[[str], Exception] = InputError) -> None:
    """Raise `create_error(message)` unless `module` is installed. It is not imported, so this costs no memory."""
    if not importlib.util.find_spec(module):
        raise create_error(_format_error(module, "is not installed"))


def import_extra(module: str, create_error: Callable[[str], Exception] = InputError) -> ModuleType:
    """Import `module`. Raise `create_error(message)` if it, or a shared library that it loads, is missing."""
    require_extra(module.partition(".")[0], create_error)
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise create_error(_format_error(module, f"cannot be loaded ({cause})")) from None
