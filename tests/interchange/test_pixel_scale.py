"""Every command feeds an imported image model at the scale that its file states, or asks for the scale."""

import flatbuffers
import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image

from nntrainer_cli.config.ini import read_ini
from tests.interchange.support import Graph
from tests.support import nntrainer

COLOUR = np.array([10, 120, 250])
IMAGENET_INPUT = (COLOUR / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]


@pytest.fixture
def photos(tmp_path):
    for name in ("a", "b"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(4):
            Image.new("RGB", (6 + index, 5), tuple(COLOUR)).save(tmp_path / "photos" / name / f"{index}.png")
    return tmp_path / "photos"


def build_metadata(mean, std):
    """Return a TFLITE_METADATA buffer with `NormalizationOptions` for the first input."""
    builder = flatbuffers.Builder()

    def add_table(offsets, union_type=0):
        builder.StartObject(5)
        for field_index, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field_index, offset, 0)
        builder.PrependUint8Slot(0, union_type, 0)
        return builder.EndObject()

    options = add_table(dict(enumerate(builder.CreateNumpyVector(np.float32(each)) for each in (mean, std))))
    table = add_table({1: options}, union_type=1)
    for field_index in (4, 2, 3):  # process_units, input_tensor_metadata, subgraph_metadata
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(table)
        table = add_table({field_index: builder.EndVector()})
    builder.Finish(table, b"M001")
    return np.frombuffer(builder.Output(), np.uint8)


def write_tflite(directory, quantization=None, normalization=None):
    """Write a model whose outputs are the means of its input's channels."""
    from tests.interchange.tflite.lite import Lite, schema, serialize  # skips without LiteRT

    t = Lite((4, 4, 3))
    if quantization:
        t.grid(0, *quantization)
    x, identity = t.DEQUANTIZE(0) if quantization else 0, np.eye(3).reshape(3, 1, 1, 3)
    x = t.CONV_2D(x, identity, np.zeros(3), Conv2D={"strideH": 1, "strideW": 1})
    content = t.content(t.MEAN(x, [1, 2], Reducer={}))
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    if normalization:
        model.metadata = [schema.MetadataT("TFLITE_METADATA", len(model.buffers))]
        model.buffers.append(schema.BufferT(build_metadata(*normalization)))
    (directory / "m.tflite").write_bytes(serialize(model, b"TFL3"))
    return directory / "m.tflite"


def write_onnx(directory, element=TensorProto.FLOAT):
    g = Graph((3, 4, 4), element=element)
    x = g.Conv(g.Cast("x0", to=TensorProto.FLOAT), np.eye(3).reshape(3, 3, 1, 1))
    return g.save(directory / "m.onnx", g.Flatten(g.GlobalAveragePool(x)))


def infer_outputs(model, data):
    nntrainer("infer", model, data, "--output", output := model.with_name("outputs.npy"))
    outputs = np.load(output).reshape(-1)
    output.unlink()
    return outputs


def assert_every_command_feeds(expected, source, photos, *options):
    directory = photos.parent
    nntrainer("import", source, "-o", directory / "imported", "--no-verify", *options)
    np.save(directory / "bytes.npy", np.broadcast_to(COLOUR, (1, 4, 4, 3)).astype(np.uint8))
    np.save(directory / "floats.npy", np.broadcast_to(expected, (1, 4, 4, 3)).astype(np.float32))
    for data in (photos / "a/0.png", directory / "bytes.npy", directory / "floats.npy"):
        np.testing.assert_allclose(infer_outputs(directory / "imported/model.ini", data), expected, atol=1e-3)
    nntrainer("init", photos, "--from", directory / "imported", "-o", directory / "run")
    keys = read_ini(directory / "run/model.ini")["train_set"]
    mean, std = (np.array(keys.text(key).split(","), float) for key in ("mean", "std"))
    np.testing.assert_allclose((COLOUR / 255 - mean) / std, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("quantization", "normalization", "expected"),
    [
        (("int8", 1.0, -128), None, COLOUR),
        (("int8", 1 / 255, -128), None, COLOUR / 255),
        (("uint8", 1 / 128, 128), None, COLOUR / 127.5 - 1),
        (("int8", 0.018658, -14), None, IMAGENET_INPUT),
        (None, ([1, 2, 3], [10, 20, 30]), (COLOUR - [1, 2, 3]) / [10, 20, 30]),
        (("uint8", 0.012566, 131), ([127], [128]), (COLOUR - 127) / 128),
        (("uint8", 1 / 128, 128), ([0], [1]), COLOUR / 127.5 - 1),
    ],
)
def test_a_tflite_file_states_the_scale(quantization, normalization, expected, photos):
    assert_every_command_feeds(expected, write_tflite(photos.parent, quantization, normalization), photos)


def test_a_uint8_input_takes_pixels_unchanged(photos):
    assert_every_command_feeds(COLOUR, write_onnx(photos.parent, TensorProto.UINT8), photos)


@pytest.mark.parametrize(("text", "expected"), [("-1..1", COLOUR / 127.5 - 1), ("imagenet", IMAGENET_INPUT)])
def test_the_option_states_the_scale(text, expected, photos):
    assert_every_command_feeds(expected, write_onnx(photos.parent), photos, "--pixel-scale", text)


@pytest.mark.parametrize(
    "write_model",
    [
        write_onnx,
        write_tflite,
        lambda directory: write_tflite(directory, ("int8", 0.58, 83)),
        lambda directory: write_tflite(directory, ("int16", 1 / 32767, 0)),
    ],
)
def test_an_unknown_scale_is_asked_for(write_model, photos, tmp_path):
    nntrainer("import", write_model(tmp_path), "-o", imported := tmp_path / "imported", "--no-verify")
    assert "--pixel-scale" in nntrainer("infer", imported / "model.ini", photos, status=2).err
    init = ("init", photos, "--from", imported, "-o", tmp_path / "run")
    assert "--set train_set.mean=" in nntrainer(*init, status=2).err
    nntrainer(*init, "--set", "train_set.mean=0.5", "--set", "train_set.std=0.5")
    nntrainer("train", tmp_path / "run/model.ini", "--epochs", 1, "--threads", 1)
    nntrainer("infer", tmp_path / "run/model.ini", photos)


def test_invalid_scales_are_rejected(tmp_path):
    g, output = Graph((4,)), ("-o", tmp_path / "out")
    source = g.save(tmp_path / "m.onnx", g.Tanh("x0"))
    assert "image input" in nntrainer("import", source, *output, "--pixel-scale", "0..1", status=2).err
    assert "MIN..MAX" in nntrainer("import", source, *output, "--pixel-scale", "1..0", status=2).err


def test_corrupt_metadata_is_rejected(tmp_path):
    source = write_tflite(tmp_path, normalization=([0], [0]))
    assert "positive std" in nntrainer("import", source, "-o", tmp_path / "out", status=2).err
