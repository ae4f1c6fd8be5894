"""Model files as people write them, and as they get them wrong."""

import re
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrainer_cli.config.ini import read_ini
from nntrainer_cli.config.limits import MAX_CONNECTIONS, MAX_INI_BYTES, MAX_LAYERS, MAX_SECTION_KEYS
from nntrainer_cli.config.values import parse_size
from nntrainer_cli.errors import NNTrainerWarning
from tests.samples import MODEL, model_with_data
from tests.support import ROOT, compiled, nntrainer, write_ini


def checked(tmp_path, content, status=0):
    path = tmp_path / "model.ini"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return nntrainer("check", path, status=status)


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + MODEL,
        MODEL.replace("\n", "\r\n"),
        MODEL.replace("\n", "\r"),
        "".join(" " * (i % 5) + "\t" * (i % 2) + line + "  \n" for i, line in enumerate(MODEL.splitlines())),
        MODEL.upper(),
        MODEL.replace("]\n", "]  # a [note]\n"),
        MODEL.replace("unit = 8", "Unit = 8 # classes; or not"),
        MODEL.replace("unit = 8", 'unit="8" ; quoted'),
        MODEL.replace("unit = 8\n", "unit = 8 | "),
        MODEL.replace("1:1:6", "1:1:\\\n  6"),
        MODEL.replace("1:1:6", "6").replace(" = ", "\u00a0=\u00a0"),
        "# modèle für Señor Müller\n" + MODEL,
        ("# modèle\n" + MODEL).encode("latin-1"),
        MODEL.replace("[hidden]", "[ Hidden ]").rstrip(),
    ],
)
def test_a_variant_gives_the_same_model(tmp_path, variant):
    assert checked(tmp_path, variant) == checked(tmp_path, MODEL)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("unit = 8", "unti = 8", r":16: \[hidden\] unti = 8: unknown key; did you mean 'unit'"),
        ("unit = 8", "unit = 8\nUnit = 9", r":17: .*twice, on lines 16 and 17"),
        ("[out]", "[Hidden]", r":19: .*twice, on lines 14 and 19"),
        ("unit = 8", "unit = 1e3", r":16: .*1e3: expected a whole number"),
        ("unit = 8", "unit = 2.9", r":16: .*expected a whole number"),
        ("unit = 8", "unit = 1 0", r":16: .*expected a whole number"),
        ("unit = 8", "unit = 0", r":16: .*at least 1"),
        ("unit = 8", "un|it = 8", r":16: .*unknown key"),
        ("unit = 8", "unit = 8 | = 9", r":16: .*expected a whole number"),
        ("unit = 8", "unit =", r":16: .*empty"),
        ("unit = 8", "unit: 8", r":16: expected 'key = value'"),
        ("unit = 8", "unit = 8;4", r":16: .*ambiguous"),
        ("unit = 8", "# in C:\\\nunit = 8", r":16: .*hides the next line"),
        ("unit = 8\n", "", r":14: \[hidden\] needs the key 'unit'"),
        ("unit = 8", "unit = 4000000000", r":14: .*limit"),
        ("batch_size = 4", "batch_size = -1", r":2: .*batch_size = -1: expected at least 1"),
        ("0.01", "0,01", r":8: .*decimal point"),
        ("0.01", "nan", r":8: .*expected a number"),
        ("relu", "rleu", r":17: .*did you mean 'relu'"),
        ("type = adam", "type = adan", r":7: .*did you mean 'adam'"),
        ("type = adam", "type = sgd\nbeta1 = 0.9", r":8: .*unknown key"),
        ("type = adam", "type = adam\ndecay_rate = 0.9", r":8: .*pair"),
        ("[Optimizer]", "[Optimizers]", r":7: .*unknown layer type"),
        ("[hidden]", "[a:b]", r":14: .*not a valid layer name"),
        ("1:1:6", "1x1x6", r":12: .*joined by ':'"),
        ("input_shape = 1:1:6\n", "", r":10: .*has no input"),
        ("activation = softmax", "", r":3: .*needs 'activation = softmax' or 'sigmoid' on 'out'"),
        ("loss = cross", "loss = crossentropy", r":3: .*unknown loss"),
        ("unit = 8", "unit = 8\ninput_layers = ni", r":17: .*no layer is named 'ni'"),
        ("unit = 8", "unit = 8\ninput_layers = out", r":17: .*cycle: hidden -> out -> hidden"),
        ("unit = 8", "unit = 8\ninput_layers = in(1)", r":17: .*has 1 output"),
        ("unit = 8", "unit = 8\ninput_layers = in, in", r":17: .*takes 1 input"),
        ("unit = 8", "unit = 8\nshared_from = hiden", r":17: .*no other layer"),
        ("unit = 3", "unit = 3\nshared_from = hidden", r":22: .*\(8, 3\) here and \(6, 8\)"),
        ("unit = 8", "unit = 8\nengine = qnn", r":17: .*qnn engine is not supported"),
        ("epochs = 2", "model_tensor_type = BCQ-FP32", r":4: .*BCQ is not supported"),
        ("epochs = 2", "optimizer = sgd", r":4: .*also an \[Optimizer\]"),
        ("epochs = 2", "extends = model.ini", r":4: .*cycle"),
        ("epochs = 2", "label_layers = hidden", r":4: .*cross_softmax0"),
        ("[in]", "[LearningRateScheduler]\ntype = cosin\n[in]", r":11: .*did you mean 'cosine'"),
        ("[Model]", "My first model\n[Model]", r":1: expected 'key = value'"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, old, new, expected):
    assert old in MODEL
    outcome = checked(tmp_path, MODEL.replace(old, new), status=2)
    assert re.search(r"model\.ini" + expected, outcome.err), outcome.err
    assert outcome.err.count("error:") == 1


def test_files_that_are_no_model(tmp_path):
    assert "UTF-16" in checked(tmp_path, MODEL.encode("utf-16"), status=2).err
    assert "[Model]" in checked(tmp_path, "", status=2).err
    assert "at most 4 MiB" in checked(tmp_path, "#" * (MAX_INI_BYTES + 1), status=2).err
    layers = "".join(f"[l{index}]\ntype=identity\n" for index in range(MAX_LAYERS))
    assert f"at most {MAX_LAYERS} layers" in checked(tmp_path, MODEL + layers, status=2).err
    never_read = "".join(f"[l{index}]\n" for index in range(2 * MAX_LAYERS)) + "no pair"
    assert f"at most {MAX_LAYERS} layers" in checked(tmp_path, never_read, status=2).err
    assert "No such file" in nntrainer("check", tmp_path / "absent.ini", status=2).err


def test_a_flood_of_keys_is_rejected_before_it_is_read(tmp_path):
    keys = "".join(f"k{index}=1\n" for index in range(MAX_SECTION_KEYS + 1))
    for text in (MODEL + keys, keys + MODEL, MODEL + keys.replace("\n", "|") + "\n"):
        assert "a section may have at most 256 keys" in checked(tmp_path, text + "no pair", status=2).err
    sections = "".join(f"[l{index}]\n{keys.partition('k200=')[0]}" for index in range(1001))
    assert "at most 200000 keys" in checked(tmp_path, sections + "no pair", status=2).err
    inputs = "input_layers = " + "in," * MAX_CONNECTIONS + "no name!"
    assert "at most 20000 connections" in checked(tmp_path, MODEL + inputs, status=2).err


@pytest.mark.parametrize(
    "keys",
    [
        "type = conv2d | filters = 2 | kernel_size = 3 | dilation = 2000000000 | padding = same",
        "type = conv2d | filters = 2 | kernel_size = 3 | stride = 4000000000 | padding = 2000000000",
        "type = conv1d | filters = 2 | kernel_size = 3 | dilation = 2000000000 | padding = causal",
        "type = conv2dtranspose | filters = 2 | kernel_size = 3 | dilation = 2000000000 | padding = same",
        "type = pooling2d | pooling = max | pool_size = 2000000000 | padding = same",
    ],
)
def test_the_padding_of_a_window_counts_towards_the_size_limit(tmp_path, keys):
    text = f"[Model]\n[in]\ntype = input\ninput_shape = 2:1:16\n[window]\n{keys}"
    assert re.search(r":6: \[window\] padding = .*limit of 2147483647", checked(tmp_path, text, status=2).err)


def test_values_keep_their_case_blanks_and_quoted_marks(tmp_path):
    section = read_ini(
        write_ini(tmp_path, '[A]\none = Mes Données/100%.dat # c\ntwo = "a#b;c"\n[DEFAULT]\nk = v')
    )["a"]
    assert {key: entry.text for key, entry in section.entries.items()} == {
        "one": "Mes Données/100%.dat",
        "two": "a#b;c",
    }


def test_paths_follow_the_file_not_the_working_directory(tmp_path):
    directory = tmp_path / "mes modèles [2]"
    directory.mkdir()
    nntrainer("train", model_with_data(directory, train=8), "--set", "model.save_path=poids é.bin")
    assert (directory / "poids é.bin").exists()


def test_extends_overrides_adds_and_keeps_each_files_paths(tmp_path):
    model_with_data(tmp_path, train=8)
    (tmp_path / "sub").mkdir()
    text = "[Model]\nextends = ../model.ini\nepochs = 1\n[hidden]\nunit = 5\n[Optimizer]\ntype = sgd"
    variant = write_ini(tmp_path / "sub", text)
    assert compiled(variant).graph.weights["hidden:weight"].shape == (6, 5)
    assert nntrainer("train", variant, "--json").json["steps"] == 2


def test_set_overrides_and_adds(tmp_path):
    path = write_ini(tmp_path, MODEL.replace("[hidden]", "[block.1]"))
    summary = nntrainer(
        "check", path, "--json", "--set", "Block.1.Unit=2", "--set", "out.disable_bias=True"
    ).json
    assert summary["models"][0]["parameters"] == 6 * 2 + 2 + 2 * 3
    assert "did you mean 'out'" in nntrainer("check", path, "--set", "outt.unit=2", status=2).err
    assert "(overridden): [out] unit = x" in nntrainer("check", path, "--set", "out.unit=x", status=2).err


def test_legacy_keys(tmp_path):
    model_with_data(tmp_path, train=8, valid=5)
    legacy = MODEL.replace("[Optimizer]\ntype", "memory_swap = false\nmemory_swap_lookahead = 1\noptimizer")
    path = write_ini(
        tmp_path,
        legacy + "[DataSet]\nBufferSize = 2\nTrainData = train.dat\nValidData = valid.dat",
        "old.ini",
    )
    old, new = (nntrainer("train", each, "--json").json for each in (path, tmp_path / "model.ini"))
    assert (old["train"], old["valid"]) == (new["train"], new["valid"])


@pytest.mark.parametrize("line", ["tensor_format = NHWC", "learning_rate = 0.5"])
def test_keys_that_nntrainer_drops_are_reported(line):
    with pytest.warns(NNTrainerWarning, match="no effect"):
        compiled(MODEL.replace("epochs = 2", line))


def test_sizes():
    assert [parse_size(text) for text in ("128MiB", "1.5GB", "4096", "2 kib")] == [
        2**27,
        1500000000,
        4096,
        2048,
    ]


SEEDS = [MODEL, *(path.read_text() for path in sorted((ROOT / "configs").glob("fashion_*.ini")))]
WORDS = [
    "0",
    "-1",
    "1",
    "7",
    "99999",
    "4294967295",
    "1e39",
    "",
    "1,1,1",
    "3:0",
    "true",
    "in",
    "out(9)",
    "'",
    "\\",
    "[",
    "é",
]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_a_mutated_file_gives_a_result_or_a_message(tmp_path_factory, data):
    lines = data.draw(st.sampled_from(SEEDS)).splitlines()
    for _ in range(data.draw(st.integers(1, 3))):
        position = data.draw(st.integers(0, len(lines) - 1))
        other = data.draw(st.sampled_from(data.draw(st.sampled_from(SEEDS)).splitlines()))
        changed = f"{lines[position].partition('=')[0]}= {data.draw(st.sampled_from(WORDS))}"
        lines[position : position + 1] = data.draw(
            st.sampled_from([[changed], [], [other], [lines[position], other]])
        )
    path = write_ini(tmp_path_factory.getbasetemp(), "\n".join(lines), "mutated.ini")
    with warnings.catch_warnings(action="ignore"):
        outcome = nntrainer("inspect-memory", path, status=None)
    assert outcome.status == 0 or (outcome.status in (2, 3) and "error: " in outcome.err)
