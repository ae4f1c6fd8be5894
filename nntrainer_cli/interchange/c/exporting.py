"""`export --format c`: plans the model for its target, and writes the project."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.config.values import format_size
from nntrainer_cli.data.features.column_transforms import Cyclic
from nntrainer_cli.data.features.transforms import Destandardize, find_transform
from nntrainer_cli.errors import BudgetError, InputError, NNTrainerError, warn
from nntrainer_cli.interchange.c import decisions, detections, guard, kernels, text
from nntrainer_cli.interchange.c.arena import CONTROL_BYTES, FEWEST_TOKENS, plan_arena
from nntrainer_cli.interchange.c.packaging import render_packaging
from nntrainer_cli.interchange.c.persistent import HEADER_BYTES
from nntrainer_cli.interchange.c.start import collect_sources, start_of
from nntrainer_cli.interchange.c.summary import summarize_project
from nntrainer_cli.interchange.c.tables import Tables
from nntrainer_cli.interchange.c.targets import Platform, platform_of
from nntrainer_cli.interchange.c.weight_file import tensors_lines
from nntrainer_cli.interchange.c.writing import FileContent, write_project
from nntrainer_cli.interchange.export import ExportRequest, ExportResult
from nntrainer_cli.jobs.persistence.weights import find_trained_weights
from nntrainer_cli.memory.plan import MemoryOptions
from nntrainer_cli.memory.planners import DEFAULT_PLANNER
from nntrainer_cli.runtime.progress import GROWTH_UPDATES
from nntrainer_cli.training.batching import select_batcher
from nntrainer_cli.training.guard import configure_guard, select_guard

#: A header of such a name would hide the system's.
_SYSTEM_HEADERS = (
    "assert complex ctype errno features fenv float limits locale math memory sched signal string time"
)


def _prefix(model: CompiledModel, given: str | None) -> str:
    def is_taken(name: str) -> bool:
        return name in _SYSTEM_HEADERS.split() or name.startswith(("std", "pthread"))

    if given is None:
        stem = text.identifier(model.file.path.stem).lower()
        return stem if stem[:1].isalpha() and not is_taken(stem) else f"model_{stem}".rstrip("_")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,47}", given) or is_taken(given):
        raise InputError(
            f"--prefix {given!r:.60}: expected up to 48 small letters, digits and underscores, a letter first, "
            "and not the name of a header of C"
        )
    return given


@contextmanager
def _collect_error(errors: list[NNTrainerError]) -> Iterator[None]:
    """Append a rejection to `errors` and continue, so that one run reports every reason."""
    try:
        yield
    except (InputError, BudgetError) as error:
        errors.append(error)


def export_c(
    request: ExportRequest,
    target: str = "host",
    prefix: str | None = None,
    inference_only: bool = False,
    memory_budget: int | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
    seed: int = 0,
) -> ExportResult:
    """The model was already compiled with `batch_size`."""
    if batch_size and inference_only:
        raise InputError("--batch-size is for training; an export predicts one sample at a time")
    model, directory = request.model, request.output
    prefix, platform = _prefix(model, prefix), platform_of(target, threads)
    must_train = select_batcher(model).prediction_mode != "infer"
    if must_train and inference_only:
        raise InputError(
            "--inference-only: a language model is exported for training; generation stays in Python"
        )
    reason = None if inference_only else model.why_untrainable()
    if reason and must_train:
        raise model.settings.error(None, reason)
    trains = not (inference_only or reason)
    weights = request.weights or find_trained_weights(model)
    request = replace(request, weights=weights)
    request.reserve_targets([directory / "Makefile"], with_subdirectories=True)
    if trains and (keys := model.data.augmentation()) and model.data.training_section:
        cause = "is the data reader's work, so the exported model trains without it"
        warn(model.data.training_section.about(next(iter(keys)), cause))
    if model.settings.compute_type == "BF16" and platform.has_32_bits:
        cause = f"the target {platform.name} has no BF16 instructions, so rounding only makes it slower"
        warn(model.settings.about("compute_type", cause))

    planner = DEFAULT_PLANNER if model.settings.memory_optimization else "basic"
    is_guarded = trains and select_guard(model, weights is not None) is not None
    errors: list[NNTrainerError] = []
    sources = None
    with _collect_error(errors):
        start = start_of(model, weights, trains, seed)
        sources = collect_sources(model, start, seed) if model.graph.has_int8_layers else None
    with _collect_error(errors):
        memory_options = MemoryOptions(memory_budget, planner=planner)
        arena = plan_arena(model, platform, trains, is_guarded, memory_options, prefix, sources)
        if platform.has_32_bits and arena.size_bytes >= 1 << 31:
            raise InputError(
                f"the arena of {format_size(arena.size_bytes)} is past the 2 GiB of a 32-bit target"
            )
    if errors:
        raise errors[0] if len(errors) == 1 else InputError("\n  ".join(map(str, reversed(errors))))
    tables = Tables(prefix, arena, start, seed)
    files = _files(tables, platform)
    request.reserve_targets([directory / name for name in files])
    write_project(directory, files)
    size_bytes = sum((directory / name).stat().st_size for name in files)
    return summarize_project(request, tables, platform, is_guarded, size_bytes)


def _encode_lines(lines: Iterable[str]) -> FileContent:
    """The text is made at once, so that whatever cannot be exported is rejected before a file is written."""
    return ["".join(f"{line}\n" for line in lines).encode()]


def _build_header(platform: Platform, prefix: str) -> Iterator[str]:
    yield "/* What the kernels of this model are compiled for, and the prefix of the names that they share. */"
    yield "#pragma once\n"
    yield from platform.macros()
    yield f"\n#define PREFIXED(name) {prefix}_##name"
    yield from (f"#define {name} {prefix}_shared_{name}" for name in kernels.shared_names())


def _files(tables: Tables, platform: Platform) -> dict[str, FileContent]:
    """By their names in the project."""
    arena, prefix, flags = tables.arena, tables.prefix, _flags(tables, platform)
    threaded = platform.target.threads > 1
    files: dict[str, FileContent] = {
        f"kernels/{name}": [path.read_bytes()]
        for name, path in kernels.needed_files(arena.kernel_files(), threaded, platform.is_portable).items()
    }
    files["kernels/exported_build.h"] = _encode_lines(_build_header(platform, prefix))
    files["library/plan.c"] = _encode_lines(tables.plan_lines())
    if tables.constants:
        files["library/weights.c"] = _encode_lines(tables.weights_lines())
    if arena.persistent.from_file:
        files[f"{prefix}.weights"] = [tables.values[tensor.buffer].data for tensor in tables.initial]
    files["program/tensors.c"] = _encode_lines(tensors_lines(tables))

    expected = {
        "library/audio.c": flags["AUDIO"] or flags["STREAMS_CLIPS"],
        "library/body.c": flags["EMBEDS"],
        "library/codes.c": flags["INT8"],
        "library/decisions.c": bool(tables.rules),
        "library/detections.c": flags["DETECTS"],
        "library/guard.c": flags["GUARDED"],
        "library/one_thread.c": not threaded,
        "library/predict.c": flags["PREDICTS"],
        "library/table.c": flags["TABLE"],
        "library/train.c": flags["TRAINS"],
    }
    templates = [name for name in text.list_source_templates() if expected.get(name, True)]
    templates += ["CMakeLists.txt", "Makefile"]
    sources = sorted(name for name in (*files, *templates) if name.endswith(".c"))
    values = _values(tables, platform)
    for part, is_program in (("library", False), ("program", True)):
        own = [f"    {name}" for name in sources if name.startswith("program/") == is_program]
        values |= {f"{part}_sources": " \\\n".join(own), f"cmake_{part}_sources": "\n".join(own)}
    for name in templates:
        files[text.with_prefix(name, prefix)] = [text.render(name, prefix, flags, values).encode()]
    if platform.is_portable:
        files |= {name: [each.encode()] for name, each in render_packaging(prefix, sources, values).items()}
    return files


def _get_sample_rate(tables: Tables) -> int | None:
    """Return None unless the model's only input is an audio clip."""
    rate: int | None = tables.arena.plan.model.signature.sample_rate or tables.stored.to_keys().get(
        "sample_rate"
    )
    return rate if len(tables.inputs) == 1 else None


def _flags(tables: Tables, platform: Platform) -> dict[str, bool]:
    """What the templates' conditions may ask."""
    plan, from_file = tables.arena.plan, tables.arena.persistent.from_file
    guard_config = configure_guard(plan.model) if plan.workload.inference_layers else None
    boundary = tables.arena.boundary
    first_codes = boundary.inputs[0] if len(boundary.inputs) == 1 else None
    return {
        **decisions.get_flags(tables.rules),
        "AUDIO": _get_sample_rate(tables) is not None,
        "STREAMS_CLIPS": any(
            call.kernel.name == "StreamedLogMel" for each in plan.schedules.values() for call in each.calls
        ),
        "EMBEDS": bool(tables.embedding_parts),
        "INT8": plan.compile_options.int8,
        "ONLY_CODES": plan.compile_options.int8 and boundary.has_only_codes,
        "CODES_IN_ARENA": bool(first_codes and first_codes.is_channels_last),
        "SCALED_LABELS": bool(find_transform(tables.transforms.output, Destandardize)),
        "GUARDED": guard_config is not None,
        "GUARDS_CLASSES": bool(guard_config and guard_config.class_count),
        "PORTABLE": platform.is_portable,
        "TRAINS": plan.workload.trains,
        "PREDICTS": not plan.workload.tokens,
        "TOKENS": bool(plan.workload.tokens),
        "WEIGHT_FILE": from_file,
        "CHECKSUMS": from_file or plan.workload.trains,
        "CLASSES": bool(tables.classes),
        "ALARMS": tables.task.raises_alarms,
        "ANOMALIES": tables.task.labels_are_inputs,
        "DETECTS": detections.is_detector(tables.task.head.node),
        "DETECTS_BOXES": len(tables.task.head.node.inputs) > 1,
        "TABLE": bool(tables.table),
        "CYCLIC": bool(tables.table and find_transform(tables.table.transforms, Cyclic)),
        "DROPS_LAST": plan.model.data.drop_last,
    }


def _values(tables: Tables, platform: Platform) -> dict[str, object]:
    """What the templates may name."""
    arena, table, model = tables.arena, tables.table, tables.arena.plan.model
    task = tables.task
    outputs = [dims for node in model.graph.outputs for dims in node.output_dims]
    if task.labels_are_inputs:
        outputs = [task.get_prediction_dims()]
    threshold = task.get_threshold()
    guard_config = configure_guard(model)
    return {
        **(guard.get_template_values(guard_config, model.settings.batch_size) if guard_config else {}),
        **(detections.get_template_values(task.head.node) if detections.is_detector(task.head.node) else {}),
        **decisions.get_template_values(tables.rules, tables.prefix),
        **arena.boundary.get_template_values(),
        "prefix": tables.prefix,
        "embedding_bytes": sum(tables.embedding_parts),
        "sample_rate": _get_sample_rate(tables),
        "target": platform.name,
        "flags": " ".join(platform.flags),
        "libraries": " ".join(platform.libraries),
        "weight_file": f"{tables.prefix}.weights",
        "arena_bytes": arena.size_bytes,
        "alignment": 16 if platform.is_portable else 64,
        "stack_bytes": platform.stack_bytes,
        "state_bytes": arena.persistent.state_bytes,
        "header_bytes": HEADER_BYTES,
        "control_bytes": CONTROL_BYTES,
        "input_size": sum(input_buffer.dims.size for input_buffer in tables.inputs),
        "input_shapes": text.braces(text.braces(input_buffer.dims) for input_buffer in tables.inputs),
        "label_size": sum(input_buffer.dims.size for input_buffer in tables.labels),
        "output_size": sum(channels * height * width for channels, height, width in outputs),
        "output_shapes": text.braces(map(text.braces, outputs)),
        "batch_size": model.settings.batch_size,
        "epochs": model.settings.epochs,
        "growth_updates": GROWTH_UPDATES,
        "vocabulary": tables.inputs[0].index_limit,
        "fewest_tokens": FEWEST_TOKENS,
        "threshold": threshold is not None and text.single(threshold),
        "class_count": len(tables.classes),
        "window": table and table.window,
        "feature_count": table and len(table.column_names),
        "reading": "double" if table and table.requires_float64 else "float",
    }
