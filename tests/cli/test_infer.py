import csv
import io
import json
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from nntrainer_cli import Model
from tests.data.support import idx_bytes
from tests.support import COMMAND, ENVIRONMENT, nntrainer, nntrainer_process, write_ini

MODEL = """
    [Model]
    batch_size = 16
    loss = cross
    save_path = weights.bin
    [Optimizer]
    type = adam
    [train_set]
    {data}
    [input]
    type = input
    input_shape = {shape}
    flatten = true
    [out]
    type = fully_connected
    unit = 3
    activation = softmax
"""
X = np.random.default_rng(0).integers(0, 256, (21, 4, 5), np.uint8)
Y = np.arange(21) % 3
CLASSES = ["ant", "bee", "cat"]


def trained(directory, data, shape):
    model = write_ini(directory, MODEL.format(data=data.replace("|", "\n    "), shape=shape))
    nntrainer("train", model)
    return model


@pytest.fixture
def images(tmp_path):
    """A model whose training data is gone, and its outputs for X."""
    np.savez(tmp_path / "train.npz", x=X, y=Y)
    model = trained(tmp_path, "type = numpy|path = train.npz|scale = 1/255|classes = ant, bee, cat", "1:4:5")
    (tmp_path / "train.npz").unlink()
    np.save(tmp_path / "x.npy", X)
    return model, Model.load(model).load_weights(tmp_path / "weights.bin").infer(X[:, None] / 255).reshape(
        -1, 3
    )


@pytest.fixture
def table(tmp_path):
    (tmp_path / "t.csv").write_text('a,b,who,label\n1,2,=me,"=cmd|x"\n3,5,@you,"b;+1,""c"""\n4,4,-1,-1\n')
    return trained(tmp_path, "type = csv|path = t.csv|group = who|normalize = true", "2")


def test_every_format_gives_the_outputs_of_the_same_pixels(tmp_path, images):
    model, expected = images
    np.savez(tmp_path / "x.npz", x=X, y=Y)
    X.astype("<f4").tofile(tmp_path / "inputs.dat")
    np.hstack([X.reshape(21, -1), np.eye(3)[Y]]).astype("<f4").tofile(tmp_path / "samples.dat")
    (tmp_path / "x-idx3-ubyte.gz").write_bytes(idx_bytes(X, packed=True))
    header = ",".join(f"p{n}" for n in range(20))
    np.savetxt(tmp_path / "x.csv", X.reshape(21, -1), "%d", ",", header=header, comments="")
    (tmp_path / "photos").mkdir()
    for index, pixels in enumerate(X):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{index:02}.png")
    names = ["x.npy", "x.npz", "inputs.dat", "samples.dat", "x-idx3-ubyte.gz", "x.csv", "photos"]
    outcome = nntrainer(
        "infer", model, *(tmp_path / name for name in names), "-o", tmp_path / "out.npy", "--json"
    )
    assert outcome.json["samples"] == 21 * len(names)
    assert_allclose(np.load(tmp_path / "out.npy"), np.tile(expected, (len(names), 1)), atol=1e-6)
    assert nntrainer("infer", model, tmp_path / "photos/02.png").out == (
        f"{tmp_path}/photos/02.png: {CLASSES[expected[2].argmax()]} {expected[2].max():.4f}\n"
    )


def test_csv_json_lines_and_json_say_the_same(tmp_path, images):
    model, expected = images
    for name in ("out.csv", "out.jsonl"):
        assert nntrainer("infer", model, tmp_path / "x.npy", "--output", tmp_path / name).out == ""
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert records == nntrainer("infer", model, tmp_path / "x.npy", "--json").json["predictions"]
    assert_allclose([record["outputs"] for record in records], expected, atol=1e-6)
    for index, (row, record) in enumerate(zip(rows, records, strict=True)):
        assert row["class"] == record["class"] == CLASSES[expected[index].argmax()]
        assert int(row["row"]) == record["sample"] == index
        assert [float(row[f"output_{name}"]) for name in CLASSES] == record["outputs"]


def test_top_ranks_at_most_all_classes(tmp_path, images):
    model, expected = images
    records = nntrainer("infer", model, tmp_path / "x.npy", "--top", 5, "--json").json["predictions"]
    assert [[entry["index"] for entry in record["top"]] for record in records] == np.argsort(
        -expected
    ).tolist()


def test_a_failure_leaves_the_earlier_output_and_no_input_is_overwritten(tmp_path, images):
    model, _ = images
    (tmp_path / "out.csv").write_text("earlier")
    (tmp_path / "empty.jpg").touch()
    files = sorted(tmp_path.iterdir())
    inputs = tmp_path / "x.npy", tmp_path / "empty.jpg"
    assert "empty.jpg" in nntrainer("infer", model, *inputs, "-o", tmp_path / "out.csv", status=2).err
    assert ((tmp_path / "out.csv").read_text(), sorted(tmp_path.iterdir())) == ("earlier", files)
    assert "is an input" in nntrainer("infer", model, inputs[0], "-o", inputs[0], status=2).err
    assert ".jsonl" in nntrainer("infer", model, inputs[0], "-o", tmp_path / "out.xlsx", status=2).err


def test_an_ambiguous_raw_file_asks_and_takes_the_answer(tmp_path, images):
    model, _ = images
    np.zeros(20 * 23, "<f4").tofile(tmp_path / "x.dat")
    assert "--no-labels" in nntrainer("infer", model, tmp_path / "x.dat", status=2).err
    assert nntrainer("infer", model, tmp_path / "x.dat", "--no-labels", "--json").json["samples"] == 23
    assert nntrainer("infer", model, tmp_path / "x.dat", "--with-labels", "--json").json["samples"] == 20


def test_each_step_of_a_sequence_is_ranked_and_plain_values_are_printed(tmp_path):
    model = write_ini(tmp_path, "[Model]\n[input]\ntype = input\ninput_shape = 1:2:3\n")
    np.save(tmp_path / "x.npy", np.float32([[[0.1, 3, 2], [5, 4, -1]]]))
    assert nntrainer("infer", model, tmp_path / "x.npy").out.endswith(
        "x.npy, sample 0: 0.1 3.0 2.0 5.0 4.0 -1.0\n"
    )
    (record,) = nntrainer("infer", model, tmp_path / "x.npy", "--top", 1, "--json").json["predictions"]
    assert [(position["index"], position["score"]) for position in record["positions"]] == [(1, 3), (0, 5)]


def test_a_nan_output_is_not_given_a_class(tmp_path):
    model = write_ini(tmp_path, "[Model]\nbatch_size = 2\n[root]\ntype = sqrt\ninput_shape = 2\n")
    np.save(tmp_path / "x.npy", [[1, 4], [1, -1]])
    assert (
        "sample 1: the model's output is NaN" in nntrainer("infer", model, tmp_path / "x.npy", status=1).err
    )


def test_text_from_the_data_stays_text_in_a_spreadsheet(tmp_path, table):
    header, *rows = csv.reader(io.StringIO(nntrainer("infer", table, tmp_path / "t.csv", "--top", 3).out))
    assert header == ["file", "row", "group", "class", "score", "class_2", "score_2", "class_3", "score_3"]
    assert [row[2] for row in rows] == ["'=me", "'@you", "-1"]
    assert set(rows[0][3::2]) == {"'=cmd|x", 'b;\'+1,"c"', "-1"}


def test_rows_on_a_pipe_are_answered_before_the_next_arrives(table):
    command = [*COMMAND, "infer", table, "-", "--format", "jsonl"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as process:
        process.stdin.write("WHO;b;a\n")
        for row in (2, 4):
            process.stdin.write("me;1;2\n\n")
            assert json.loads(process.stdout.readline())["row"] == row
    assert process.returncode == 0


def test_many_rows_stay_inside_the_predicted_memory(tmp_path, table):
    rows = "a,b,who\n" + "1,2,me\n" * 20_000
    summary = nntrainer_process("infer", table, "-", "-o", tmp_path / "out.jsonl", "--json", input=rows).json
    assert summary["samples"] == 20_000
    assert summary["peak_rss_bytes"] <= summary["predicted_peak_rss_bytes"]


def test_the_rows_before_a_bad_one_are_answered(tmp_path):
    model = write_ini(tmp_path, "[Model]\nbatch_size = 4\n[root]\ntype = sqrt\ninput_shape = 1\n")
    for last, status in (("NaN", 2), ("-1", 1)):
        (tmp_path / "x.csv").write_text(f"a\n4\n9\n{last}\n")
        outcome = nntrainer("infer", model, tmp_path / "x.csv", "--format", "jsonl", status=status)
        assert [json.loads(line)["outputs"] for line in outcome.out.splitlines()] == [[2], [3]]
        assert "row 4" in outcome.err
        assert nntrainer("infer", model, tmp_path / "x.csv", "--json", status=status).out == ""
