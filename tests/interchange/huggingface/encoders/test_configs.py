"""The files of sentence-transformers and of image processors."""

import json

import numpy as np
import pytest

from nntrainer_cli import Model
from tests.interchange.huggingface.encoders import tiny
from tests.interchange.huggingface.encoders.support import checkpoint, imported, reference
from tests.oracles import call_peer
from tests.support import nntrainer

SETTINGS, PROCESSOR = "config_sentence_transformers.json", "preprocessor_config.json"


def write_source(directory, name, files):
    source = checkpoint(directory, name)
    for file_name, content in files.items():
        (source / file_name).write_text(json.dumps(content))
    return source


def embed(source, directory):
    nntrainer("import", source, "-o", directory / "base")
    texts = [f"--text={text}" for text in tiny.TEXTS]
    nntrainer("infer", directory / "base/model.ini", *texts, "-o", directory / "y.npy")
    return np.load(directory / "y.npy").reshape(len(texts), -1)


@pytest.mark.parametrize("truncate_dim", [8, 99])
def test_truncate_dim(truncate_dim, tmp_path):
    source = write_source(tmp_path, "bert, mean", {SETTINGS: {"truncate_dim": truncate_dim}})
    expected = np.array(reference("bert, mean")["outputs"])[:, :truncate_dim]
    np.testing.assert_allclose(embed(source, tmp_path), expected, atol=1e-5)


@pytest.mark.peers
@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        {
            SETTINGS: {
                "truncate_dim": 8,
                "prompts": {"query": "a ", "document": ""},
                "default_prompt_name": "document",
            }
        },
        {
            "sentence_bert_config.json": {"do_lower_case": True},
            "tokenizer_config.json": {"do_lower_case": False},
        },
        {"sentence_bert_config.json": {}, "sentence_roberta_config.json": {"max_seq_length": 5}},
        {"1_Pooling/config.json": {"embedding_dimension": 32}},
        {
            "1_Pooling/config.json": {"embedding_dimension": 32, "pooling_mode": ["mean", "cls"]},
            SETTINGS: {"truncate_dim": 40},
        },
    ],
)
def test_embeddings_match_sentence_transformers(files, is_resaved, tmp_path):
    source = write_source(tmp_path, "bert, mean", files)
    if is_resaved:
        call_peer("configs:resave_embedder", source, tmp_path / "resaved")
        source = tmp_path / "resaved"
    np.testing.assert_allclose(
        embed(source, tmp_path), call_peer("configs:embed", source, tiny.TEXTS), atol=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompts": {"query": "a "}, "default_prompt_name": "query"}, "default_prompt_name = 'query'"),
        ({"model_type": "SparseEncoder"}, "model_type = 'SparseEncoder'"),
        ({"truncate_dim": 0}, "truncate_dim = 0"),
    ],
)
def test_unsupported_settings_are_rejected_by_name(settings, message, tmp_path):
    source = write_source(tmp_path, "bert, mean", {SETTINGS: settings})
    assert message in nntrainer("import", source, "-o", tmp_path / "base", status=2).err


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("resnet", {PROCESSOR: {"image_processor_type": "ConvNextImageProcessor"}}),
        ("dinov2", {PROCESSOR: {"size": 28, "crop_size": 21}}),
        (
            "dinov2",
            {PROCESSOR: {"size": 28, "crop_size": 21, "default_to_square": True, "do_normalize": None}},
        ),
        (
            "dinov2",
            {"processor_config.json": {"image_processor": {"size": [28, 28], "crop_size": 14}}},
        ),
    ],
)
def test_pixels_match_the_image_processor(name, files, tmp_path):
    source = write_source(tmp_path, name, files)
    paths = tiny.write_images(tmp_path / "images")[::2]
    nntrainer("import", source, "-o", tmp_path / "base")
    actual = Model.load(tmp_path / "base/model.ini").preprocess(tmp_path / "images")[::2]
    np.testing.assert_allclose(actual, call_peer("configs:preprocess_images", source, paths), atol=1e-5)


def test_a_new_head_on_a_classifier_trains_on_joined_columns(tmp_path):
    rows = (
        f"the food was very {n} and not good,service is {n} slow and not very bad,{'ab'[n % 2]}\n"
        for n in range(20)
    )
    (tmp_path / "pairs.csv").write_text("query,passage,label\n" + "".join(rows))
    options = "--label", "label", "--from", imported(tmp_path, "bert")
    nntrainer("init", tmp_path / "pairs.csv", *options, "-o", tmp_path / "out")
    nntrainer("train", model := tmp_path / "out/model.ini", "--epochs", 1)
    assert "text = query, passage" in model.read_text()
    assert len(nntrainer("infer", model, tmp_path / "pairs.csv").out.splitlines()) == 21
