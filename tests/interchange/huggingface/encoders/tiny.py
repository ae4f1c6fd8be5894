"""Tiny encoders of each family, as Hugging Face directories.

Their weights follow from their names, so none are kept.
"""

import json
import math
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from nntrainer_cli.ops import random

REFERENCES = Path(__file__).with_name("references.json")
WORDS = [
    "the",
    "a",
    "food",
    "was",
    "is",
    "good",
    "bad",
    "not",
    "very",
    "slow",
    "and",
    "service",
    "##s",
    "##ly",
    "cafe",
]
TEXTS = [
    "The food was GOOD",
    "bad",
    "Café service is not very slowly [PAD] good, and the foods was a very bad food",
    "",
]
CLASSES = ["sour", "so-so", "sweet, very"]
LABELS = [2, 0, 1, 0]
#: Of one step of plain gradient descent.
RATE = 0.05
PUBLISHED = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "facebook/dinov2-small",
    "timm/resnet18.a1_in1k",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)

_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT = _BLOCKS | {
    "model_type": "bert",
    "vocab_size": 40,
    "intermediate_size": 48,
    "max_position_embeddings": 26,
}
_VIT = _BLOCKS | {"model_type": "vit", "intermediate_size": 48, "image_size": [16, 24], "patch_size": 8}
_DINO = _BLOCKS | {"model_type": "dinov2", "image_size": 35, "patch_size": 7, "mlp_ratio": 2}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "depths": [1, 3]}
_STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_STRETCHED = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 24}}
_CROPPED = _STATISTICS | {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 25},
    "crop_size": {"height": 21, "width": 21},
}
_BY_SHARE = _STATISTICS | {
    "feature_extractor_type": "ConvNextFeatureExtractor",
    "size": 32,
    "crop_pct": 0.8,
    "resample": 3,
}


def _of(config, name, **more):
    labels = {"id2label": dict(enumerate(CLASSES))} if "Classification" in name else {}
    return {"config.json": config | {"architectures": [name], **labels, **more}}


def _pooled(*kinds, **pooling):
    modules = zip(("Transformer", "Pooling", *kinds), ("", "1_Pooling", "2_Normalize"), strict=False)
    return {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (kind, path) in enumerate(modules)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": False}
        | {f"pooling_mode_{mode}": on for mode, on in pooling.items()},
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": False},
    }


_DISTIL = {"model_type": "distilbert", "dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48}
_TIMM = {"input_size": [3, 32, 32], "crop_pct": 0.8, "interpolation": "bicubic", "crop_mode": "squash"}
#: The JSON files of each.
MODELS = {
    "bert": _of(_BERT, "BertForSequenceClassification"),
    "bert, pretrained": _of(_BERT, "BertForMaskedLM", hidden_act="gelu_new"),
    "bert, mean": _of(_BERT, "BertModel") | _pooled("Normalize", mean_tokens=True),
    "bert, three poolings": _of(_BERT, "BertModel")
    | _pooled(cls_token=True, max_tokens=True, mean_sqrt_len_tokens=True),
    "roberta": _of(_BERT, "RobertaForSequenceClassification", model_type="roberta", pad_token_id=1),
    "xlm-roberta": _of(_BERT, "XLMRobertaModel", model_type="xlm-roberta", pad_token_id=1, type_vocab_size=1),
    "distilbert": _of(
        _DISTIL, "DistilBertForSequenceClassification", vocab_size=40, max_position_embeddings=24
    ),
    "vit": _of(_VIT, "ViTForImageClassification") | {"preprocessor_config.json": _STRETCHED},
    "vit, bare": _of(_VIT, "ViTModel", qkv_bias=False) | {"preprocessor_config.json": _STRETCHED},
    "dinov2": _of(_DINO, "Dinov2ForImageClassification") | {"preprocessor_config.json": _CROPPED},
    "dinov2, bare": _of(_DINO, "Dinov2Model", image_size=14) | {"preprocessor_config.json": _CROPPED},
    "resnet": _of(
        _RESNET, "ResNetForImageClassification", hidden_sizes=[16, 32], downsample_in_bottleneck=True
    )
    | {"preprocessor_config.json": _BY_SHARE},
    "resnet, basic": _of(_RESNET, "ResNetModel", hidden_sizes=[8, 16], layer_type="basic")
    | {"preprocessor_config.json": _BY_SHARE},
    "timm": {
        "config.json": {
            "architecture": "resnet18",
            "num_classes": 3,
            "label_names": CLASSES,
            "pretrained_cfg": _TIMM,
        }
    },
}


def reads_text(name):
    return any(word in name for word in ("bert", "MiniLM"))


def texts(name):
    """RoBERTa gives a padding token in the middle of a text no position, which is not imitated."""
    return [text.replace("[PAD]", "") for text in TEXTS] if "roberta" in name else TEXTS


def values(name, shape):
    draws = random.normal(random.make_key(name), 0, math.prod(shape)).astype(np.float32).reshape(shape)
    if len(shape) > 1:
        return draws * np.float32(
            0.5 if "embeddings" in name and len(shape) < 4 else math.prod(shape[1:]) ** -0.5
        )
    return np.asarray(draws * np.float32(0.1) + name.endswith(("weight", "running_var", "lambda1")))


def noise(*shape):
    return random.normal(random.make_key("noise"), 0, math.prod(shape)).astype(np.float32).reshape(1, *shape)


def write_model(directory, name, shapes, changes=None):
    """`changes` has fields to replace, by file."""
    for file, content in MODELS[name].items():
        (directory / file).parent.mkdir(parents=True, exist_ok=True)
        changed = (changes or {}).get(file)
        (directory / file).write_text(
            json.dumps(content | changed if isinstance(changed, dict) else changed or content)
        )
    if reads_text(name):
        special = ["[CLS]", "[PAD]"] if "roberta" in name else ["[PAD]", "[CLS]"]
        (directory / "vocab.txt").write_text("\n".join([*special, "[UNK]", "[SEP]", "[MASK]", *WORDS, ""]))
        (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
    save_file({each: values(each, shape) for each, shape in shapes.items()}, directory / "model.safetensors")
    return directory


def write_images(directory, scale=1):
    """Of smooth waves, wide and tall, in the order of LABELS."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, (height, width) in enumerate([(50, 77), (64, 41), (40, 40), (19, 30)]):
        y, x, colour = np.ogrid[: height * scale, : width * scale, :3]
        pixels = 128 + 60 * np.sin(x / (3 + index) + colour) + 60 * np.cos(y / (2 + colour) + index)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    return sorted(directory.iterdir())
