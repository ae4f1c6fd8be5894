"""A tiny trained model for each task, with files to predict for."""

import shutil
from contextlib import chdir
from dataclasses import replace
from functools import partial

import numpy as np

from tests.data import box_formats
from tests.interchange.huggingface.encoders.support import imported
from tests.released.projects import MODEL_FILE, PROJECTS
from tests.scaffold.pairs import draw_matches, draw_pairs, write_table
from tests.scaffold.test_tagging import format_columns
from tests.support import nntrainer, write_ini

TWO_INPUTS = """
    [Model]
    loss = mse
    save_path = model.safetensors
    [Optimizer]
    type = sgd
    learning_rate = 0.1
    [train_set]
    type = numpy
    path = ../train.npz
    [left]
    type = input
    input_shape = 2
    [right]
    type = input
    input_shape = 3
    [both]
    type = concat
    input_layers = left, right
    axis = 3
    [out]
    type = fully_connected
    unit = 1
"""


def _train_model(*init_arguments):
    if init_arguments:
        nntrainer("init", *init_arguments, "-o", "model")
    nntrainer("train", MODEL_FILE, "--epochs=1", "--threads=1")


def _create_project(project, directory):
    shutil.rmtree(directory)
    project.write_inputs(directory)
    with chdir(directory):
        if not project.model_text:
            nntrainer(
                *project.get_init_command(), *(f"--set={each}" for each in project.tiny_overrides.split())
            )
        _train_model()
    path = directory / project.inference_input
    if path.suffix == ".npz":  # The server takes no compressed archive.
        np.savez(path, **dict(np.load(path)))
    return sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]


def _create_int8(directory):
    inputs = _create_project(PROJECTS["table_classification"], directory)
    (directory / "model").rename(directory / "float")
    nntrainer("quantize", directory / "float/model.ini", "-o", directory / "model", "--threads=1")
    return inputs


def _create_multistep_forecast(directory):
    project = PROJECTS["forecast"]
    options = project.options.replace("--horizon 2", "--horizon 1..3")
    return _create_project(replace(project, options=options), directory)


def _create_detector(directory):
    box_formats.write_roboflow_yolo(directory / "data")
    with chdir(directory):
        _train_model("data", "--set=input.input_shape=3:32:32")
    return sorted((directory / "data/train/images").iterdir())


def _create_tagger(directory):
    (directory / "words.txt").write_text(format_columns())
    (path := directory / "new.csv").write_text(
        f"text\nthe food was very good\n{'the cafe is slow ' * 100}\nbad\n"
    )
    with chdir(directory):
        _train_model("words.txt")
    return [path]


def _create_pair_classifier(directory):
    rows = [(*texts, "same" if shared > 3 else "different") for *texts, shared in draw_pairs(40)]
    write_table(directory / "pairs.csv", "text_a,text_b,label", rows)
    with chdir(directory):
        _train_model("pairs.csv")
    return [write_table(directory / "new.csv", "text_a,text_b", [row[:2] for row in rows[:3]])]


def _create_bi_encoder(directory):
    write_table(directory / "pairs.csv", "query,answer", pairs := draw_matches(30))
    with chdir(directory):
        _train_model("pairs.csv", "--task=similarity", "--from", imported(directory, "bert, mean"))
    return [write_table(directory / "new.csv", "query,answer", pairs[:3])]


def _create_two_inputs(directory):
    random = np.random.default_rng(0)
    arrays = {"left": random.normal(size=(8, 2)), "right": random.normal(size=(8, 3))}
    np.savez(directory / "train.npz", **arrays, y=random.normal(size=(8, 1)))
    np.savez(directory / "new.npz", **arrays)
    (directory / "model").mkdir()
    write_ini(directory / "model", TWO_INPUTS)
    with chdir(directory):
        _train_model()
    return [directory / "new.npz"]


_PROJECT_NAMES = (
    *(
        "table_classification",
        "table_regression",
        "grouped_windows",
        "forecast",
        "anomaly",
        "text",
        "text_encoder",
    ),
    *("images", "audio", "masks", "file_table", "several_heads", "multi_label", "array_classification"),
)
#: Each trains `MODEL_FILE` in an empty directory, and returns the inputs for `infer`.
MODELS = {name: partial(_create_project, PROJECTS[name]) for name in _PROJECT_NAMES} | {
    "int8": _create_int8,
    "multistep_forecast": _create_multistep_forecast,
    "detector": _create_detector,
    "tagger": _create_tagger,
    "pair_classifier": _create_pair_classifier,
    "bi_encoder": _create_bi_encoder,
    "two_inputs": _create_two_inputs,
}
