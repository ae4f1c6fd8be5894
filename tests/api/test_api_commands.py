"""The commands as functions."""

import inspect
import re
import typing

import pytest

import nntrainer_cli
from nntrainer_cli import (
    InputError,
    Model,
    export_model,
    import_model,
    init_model,
    quantize_model,
    tune_model,
)
from nntrainer_cli.api.arguments import RunOptions
from nntrainer_cli.cli.main import cli
from tests.support import ROOT, nntrainer

PENGUINS = ROOT / "datasets/penguins/penguins.csv"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = init_model(
        PENGUINS, tmp_path_factory.mktemp("trained"), label="sex", overrides={"model.epochs": 2}
    ).model
    Model.load(path, threads=1).train()
    return path


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_json(*arguments):
    return nntrainer(*arguments, "--json").json


@pytest.mark.parametrize("name", ["init", "import", "export", "quantize", "tune"])
def test_function_has_a_parameter_for_each_option(name):
    parameters = inspect.signature(getattr(nntrainer_cli, f"{name}_model")).parameters.keys()
    if "options" in parameters:
        parameters |= RunOptions.__annotations__.keys() | {"batch_size"}
    renamed = {"set": "overrides", "unset": "overrides", "from": "pretrained", "no_verify": "verify"}
    renamed |= {"range": "ranges", "input_shape": "input_shapes"}
    options = {each.opts[-1].lstrip("-").replace("-", "_") for each in cli.get_command(None, name).params}
    assert {renamed.get(each, each) for each in options} - parameters <= {"json", "plugin", "check_memory"}


def test_init_equals_the_command(tmp_path):
    result = init_model(PENGUINS, tmp_path / "a", label=["species", "sex"], overrides={"model.epochs": 5})
    expected = run_json(
        "init", PENGUINS, "-o", tmp_path / "b", "--label", "species,sex", "--set", "model.epochs=5"
    )
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")
    assert (result.decided, result.parameters) == (expected["decided"], expected["parameters"])


def test_init_takes_a_range_of_steps(tmp_path):
    data = ROOT / "datasets/pumps/logs/north.csv"
    init_model(data, tmp_path / "a", label="pressure", group="pump", horizon=range(1, 5))
    nntrainer("init", data, "-o", tmp_path / "b", "--label=pressure", "--group=pump", "--horizon", "1..4")
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")


def test_init_uses_exactly_the_named_features(tmp_path):
    (tmp_path / "t.csv").write_text(
        "id,a,b,y\n" + "".join(f"{n},{n % 7},{n % 3},{n % 2}\n" for n in range(60))
    )
    result = init_model(tmp_path / "t.csv", tmp_path, overrides={"train_set.features": ["b", "id"]})
    assert result.left_out == {"a": "as asked"}
    assert re.search(r"(?m)^features = b, id$", result.model.read_text())


def test_quantize_equals_the_command(trained, tmp_path):
    result = quantize_model(trained, tmp_path / "a", float_head=True, threads=1)
    expected = run_json("quantize", trained, "-o", tmp_path / "b", "--float-head", "--threads", 1)
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")
    assert result.int8.metrics.accuracy == expected["int8"]["accuracy"]


def test_export_and_import_equal_the_commands(trained, tmp_path):
    result = export_model(trained, tmp_path / "a", format="C", target="portable", inference_only=True)
    expected = run_json(
        "export", trained, "-o", tmp_path / "b", "--format=c", "--target=portable", "--inference-only"
    )
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")
    assert result.size_bytes == expected["size_bytes"]
    export_model(trained, tmp_path / "m.onnx")
    imported = import_model(tmp_path / "m.onnx", tmp_path / "c", verify=False)
    assert (
        imported.parameters
        == run_json("import", tmp_path / "m.onnx", "-o", tmp_path / "d", "--no-verify")["parameters"]
    )
    assert read_files(tmp_path / "c") == read_files(tmp_path / "d")


def test_tune_equals_the_command(trained, tmp_path):
    records, ranges = [], {"optimizer.weight_decay": [0.1, 0.5]}
    result = tune_model(
        trained, tmp_path / "a", trials=2, ranges=ranges, only_ranges=True, threads=1, on_trial=records.append
    )
    options = "--trials=2", "--range", "optimizer.weight_decay=0.1,0.5", "--only-ranges", "--threads=1"
    assert result.value == run_json("tune", trained, "-o", tmp_path / "b", *options)["value"]
    assert [record.index for record in records] == [0, 1]
    assert Model.load(result.model, threads=1).embed(PENGUINS).shape[1] > 2


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (init_model, {"task": "clasify"}, "did you mean 'classify'"),
        (init_model, {"horizon": range(1, 9, 2)}, "consecutive steps"),
        (export_model, {"target": "host"}, "target is for --format c, not an .onnx file"),
        (quantize_model, {"learning_rate": float("nan")}, "learning_rate must be a number above 0"),
        (tune_model, {}, "needs an end"),
        (tune_model, {"trials": 1, "target": "host"}, "need max_ram"),
        (import_model, {}, "expected a directory"),
    ],
)
def test_bad_argument_writes_nothing(trained, tmp_path, function, options, message):
    with pytest.raises(InputError, match=message):
        function(trained, tmp_path / "out.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_public_names_are_typed_and_on_the_reference_page():
    page = (ROOT / "docs/python.md").read_text()
    for name in set(nntrainer_cli.__all__) - {"__version__"}:
        assert getattr(nntrainer_cli, name).__name__ == name
        assert re.search(rf"`{name}\b", page), name
    for name in (name for name in dir(Model) if not name.startswith("_")):
        assert re.search(rf"`(Model\.)?{name}\b", page), name
    assert typing.get_type_hints(tune_model)["return"] is nntrainer_cli.TuneResult
