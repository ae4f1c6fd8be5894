"""Finding the kind of data, choosing the template that fits, and writing it.

A kind is a module with `recognises(request) -> bool`, and `drafts(request) -> Iterator[Draft]`, which gives the
best model first and then smaller ones.
"""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.config.values import format_size
from nntrainer_cli.errors import BudgetError, InputError, RunError
from nntrainer_cli.formats.atomic import (
    get_scratch_path,
    get_staged_path,
    remove_file,
    report_write_errors,
    transaction,
    write_file,
)
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.persistence.inputs import protect_inputs
from nntrainer_cli.jobs.persistence.previous import get_previous_path, retire_model, retire_weights
from nntrainer_cli.jobs.workloads import training_workload
from nntrainer_cli.memory.plan import Plan, make_plan
from nntrainer_cli.scaffold.format_keys import detect_format_keys
from nntrainer_cli.scaffold.messages import report_data_messages
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.result import InitResult
from nntrainer_cli.scaffold.template import ModelTemplate
from nntrainer_cli.training.distributed.group import ProcessGroup

#: The modules, in the order in which they are asked, and what each reads.
KINDS = {
    "boxes": "images with boxes in the format of YOLO, COCO or Pascal VOC",
    "tagging": "texts with tags or entity spans",
    "text": "chats, preferences or text for a language model",
    "arrays": "NumPy arrays",
    "file_tables": "a table that names image or audio files",
    "masks": "a directory with the directories images and masks",
    "tables": "a table, a directory of logs, or a directory with a directory of recordings for each class",
    "media_anomalies": "a directory of normal photos or audio files, with --task anomaly",
    "audio": "a directory with a directory of audio files for each class",
    "images": "a directory with a directory of photos for each class",
}
_TOKENIZER = "tokenizer.json"
_WEIGHT_NAMES = ("model.safetensors", "last.safetensors")
#: Matches a model file for which `init` made the tokenizer.
_OWN_TOKENIZER = re.compile(rb"(?ms)Written by 'nntrainer init'.*^tokenizer = \.\s")
#: For what `train` holds before it plans, beyond this process, and for its progress bar.
_MARGIN_BYTES = 4 << 20


def _create_templates(request: Request) -> Iterator[ModelTemplate]:
    for name in KINDS:
        kind = importlib.import_module(f"{__package__}.{name}")
        if kind.recognises(request):
            templates: Iterator[ModelTemplate] = kind.create_templates(request)
            return templates
    raise InputError(f"{request.data}: cannot tell what it holds; expected {', or '.join(KINDS.values())}")


def _compile(template: ModelTemplate, request: Request) -> CompiledModel:
    """From a scratch file beside where it will lie, since its paths are relative. A new tokenizer is staged."""
    overrides, tokenizer = {}, request.directory / _TOKENIZER
    if template.tokenizer:
        check_targets([tokenizer], None, [request.data], request.force)
        write_file(tokenizer, template.tokenizer)
        overrides["model.tokenizer"] = str(get_staged_path(tokenizer).parent)
    scratch = get_scratch_path(request.model_path)
    with report_write_errors(request.model_path):
        scratch.write_bytes(template.content())
    model = compile_with_backbones(read_model_file(scratch, overrides, "the new model file"))
    for name in _WEIGHT_NAMES:
        protect_inputs(request.directory / name, "", model)
    if template.opens_quickly:
        with closing(model.data.open(0)):
            pass
    return model


def _plan(model: CompiledModel, options: Options) -> Plan:
    memory_options = options.memory_options(model)
    workload = training_workload(model, memory_options, ProcessGroup(), model.settings.epochs)
    return make_plan(model, workload, options.target(model), memory_options)


def _choose(request: Request, process_bytes: int) -> tuple[ModelTemplate, InitResult]:
    budget = request.memory_budget
    options = Options(memory_budget=budget and max(1, budget - _MARGIN_BYTES), process_bytes=process_bytes)
    lower_bound = None
    for template in _create_templates(request):
        if budget is not None:
            whole = next(unit for unit in ((20, "MiB"), (10, "KiB"), (0, "")) if not budget % (1 << unit[0]))
            template.add("Model", memory_budget=f"{budget >> whole[0]}{whole[1]}")
        template.add("train_set", **request.detected)
        if request.detected:
            template.decided["format"] = ", ".join(map(" = ".join, request.detected.items()))
        template.override(request.overrides)
        keys = template.sections["train_set"]
        if keys.keys() & {"features", "text"} and keys["type"] != "text":  # which leave them out already
            keys.pop("ignore", None)
        template.opens_quickly &= lower_bound is None
        model = _compile(template, request)
        plan = _plan(model, options)
        peak = plan.layout.predicted_peak_rss_bytes
        if plan.fits:
            parameters = sum(weight.size for weight in model.graph.weights.values() if weight.saved)
            return template, InitResult(
                request.model_path, template.decided, template.left_out, parameters, peak
            )
        lower_bound = min(lower_bound or peak, peak)
    minimum = -(-((lower_bound or 0) + _MARGIN_BYTES + (1 << 19)) >> 20)
    raise BudgetError(
        f"no model for this data fits {format_size(budget or 0)}; the smallest needs --memory-budget {minimum}MiB",
        minimum << 20,
    )


def _use_final_paths(template: ModelTemplate, request: Request, path: Path) -> None:
    """Make the template name the directory of `path` where it will be after the commit, not where it is staged."""
    staged, final = request.written(get_staged_path(path).parent), request.written(path.parent)
    for keys in template.sections.values():
        keys.update(
            {key: final + text.removeprefix(staged) for key, text in keys.items() if text.startswith(staged)}
        )


def _retire_earlier_model(request: Request, template: ModelTemplate) -> Path | None:
    """Remove the earlier model's weights, which `infer` would load. Returns where a trained model is kept."""
    path, tokenizer = request.model_path, request.directory / _TOKENIZER
    was_trained = retire_model(path)
    for name in _WEIGHT_NAMES:
        retire_weights(request.directory / name)
    keeps_tokenizer = was_trained or template.tokenizer
    if not keeps_tokenizer and path.is_file() and _OWN_TOKENIZER.search(path.read_bytes()):
        remove_file(tokenizer)
    return get_previous_path(path) if was_trained else None


def create(request: Request, process_bytes: int) -> InitResult:
    """`process_bytes` is what a process holds before it has read anything."""
    if not os.path.exists(request.data):
        raise InputError(f"{request.data}: no such file or directory")
    with transaction():
        # Training would replace the weights of an earlier model.
        targets = [request.model_path, *(request.directory / name for name in _WEIGHT_NAMES)]
        check_targets(targets, None, [request.data], request.force, with_subdirectories=True)
        try:
            with report_data_messages():
                template, result = detect_format_keys(request, partial(_choose, process_bytes=process_bytes))
        except OSError as error:
            raise RunError(f"{error.filename or request.data}: {error.strerror}") from None
        if request.pretrained:
            _use_final_paths(template, request, request.import_directory / "model.ini")
        if request.chat_template:
            _use_final_paths(template, request, request.tokenizer_directory / _TOKENIZER)
        previous = _retire_earlier_model(request, template)
        write_file(result.model, template.content())
    return replace(result, previous=previous)
