"""`init` for NumPy arrays."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data import Signature
from nntrainer_cli.data.disk_arrays import DiskArray, Origin
from nntrainer_cli.data.pixel_scale import is_image_shape
from nntrainer_cli.data.sections.npy import NumpySection
from nntrainer_cli.data.sources.npy import Archive, open_npy
from nntrainer_cli.data.statistics import statistics
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold import networks
from nntrainer_cli.scaffold.imbalance import ClassCounts, add_class_keys
from nntrainer_cli.scaffold.networks import Output
from nntrainer_cli.scaffold.pretrained import Backbone
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, listed
from nntrainer_cli.scaffold.training import add_training, create_template

#: More columns than this share one mean and deviation, which keeps the file short.
_MAX_LISTED = 256
_MAX_CLASSES = 1000


def recognises(request: Request) -> bool:
    return request.sets(".npz")["train"].suffix.lower() in (".npz", ".npy")


def _find(request: Request, path: Path, files: ExitStack) -> tuple[DiskArray, DiskArray, list[str]]:
    """The inputs, the labels, and the names in the archive."""
    origin = Origin(str(path))
    if path.suffix.lower() == ".npy":
        if not (request.label or "").lower().endswith(".npy"):
            raise origin.error("holds no labels; name their .npy file with --label")
        label = Path(request.label or "")
        return open_npy(path, origin, files), open_npy(label, Origin(str(label)), files), []
    archive, one = Archive(path, origin, files), Dims(1, 1, 1)
    reader = NumpySection(request.train_section())
    reader.bind(Signature({"input": one}, {"output": one}, False), "train")
    others = [name for name in archive.members if name != request.label]
    found = []
    for key, given, option in (
        ("inputs", reader.inputs or (others if len(others) == 1 else ()), "--set train_set.inputs=NAME"),
        ("labels", [request.label] if request.label else (), "--label NAME"),
    ):
        try:
            found.append(archive.array((given or reader.find_arrays(key, archive))[0]))
        except (InputError, KeyError) as error:
            if isinstance(error, InputError) and error.suggested_key != key:
                raise
            names = f"{', '.join(archive.members):.300}"
            raise origin.error(
                f"cannot tell which of its arrays ({names}) are the {key}; use {option}"
            ) from None
    return found[0], found[1], list(archive.members)


def _input(array: DiskArray) -> tuple[Dims, bool]:
    """The model's input, and whether the file has the channels last."""
    shape = tuple(size for size in array.shape if size > 1)
    if len(shape) < 2:
        return Dims(1, 1, array.size), False
    if len(shape) > 3:
        raise array.origin.error(f"a sample has the shape {array.shape}; expected at most three axes")
    if len(shape) == 3:
        last = shape[2] <= 4 < shape[0] or shape[2] < shape[0] == shape[1]
        return (Dims(shape[2], *shape[:2]), True) if last else (Dims(*shape), False)
    if array.dtype == np.uint8 or (min(shape) >= 8 and max(shape) <= 2 * min(shape)):
        return Dims(1, *shape), False
    return Dims(min(shape), 1, max(shape)), shape[0] > shape[1]


def _scaling(array: DiskArray, dims: Dims, channels_last: bool) -> dict[str, object]:
    if array.dtype == np.uint8 and dims.height > 1:
        return {"scale": "1/255"}
    count = dims.size if dims.size == dims.width else dims.channel
    count = count if count <= _MAX_LISTED else 1
    samples = (values.astype(np.float64) for _, values in array.chunks(reports_progress=True))
    if not channels_last:
        samples = (values.reshape(len(values), count, -1).transpose(0, 2, 1) for values in samples)
    with np.errstate(all="ignore"):
        mean, std = statistics((values.reshape(-1, count) for values in samples), count)
    if not (np.isfinite(mean).all() and np.isfinite(std).all()):
        raise array.origin.error("holds a NaN or an infinity")
    return {"mean": listed(f"{value:.9g}" for value in mean), "std": listed(std.tolist())}


def _output(labels: DiskArray, task: str | None) -> Output:
    if len([size for size in labels.shape if size > 1]) > 1:
        raise labels.origin.error(f"a label has the shape {labels.shape}; expected a number or a row of them")
    low, high, whole, one_each, values = math.inf, -math.inf, True, True, set[float]()
    for _, chunk in labels.chunks():
        numbers = chunk.astype(np.float64)
        if not np.isfinite(numbers).all():
            raise labels.origin.error("holds a NaN or an infinity")
        low, high = min(low, numbers.min()), max(high, numbers.max())
        whole &= not (numbers % 1).any()
        one_each &= bool((abs(numbers.sum(axis=1) - 1) < 0.02).all())
        values |= set(numbers[:, 0].tolist()) if len(values) <= _MAX_CLASSES else set()
    if task != "regress" and labels.size > 1 and low >= 0 and high <= 1 and (one_each or whole):
        return Output(labels.size, "softmax" if one_each else "sigmoid")
    numbered = labels.size == 1 and whole and low >= 0
    if numbered and (task == "classify" or (not task and high <= len(values) <= _MAX_CLASSES)):
        return Output(max(2, int(high) + 1))
    if task == "classify":
        raise labels.origin.error("expected class numbers from 0, or rows of 0 and 1")
    return Output(labels.size, None)


def _count_classes(labels: DiskArray, output: Output) -> ClassCounts:
    counts = np.zeros(output.units)
    for _, chunk in labels.chunks():
        counts += (
            chunk.sum(axis=0, dtype=np.float64)
            if labels.size > 1
            else np.bincount(chunk[:, 0].astype(np.intp), minlength=output.units)
        )
    sample_count = labels.samples if output.activation == "sigmoid" else None
    return ClassCounts(list(map(str, range(output.units))), counts.tolist(), sample_count)


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    request.accept("arrays", "label", "pretrained", tasks=("classify", "regress"))
    sets = request.sets(".npz")
    with ExitStack() as files:
        inputs, labels, names = _find(request, sets["train"], files)
        (dims, channels_last), output = _input(inputs), _output(labels, request.task)
        keys = {"layout": "NHWC" * channels_last} | _scaling(inputs, dims, channels_last)
        classes = _count_classes(labels, output) if output.activation else None
        if not output.activation:
            mean, std = statistics((values.astype(np.float64) for _, values in labels.chunks()), labels.size)
            keys["label_mean"] = Noted(listed(mean.tolist()), "errors and predictions keep their units")
            keys["label_std"] = listed(std.tolist())
    if not names:
        keys["labels"] = request.written(Path(request.label or ""))
    elif request.label:
        others = [name for name in names if name != request.label]
        keys |= {"inputs": others[0] if len(others) == 1 else None, "labels": request.label}
    elif {"x_train", "y_train", "x_test", "y_test"} <= set(map(str.lower, names)):
        sets.setdefault("test", sets["train"])
    backbone = Backbone.of(request)
    if backbone and backbone.input_dims != dims:
        raise InputError(
            f"--from {request.pretrained}: its input is {backbone.input_dims}, but a sample is {dims}"
        )
    if backbone:  # It expects the scale of its own training, whatever the statistics of this data.
        keys = {key: value for key, value in keys.items() if key not in ("scale", "mean", "std")}
        if (
            inputs.dtype == np.uint8
            and is_image_shape(dims)
            and "scale" not in backbone.preprocessing.get_input("array")
        ):
            keys |= {"scale": "1/255"} | backbone.get_pixel_keys()
    tasks = {
        "softmax": "classify into {} classes",
        "sigmoid": "any of {} classes",
        None: "regress on {} value(s)",
    }
    title = f"Learns from the arrays in {request.data_name}."
    data = f"{inputs.samples} samples, as {dims} (channels, height, width)"
    decided = {"data": data, "task": tasks[output.activation].format(output.units)}
    for divisor, batch_divisor in networks.SIZES:
        template = create_template(request, title, decided, "numpy", sets, **keys)
        template.opens_quickly = True
        add_training(template, inputs.samples, 32 // batch_divisor, output.loss)
        if backbone:
            backbone.add_to(template, output)
        else:
            networks.add_input(template, dims)
            if dims.height > 1:
                networks.add_convolutions(template, dims, output, divisor)
            elif dims.channel > 1:
                networks.add_series_convolutions(template, dims, output, divisor)
            else:
                networks.add_dense(template, output, inputs.samples, divisor)
        if classes:
            add_class_keys(template, classes)
        yield template
