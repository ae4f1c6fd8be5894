"""Compiling a model whose backbones may be in another format. The graph is given their converter from here."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nntrainer_cli.compiler.model import CompiledModel, compile_model
from nntrainer_cli.config.model_file import ModelFile
from nntrainer_cli.system.extras import require_extra

if TYPE_CHECKING:
    from nntrainer_cli.graph.external import ExternalModel


def _read_tflite_backbone(path: Path, keeps_roundings: bool) -> ExternalModel:
    require_extra("tflite")
    from nntrainer_cli.interchange.tflite.backbone import read_backbone

    return read_backbone(path, keeps_roundings)


def compile_with_backbones(file: ModelFile) -> CompiledModel:
    return compile_model(
        file, partial(_read_tflite_backbone, keeps_roundings=file.settings.uses_quantization)
    )
