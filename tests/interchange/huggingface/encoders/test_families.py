"""Each family against the numbers that references.json records."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nntrainer_cli import Model
from nntrainer_cli.interchange.huggingface.family import all_families, families
from tests.interchange.huggingface.encoders import tiny
from tests.interchange.huggingface.encoders.support import assert_outputs, checkpoint, imported, reference
from tests.support import needs_native, nntrainer, write_ini

TINY = [name for name in tiny.MODELS if name != "timm"]


def inputs_of(name, path):
    """Texts as Transformers pads them, and further, or images as the stored preprocessing has them."""
    model = Model.load(path)
    if not tiny.reads_text(name):
        return model.preprocess(tiny.write_images(path.parent / "pictures")[0].parent)
    tokens, width = np.array(reference(name)["tokens"]), model.input_shapes["tokens"][2]
    if width < tokens.shape[1]:  # cut as sentence-transformers does, before the end token
        tokens[2, width - 1] = tokens[3, 1]
    return np.pad(tokens, [(0, 0), (0, width)], constant_values=tokens[3, -1])[:, :width]


def test_every_family_has_a_reference():
    kinds = {files["config.json"].get("model_type", "timm_wrapper") for files in tiny.MODELS.values()}
    assert {kind.replace("-", "_") for kind in kinds} == all_families().keys() - families().keys()


@pytest.mark.parametrize("name", TINY)
def test_outputs(name, engine, tmp_path):
    path = imported(tmp_path, name)
    model = Model.load(path, {"model.batch_size": 3}, engine=engine)
    assert_outputs(model.infer(inputs_of(name, path)), reference(name)["outputs"])
    assert len(path.read_text().splitlines()) < (250 if "resnet" in name else 130)


@needs_native
def test_timm(tmp_path):
    """Not on the tall images, which Pillow may stretch down first, and so round otherwise."""
    images = tiny.write_images(tmp_path / "pictures")[::2]
    found = nntrainer("infer", imported(tmp_path, "timm"), *images, "--format", "jsonl").out.splitlines()
    expected = reference("timm")["outputs"]
    assert_outputs([json.loads(line)["outputs"] for line in found], expected)
    assert [json.loads(line)["class"] for line in found] == [tiny.CLASSES[np.argmax(row)] for row in expected]


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "vit", "dinov2"])
def test_a_step_of_training(name, engine, tmp_path):
    inputs = inputs_of(name, imported(tmp_path, name))
    text = "[Model]\nextends = base/model.ini\nbatch_size = 4\nloss = cross_softmax\nfreeze = embeddings.*\n"
    path = write_ini(tmp_path, f"{text}[Optimizer]\ntype = sgd\nlearning_rate = {tiny.RATE}\n")
    model = Model.load(path, engine=engine)
    model.train(inputs, np.array(tiny.LABELS))
    shares = np.exp(reference(name)["after a step"])
    assert_outputs(model.infer(inputs), shares / shares.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("name", ["bert, three poolings", "roberta", "dinov2"])
def test_onnx_export_and_the_way_back(name, tmp_path):
    from tests.interchange.support import infer, runtime_of

    inputs = inputs_of(name, path := imported(tmp_path, name))
    nntrainer("export", path, "-o", tmp_path / "model.onnx")
    x = inputs.reshape(4, *inputs.shape[1:-1] or (1, 1), -1).astype("f")
    assert_outputs(runtime_of(tmp_path / "model.onnx")(x)[0], reference(name)["outputs"])
    nntrainer("import", tmp_path / "model.onnx", "-o", back := tmp_path / "back", "--verify")
    assert "multi_head_attention" in (back / "model.ini").read_text()
    outputs = infer(back / "model.ini", back / "model.safetensors", x)
    assert_outputs(outputs[0], reference(name)["outputs"])


@pytest.mark.parametrize("name", ["bert", "dinov2", "resnet"])
def test_quantising_on_import(name, tmp_path):
    path = imported(tmp_path, name, "--quantize", "Q8_0")
    assert "Q8_0" in path.read_text()
    assert_outputs(Model.load(path).infer(inputs_of(name, path)), reference(name)["outputs"], 0.1)


def test_older_names_and_the_same_class_twice(tmp_path):
    source = checkpoint(
        tmp_path, "bert", {"config.json": {"id2label": {"0": "crane", "1": "owl", "2": "crane"}}}
    )
    tensors = load_file(source / "model.safetensors") | {"bert.embeddings.position_ids": np.arange(26)[None]}
    older = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for n, x in tensors.items()
    }
    save_file(older, source / "model.safetensors")
    nntrainer("import", source, "-o", tmp_path / "base")
    model = Model.load(path := tmp_path / "base/model.ini")
    assert_outputs(model.infer(inputs_of("bert", path)), reference("bert")["outputs"])
    assert model.preprocessing["classes"] == ["crane (0)", "owl", "crane (2)"]


PROCESSOR, POOLING = "preprocessor_config.json", "1_Pooling/config.json"
DENSE = [{"type": f"models.{kind}", "path": ""} for kind in ("Transformer", "Pooling", "Dense")]


@pytest.mark.parametrize(
    ("name", "file", "changes", "message"),
    [
        ("bert", "", {"position_embedding_type": "relative_key"}, "position_embedding_type = 'relative_key'"),
        ("bert", "", {"is_decoder": True}, "is_decoder = True: not supported"),
        ("bert", "", {"architectures": ["BertForQuestionAnswering"]}, "its head is not supported"),
        ("bert", "", {"id2label": {"1": "a"}}, "expected a name for each number"),
        ("bert", "", {"num_hidden_layers": 1}, "has no place for encoder.layer.1."),
        ("bert", "", {"max_position_embeddings": 9}, "has shape (26, 32), and its config says (9, 32)"),
        ("bert", "", {"num_attention_heads": 5}, "must divide the width, 32"),
        (
            "bert, mean",
            POOLING,
            {"pooling_mode_lasttoken": True},
            "pooling_mode_lasttoken = True: not supported",
        ),
        ("bert, mean", "modules.json", DENSE, "the modules Transformer, Pooling, Dense are not supported"),
        ("bert, mean", "sentence_bert_config.json", {"config_args": {"a": 1}}, "config_args = {'a': 1}"),
        ("bert, mean", "sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task = "),
        ("vit", PROCESSOR, {"image_processor_type": "ViTHybridImageProcessor"}, "image_processor_type = "),
        ("vit", PROCESSOR, {"size": 16, "default_to_square": False}, "size = 16"),
        ("dinov2", "", {"use_swiglu_ffn": True}, "use_swiglu_ffn = True: not supported"),
        ("dinov2", "", {"image_size": 70}, "does not fit the positions"),
        ("dinov2", PROCESSOR, {"do_center_crop": False}, "a 'crop_size' that is cut from it"),
        ("vit", PROCESSOR, {"resample": 1}, "resample = 1"),
        ("vit", PROCESSOR, {"do_pad": True}, "do_pad = True: not supported"),
        ("vit", PROCESSOR, {"image_std": [1, 0, 1]}, "image_std = [1, 0, 1]"),
        ("vit", PROCESSOR, {"size": {"longest_edge": 9}}, "expected a size in pixels"),
        ("resnet", "", {"depths": [1, 10**9]}, "at most 20000 layers"),
        ("resnet", "", {"depths": [1]}, "hidden_sizes has 2 stages"),
    ],
)
def test_what_would_be_ignored_is_rejected_by_name(name, file, changes, message, tmp_path):
    source = checkpoint(tmp_path, name, {file or "config.json": changes})
    assert message in nntrainer("import", source, "-o", tmp_path / "base", status=2).err
    assert not (tmp_path / "base").exists()


def test_another_of_timms_architectures_is_rejected(tmp_path):
    tiny.write_model(tmp_path, "timm", {}, {"config.json": {"architecture": "resnet50d"}})
    assert (
        "architecture = 'resnet50d'" in nntrainer("import", tmp_path, "-o", tmp_path / "base", status=2).err
    )


@pytest.mark.parametrize(
    ("name", "file", "corrupt", "message"),
    [
        ("bert", "model.safetensors", lambda data: data[:-9], "model.safetensors: "),
        ("bert", "model.safetensors", lambda data: b"\xff" * 8 + data[8:], "model.safetensors: "),
        ("vit", "model.safetensors", lambda data: data[:-4] + b"\xff" * 4, "NaN"),
        ("bert", "config.json", lambda data: data[:-1], "config.json: not valid JSON"),
        (
            "bert",
            "config.json",
            lambda data: data.replace(b": 40", b": 16000000"),
            "its config says (16000000, 32)",
        ),
        ("bert", "vocab.txt", lambda data: b"", "has no line '[PAD]'"),
        ("bert", "tokenizer.json", lambda data: b"{}", "not a valid tokenizer"),
        ("bert, mean", "modules.json", lambda data: b"[1]", "expected a list of modules"),
        ("dinov2", PROCESSOR, lambda data: b"[" * 100_000, "not valid JSON"),
        (
            "dinov2",
            PROCESSOR,
            lambda data: data.replace(b": 21", b": 9999").replace(b": 25", b": 9999"),
            "patches",
        ),
        ("bert", "vocab.txt", None, "at most 256 MiB"),
        ("vit", "config.json", None, "at most 256 MiB"),
    ],
)
def test_corrupt_and_oversized_files(name, file, corrupt, message, tmp_path):
    path = checkpoint(tmp_path, name) / file
    if corrupt:
        path.write_bytes(corrupt(path.read_bytes() if path.exists() else b""))
    else:
        os.truncate(path, 1 << 30)
    assert message in nntrainer("import", path.parent, "-o", tmp_path / "base", status=2).err
    assert not list(tmp_path.glob("base/*"))
