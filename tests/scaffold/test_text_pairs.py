"""`init` for a label that compares two texts."""

import numpy as np
import pytest

from nntrainer_cli import InputError, Model
from tests.interchange.huggingface.encoders.support import imported
from tests.oracles import import_oracle
from tests.scaffold.pairs import WORDS_OF_SCRATCH, draw_pairs, write_table
from tests.support import nntrainer


def initialize(table, *options):
    """Return the model file, and what was decided."""
    result = nntrainer("init", table, "-o", table.parent / "out", "--force", "--json", *options).json
    return table.parent / "out/model.ini", result["decided"]


def write_paraphrases(directory, count, header="x,other,label", **options):
    rows = [
        (*texts, "same" if shared > 3 else "different") for *texts, shared in draw_pairs(count, **options)
    ]
    return write_table(directory / "pairs.csv", header, rows)


def test_a_model_from_scratch_compares_the_texts(tmp_path):
    table = write_paraphrases(tmp_path, 400, words=WORDS_OF_SCRATCH)
    model, decided = initialize(table, "--set", "model.epochs=6")
    assert decided["text"].startswith("x, other, as a pair")
    assert nntrainer("train", model, "--json").json["best_valid"]["accuracy"] > 0.8
    text = " ".join(WORDS_OF_SCRATCH[:6])
    pairs = [(text, text), (text, " ".join(WORDS_OF_SCRATCH[-6:]))]
    assert [each["class"] for each in Model.load(model).predict(pairs)] == ["same", "different"]
    assert nntrainer("infer", model, *pairs[1], "--json").json["predictions"][0]["class"] == "different"
    assert "reads text pairs" in nntrainer("infer", model, text, status=2).err
    with pytest.raises(InputError, match="reads text pairs"):
        Model.load(model).predict([text] * 3)


@pytest.mark.parametrize(
    ("header", "second_length", "options", "is_pair"),
    [
        ("title,body", 1, (), False),
        ("x,other", 4, (), False),
        ("x,other", 1, (), True),
        ("question,passage", 4, (), True),
        ("text_a,text_b", 4, (), True),
        ("title,body", 4, ("--set", "train_set.pair=true"), True),
        ("text_a,text_b", 1, ("--set", "train_set.pair=false"), False),
    ],
)
def test_whether_columns_are_a_pair_if_the_label_ignores_their_overlap(
    tmp_path, header, second_length, options, is_pair
):
    pairs = draw_pairs(60, WORDS_OF_SCRATCH, 8)
    rows = [(a, " ".join([b] * second_length), "xy"[n % 2]) for n, (a, b, _) in enumerate(pairs)]
    model, _ = initialize(write_table(tmp_path / "t.csv", f"{header},label", rows), *options)
    assert ("select_text" in model.read_text()) == is_pair


def test_a_heading_is_part_of_a_pair_if_the_overlap_predicts_the_label(tmp_path):
    _, decided = initialize(write_paraphrases(tmp_path, 100, "headline,body,label", words=WORDS_OF_SCRATCH))
    assert "as a pair" in decided["text"]


def test_short_texts_beside_many_columns_are_no_pair(tmp_path):
    numbers = np.random.default_rng(0).normal(size=(60, 8)).round(2).tolist()
    rows = [(*texts, *own) for texts, own in zip(draw_pairs(60, WORDS_OF_SCRATCH, 3), numbers, strict=True)]
    _, decided = initialize(write_table(tmp_path / "t.csv", "address1,address2,label,a,b,c,d,e,f,g,h", rows))
    assert "text" not in decided


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("bert, mean", (), "cross-encoder"),
        ("bert, mean", ("--set", "model.cache_features=true"), "bi-encoder"),
        ("bert", ("--set", "model.cache_features=true"), "cross-encoder"),
    ],
)
def test_a_pretrained_encoder_trains_and_exports(tmp_path, name, options, kind):
    table = write_paraphrases(tmp_path, 40, "premise,hypothesis,label", length=4)
    model, decided = initialize(table, "--from", imported(tmp_path, name), *options)
    assert decided["model"].endswith(kind)
    nntrainer("train", model, "--epochs", 2)
    loaded = Model.load(model)
    token_ids = loaded.preprocess(table)[:3].astype(np.float32)
    expected = loaded.infer(token_ids).reshape(3, 2)
    assert np.ptp(expected[:, 0]) > 1e-5
    for suffix in ("onnx", "tflite"):
        nntrainer("export", model, "-o", tmp_path / f"model.{suffix}")
    session = import_oracle("onnxruntime").InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: token_ids})
    np.testing.assert_allclose(actual.reshape(3, 2), expected, atol=1e-5)
    interpreter = import_oracle("ai_edge_litert.interpreter").Interpreter(str(tmp_path / "model.tflite"))
    interpreter.allocate_tensors()
    (details,) = interpreter.get_input_details()
    interpreter.set_tensor(details["index"], token_ids[2].reshape(details["shape"]).astype(details["dtype"]))
    interpreter.invoke()
    actual = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(actual.reshape(2), expected[2], atol=1e-5)


def test_a_score_is_regressed_on_a_bi_encoder(tmp_path):
    table = write_table(tmp_path / "t.csv", "premise,hypothesis,label", draw_pairs(40))
    model, decided = initialize(table, "--task", "regress", "--from", imported(tmp_path, "bert, mean"))
    assert decided["model"].endswith("bi-encoder") and "lora_rank = 8" in model.read_text()


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_a_pair_model_quantizes(tmp_path, is_pretrained):
    table = write_paraphrases(tmp_path, 60, "premise,hypothesis,label", length=4)
    model, _ = initialize(table, *(("--from", imported(tmp_path, "bert, mean")) if is_pretrained else ()))
    nntrainer("train", model, "--epochs", 2)
    nntrainer("quantize", model, "-o", tmp_path / "int8")
    losses = [nntrainer("eval", each, "--json").json["loss"] for each in (model, tmp_path / "int8/model.ini")]
    assert losses[1] == pytest.approx(losses[0], abs=0.02)


@pytest.mark.parametrize("options", [(), ("--task", "similarity")])
def test_the_rows_of_a_query_stay_on_one_side(tmp_path, options):
    pairs = draw_pairs(200, WORDS_OF_SCRATCH)
    rows = [(pairs[index // 5][0], second, shared % 2) for index, (_, second, shared) in enumerate(pairs)]
    table = write_table(tmp_path / "t.csv", "query,passage,label", rows)
    model, decided = initialize(table, *options)
    assert decided["validation"].startswith("whole groups by query")
    assert nntrainer("train", model, "--epochs", 1, "--json").json["valid"]["samples"] % 5 == 0
    assert "groups" not in initialize(table, *options, "--group", "none")[1]["validation"]
