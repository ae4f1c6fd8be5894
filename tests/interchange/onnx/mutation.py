"""Damaging ONNX models. As a script, it runs the fuzzer atheris over the importer:

python -m tests.interchange.onnx.mutation -max_total_time=60
"""

import struct
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import onnx

from nntrainer_cli.errors import InputError

NUMBERS = (0, 1, -1, 2, 3, 4, -5, 7, 2**16, 2**31, -(2**63), 2**63 - 1)
#: Neither denormal nor huge: there two right programs can differ, and the importer rightly writes nothing.
FLOATS = (0, 1, -1, 1000, float("nan"), float("inf"), float("-inf"))


@cache
def specimens():
    from tests.interchange.onnx.test_onnx_import import GRAPHS
    from tests.interchange.support import Graph

    graphs = [(Graph(shape), build) for shape, build in GRAPHS.values()]
    return [graph.model(build(graph)).SerializeToString() for graph, build in graphs]


def mutated(choices):
    """A specimen with changes that the bytes choose: three for each, after one for the specimen."""
    from nntrainer_cli.interchange.onnx.reading.walk import FOLDS, RULES

    def pick(items, number):
        return items[number % len(items)]

    model = onnx.load_model_from_string(pick(specimens(), choices[0]))
    graph, flips = model.graph, []
    for kind, place, choice in zip(choices[1:25:3], choices[2::3], choices[3::3], strict=False):
        node, number = pick(graph.node, place), pick(NUMBERS, choice)
        names = ["", "x0", *(t.name for t in graph.initializer), *(n.output[0] for n in graph.node)]
        match kind % 9:
            case 0:
                node.op_type = pick(sorted(RULES | FOLDS), choice)
            case 1 if node.input:
                node.input[kind // 9 % len(node.input)] = pick(names, choice)
            case 2 if node.attribute:
                attribute = pick(node.attribute, kind // 9)
                if attribute.ints:
                    attribute.ints[choice // 16 % len(attribute.ints)] = number
                elif attribute.HasField("f"):
                    attribute.f = number or float("nan")
                else:
                    attribute.i = number
            case 3 if node.attribute:
                del node.attribute[choice % len(node.attribute)]
            case 4 if graph.initializer:
                tensor = pick(graph.initializer, place)
                is_float = tensor.data_type == tensor.FLOAT
                first = struct.pack("<f", pick(FLOATS, choice)) if is_float else struct.pack("<q", number)
                tensor.raw_data = first[: len(tensor.raw_data)] + tensor.raw_data[len(first) :]
            case 5 if graph.initializer:
                tensor = pick(graph.initializer, place)
                tensor.dims[:] = [tensor.dims[::-1], [1, *tensor.dims], [*tensor.dims, 1], [number]][
                    choice % 4
                ]
            case 6:
                pick(graph.input[0].type.tensor_type.shape.dim, place).dim_value = number
            case 7:
                model.opset_import[0].version = choice % 28
            case 8:
                flips.append((kind // 9 * 256 + place, choice))
    content = bytearray(model.SerializeToString())
    for position, byte in flips:
        content[position % len(content)] = byte
    return bytes(content)


def attempt(choices, directory):
    """Whether the corrupt model imports. Anything but an InputError propagates."""
    from nntrainer_cli.interchange.onnx.importing import import_onnx

    path = Path(directory) / "damaged.onnx"
    path.write_bytes(mutated(choices or b"\0"))
    with warnings.catch_warnings(action="ignore"), suppress(InputError):
        return bool(import_onnx(path, Path(directory) / "out", force=True))
    return False


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["nntrainer_cli.interchange"]):
        pass
    with tempfile.TemporaryDirectory() as scratch:
        atheris.Setup(sys.argv, lambda choices: attempt(choices, scratch) and None)
        atheris.Fuzz()
