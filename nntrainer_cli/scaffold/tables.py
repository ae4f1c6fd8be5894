"""`init` for a table, a directory of logs, or a directory of recordings for each class."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.suffixes import get_content_suffix, get_table_suffix
from nntrainer_cli.scaffold import forecasts, logs, networks, sentences, similarity, text_pairs
from nntrainer_cli.scaffold.labels import add_heads
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.table_files import (
    find_partition_key,
    find_pattern,
    find_recordings,
    find_table_sets,
)
from nntrainer_cli.scaffold.table_job import Job, examine
from nntrainer_cli.scaffold.tabular_model import add_tabular_model
from nntrainer_cli.scaffold.template import ModelTemplate, Noted
from nntrainer_cli.scaffold.training import add_training

#: The rows in a window of recordings that differ in length, and the most for taking each recording whole.
_RECORDING_WINDOW, _MAX_CLIP_ROWS = 32, 512
#: Fewer recordings are too few samples to be taken whole.
_MIN_CLIP_COUNT = 40


def _has_tables(request: Request, train: Path) -> bool:
    """Whether `train` is a table, or a directory of them."""
    if not train.is_dir():
        return bool(get_table_suffix(train)) or get_content_suffix(train) in (".txt", ".data")
    has_directories = any(
        each.is_dir() and each.resolve() != request.directory.resolve() for each in train.iterdir()
    )
    return bool((request.label or request.task or not has_directories) and find_pattern(train))


def recognises(request: Request) -> bool:
    train = find_table_sets(request)["train"]
    return _has_tables(request, train) or bool(find_recordings(train, 1 if find_partition_key(train) else 2))


def _examine_recordings(request: Request, sets: dict[str, Path]) -> Job:
    """The directory of a file is its label, and each file is a group, unless the options name columns of the files.

    Hive partitions are one table, whose directories give a column.
    """
    label, group = request.label or "label", request.group or "recording"
    keys = {"directory_column": label} | ({} if request.group else {"file_column": group})
    patterns = {
        name: pattern
        for name, path in sets.items()
        if (pattern := find_recordings(path) or find_pattern(path))
    }
    is_per_row = not request.horizon and request.task in (None, "classify", "regress")
    if partition_key := find_partition_key(sets["train"]):
        detected = {**request.detected, "directory_column": partition_key}
        window = request.window or (1 if is_per_row and not request.group else None)
        return examine(replace(request, detected=detected, window=window), patterns)
    if not is_per_row:
        return examine(request, patterns)
    task = request.task or (None if request.label else "classify")
    options = replace(
        request, label=label, group=group, task=task, window=request.window or _RECORDING_WINDOW
    )
    job = examine(replace(options, detected={**request.detected, **keys}), patterns)
    if not (request.window or request.group):
        lengths = next(each for each in job.profile.columns if column_key(each.name) == group).values.values()
        is_clip = min(lengths) == max(lengths) <= _MAX_CLIP_ROWS and len(lengths) >= _MIN_CLIP_COUNT
        job.window = min(lengths) if is_clip else min(_RECORDING_WINDOW, *lengths)
    return job


def _examine_tables(request: Request) -> Job:
    sets = find_table_sets(request)
    if not _has_tables(request, sets["train"]):
        return _examine_recordings(request, sets)
    return examine(request, {name: pattern for name, path in sets.items() if (pattern := find_pattern(path))})


def _supervised(job: Job, divisor: int, batch_divisor: int) -> ModelTemplate:
    name, window, width = job.label_names, job.window, job.features.width
    stride = max(1, min(window // 4, job.profile.rows // 2000))
    windows = {"window": Noted(window, "rows in a sample"), "stride": stride} if window > 1 else {}
    template = job.template(f"Predicts {name} from {job.request.data_name}.", job.task_in_words(), **windows)
    if window == 1:
        add_tabular_model(template, job, divisor, batch_divisor)
    else:
        samples = job.profile.rows // stride
        batch_size, loss = (32 if samples < 20_000 else 128) // batch_divisor, job.output.loss
        add_training(template, samples, batch_size, loss, updates=4000, epochs=(8, 100), weight_decay=0.3)
        template.decided["window"] = f"{window} rows, with the label of the last (see --window)"
        networks.add_input(template, Dims(width, 1, window), "inputs:1:window")
        networks.add_series_convolutions(template, Dims(width, 1, window), job.output, divisor)
    if job.heads[0].is_regression:
        template.add("Model", loss=Noted(job.output.loss, "predicts the mean; mae would predict the median"))
    add_heads(template, job.heads)
    return template


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    tasks = {
        "classify": _supervised,
        "regress": _supervised,
        "forecast": forecasts.create_template,
        "anomaly": logs.anomalies,
    }
    request.accept(
        "a table", "label", "group", "window", "horizon", "pretrained", tasks=(*tasks, "similarity")
    )
    if request.task == "similarity":
        yield from similarity.create_templates(request)
        return
    job = _examine_tables(request)
    if job.task == "anomaly":
        if not request.window and (window := logs.find_signal_window(job)):
            job = _examine_tables(replace(request, window=window))
        logs.watch_silent_sensors(job.features)
    if job.texts:
        yield from (text_pairs if text_pairs.has_pair(job) else sentences).create_templates(job)
        return
    if job.task != "forecast" and job.window > 1 and job.features.clock:
        job.features.clock.drop_sparse_step(job.window, 0)
    for divisor, batch_divisor in networks.SIZES:
        template = tasks[job.task](job, divisor, batch_divisor)
        template.add("train_set", **job.request.detected)
        yield template
