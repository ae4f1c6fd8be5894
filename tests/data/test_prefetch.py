"""Decoding in worker threads gives the results, errors and warnings of a single thread."""

import threading
import warnings
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from nntrainer_cli.data import prefetch
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.features.audio import AudioFeature
from nntrainer_cli.data.features.image import ImageFeature
from nntrainer_cli.data.limits import PREFETCH_DEPTH
from nntrainer_cli.data.prefetch import Prefetcher
from nntrainer_cli.data.sources.audio import AudioSource
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import InputError
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.workloads import training_workload
from nntrainer_cli.memory.plan import make_plan
from nntrainer_cli.training.distributed.group import ProcessGroup
from tests.data.support import read, sections, signature, stream
from tests.data.test_audio import save as save_audio
from tests.data.test_audio import tone
from tests.data.test_images import noise
from tests.support import compiled, write_ini

IMAGE_MODEL = signature("3:100:100", "2")
INI = """
[model]
loss = cross
[optimizer]
type = sgd
learning_rate = 0.1
[train_set]
type = images
path = photos
[output]
type = fully_connected
input_shape = 3:8:8
unit = 2
activation = softmax
"""


@pytest.fixture(autouse=True)
def start_workers_at_once(monkeypatch):
    monkeypatch.setattr(prefetch, "STARTUP_SECONDS", 0)


@pytest.fixture
def worker_calls(monkeypatch):
    """The results of decoding a file outside the main thread."""
    results = []

    def record_calls(owner, name):
        function = getattr(owner, name)

        def call_function(*arguments):
            result = function(*arguments)
            if threading.current_thread() is not threading.main_thread():
                results.append(result)
            return result

        monkeypatch.setattr(owner, name, call_function)

    record_calls(ImageFeature, "preload_file")
    record_calls(AudioFeature, "preload_file")
    record_calls(AudioSource, "_preload_file")
    return results


def create_batches(count):
    return (SourceBatch({"index": [index]}, 1, Origin("rows")) for index in range(count))


def write_images(directory, count=30):
    paths = [
        directory / "ab"[index % 2] / f"{index:02}.{('png', 'jpg')[index % 3 > 0]}" for index in range(count)
    ]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        noise(20 + index, 30).save(path)
    return paths


def capture_outcome(function, data, worker_count):
    """Return the arrays or the error of `function`, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome = [array.tobytes() for array in function(data.within(True, 0, worker_count))]
        except InputError as error:
            outcome = str(error)
    return outcome, [str(each.message) for each in caught]


def assert_same_outcomes(data, path):
    """Compare 0 and 3 workers in training and in inference, and return the outcome of training."""

    def read_training_set(data):
        with closing(data.open(0)) as opened:
            return read(opened.sets["train"])

    for function in (lambda data: stream(data, path)[:1], read_training_set):
        expected = capture_outcome(function, data, 0)
        assert capture_outcome(function, data, 3) == expected
    return expected


def test_results_keep_their_order_and_a_failed_batch_has_none():
    mapped = Prefetcher(3).map_batches(lambda batch: 60 // (batch["index"][0] % 7), create_batches(50))
    assert [value for _, value in mapped] == [60 // (index % 7) if index % 7 else None for index in range(50)]


def test_reading_ahead_is_bounded_and_closing_ends_the_threads():
    thread_count, batches = threading.active_count(), create_batches(100)
    with closing(Prefetcher(2).map_batches(id, batches)) as mapped:
        next(mapped)
    assert next(batches)["index"] == [2 * PREFETCH_DEPTH + 1]
    assert threading.active_count() == thread_count


def test_the_rows_before_an_error_of_the_source_come_first():
    def read_batches():
        yield from create_batches(5)
        raise InputError("row 6")

    mapped = Prefetcher(2).map_batches(lambda batch: batch["index"][0], read_batches())
    assert [next(mapped)[1] for _ in range(5)] == list(range(5))
    with pytest.raises(InputError, match="row 6"):
        next(mapped)


def test_all_rows_are_read_if_the_system_rejects_threads(monkeypatch):
    def reject_thread(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", reject_thread)
    mapped = Prefetcher(2).map_batches(id, create_batches(5))
    assert [(batch["index"], value) for batch, value in mapped] == [([index], None) for index in range(5)]


def test_images(tmp_path, worker_calls):
    paths = write_images(tmp_path / "photos")
    Image.new("RGB", (1900, 1900), "red").save(paths[3])  # larger than a worker's capacity
    noise(9, 9).save(paths[6], save_all=True, append_images=[noise(9, 9).rotate(90)])
    data = sections(
        tmp_path, IMAGE_MODEL, train={"type": "images", "path": "photos", "decode_memory": "32MiB"}
    )
    arrays, messages = assert_same_outcomes(data, tmp_path / "photos")
    assert len(arrays) == 2 and "later pages or frames" in messages[0]
    assert sum(result is not None for result in worker_calls) == 2 * 28
    for path in paths[8], paths[10]:
        path.write_bytes(b"corrupt")
    assert f"{paths[8].name}: is empty, or not an image" in assert_same_outcomes(data, tmp_path / "photos")[0]


@pytest.mark.parametrize("long_clips", ["loudest", "split"])
def test_audio(tmp_path, worker_calls, long_clips):
    for index, seconds in enumerate((0.05, 0.1, 0.15, 0.5, 1.5, 0.3)):
        save_audio(tmp_path / "clips" / "ab"[index % 2] / f"{index}.wav", tone(300 + 90 * index, seconds))
    keys = {"type": "sound", "path": "clips", "sample_rate": 8000}
    keys |= {"long_clips": long_clips} if long_clips == "split" else {}
    data = sections(tmp_path, signature("800", "2"), train=keys)
    arrays, messages = assert_same_outcomes(data, tmp_path / "clips")
    assert len(arrays) == 2 and len(messages) == (long_clips == "loudest")
    assert None in worker_calls and any(worker_calls)


def test_a_table_of_file_names(tmp_path, worker_calls):
    paths = write_images(tmp_path / "photos")
    (table := tmp_path / "t.csv").write_text(
        "photo,kind\n" + "".join(f"{p},{p.parent.name}\n" for p in paths)
    )
    keys = {"type": "files", "path": "t.csv", "pictures": "photo", "label": "kind"}
    data = sections(tmp_path, IMAGE_MODEL, train=keys)
    assert len(assert_same_outcomes(data, table)[0]) == 2 and len(worker_calls) >= 2 * len(paths)
    paths[20].unlink()
    paths[9].write_bytes(b"corrupt")
    assert "row 11, column 'photo'" in assert_same_outcomes(data, table)[0]


def test_masks(tmp_path, worker_calls):
    for name in ("images", "masks"):
        (tmp_path / "pairs" / name).mkdir(parents=True)
    for index in range(12):
        (image := noise(20 + index, 30)).save(tmp_path / f"pairs/images/{index}.png")
        Image.fromarray(np.asarray(image)[..., 0] // 128 * 255).save(tmp_path / f"pairs/masks/{index}.png")
    model = replace(signature("3:96:96", "96:96:2"), pixel_labels=frozenset({"out0"}))
    data = sections(tmp_path, model, train={"type": "masks", "path": "pairs"})
    assert len(assert_same_outcomes(data, tmp_path / "pairs/images")[0]) == 2 and len(worker_calls) >= 24


def test_workers_take_only_spare_memory_and_leave_the_minimum_budget(tmp_path):
    write_images(tmp_path / "photos", 4)
    model = compiled(write_ini(tmp_path, INI))

    def create_plan(budget_bytes, threads=4):
        options = Options(threads=threads, memory_budget=budget_bytes, process_bytes=50 << 20)
        memory_options = options.memory_options(model)
        workload = training_workload(model, memory_options, ProcessGroup(), 1)
        return make_plan(model, workload, options.target(model), memory_options)

    ample = create_plan(1 << 30)
    assert ample.layout.worker_count == 4 and create_plan(1 << 30, 1).layout.worker_count == 0
    tight = create_plan(ample.smallest().layout.predicted_peak_rss_bytes)
    assert tight.fits and tight.layout.worker_count == 0
    medium = create_plan(ample.layout.predicted_peak_rss_bytes - ample.workload.worker_bytes * 3 // 2)
    assert medium.fits and medium.layout.worker_count == 2
