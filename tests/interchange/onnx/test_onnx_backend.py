"""The `onnx` package's own backend cases, for all operators that the import claims: none may come out wrong.

Most cases have no batch axis or work across it, and are rightly rejected. So that more of them count, each is
tried with several choices of which inputs are fed and which become constants.
"""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test import loader
from onnx.backend.test.case.node import collect_testcases

from nntrainer_cli.interchange.onnx.reading.walk import FOLDS, RULES
from tests.interchange.support import infer
from tests.support import nntrainer

#: Kinds of cases that lie on disk, in those releases of the package that ship them.
STORED_KINDS = ("simple", "pytorch-converted", "pytorch-operator")
#: Of the variants; onnx 1.24 has 859 that are right. Releases differ a little in their cases.
FEWEST_RIGHT = 830


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def is_claimed(model):
    """Whether it has only our operators, and only tensors at its ends."""
    ends = (*model.graph.input, *model.graph.output)
    return all(
        node.op_type in RULES.keys() | FOLDS.keys() and not node.domain for node in model.graph.node
    ) and all(info.type.HasField("tensor_type") for info in ends)


def backend_cases():
    """Each with its model, its inputs and its expected outputs."""
    with warnings.catch_warnings(action="ignore"):
        made = collect_testcases(None)
    for case in filter(lambda case: is_claimed(case.model), made):
        yield case, case.model, *([as_array(each) for each in values] for values in case.data_sets[0])
    for kind in filter(lambda kind: Path(loader.DATA_DIR, kind).is_dir(), STORED_KINDS):
        for case in loader.load_model_tests(kind=kind):
            model, data = (
                onnx.load(Path(case.model_dir, "model.onnx")),
                Path(case.model_dir, "test_data_set_0"),
            )
            if is_claimed(model):
                files = (sorted(data.glob(f"{role}_*.pb")) for role in ("input", "output"))
                yield case, model, *([as_array(onnx.load_tensor(path)) for path in paths] for paths in files)


def feeding(original, arrays, fed):
    """The model in which the inputs at the positions `fed` stay, and the others are constants."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    stored = {tensor.name for tensor in model.graph.initializer}
    names = [info.name for info in model.graph.input if info.name not in stored]
    for position, (name, array) in enumerate(zip(names, arrays, strict=True)):
        if position not in fed:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def folded(original, arrays, expected):
    """All inputs are constants. Each output's shape and values are put behind a new input of one zero."""
    model, zero = feeding(original, arrays, ()), np.zeros((1, 1), np.float32)
    graph = model.graph
    graph.input.append(helper.make_tensor_value_info("zero", TensorProto.FLOAT, zero.shape))
    for index, info in enumerate(graph.output):
        shape, parts = f"shape{index}", []
        graph.node.append(helper.make_node("Shape", [info.name], [shape]))
        for name in (shape, info.name):
            graph.node.append(helper.make_node("Cast", [name], [f"{name} cast"], to=TensorProto.FLOAT))
            graph.node.append(helper.make_node("Flatten", [f"{name} cast"], [f"{name} row"], axis=0))
            parts.append(f"{name} row")
        graph.node.append(helper.make_node("Concat", ["zero", *parts], [f"shown{index}"], axis=1))
        info.CopyFrom(helper.make_tensor_value_info(f"shown{index}", TensorProto.FLOAT, [1, None]))
    with np.errstate(over="ignore"):
        rows = [np.concatenate([[0], y.shape, y.reshape(-1).astype(np.float32)])[None] for y in expected]
    return model, [zero], rows


def can_be_fed(x):
    """It has a batch axis, and none of the values beyond float32 that every data reader rejects."""
    is_huge = x.dtype == np.float64 and (np.abs(x[np.isfinite(x)]) > np.finfo(np.float32).max).any()
    return 2 <= x.ndim <= 4 and x.size > 0 and not is_huge


def variants(model, arrays, expected):
    """By name: a model, its inputs and its expected outputs."""
    batched = [position for position, x in enumerate(arrays) if can_be_fed(x)]
    alike = [position for position in batched if len(arrays[position]) == len(arrays[batched[0]])]
    for name, fed in (("one fed", batched[:1]), ("all fed", alike if len(alike) > 1 else [])):
        if fed:
            variant = feeding(model, arrays, fed)
            if model.graph.node[-1].op_type != "Split":  # further outputs are masks, indices and statistics
                del variant.graph.output[1:]
            yield name, variant, [arrays[position] for position in fed], expected[: len(variant.graph.output)]
    if all(node.op_type in FOLDS for node in model.graph.node) and all(
        y.dtype.kind in "fiub" for y in expected
    ):
        yield "folded", *folded(model, arrays, expected)


def verdict(case, model, inputs, expected, directory):
    """ONNX Runtime takes no part, so that it cannot catch for us what we get wrong."""
    onnx.save(model, directory / "m.onnx")
    result = nntrainer(
        "import", directory / "m.onnx", "-o", directory, "--force", "--no-verify", "--json", status=None
    )
    if result.status == 2:
        return "refused"
    assert result.status == 0, result.err
    stored = {tensor.name for tensor in model.graph.initializer}
    names = [info.name for info in model.graph.input if info.name not in stored]
    read = [x for name, x in zip(names, inputs, strict=True) if f"on the input '{name}'" not in result.err]
    found = infer(result.json["model"], result.json["weights"], *(x.astype(np.float32) for x in read))
    agree = (
        ours.size == theirs.size
        and np.allclose(
            ours.reshape(theirs.shape), theirs.astype(float), case.rtol, case.atol, equal_nan=True
        )
        for ours, theirs in zip(found, expected, strict=True)
    )
    return "right" if all(agree) else "wrong"


@pytest.mark.slow
def test_no_backend_case_is_wrong(tmp_path):
    verdicts, tried = {}, set()
    for case, original, arrays, outputs in backend_cases():
        tried.update(node.op_type for node in original.graph.node)
        for name, model, inputs, expected in variants(original, arrays, outputs):
            verdicts[case.name, name] = verdict(case, model, inputs, expected, tmp_path)
    counts = Counter(verdicts.values())
    assert [name for name, each in verdicts.items() if each == "wrong"] == [], counts
    assert counts["right"] >= FEWEST_RIGHT, counts
    assert tried == RULES.keys() | FOLDS.keys()
