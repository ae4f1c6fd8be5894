"""Numbers that C and Python must agree on."""

import re

import pytest

from nntrainer_cli.engines.native.lowerings import activation, arithmetic, loss, sequence, update
from nntrainer_cli.memory.blocks import ALIGNMENT
from nntrainer_cli.ops.activation import FUNCTIONS
from nntrainer_cli.ops.kernel import Step
from nntrainer_cli.ops.loss import FORMULAS
from nntrainer_cli.quantization.types import QUANTIZATION_TYPES
from tests.support import ROOT

SOURCES = ROOT / "nntrainer_cli/engines/native/csrc"


def members(file, first):
    """The names of the C enum that starts so, without the count at its end."""
    names = re.search(rf"enum {{\s*({first}\b[^}}]*)}}", (SOURCES / file).read_text())[1].split(",")
    return [name.strip() for name in names[:-1]]


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("runtime/binder.h", [f"step_{position.name}" for position in Step]),
        ("loss.c", loss.FORMULA_NAMES),
        ("update.c", update.RULES),
        ("broadcast.c", arithmetic.OPERATIONS),
        ("unary.c", arithmetic.FUNCTIONS),
        (
            "recurrent.h",
            ["cell" + re.sub("([A-Z])", r"_\1", cell.__name__[:-4]) for cell in sequence.CELLS],
        ),
    ],
)
def test_an_enum_has_the_same_order_in_both(file, names):
    assert members(file, names[0].upper()) == [name.upper() for name in names]


def test_a_storage_type_has_the_id_of_its_enum_member():
    expected = {name: index for index, name in enumerate(members("packed.h", "FP16"))}
    assert {name: each.native_id for name, each in QUANTIZATION_TYPES.items()} == expected


def test_activations_and_formulas_are_all_there_in_order():
    in_c = re.findall(r"X\(([A-Z0-9_]+)\)", (SOURCES / "activation.h").read_text().partition("(X)")[2])
    assert [name.lower() for name in in_c] == list(activation.ACTIVATION_CODES) == list(FUNCTIONS)
    assert tuple(FORMULAS) == loss.FORMULA_NAMES
    assert [position.value for position in Step] == list(range(len(Step)))


def test_the_alignment_is_the_same():
    assert f"ALIGNMENT = IF_PORTABLE(16, {ALIGNMENT}) " in (SOURCES / "runtime/scratch.c").read_text()
