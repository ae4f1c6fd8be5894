"""New weights are loaded under load, and bad ones leave the old in use."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.server.running import start_server, wait_until
from tests.server.support import read_rows, run_infer
from tests.support import get_stated_minimum, nntrainer, write_ini

WIDE_MODEL = """
    [Model]
    batch_size = 1
    loss = mse
    save_path = model.bin
    [Optimizer]
    type = sgd
    learning_rate = 0.001
    [input]
    type = input
    input_shape = 8
""" + "".join(f"    [layer{index}]\n    type = fully_connected\n    unit = 700\n" for index in range(5))


def replace_weights(server, path, content):
    """Overwrite the file in place, as `cp` does, and return the line that the server logs."""
    line_count = server.read_log().count("\n")
    path.write_bytes(content)
    wait_until(lambda: server.read_log().count("\n") > line_count)
    return server.read_log().splitlines()[-1]


def test_training_replaces_the_weights_without_dropping_a_request(get_model, tmp_path):
    original, (table,) = get_model("table_classification")
    shutil.copytree(original.parent.parent, tmp_path, dirs_exist_ok=True)
    model, weights = tmp_path / "model/model.ini", tmp_path / "model/model.safetensors"
    rows, is_done = read_rows(table)[:1], threading.Event()

    def predict_until_done():
        results = set()
        while not is_done.wait(0.01):
            results.add(tuple(server.predict(rows)[0]["outputs"]))
        return results

    with start_server(model) as server, ThreadPoolExecutor(1) as pool:
        old_outputs, content = server.predict(rows)[0]["outputs"], weights.read_bytes()
        client = pool.submit(predict_until_done)
        try:
            other = get_model("table_regression")[0].with_name(weights.name).read_bytes()
            for bad in (content[:-100], content[:-4] + np.float32("nan").tobytes(), other):
                assert "the previous weights stay in use" in replace_weights(server, weights, bad)
            # Other rows give other statistics, vocabularies and calibration.
            (tmp_path / "train.csv").write_text("".join((tmp_path / "train.csv").open().readlines()[:200]))
            nntrainer("train", model, "--epochs=1", "--threads=1")
            wait_until(lambda: server.get("/health").json()["weights_version"] > 1)
        finally:
            is_done.set()
        new_outputs = server.predict(rows)[0]["outputs"]
        assert new_outputs == pytest.approx(run_infer(model, table)[0]["outputs"], rel=1e-5)
        assert new_outputs != old_outputs and client.result() <= {tuple(old_outputs), tuple(new_outputs)}


@pytest.mark.slow
def test_weights_that_a_budget_streams_outlive_their_file(tmp_path):
    model, weights, samples = write_ini(tmp_path, WIDE_MODEL), tmp_path / "model.bin", [[1] * 8]
    contents = []
    for seed in (1, 2):
        nntrainer(
            "train",
            model,
            "--smoke",
            "--steps=1",
            "--threads=1",
            "--seed",
            seed,
            "--save",
            weights,
        )
        contents.append(weights.read_bytes())
    budget = get_stated_minimum("serve", model, "--port=0", "--threads=1")
    with start_server(model, "--memory-budget", budget) as server:
        assert "from storage" in server.read_log()
        expected = server.predict(samples)
        assert "stay in use" in replace_weights(server, weights, contents[0][:1000])
        assert server.predict(samples) == expected
        assert "loaded the new weights" in replace_weights(server, weights, contents[0])
        np.save(tmp_path / "x.npy", samples)
        assert server.predict(samples)[0]["outputs"] == run_infer(model, tmp_path / "x.npy")[0]["outputs"]
        assert server.read_peak_bytes() <= budget
