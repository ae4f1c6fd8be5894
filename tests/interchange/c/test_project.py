"""The options of `export --format c`, the library's functions, and the program `model`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from nntrainer_cli.data.tokenizer import Tokenizer
from tests.interchange.c.support import (
    assert_close,
    assert_identical,
    dense,
    export,
    run,
    trained_both_ways,
    with_samples,
)
from tests.jobs.test_text_encoders import ROWS, started, write_table
from tests.layers.cases import section
from tests.support import ROOT, needs_native, nntrainer, write_ini

pytestmark = needs_native

NAMES = ['say "no" */ ??/', "two\nlines \\ %s @prefix@ model_", "déjà vu ✓"]


NUMPY_LAYER = """
from nntrainer_cli.plugin import Kernel, Layer, register

class Negation(Kernel):
    def run(self, x, y):
        y[...] = -x

@register("negate")
class Negate(Layer):
    def forward(self, ctx, x):
        return Negation()(x)
"""


def with_record(source, target, **preprocessing):
    record = json.dumps({"version": 1, "preprocessing": preprocessing})
    save_file(load_file(source), target, {"nntrainer": record})
    return target


def test_two_models_link_into_a_cpp_program_and_names_stay_text(tmp_path):
    text = dense("micro_batch=2 micro_batch_statistics=true").replace(
        "[out]", section("norm", "type=batch_normalization") + "[out]"
    )
    ini = with_samples(tmp_path, text.replace("[hidden]", "[größe/1.b]"), 12)
    nntrainer("train", ini, "--save", tmp_path / "plain.safetensors")
    weights = with_record(tmp_path / "plain.safetensors", tmp_path / "named.safetensors", classes=NAMES)
    first = (
        export(ini, "--weights", weights, directory="first", prefix="first").build(goal="libfirst.a").build()
    )
    second = export(ini, "--set", "größe/1.b.unit=7", directory="second", prefix="second").build(
        goal="libsecond.a"
    )
    includes = [f"-I{each.directory}/include" for each in (first, second)]
    libraries = first.directory / "libfirst.a", second.directory / "libsecond.a"
    source = Path(__file__).with_name("api.cpp")
    run("c++", "-Wall", "-Wextra", "-Werror", *includes, source, *libraries, "-o", tmp_path / "both")
    assert run(tmp_path / "both").stdout.split("\0") == [*NAMES, ""]

    first.model("train", tmp_path / "data.dat", "-o", tmp_path / "more.safetensors", "--weights", weights)
    with safe_open(tmp_path / "more.safetensors", "np") as file:
        assert json.loads(file.metadata()["nntrainer"])["preprocessing"]["heads"][0]["classes"] == NAMES


def test_the_program_rejects_bad_files_and_loses_nothing(tmp_path):
    ini, data = with_samples(tmp_path, dense("freeze=hidden")), tmp_path / "data.dat"
    project, kept = export(ini).build(), tmp_path / "kept.safetensors"
    project.model("train", data, "-o", tmp_path / "kept.state")
    project.model("convert", tmp_path / "kept.state", "-o", kept)
    assert_close(load_file(kept), trained_both_ways(project, ini, epochs=1)[1], 1e-5)
    before, tensors, samples = kept.read_bytes(), load_file(kept), np.fromfile(data, "<f4")

    def rejection(*arguments, status=2):
        error = project.model(*arguments, "-o", kept, status=status).stderr
        assert kept.read_bytes() == before and not list(tmp_path.glob("*.tmp"))
        return error

    def with_data(values, **options):
        np.asarray(values, "<f4").tofile(tmp_path / "bad.dat")
        return rejection("train", tmp_path / "bad.dat", **options)

    def with_weights(changes, **preprocessing):
        path = tmp_path / "bad.safetensors"
        save_file({name: x for name, x in (tensors | changes).items() if x is not None}, path)
        return rejection("train", data, "--weights", with_record(path, path, **preprocessing))

    assert "10 samples of 32 bytes and 28 left over" in with_data(samples[:-1])
    assert "0 samples" in with_data([])
    assert "at sample 5" in with_data(np.where(np.arange(samples.size) == 41, np.nan, samples))
    assert "not finite" in with_data(np.full(8, 3e38), status=1)
    assert "No such file" in rejection("train", tmp_path / "absent.dat")
    assert "whole number" in rejection("train", data, "--epochs", "1e3")
    assert "usage" in rejection("train", data, "--shuffle")
    assert "input of this command" in rejection("infer", data, "--weights", kept)
    assert "shape [6,3]" in with_weights({"out:weight": tensors["out:weight"].T.copy()})
    assert "has no tensor" in with_weights({"out:bias": None})
    assert "no place" in with_weights({"more:bias": tensors["out:bias"]})
    assert "NaN" in with_weights({"out:bias": tensors["out:bias"] * np.nan})
    assert "is fixed" in with_weights({"hidden:bias": tensors["hidden:bias"] + 1})
    assert "another 'mean'" in with_weights({}, mean=[3.0])
    for name, whole in (("cut.safetensors", before), ("cut.state", (tmp_path / "kept.state").read_bytes())):
        for length in range(0, len(whole), 37):
            (tmp_path / name).write_bytes(whole[:length])
            assert name in rejection("convert", tmp_path / name)


@pytest.mark.slow
def test_a_budget_bounds_the_arena_and_changes_no_bit(tmp_path):
    layers = "".join(section(f"fc{n}", "type=fully_connected unit=16 activation=gelu") for n in range(6))
    ini = with_samples(
        tmp_path, dense(optimizer="type=sgd learning_rate=0.1").replace("[out]", layers + "[out]"), 70
    )
    free = export(ini, "--batch-size", 32, directory="free")
    given = (
        "export",
        ini,
        "-o",
        tmp_path / "none",
        "--format",
        "c",
        "--target",
        "portable",
        "--batch-size",
        32,
    )
    minimum = int(
        re.search(r"--memory-budget (\d+)", nntrainer(*given, "--memory-budget", 1, status=3).err)[1]
    )
    nntrainer(*given, "--memory-budget", minimum - 1, status=3)
    assert not (tmp_path / "none").exists() and minimum < 0.8 * free.metadata["arena_bytes"]
    middle = (minimum + free.metadata["arena_bytes"]) // 2
    assert (
        minimum < export(ini, "--batch-size", 32, "--memory-budget", middle).metadata["arena_bytes"] <= middle
    )
    tight = export(ini, "--batch-size", 32, "--memory-budget", minimum, directory="tight")
    assert tight.constant("ARENA_BYTES") == minimum and tight.metadata["recomputed_calls"]
    for project in (free, tight):
        project.build().model("train", tmp_path / "data.dat", "-o", project.directory / "w.safetensors")
    assert_identical(*(load_file(project.directory / "w.safetensors") for project in (free, tight)))

    lean = export(
        ini, "--inference-only", "--weights", free.directory / "w.safetensors", directory="lean"
    ).build()
    assert lean.metadata["arena_bytes"] < minimum / 4 and not (lean.directory / "kernels/update.c").exists()
    inputs = np.eye(5)
    assert (lean.infer(inputs) == free.infer(inputs, "--weights", free.directory / "w.safetensors")).all()
    lean.model("test")
    lean.model("train", tmp_path / "data.dat", "-o", tmp_path / "x.safetensors", status=2)


def test_large_weights_come_from_a_file_that_is_checked(tmp_path):
    ini = with_samples(tmp_path, dense("freeze=hidden", "type=sgd").replace("1:1:5", "1:1:180000"), 3)
    project = export(ini).build()
    assert project.metadata["weight_file"] == "model.weights" and project.metadata["state_bytes"] < 1000
    project.model("test")
    assert_close(*trained_both_ways(project, ini, epochs=1))
    with open(project.directory / "model.weights", "r+b") as file:
        file.write(b"?")
    assert "corrupt" in project.model("test", status=2).stderr


def test_the_self_test_notices_a_wrong_kernel(tmp_path):
    project = export(with_samples(tmp_path, dense()))
    source = project.directory / "kernels/update.c"
    source.write_text(source.read_text().replace("w - r.size * g", "w - 0.8f * r.size * g"))
    assert "does not compute" in project.build().model("test", status=1).stderr


ENCODING = """
#include <stdio.h>
#include "model.h"
int main(void) {
    static model_arena arena;
    double rows[MODEL_WINDOW * MODEL_FEATURES];
    float input[MODEL_INPUT_SIZE], output[MODEL_OUTPUT_SIZE];
    model_init(&arena);
    for (const char *const *name = model_categories[1]; *name; name++) printf("%s ", *name);
    while (fread(rows, sizeof rows, 1, stdin)) {
        model_encode(rows, input);
        if (model_predict(&arena, input, output)) return 1;
        printf("%.9g ", output[0]);
    }
}
"""


def test_a_table_is_encoded_and_its_target_comes_back_in_its_units(tmp_path):
    random, towns = np.random.default_rng(0), ["oslo", "rome", "lima"]
    rows = [
        (random.normal(500, 9), towns[n * n % 3 + n % 2], 19000 + 3 * n, 1000 + 40 * n) for n in range(40)
    ]
    rows = [(np.nan if n % 7 == 3 else size, *rest) for n, (size, *rest) in enumerate(rows)]
    lines = [f"{size},{town},{np.datetime64(day, 'D')},{price}" for size, town, day, price in rows]
    (tmp_path / "sales.csv").write_text("\n".join(["size,town,day,price", *lines]).replace("nan", ""))
    keys = "features=size,town,day label=price categories=town:3 bins=size:3 dates=day:trend+week fill_missing=true"
    keys += " flag_missing=size normalize=true normalize_labels=true window=2"
    text = section("model", "loss=mse batch_size=4 save_path=w.safetensors") + section(
        "optimizer", "type=adam"
    )
    text += section("in", "type=flatten input_shape=11:1:2") + section("out", "type=fully_connected unit=1")
    ini = write_ini(tmp_path, text + section("train_set", f"type=csv path=sales.csv {keys}"))
    nntrainer("train", ini)
    project = export(ini, "--inference-only").build(goal="libmodel.a")
    (tmp_path / "main.c").write_text(ENCODING)
    run(
        "cc",
        f"-I{project.directory}/include",
        tmp_path / "main.c",
        project.directory / "libmodel.a",
        "-lm",
        "-o",
        tmp_path / "a",
    )
    names = run(tmp_path / "a", input="").stdout.split()
    numbers = np.array([(size, names.index(town), day) for size, town, day, _ in rows])
    np.hstack([numbers[:-1], numbers[1:]]).tofile(tmp_path / "rows")
    with open(tmp_path / "rows") as file:
        found = np.array(run(tmp_path / "a", stdin=file).stdout.split()[len(names) :], float)
    nntrainer("infer", ini, tmp_path / "sales.csv", "-o", tmp_path / "expected.npy")
    np.testing.assert_allclose(found, np.load(tmp_path / "expected.npy").ravel(), rtol=1e-4)
    assert found.mean() > 1000


def test_numbers_beside_a_text_are_scaled_and_its_tokens_are_not(tmp_path):
    rows = [
        (text, 100 + n % 2 * 7, n % 7 * 1.5) for n, (text, _) in enumerate(ROWS)
    ]  # too few prices for bins
    table = write_table(tmp_path / "t.csv", ("body", "price", "score"), rows)
    ini = started(tmp_path, table=table)
    nntrainer("train", ini, "--steps", 2)
    nntrainer("infer", ini, table, "-o", tmp_path / "expected.npy")
    project = export(ini, "--inference-only").build()
    sample = np.zeros(int(project.constant("INPUT_SIZE")))
    tokens, _ = Tokenizer(ini.parent, 1000).encode_within(rows[0][0], len(sample) - 1)
    sample[: len(tokens)], sample[-1] = tokens, rows[0][1]
    assert project.infer([sample]).item() == pytest.approx(np.load(tmp_path / "expected.npy")[0, 0], rel=1e-4)


def test_an_anomaly_has_its_score_and_threshold(tmp_path):
    readings = np.random.default_rng(0).normal((300, 2), (5, 1), (80, 2)).astype(np.float32)
    np.savetxt(tmp_path / "log.csv", readings, delimiter=",", header="a,b", comments="")
    text = section("model", "loss=mse batch_size=4 save_path=w.safetensors") + section(
        "optimizer", "type=adam learning_rate=0.02"
    )
    text += section("out", "type=fully_connected unit=2 input_shape=1:1:2")
    keys = "type=csv path=log.csv normalize=true false_alarm_rate=0.1 valid_split=0.3"
    ini = write_ini(tmp_path, text + section("train_set", keys))
    nntrainer("train", ini)
    project = export(ini).build()
    printed = nntrainer("infer", ini, tmp_path / "log.csv", "--format", "jsonl").out
    predictions = [json.loads(line) for line in printed.splitlines()]
    scores = project.infer(readings).ravel()
    np.testing.assert_allclose(
        scores, [prediction["score"] for prediction in predictions], rtol=1e-3, atol=1e-5
    )
    clear = abs(scores / project.constant("THRESHOLD") - 1) > 1e-3
    assert (
        (scores > project.constant("THRESHOLD")) == [prediction["anomaly"] for prediction in predictions]
    )[clear].all()
    project.model("train", project.directory / "inputs.dat", "-o", tmp_path / "more.state", "--epochs", 100)
    assert project.infer(readings, "--weights", tmp_path / "more.state").mean() < scores.mean() / 2


def test_a_plug_in_with_only_a_numpy_body_is_rejected_by_name(tmp_path):
    plugin = "--plugin", ROOT / "examples/plugin.py"
    ini = with_samples(tmp_path, dense())
    ini.write_text(ini.read_text().replace("[out]", "[bend]\ntype=prelu\n[out]"))
    export(ini, *plugin)
    error = nntrainer(
        "export", ROOT / "examples/plugin.ini", *plugin, "-o", tmp_path / "d", "--format", "c", status=2
    ).err
    assert "HuberSum has only a NumPy body" in error and not (tmp_path / "d").exists()


def test_a_rejection_has_every_reason(tmp_path):
    plugin = write_ini(tmp_path, NUMPY_LAYER, "layer.py")
    ini = write_ini(tmp_path, dense().replace("[out]", "[a]\ntype=negate\n[b]\ntype=negate\n[out]"))
    options = "--plugin", plugin, "-o", tmp_path / "c", "--format", "c", "--inference-only"
    lines = nntrainer("export", ini, *options, status=2).err.splitlines()
    assert [re.search(r"layer '\w'|no trained weights", line)[0] for line in lines] == [
        "layer 'a'",
        "layer 'b'",
        "no trained weights",
    ]
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-o", "w.onnx", "--target", "arm32"], "is for --format c"),
        (["-o", "w.onnx", "--seed", "0"], "is for --format c"),
        (["--quantize", "FP16"], "model_tensor_type"),
        (["--prefix", "9 lives"], "a letter first"),
        (["--prefix", "math"], "header"),
        (["--target", "portable", "--threads", "2"], "one thread"),
        (["--inference-only"], "no trained weights"),
        (["--inference-only", "--batch-size", "2"], "one sample"),
        (["-o", "."], "--force"),
    ],
)
def test_rejections(options, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ini, mine = with_samples(tmp_path, dense()), write_ini(tmp_path, "mine", "Makefile")
    usual = [] if "w.onnx" in options else ["--format", "c", *([] if "-o" in options else ["-o", "c"])]
    assert words in nntrainer("export", ini, *usual, *options, status=2).err
    assert mine.read_text() == "mine" and not (tmp_path / "c").exists()


def test_it_states_its_needs_for_any_target(tmp_path):
    ini = with_samples(tmp_path, dense(), name="time.ini")
    for target in ("host", "aarch64", "arm32", "portable"):
        printed = nntrainer("export", ini, "-o", tmp_path / target, "--format", "c", "--target", target).out
        header = (tmp_path / target / "include/model_time.h").read_text()
        for name in ("arena", "stack"):
            size = re.search(rf"{name} +(\d+) bytes", printed)[1]
            assert f"#define MODEL_TIME_{name.upper()}_BYTES {size}" in header
        assert re.search(r"weights +192 bytes", printed)
