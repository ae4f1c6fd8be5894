"""Computes tests/interchange/huggingface/encoders/references.json.

To rewrite it: .venv-peers/bin/python -m tests.peers.encoder_references
"""

import json
import tempfile
from pathlib import Path

import sentence_transformers
import timm
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.numpy import load_file

from tests.interchange.huggingface.encoders import tiny


def shapes_of(name, directory):
    config = tiny.MODELS[name]["config.json"]
    if name == "timm":
        blank = timm.create_model(config["architecture"], num_classes=config["num_classes"])
        return {each: list(tensor.shape) for each, tensor in blank.state_dict().items()}
    getattr(transformers, config["architectures"][0])(
        transformers.AutoConfig.for_model(**config)
    ).save_pretrained(directory)
    return {each: list(array.shape) for each, array in load_file(directory / "model.safetensors").items()}


def rounded(outputs):
    """Of a wide output, some columns."""
    return [[float(f"{x:.7g}") for x in row[:: -(-len(row) // 48)]] for row in outputs.flatten(1).tolist()]


def of_timm(directory, images):
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    size = model.pretrained_cfg["input_size"]
    return {
        "outputs": rounded(model(torch.stack(list(map(transform, images[::2]))))),
        "of noise": rounded(model(torch.from_numpy(tiny.noise(*size)))),
    }


def reference(name, directory, images):
    config = json.loads((directory / "config.json").read_text())
    if "pretrained_cfg" in config:
        return of_timm(directory, images)
    model = getattr(transformers, config["architectures"][0]).from_pretrained(directory).eval()
    if tiny.reads_text(name):
        inputs = transformers.AutoTokenizer.from_pretrained(directory)(
            tiny.texts(name), padding=True, return_tensors="pt"
        )
        result = {"tokens": inputs["input_ids"].tolist()}
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")
        inputs, result = processor(images, return_tensors="pt"), {}
    if "Classification" not in config["architectures"][0]:
        if tiny.reads_text(name):
            embedder = sentence_transformers.SentenceTransformer(str(directory))
            return result | {"outputs": rounded(embedder.encode(tiny.texts(name), convert_to_tensor=True))}
        found = model(**inputs)
        features = found.pooler_output if "resnet" in name else found.last_hidden_state[:, 0]
        return {"outputs": rounded(features)}
    logits = model(**inputs).logits
    result["outputs"] = rounded(logits)
    if name in tiny.MODELS and name != "resnet":
        torch.nn.functional.cross_entropy(logits, torch.tensor(tiny.LABELS)).backward()
        for each, parameter in model.named_parameters():
            if "embeddings" not in each:
                parameter.data -= tiny.RATE * parameter.grad
        result["after a step"] = rounded(model(**inputs).logits)
    return result


def compute_reference(name, work_directory, published_directory=None):
    """Return the entry of a tiny model or, if it is in `published_directory`, of a published one."""
    paths = tiny.write_images(work_directory / "images", 6 if published_directory else 1)
    images = list(map(Image.open, paths))
    if published_directory:
        return reference(name, published_directory, images[:2])
    shapes = shapes_of(name, work_directory / "blank")
    return reference(name, tiny.write_model(work_directory / "model", name, shapes), images) | {
        "shapes": shapes
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        found = {name: compute_reference(name, Path(work, name)) for name in tiny.MODELS}
        for name in tiny.PUBLISHED:
            directory = snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
            found[name] = compute_reference(name, Path(work, name), Path(directory))
    found["made with"] = {
        each.__name__: each.__version__ for each in (torch, transformers, sentence_transformers, timm)
    }
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in found.items())
    tiny.REFERENCES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
