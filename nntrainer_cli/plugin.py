"""What a plug-in layer, kernel, loss, optimizer, task or metric imports. The built-in ones use the same interface."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

import nntrainer_cli.layers  # noqa: F401  (adds the built-in types to LAYERS)
from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims, Pair
from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import LAYERS, MANY, Layer, WeightedLayer, register
from nntrainer_cli.ops.activation import activate
from nntrainer_cli.ops.arithmetic import combine, mean_to, sum_to
from nntrainer_cli.ops.blocks import blocks, row_blocks
from nntrainer_cli.ops.elementwise import Affine, Permute
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel, Step
from nntrainer_cli.ops.linear import linear
from nntrainer_cli.ops.loss import SCALAR, Loss
from nntrainer_cli.ops.shape import concat, split
from nntrainer_cli.ops.tensor import Array, Spec, Tensor
from nntrainer_cli.ops.update import Update
from nntrainer_cli.optimizers.rules import Optimizer, register_optimizer
from nntrainer_cli.tasks.head import LabelSource
from nntrainer_cli.tasks.metrics.metric import Batch, Metric, Scalar, Totals
from nntrainer_cli.tasks.outputs import OutputColumn
from nntrainer_cli.tasks.registry import register_task
from nntrainer_cli.tasks.task import Task

__all__ = [
    "MANY", "SCALAR", "Affine", "Array", "Batch", "Call", "Dims", "Gradients", "InitContext", "Kernel",
    "LabelSource", "Layer", "Loss", "Metric", "Optimizer", "OutputColumn", "Pair", "Permute", "RunContext", "Scalar",
    "Spec", "Step", "Task", "Tensor", "Totals", "Update", "WeightedLayer", "activate", "blocks", "combine",
    "concat", "linear", "load_plugin", "mean_to", "prop", "register", "register_optimizer", "register_task",
    "row_blocks", "split", "sum_to",
]  # fmt: skip

LAYERS.import_built_ins()  # their names are taken first, so that a clash blames the plug-in
_loaded: set[Path] = set()


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Run a Python file, so that it registers its types. A file that was loaded before is skipped."""
    file = Path(os.path.realpath(path))
    if file in _loaded:
        return
    if not os.path.isfile(file):
        raise InputError(f"{path}: cannot load the plug-in: expected a Python file")
    # Dataclasses and property annotations look their module up by name, so it has to stay in sys.modules.
    name = f"nntrainer_plugin_{len(_loaded)}"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        import traceback

        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
        ]
        location = f"{path}:{lines[-1]}" if lines else path
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{location}: the plug-in failed to load: {cause}") from error
    _loaded.add(file)
