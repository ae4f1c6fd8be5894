"""Keeps a command from writing a result over a file that it reads."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.weights import weight_files
from nntrainer_cli.system.file_status import same_file


def _model_files(model: CompiledModel) -> Iterator[Path]:
    """With the backbones' files and weights."""
    yield from (model.file.path, *model.settings.section.bases, *model.graph.backbone_files)
    if tokenizer := model.settings.tokenizer:
        from nntrainer_cli.data.tokenizer import TOKENIZER_FILES

        yield from (tokenizer / name for name in TOKENIZER_FILES)
    if reference := model.settings.reference_weights:
        yield from weight_files(reference)
    for backbone in model.graph.pretrained:
        yield from weight_files(backbone.weights)


def protect_inputs(
    result: Path, about: str, model: CompiledModel | None, others: Iterable[Path | None] = ()
) -> None:
    """Reject a result that is one of `others` or of the model's files, or that a data section would read."""
    lead = f"{about}: {result}" if about else str(result)
    files = [*filter(None, others), *(_model_files(model) if model else ())]
    if any(same_file(result, path) for path in files):
        raise InputError(f"{lead} is an input of this command; choose another name")
    if model and (section := model.data.section_reading(result)):
        raise InputError(f"{lead} is an input of [{section}], or would become one; choose another name")
