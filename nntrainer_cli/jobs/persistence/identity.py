"""What makes two runs the same run: the settings and the data that its numbers depend on."""

import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

from nntrainer_cli.config.properties import Configurable
from nntrainer_cli.data.preprocessing import TRAINED_KEYS
from nntrainer_cli.formats.base import get_base_fingerprint, matches_fingerprint
from nntrainer_cli.formats.weight_file import WeightFile
from nntrainer_cli.jobs.persistence.weights import as_in_base
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.training.data_loader import Samples

#: Facts in words, such as "[hidden] unit": "256". One that has its default value is left out, so that
#: neither the way a file is written nor a key that a later release adds counts as a change.
Identity = dict[str, str]

#: The keys of [Model] that decide numbers and do not show in the layers.
_MODEL_KEYS = ("clip_grad_by_norm", "model_tensor_type", "compute_type", "monitor", "objective", "beta")
#: Layer keys whose effect is recorded in another way.
_STRUCTURE_KEYS = ("input_layers", "input_shape", "trainable", "name")
_BASE_KEY = "[model] weights"
_LISTED_CHANGES = 8
_LONGEST_VALUE = 80


def identity(run: Run, shuffle: bool, sets: Mapping[str, Samples]) -> Identity:
    compiled = run.plan.model
    graph, model = compiled.graph, compiled.settings
    metadata = {
        "the batch size": str(run.plan.workload.batch_size),
        "the seed": str(run.seed),
        "shuffling": "on" if shuffle else "off",
        "the order of inputs and labels": _text([node.name for node in (*graph.inputs, *graph.labels)]),
    }
    if graph.base:
        metadata[_BASE_KEY] = (
            f"{len(as_in_base(run))} tensors of a file with the fingerprint {get_base_fingerprint(graph)}"
        )
    if model.objective == "dpo" and model.reference_weights:
        file = WeightFile(model.reference_weights)
        metadata["[model] reference_weights"] = (
            f"a file with the checksum {file.compute_crc32(file.size_bytes):08x}"
        )
    for node in graph.nodes:
        frozen = any(not weight.is_literal for weight in node.weights.values()) and not node.layer.trainable
        sources = _text(node.inputs) or str(node.model_input_dims)
        metadata[f"[{node.name}]"] = f"{'frozen ' * frozen}{node.type} of {sources}"
        metadata |= _keys(node.name, node.layer, node.layer.properties().keys() - _STRUCTURE_KEYS)
    metadata |= _keys(
        "model", model, (*_MODEL_KEYS, *(["micro_batch"] if model.micro_batch_statistics else []))
    )
    for name, part in (("optimizer", compiled.optimizer), ("rate", compiled.rate_schedule)):
        if isinstance(part, Configurable):
            metadata[f"[{name}]"] = type(part).__name__.lower()
            metadata |= _keys(
                name, part, part.properties().keys() - (["learning_rate"] if name == "optimizer" else [])
            )
    for split_name in ("train", "valid"):
        if split_name in sets:
            metadata |= {
                f"the {split_name} set's {key}": text for key, text in _fingerprint(sets[split_name]).items()
            }
    if compiled.data.drop_last:
        metadata["[train_set] drop_last"] = "True"
    metadata |= {f"[train_set] {key}": _text(value) for key, value in compiled.data.augmentation().items()}
    steps = compiled.data.describe_preprocessing(run.preprocessing) if run.preprocessing else {}
    return metadata | {
        f"the data's {key}": _text(value) for key, value in steps.items() if key not in TRAINED_KEYS
    }


def _keys(name: str, configured: Configurable, keys: Collection[str]) -> Identity:
    values = {
        key: (getattr(configured, key), declared.default) for key, declared in configured.properties().items()
    }
    return {
        f"[{name}] {key}": _text(value)
        for key, (value, default) in values.items()
        if key in keys and value != default and not isinstance(value, Path)
    }


def _fingerprint(samples: Samples) -> Identity:
    found = samples.fingerprint()
    return {
        "number of samples" if key == "samples" else f"{key} (checksum)": text for key, text in found.items()
    }


def _text(value: object) -> str:
    """A long text is cut short and ends in its checksum. A list, such as the classes, is never joined whole."""
    items = value if isinstance(value, list | tuple) and type(value) in (list, tuple) else [value]
    start, checksum = "", 0
    for index, item in enumerate(items):
        chunk = ", " * bool(index) + str(item)
        start = (start + chunk)[: _LONGEST_VALUE + 1]
        checksum = zlib.crc32(chunk.encode(errors="replace"), checksum)
    return start if len(start) <= _LONGEST_VALUE else f"{start[:-1]}... (checksum {checksum:08x})"


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """An indented line for each difference; empty if there is none."""
    lines = [
        f"\n  {key}: was {before.get(key, 'not given')}, is {now.get(key, 'not given')}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
        and not (key == _BASE_KEY and key in now and matches_fingerprint(before.get(key), now[key]))
    ]
    rest = f"\n  and {len(lines) - _LISTED_CHANGES} more" if len(lines) > _LISTED_CHANGES else ""
    return "".join(lines[:_LISTED_CHANGES]) + rest
