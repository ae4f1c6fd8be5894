"""Weight files in each format, checkpoints, an ONNX import, a plug-in and a memory baseline of one small model."""

import json
import shutil
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

STORAGES = ("FP32", "FP16", "QINT8", "Q4_0")
#: The settings of each run that is stopped in the middle of its second epoch.
STOPPED = {
    "plain": [],
    "half": ["--set=model.model_tensor_type=FP16-FP16"],
    "parts": ["--set=model.micro_batch=3", "--set=model.micro_batch_statistics=true"],
}
PORTABLE = ["--engine", "numpy", "--threads", "1"]

TABLE = """[Model]
epochs = 3
batch_size = 8
loss = cross
[Optimizer]
type = adam
learning_rate = 0.02
[train_set]
type = csv
path = table.csv
label = kind
normalize = true
valid_split = 0.2
[hidden]
type = fully_connected
input_shape = 1:1:4
unit = 16
[norm]
type = batch_normalization
momentum = 0.5
activation = relu
[classes]
type = fully_connected
unit = 3
activation = softmax
"""
PLUGIN = """[Model]
epochs = 2
batch_size = 8
[Optimizer]
type = signum
learning_rate = 0.01
[train_set]
type = csv
path = table.csv
label = kind
[hidden]
type = fully_connected
input_shape = 1:1:4
unit = 5
[bend]
type = prelu
[classes]
type = fully_connected
unit = 3
activation = softmax
[loss]
type = huber
"""


def write_inputs(directory):
    random = np.random.default_rng(0)
    rows = ["a,b,c,d,kind"]
    for index in range(45):
        values = random.normal(size=4) * (1, 5, 0.1, 2) + (index % 3, 20, 0, -(index % 3))
        rows.append(",".join([*(f"{value:.3f}" for value in values), ("oak", "ash", "élm")[index % 3]]))
    (directory / "table.csv").write_text("\n".join(rows) + "\n", encoding="utf-8")
    (directory / "table.ini").write_text(TABLE)
    (directory / "plugin.ini").write_text(PLUGIN)
    np.save(directory / "pictures.npy", random.normal(size=(3, 2, 5, 5)).astype(np.float32))
    constants = {"filter": (3, 2, 3, 3), "matrix": (27, 4), "bias": (4,)}
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["x", "filter"], ["mapped"], "conv"),
            helper.make_node("Relu", ["mapped"], ["bent"], "relu"),
            helper.make_node("Flatten", ["bent"], ["flat"], "flatten"),
            helper.make_node("Gemm", ["flat", "matrix", "bias"], ["y"], "head"),
        ],
        "small",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 2, 5, 5])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 4])],
        [numpy_helper.from_array(random.normal(size=s).astype("f"), name) for name, s in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, directory / "small.onnx")


def write_weight_files(release, directory):
    run = partial(release.run_command, directory)
    outputs = {}

    def record_predictions(name, *arguments):
        run("infer", *arguments, *PORTABLE, "--output", "outputs.npy")
        outputs[name] = np.load(directory / "outputs.npy")[:4].tolist()
        (directory / "outputs.npy").unlink()

    directory.mkdir()
    write_inputs(directory)
    shutil.copy(release.path / "examples/plugin.py", directory / "plugin.py")
    for name, options in STOPPED.items():
        run("train", "table.ini", *PORTABLE, *options, "--save", f"{name}.bin", "--steps", "7")
        run("train", "table.ini", *PORTABLE, *options, "--save", f"{name}-unbroken.safetensors")
        (directory / f"{name}-unbroken.safetensors.ckpt").unlink()
    for name in (f"{storage}.{suffix}" for storage in STORAGES for suffix in ("bin", "safetensors")):
        run(
            "export",
            "table.ini",
            "--weights=plain-unbroken.safetensors",
            "--quantize",
            name.split(".")[0],
            "-o",
            name,
        )
        record_predictions(name, "table.ini", "table.csv", "--weights", name)
    run("export", "table.ini", "-o", "compiled.ini")
    run("import", "small.onnx", "-o", "imported")
    (directory / "small.onnx").unlink()
    record_predictions("imported", "imported/model.ini", "pictures.npy")
    run("train", "plugin.ini", *PORTABLE, "--plugin", "plugin.py", "--save", "plugin.safetensors")
    record_predictions(
        "plugin", "plugin.ini", "table.csv", "--plugin", "plugin.py", "--weights", "plugin.safetensors"
    )
    (directory / "memory.json").write_text(run("inspect-memory", "table.ini", *PORTABLE, "--json"))
    (directory / "outputs.json").write_text(json.dumps(outputs) + "\n")
