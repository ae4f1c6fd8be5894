"""An exported int8 body runs one sample at a time, and a float32 head or adapters learn from its embeddings."""

import ctypes

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntrainer_cli import Model
from tests.compiler.int8.support import write_model
from tests.interchange.c.support import assert_close, export
from tests.interchange.c.test_int8 import Library, draw_samples, infer_in_python
from tests.layers.cases import section
from tests.support import needs_native

pytestmark = needs_native

BODY = "x input input_shape=3:12:10 q=A; conv conv2d filters=8 kernel_size=3,3 activation=relu q=C; "
POOL = "pool pooling2d pooling=global_max flatten=true; "
HEAD = "out fully_connected unit=3 activation=softmax"
MODELS = {
    "head": BODY + POOL + "drop dropout dropout_rate=0.2; " + HEAD,
    "adapter": BODY + POOL + "hidden fully_connected unit=6 lora_rank=2 q=B; " + HEAD,
    "second input": BODY + POOL + "y input input_shape=1:1:5; both concat from=pool,y axis=3; " + HEAD,
    "image": BODY + "more conv2d filters=2 kernel_size=3,3 stride=3,3 q=B flatten=true; " + HEAD,
}


def write_trainable_model(directory, name, settings=""):
    ini, weights = write_model(directory, MODELS[name], f"loss=cross {settings}", batch_size=4)
    ini.write_text(ini.read_text() + section("optimizer", "type=adam learning_rate=0.003"))
    return ini, weights


@pytest.mark.parametrize(
    ("name", "settings", "target"),
    [
        ("head", "", "portable"),
        ("head", "online_updates=plain micro_batch=3", "portable"),
        ("adapter", "", "portable"),
        ("second input", "", "portable"),
        pytest.param("image", "", "host", marks=pytest.mark.slow),
    ],
)
def test_inputs_and_embeddings_give_the_updates_of_python(name, settings, target, tmp_path):
    ini, weights = write_trainable_model(tmp_path, name, settings)
    project = export(ini, "--weights", weights, "--threads", 1, target=target)
    library, samples = Library(project), draw_samples(project, 39)
    labels = np.eye(3, dtype="<f4")[np.arange(len(samples)) % 3]
    np.hstack([samples, labels]).tofile(tmp_path / "stream.dat")
    project.build().model("train", tmp_path / "stream.dat", "-o", tmp_path / "inputs.state", "--epochs", 1)

    size = int(library.header.partition("} model_embedding")[0].rpartition("[")[2].partition("]")[0])
    embeddings = np.empty((len(samples), size), np.uint8)
    for sample, embedding in zip(samples, embeddings, strict=True):
        assert library.call("embed", sample, embedding) == 0
    assert library.call("embed", samples[0] * np.nan, embeddings[0].copy()) == 2
    for first in range(0, len(samples), 4):
        arrays = (
            x.ctypes.data_as(ctypes.c_void_p) for x in (library.arena, embeddings[first:], labels[first:])
        )
        count = ctypes.c_size_t(min(4, len(samples) - first))
        assert library.functions.model_train_embeddings(*arrays, count, None) == 0
    assert library.call("save", np.zeros(1, np.uintp)) == 0
    state = (tmp_path / "inputs.state").read_bytes()
    assert library.arena[: len(state)].tobytes() == state

    learned = tmp_path / "learned.safetensors"
    project.model("convert", tmp_path / "inputs.state", "-o", learned)
    model = Model.load(ini, threads=1).load_weights(weights)
    parts = np.split(samples, np.cumsum([np.prod(shape) for shape in model.input_shapes.values()]), axis=1)
    inputs = [x.reshape(-1, *shape) for x, shape in zip(parts, model.input_shapes.values(), strict=False)]
    model.learn(inputs if len(inputs) > 1 else inputs[0], labels)
    model.save(tmp_path / "python.safetensors")
    assert_close(load_file(learned), load_file(tmp_path / "python.safetensors"), 1e-5)
    assert abs(load_file(learned)["out:weight"] - load_file(weights)["out:weight"]).max() > 1e-4
    expected = infer_in_python(ini, learned, samples)
    np.testing.assert_allclose(project.infer(samples, "--weights", learned), expected, atol=1e-6)


def test_the_batch_size_does_not_multiply_the_activations_of_the_body(tmp_path):
    ini, weights = write_trainable_model(tmp_path, "head")
    ini.write_text(ini.read_text().replace("3:12:10", "3:40:40"))
    small, large = (
        export(ini, "--weights", weights, "--batch-size", size, directory=f"c{size}").metadata["arena_bytes"]
        for size in (1, 32)
    )
    assert large - small <= 32 * (8 + 4 * (3 + 1)) + 128  # an embedding, and the guard's record of a sample
