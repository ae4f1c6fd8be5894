"""The tables by which the program `model` reads and writes the weight files of `nntrainer`."""

import json
import math
from collections.abc import Iterator, Mapping

from nntrainer_cli.formats.safetensors import header_chunks
from nntrainer_cli.formats.weight_file import Counters
from nntrainer_cli.formats.weights import RECORD_KEY, safetensors_contents
from nntrainer_cli.interchange.c import text
from nntrainer_cli.interchange.c.tables import Tables, format_place
from nntrainer_cli.jobs.persistence.weights import optimizer_state

#: Stand in the header until the program knows the true ones. Inside any user's text, the quotes would be escaped.
_COUNTERS = Counters(1, 2)
_EPOCH, _ITERATION = r"\"epoch\": ", r", \"iteration\": "
_FITTED = ("calibration_offsets", "class_thresholds")
#: What the exported code has built in, so that other weights must have been trained with the same.
_BUILT_IN = (
    *("scale", "mean", "std", "label_mean", "label_std", "picture_mean", "picture_std"),
    *("classes", "features", "vocabulary", "edges", "fill"),
    *_FITTED,
)


def _in_header(value: object) -> str:
    """The record is JSON inside a JSON string."""
    return json.dumps(json.dumps(value))[1:-1]


def _tensor(
    tables: Tables, copies: Mapping[str, tuple[str, int]], name: str, shape: tuple[int, ...], dtype: str
) -> str:
    """`copies` has the C name and the size of each weight that the program holds itself."""
    parameters = tables.arena.plan.compile_options.parameters
    owner = name if name in parameters.tensors or name in copies else name.removesuffix(":scales")
    tensor, encoding = (
        parameters.tensors.get(owner) or parameters.unstored[owner],
        parameters.encodings.get(owner),
    )
    first, size_bytes, walk, kind = 0, tensor.buffer.size_bytes, "", "FIXED_BYTES"
    if owner in copies:
        encoding, size_bytes = parameters.source_weights[owner].get_int8_encoding(), copies[owner][1]
    if encoding:
        scale_bytes = 4 * encoding.scale_count
        first, size_bytes = (scale_bytes, encoding.code_bytes) if owner == name else (0, scale_bytes)
    elif owner not in copies:
        learned = "OPTIMIZER_STATE" if tensor.buffer.kind == "optimizer" else "LEARNED"
        kind = learned if tensor in tables.arena.persistent.state else "FIXED_FLOATS"
        sizes, strides = [1, 1, 1, tensor.size], [0, 0, 0, 1]
        if permute := parameters.to_declared.get(name):
            sizes = [tensor.shape[axis] for axis in permute.axes]
            strides = [math.prod(tensor.shape[axis + 1 :]) for axis in permute.axes]
        walk = f", {text.braces(sizes)}, {text.braces(strides)}"
    spellings = (json.dumps(name), json.dumps(name, ensure_ascii=False), json.dumps(dtype))
    strings = map(text.string, (*spellings, json.dumps(shape, separators=(",", ":"))))
    place = (
        format_place(copies[owner][0], first, size_bytes)
        if owner in copies
        else tables.locate(tensor, first, size_bytes)
    )
    return f"{{{', '.join(strings)},\n     {place}, {kind}{walk}}}"


def tensors_lines(tables: Tables) -> Iterator[str]:
    yield "/* The model's weights, as a safetensors file holds them. */"
    yield '#include "tensors.h"\n'
    yield from tables.declarations()
    yield ""
    model, stored = tables.arena.plan.model, tables.stored
    in_base = model.graph.weights_in_base() - tables.start.sources.keys()
    source_weights = tables.arena.plan.compile_options.parameters.source_weights
    if not tables.arena.plan.workload.trains:
        in_base |= source_weights.keys()
    continues = model.settings.continue_train and tables.arena.plan.workload.trains
    state = optimizer_state(model) if continues else []
    # The program compares the first match in the record, which may be that of a later head.
    heads = reversed(stored.to_record().get("heads", []))
    keys = {key: head[key] for head in heads for key in _FITTED if key in head} | stored.to_keys()
    tensors, record, _ = safetensors_contents(
        model.graph, stored.to_record(), _COUNTERS, None, state, in_base
    )
    header = b"".join(header_chunks(tensors, RECORD_KEY, record)).decode()
    before, after = header.split(f"{_EPOCH}{_COUNTERS.epoch}{_ITERATION}{_COUNTERS.iteration}")
    # The library has int8 weights only in packed form. A program that saves weights needs them as a file has them.
    copies = {}
    for index, (name, weight) in enumerate(source_weights.items()):
        if name in tensors:
            contents = tables.weights.read_source(weight)
            copies[name] = f"source{index}", len(contents)
            yield from text.array(f"static const uint8_t source{index}[]", map(str, contents), 22)
    entries = [_tensor(tables, copies, name, *tensors[name]) for name in tensors]
    if entries:
        yield from text.array("static const StoredTensor tensors[]", entries)
    recorded = (
        text.braces(map(text.string, (key, f"{_in_header(key)}: ", _in_header(keys.get(key, [])))))
        for key in _BUILT_IN
    )
    yield from text.array("static const Recorded preprocessing[]", recorded)
    yield "const Contents contents = {"
    yield "    .header = {"
    for chunk in (before + _EPOCH, _ITERATION, after):
        lines = [text.string(chunk[start : start + 80]) for start in range(0, len(chunk), 80)]
        yield "        " + "\n        ".join(lines) + ","
    yield "    },"
    yield "    .tensors = tensors, .tensor_count = COUNT(tensors)," * bool(entries)
    yield "    .preprocessing = preprocessing, .preprocessing_count = COUNT(preprocessing),"
    yield f"    .epoch = {tables.start.progress.epoch}, .continues = {int(continues)},"
    yield "};"
