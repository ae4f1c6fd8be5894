"""Each kind of model that `init` writes, exported in float32 and in int8, with and without its preprocessing."""

import numpy as np
import pytest
import soundfile
from PIL import Image

from nntrainer_cli.data.features.column_transforms import get_input_dims
from nntrainer_cli.data.sections.model_features import get_model_transforms
from nntrainer_cli.interchange.tflite.file import read_tflite
from nntrainer_cli.jobs.persistence.weights import default_weights, trained_weights
from tests.data.features.test_transforms import apply_transforms
from tests.interchange.support import infer
from tests.interchange.tflite.runtimes import RUNNERS, count_operators, create_micro_runner, predict
from tests.support import compiled, nntrainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::nntrainer_cli.errors.NNTrainerWarning")]


def write_table(path, random):
    rows = (
        f"{random.normal(5):.3f},{'abc'[n % 3]},{'' if n % 9 == 0 else n * 7 % 11},{random.normal(n % 3):.3f}"
        for n in range(90)
    )
    (path / "t.csv").write_text("\n".join(["size,kind,count,price", *rows]))
    return path / "t.csv"


def write_series(path, random):
    rows = (
        f"{np.datetime64(19000 + n, 'D')},{np.sin(n) + random.normal(0, 0.1):.3f},{random.normal():.3f}"
        for n in range(300)
    )
    (path / "s.csv").write_text("\n".join(["day,level,other", *rows]))
    return path / "s.csv"


def write_class_directories(write_sample):
    def write(path, random):
        for index in range(24):
            (directory := path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            write_sample(directory / str(index), random)
        return path / "data"

    return write


def write_log(path, random):
    np.savetxt(
        path.with_suffix(".csv"), random.normal(size=(80, 3)), "%.3f", ",", header="x,y,z", comments=""
    )


def write_image(path, random):
    Image.fromarray(random.integers(256, size=(16, 24, 3), dtype=np.uint8)).save(path.with_suffix(".png"))


def write_clip(path, random):
    soundfile.write(path.with_suffix(".wav"), random.normal(0, 0.1, 8000), 8000)


def write_masks(path, random):
    for name in ("images", "masks"):
        (path / "data" / name).mkdir(parents=True)
    for index in range(12):
        write_image(path / f"data/images/{index}", random)
        Image.fromarray(random.integers(3, size=(16, 24), dtype=np.uint8)).save(
            path / f"data/masks/{index}.png"
        )
    return path / "data"


#: The function that writes the data, and the options of `init`.
PROJECTS = {
    "table": (write_table, "--label price"),
    "forecast": (write_series, "--label level --horizon 3"),
    "steps": (write_series, "--label level,other --horizon 1..2"),
    "anomaly": (write_table, "--task anomaly"),
    "sensors": (write_class_directories(write_log), ""),
    "images": (write_class_directories(write_image), ""),
    "masks": (write_masks, ""),
    "audio": (write_class_directories(write_clip), ""),
}


def check_exports(ini, name, is_int8):
    model, path = compiled(ini), ini.with_suffix(".tflite")
    name = "forecast" if name == "steps" else name
    transforms = get_model_transforms(model.data, trained_weights(model, None).preprocessing)
    (dims,), (input_transforms,) = model.signature.inputs.values(), transforms.inputs
    raw_inputs = np.random.default_rng(1).integers(3, size=(6, *get_input_dims(input_transforms, dims))) * 1.0
    raw_inputs = {"audio": 0.1 * (raw_inputs - 1), "images": 99 * raw_inputs}.get(name, raw_inputs)
    inputs = np.empty((6, *dims), np.float32)
    apply_transforms(input_transforms, raw_inputs.copy(), inputs)
    (outputs,) = infer(ini, default_weights(model), inputs)
    outputs = outputs.reshape(6, -1)
    predictions = np.empty_like(outputs)
    apply_transforms(transforms.output, outputs.copy(), predictions)
    if name == "anomaly":
        predictions = np.mean((outputs - inputs.reshape(6, -1)) ** 2, axis=1, keepdims=True)

    for options, x, expected in [(["--with-preprocessing"], raw_inputs, predictions), ([], inputs, outputs)]:
        nntrainer("export", ini, "-o", path, "--force", *options)
        assert "TRANSPOSE" not in count_operators(path)
        for create_runner in RUNNERS:
            (actual,) = predict(create_runner, path, x, is_mask=name == "masks")
            # Only TFLite Micro rounds as we do. After float32 operators, a code at the input may differ too.
            is_exact = (
                create_runner is create_micro_runner and not options and name not in ("audio", "forecast")
            )
            tolerance = (0 if is_exact else 0.05) if is_int8 else 1e-4
            np.testing.assert_allclose(
                actual.reshape(6, -1), expected, 0, tolerance * max(1, np.abs(expected).max())
            )
    graph = read_tflite(path)
    assert (graph.inputs[0].type == "int8", graph.outputs[0].type == "int8") == (
        is_int8 and name not in ("audio", "forecast"),
        is_int8 and name != "forecast",
    )
    nntrainer("import", path, "-o", ini.parent / "imported", "--verify")


@pytest.mark.parametrize("name", PROJECTS)
def test_both_runtimes_run_the_model_of_init(name, tmp_path):
    write_data, options = PROJECTS[name]
    nntrainer(
        "init", write_data(tmp_path, np.random.default_rng(0)), "-o", tmp_path / "float", *options.split()
    )
    nntrainer("train", tmp_path / "float/model.ini", "--epochs", 3, "--threads", 1)
    check_exports(tmp_path / "float/model.ini", name, is_int8=False)
    nntrainer("quantize", tmp_path / "float/model.ini", "-o", tmp_path / "int8", "--threads", 1)
    check_exports(tmp_path / "int8/model.ini", name, is_int8=True)
