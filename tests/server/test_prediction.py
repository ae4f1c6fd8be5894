"""For every task, /predict gives what `infer` gives, whatever else is in the batch."""

import gzip
import io
import json
from pathlib import Path

import numpy as np
import pytest

from tests.interchange.huggingface.encoders.support import imported
from tests.server.in_process import answer_jobs, create_job, create_upload, load_service
from tests.server.models import MODELS
from tests.server.support import assert_close, drop_fields, encode_data_url, read_rows, run_infer

_FAST_MODELS = ("table_classification", "grouped_windows", "images", "several_heads", "tagger", "two_inputs")
ALL_MODELS = [name if name in _FAST_MODELS else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]


def list_attachments(path):
    """Return the images and clips that the table at `path` names."""
    return sorted(path.with_suffix("").glob("*")) if path.suffix == ".csv" else []


def convert_to_json(paths):
    path = paths[0]
    if path.suffix == ".npz":
        arrays = np.load(path)
        if "left" in arrays:
            return [{"left": a.tolist(), "right": b.tolist()} for a, b in zip(*arrays.values(), strict=True)]
        return next(iter(arrays.values())).tolist()
    if path.suffix != ".csv":
        return [encode_data_url(each.read_bytes()) for each in paths]
    urls = {f"{path.stem}/{each.name}": encode_data_url(each.read_bytes()) for each in list_attachments(path)}
    return [{name: urls.get(cell, cell) for name, cell in row.items()} for row in read_rows(path)]


@pytest.mark.parametrize("name", ALL_MODELS)
def test_results_equal_those_of_infer(get_model, name):
    model, paths = get_model(name)
    service, files, items = load_service(model), [*paths, *list_attachments(paths[0])], convert_to_json(paths)
    expected = [each | {"file": Path(each["file"]).name} for each in run_infer(model, *paths)]
    assert answer_jobs(service, create_upload(*files))[0]["predictions"] == expected

    bad_items = [*items, [[None]]]
    jobs = create_job(items), create_job(bad_items), create_upload(*files), create_job(items)
    first, error, uploaded, second = answer_jobs(service, *jobs)
    assert error.status == 400
    assert_close(uploaded["predictions"], expected)
    # A file's header is its first row.
    expected = [each | {"row": each["row"] - 1} if "row" in each else each for each in expected]
    names = ("file", "kept") if files[1:] else ("file",)  # A kept cell is then the data URL.
    for result in (first, second):
        assert_close(drop_fields(result["predictions"], *names), drop_fields(expected, *names))

    operation = service.describe_operations()["/predict"]
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    prediction = schema["properties"]["predictions"]["items"]
    assert set(prediction["required"]) <= expected[0].keys() <= prediction["properties"].keys()
    item = operation["requestBody"]["content"]["application/json"]["schema"]["items"]
    if isinstance(items[0], dict):
        required = item.get("anyOf", [item])[-1]["required"]
        assert set(required) <= items[0].keys()


@pytest.mark.parametrize("top", [None, 2])
def test_small_requests_of_rows_have_their_own_row_numbers_and_errors(get_model, top, tmp_path):
    model, _ = get_model("table_classification")
    rows = read_rows(model.parent.parent / "train.csv")[:90]
    for row in rows:
        row["height"], row["width"] = float(row["height"]), float(row["width"]) if row["width"] else None
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    expected = run_infer(model, tmp_path / "rows.json", *([f"--top={top}"] if top else []))
    requests = [rows[:1], rows[1:4], [rows[4] | {"height": "tall"}], *([row] for row in rows[4:])]
    requests[-1] = [dict(reversed(rows[-1].items()))]
    service = load_service(model, top=top)
    results = answer_jobs(service, *map(create_job, requests))
    assert results.pop(2).message.startswith("the rows, row 1, column 'height': 'tall' is not a number")
    predictions = [each for result in results for each in result["predictions"]]
    assert [each["row"] for each in predictions] == [1, 1, 2, 3, *[1] * 86]
    assert_close(drop_fields(predictions, "file", "row"), drop_fields(expected, "file", "row"))
    assert_close(answer_jobs(service, create_job(rows[0]))[0], results[0])


def test_a_long_list_of_rows_is_streamed_and_names_its_bad_row(get_model):
    model, _ = get_model("table_classification")
    rows, service = read_rows(path := model.parent.parent / "train.csv"), load_service(model)
    result, error = answer_jobs(service, create_job(rows), create_job([*rows, rows[0] | {"height": "tall"}]))
    assert_close(
        drop_fields(result["predictions"], "file", "row"), drop_fields(run_infer(model, path), "file", "row")
    )
    assert (result["predictions"][-1]["file"], result["predictions"][-1]["row"]) == ("the rows", 300)
    assert error.message.startswith("the rows, row 301, column 'height'")


def test_a_string_among_numbers_is_rejected_before_numpy_sizes_an_array_by_it(get_model):
    (error,) = answer_jobs(load_service(get_model("images")[0]), create_job([[1, 2, "x" * 1000]]))
    assert "with only numbers in them" in error.message


def test_a_window_never_spans_two_requests(get_model):
    model, (path,) = get_model("grouped_windows")
    rows = read_rows(path)[:12]
    for error in answer_jobs(load_service(model), create_job(rows), create_job(rows)):
        assert "too few rows for one sample of 4" in error.message


def test_a_warning_belongs_to_its_own_request(get_model):
    model, (path,) = get_model("table_classification")
    row = read_rows(path)[0]
    partial_row = {name: cell for name, cell in row.items() if name != "height"}
    warned, plain = answer_jobs(load_service(model), create_job([partial_row]), create_job([row]))
    assert "column 'height': the row has no such key" in warned["warnings"][0] and "warnings" not in plain


@pytest.mark.parametrize("name", ["tagger", pytest.param("pair_classifier", marks=pytest.mark.slow)])
def test_a_list_of_texts_or_pairs(get_model, name):
    model, (path,) = get_model(name)
    items = [list(row.values()) for row in read_rows(path)]
    arguments = [each for item in items for each in ("--pair" if item[1:] else "--text", *item)]
    (result,) = answer_jobs(
        load_service(model), create_job([item if item[1:] else item[0] for item in items])
    )
    assert result["predictions"] == run_infer(model, *arguments)


def test_no_request_names_a_file(get_model):
    model, (table,) = get_model("several_heads")
    image = list_attachments(table)[0]
    jobs = [create_job([{"photo": name}]) for name in (str(image), f"file://{image}", f"../new/{image.name}")]
    jobs += [create_upload(table), create_job(f"photo\n{image}\n".encode(), "text/csv")]
    for error in answer_jobs(load_service(model), *jobs):
        assert "column 'photo'" in error.message and "the server opens no path or URL" in error.message
    for name, cause in (("images", "opens no path"), ("table_classification", "reads no texts")):
        model, (path, *_) = get_model(name)
        for error in answer_jobs(load_service(model), create_job(str(path)), create_job([str(path)])):
            assert cause in error.message
    model, (path,) = get_model("tagger")
    (result,) = answer_jobs(load_service(model), create_job(str(path)))
    assert [each["text"] for each in result["predictions"]] == [str(path)]


def test_one_file_does_not_stand_for_two_cells(get_model):
    model, (table,) = get_model("several_heads")
    content, rows = list_attachments(table)[0].read_bytes(), ("t.csv", b"photo\ncats/1.png\ndogs/1.png\n")
    jobs = (
        create_upload(rows, ("1.png", content)),
        create_upload(rows, ("cats/1.png", content), ("dogs/1.png", content)),
    )
    error, result = answer_jobs(load_service(model), *jobs)
    assert "match the same uploaded file" in error.message and len(result["predictions"]) == 2


def test_the_name_of_an_upload_is_only_a_label(get_model, tmp_path, monkeypatch):
    (spool := tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(spool))
    model, (path, *_) = get_model("images")
    names = ["../../written.png", str(tmp_path / "written.png"), "*.png", "-", "no suffix"]
    jobs = create_upload(*((name, path.read_bytes()) for name in names)), create_upload(("../x.png", b"text"))
    result, error = answer_jobs(load_service(model), *jobs)
    assert [each["file"] for each in result["predictions"]] == names
    assert error.message == "../x.png: is empty, or not an image that Pillow reads"
    assert sorted(tmp_path.rglob("*")) == [spool.parent, spool]


def test_what_would_expand_or_has_no_planned_memory_is_rejected(get_model):
    model, (path,) = get_model("table_classification")
    np.savez_compressed(archive := io.BytesIO(), x=np.zeros(100))
    contents = gzip.compress(path.read_bytes()), archive.getvalue(), b"PAR1\x15" + bytes(20)
    jobs = [*(create_upload(("t.csv", each)) for each in contents), create_job(contents[0], "text/csv")]
    *errors, image_error = answer_jobs(load_service(model), *jobs, create_upload(("a.png", b"text")))
    assert all(error.status == 415 and "is compressed" in error.message for error in errors)
    assert image_error.message.startswith("a.png: the model cannot read this kind of file")


def test_a_cancelled_request_stops_and_leaves_the_others_alone(get_model):
    model, (path,) = get_model("table_classification")
    cancelled = create_upload(path)
    cancelled.is_cancelled = True
    error, result = answer_jobs(load_service(model), cancelled, create_upload(path))
    assert error.status == 400 and not cancelled.response.size_bytes and len(result["predictions"]) == 4


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("encoder", {}),
        pytest.param("classifier", {"embeddings": True}, marks=pytest.mark.slow),
        pytest.param("bi_encoder", {}, marks=pytest.mark.slow),
    ],
)
def test_embeddings_equal_those_of_infer(get_model, tmp_path, name, options):
    model = get_model(name)[0] if name in MODELS else imported(tmp_path, "bert" if options else "bert, mean")
    texts, service = ["the food was good", "bad service"], load_service(model, **options)
    expected = [
        each["outputs"] for each in run_infer(model, "--embeddings", *(f"--text={each}" for each in texts))
    ]
    for _ in range(2):
        jobs = (
            create_job({"input": texts}, path="/v1/embeddings"),
            create_job([texts] if name in MODELS else texts),
        )
        result, predicted = answer_jobs(service, *jobs)
        assert_close([each["embedding"] for each in result["data"]], expected)
        assert result["usage"] == {"prompt_tokens": 10, "total_tokens": 10}
        if name in MODELS:
            assert predicted["predictions"] == run_infer(model, "--pair", *texts)
        else:
            assert_close([each["outputs"] for each in predicted["predictions"]], expected)


def test_a_classifier_says_how_to_get_its_embeddings(tmp_path):
    (error,) = answer_jobs(
        load_service(imported(tmp_path, "bert")), create_job({"input": "a"}, path="/v1/embeddings")
    )
    assert "start the server with --embeddings" in error.message
