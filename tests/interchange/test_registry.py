"""The tables of importers and exporters."""

import inspect

import pytest

from nntrainer_cli.cli import export, importing
from nntrainer_cli.interchange.registry import EXPORTERS, IMPORTERS, MODEL_OPTIONS
from tests.support import nntrainer

ROWS = [
    pytest.param(command, row, id=f"{command.name}-{name}")
    for command, table in ((importing.command, IMPORTERS), (export.command, EXPORTERS))
    for name, row in table.items()
]


@pytest.mark.parametrize(("command", "row"), ROWS)
def test_the_command_and_the_converter_have_the_options_of_a_row(command, row):
    assert {*row.options, *row.hints} <= {param.name for param in command.params}
    inspect.signature(row.load_converter()).bind_partial(**dict.fromkeys({*row.options} - {*MODEL_OPTIONS}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "import m.tflite -o out --input-shape 1:2:3",
            "--input-shape is for an ONNX model, not a TFLite model",
        ),
        ("import m.onnx m.ini -o out", "MODEL.ini is for a PEFT adapter or a state dict, not an ONNX model"),
        ("import m.onnx -o out --quantize FP16", "'nntrainer export' quantises"),
        ("import m.gguf -o out --set model.epochs=2", "--set is for"),
        ("import m.safetensors -o out", "MODEL.ini"),
        (
            "export m.ini -o m.gguf --with-preprocessing",
            "is for an .onnx file or a .tflite file, not a .gguf file",
        ),
        ("export m.ini -o out --format peft --quantize FP16", "an adapter is float32"),
    ],
)
def test_an_option_of_another_format_is_rejected_before_any_file_is_read(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert message in nntrainer(*arguments.split(), status=2).err
    assert not list(tmp_path.iterdir())
