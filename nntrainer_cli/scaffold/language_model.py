"""The language model of `--from`, and the keys of [Model] that build on it."""

from dataclasses import replace

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.data.dataset import Signature
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import copy_file
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.jobs.persistence.weights import find_trained_weights
from nntrainer_cli.scaffold.pretrained import model_file_of
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import Noted, listed

_REFERENCE_NAME = "reference.safetensors"


def _create_base_error(request: Request) -> InputError:
    return InputError(
        f"--from {request.pretrained}: expected a language model as 'nntrainer import' wrote it or, for preferences, "
        "a trained adapter on one. To build on another tuned model, export it with --format hf first"
    )


def open_language_model(request: Request) -> CompiledModel:
    if not request.pretrained:
        raise InputError(
            f"{request.data}: text needs a language model to start from, such as "
            "--from hf:HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    model = compile_with_backbones(read_model_file(model_file_of(request)))
    if model.signature.sentences:
        raise InputError(
            f"--from {request.pretrained}: is an encoder, which learns from a table of texts and their labels; "
            "name the column to predict with --label"
        )
    if not (model.signature.text and model.settings.weights):
        raise _create_base_error(request)
    return model


def _continue_adapter(request: Request, model: CompiledModel) -> dict[str, object]:
    """Return the keys that make the adapter of `model` the reference. It is copied, so retraining leaves it alone."""
    settings, weights = model.settings, find_trained_weights(model)
    if not (weights and weights.suffix == ".safetensors" and settings.lora_rank and settings.section.bases):
        raise _create_base_error(request)
    check_targets([request.directory / _REFERENCE_NAME], None, [request.data], request.force)
    copy_file(weights, request.directory / _REFERENCE_NAME)
    return {
        "extends": request.written(settings.section.bases[-1]),
        "tokenizer": request.written(model.require_text_settings("").tokenizer),
        "lora_rank": settings.lora_rank,
        "lora_alpha": settings.lora_alpha,
        "lora_targets": listed(settings.lora_targets),
        "reference_weights": Noted(_REFERENCE_NAME, f"a copy of {weights.name}, from which training starts"),
    }


def prepare_tuning(
    request: Request, model: CompiledModel, has_pairs: bool
) -> tuple[Signature, dict[str, object]]:
    """Stage the files that the new model needs. Return its signature, and keys for its [Model]."""
    text = model.require_text_settings("")._replace(has_pairs=has_pairs)
    keys: dict[str, object] = {"extends": request.written(model.file.path)}
    if has_pairs:
        keys |= {"objective": "dpo", "beta": Noted(0.1, "higher stays closer to the reference")}
    if model.settings.save_path or model.settings.save_best_path:
        if not has_pairs:
            raise _create_base_error(request)
        keys |= _continue_adapter(request, model)
        text = text._replace(max_length=read_model_file(model.settings.section.bases[-1]).settings.max_length)
    if request.chat_template:
        from nntrainer_cli.scaffold.chat_template import write_tokenizer

        text = text._replace(tokenizer=write_tokenizer(request, text))
        keys["tokenizer"] = Noted(request.written(text.tokenizer), "with the new chat template")
    return replace(model.signature, text=text), keys
