"""Train neural networks from INI files, in an amount of memory known before the run.

The public API is the names in `__all__`, `nntrainer_cli.sklearn` and `nntrainer_cli.plugin`. All else may change.
"""

from typing import TYPE_CHECKING, Any

from nntrainer_cli.errors import (
    BudgetError,
    InputError,
    NNTrainerError,
    NNTrainerWarning,
    RunError,
    StopTraining,
)
from nntrainer_cli.version import __version__

if TYPE_CHECKING:
    from nntrainer_cli.api.callbacks import StepRecord
    from nntrainer_cli.api.commands import export_model, import_model, init_model, quantize_model, tune_model
    from nntrainer_cli.interchange.export import ExportResult
    from nntrainer_cli.interchange.ir.result import ImportResult
    from nntrainer_cli.jobs.generation.request import Generation
    from nntrainer_cli.memory.report import MemoryReport
    from nntrainer_cli.model import Model
    from nntrainer_cli.quantizer.result import QuantizeResult
    from nntrainer_cli.runtime.history import EpochRecord
    from nntrainer_cli.runtime.metrics import Metrics
    from nntrainer_cli.scaffold.result import InitResult
    from nntrainer_cli.training.result import TrainResult
    from nntrainer_cli.tuning.request import TrialRecord, TuneResult

__all__ = [
    "BudgetError", "EpochRecord", "ExportResult", "Generation", "ImportResult", "InitResult", "InputError",
    "MemoryReport", "Metrics", "Model", "NNTrainerError", "NNTrainerWarning", "QuantizeResult", "RunError",
    "StepRecord", "StopTraining", "TrainResult", "TrialRecord", "TuneResult", "__version__", "export_model",
    "import_model", "init_model", "quantize_model", "tune_model",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """The other names are imported on first use, so that the command can set up NumPy's threads before NumPy loads."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    module_names = {
        "EpochRecord": "runtime.history",
        "ExportResult": "interchange.export",
        "Generation": "jobs.generation.request",
        "ImportResult": "interchange.ir.result",
        "MemoryReport": "memory.report",
        "Metrics": "runtime.metrics",
        "Model": "model",
        "StepRecord": "api.callbacks",
        "TrainResult": "training.result",
    }
    return getattr(import_module(f"{__name__}.{module_names.get(name, 'api.commands')}"), name)
