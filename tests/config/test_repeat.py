"""Repeated blocks whose copies differ."""

import pytest

from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.ir.result import compile_sections


def compile_blocks(dense_presence="cycle(true, false)", sum_presence="true"):
    sections = {
        "Model": {"batch_size": 1},
        "x": {"type": "input", "input_shape": "1:1:4"},
        "blocks": {"type": "repeat", "times": 3, "through": "sum"},
        "dense": {"type": "linear", "unit": 4, "present": dense_presence},
        "sum": {
            "type": "addition",
            "input_layers": "cycle((blocks, dense), (blocks, x), )",
            "present": sum_presence,
        },
    }
    return compile_sections(sections, "test").graph


def test_copies_have_their_own_sections_and_inputs():
    nodes = (node for node in compile_blocks().nodes if node.type != "multiout")
    inputs = {node.name: [source.name.partition("/")[0] for source in node.inputs] for node in nodes}
    assert inputs == {
        "x": [],
        "blocks.0.dense": ["x"],
        "blocks.0.sum": ["x", "blocks.0.dense"],
        "blocks.1.sum": ["blocks.0.sum", "x"],
        "blocks.2.dense": ["blocks.1.sum"],
        "blocks.2.sum": ["blocks.2.dense"],
    }


@pytest.mark.parametrize(
    ("presence", "message"),
    [
        (("cycle(true, maybe)", "true"), "present = maybe"),
        (("cycle(true, false)",) * 2, "none of its sections is present in copy 1"),
    ],
)
def test_invalid_presence_is_rejected(presence, message):
    with pytest.raises(InputError, match=message):
        compile_blocks(*presence)
