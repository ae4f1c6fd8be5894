"""Drawn models, data and options: each job stays inside its stated minimum budget, and inside larger budgets.

`NNTRAINER_CASES=200 pytest -m slow -s tests/memory/test_stated_minimum.py` tries many, and shows the room left.
"""

import os
import random
import re

import numpy as np
import pytest

from tests.interchange.huggingface.decoders import support as language_support
from tests.interchange.huggingface.decoders import tiny as tiny_language
from tests.interchange.huggingface.encoders import support as encoder_support
from tests.interchange.huggingface.encoders import tiny as tiny_encoders
from tests.jobs.test_text_encoders import write_table
from tests.support import (
    at_minimum,
    get_stated_minimum,
    measured,
    needs_native,
    nntrainer,
    nntrainer_process,
    write_ini,
)

pytestmark = [needs_native, pytest.mark.slow]
CASE_COUNT = int(os.environ.get("NNTRAINER_CASES", 3))


def dense(draw, depth):
    width = draw.choice([16, 96, 256])
    layer = f"type = fully_connected\nunit = {width}\nactivation = {draw.choice(['relu', 'tanh', 'gelu'])}\n"
    return (1, 1, 24), "".join(f"[fc{n}]\n{layer}" for n in range(6 * depth))


def residual(draw, depth):
    conv = f"type = conv2d\nfilters = {draw.choice([6, 16, 32])}\nkernel_size = 3\npadding = same\n"
    text = f"[b0]\n{conv}"
    for n in range(depth):
        text += f"[c{n}]\n{conv}[n{n}]\ntype = batch_normalization\nactivation = relu\n[d{n}]\n{conv}"
        text += f"[m{n}]\ntype = batch_normalization\n"
        text += f"[b{n + 1}]\ntype = addition\ninput_layers = b{n}, m{n}\nactivation = relu\n"
    return (3, 16, 16), text + "[pool]\ntype = pooling2d\npooling = global_average\n"


def transformer(draw, depth):
    width, norm = draw.choice([32, 64]), "type = layer_normalization\naxis = 3\n"
    text = f"[b0]\ntype = embedding\nin_dim = 500\nout_dim = {width}\n"
    for n in range(depth):
        text += f"[a{n}]\ntype = multi_head_attention\ninput_layers = b{n}, b{n}, b{n}\nnum_heads = 4\n"
        text += f"[s{n}]\ntype = addition\ninput_layers = b{n}, a{n}\n[n{n}]\n{norm}"
        text += f"[u{n}]\ntype = fully_connected\nunit = {4 * width}\nactivation = gelu\n"
        text += (
            f"[o{n}]\ntype = dropout\ndropout_rate = 0.1\n[d{n}]\ntype = fully_connected\nunit = {width}\n"
        )
        text += f"[t{n}]\ntype = addition\ninput_layers = n{n}, d{n}\n[b{n + 1}]\n{norm}"
    return (1, 1, 24), text + "[mean]\ntype = reduce_mean\naxis = 2\n"


def recurrent(draw, depth):
    layer = f"type = {draw.choice(['lstm', 'gru', 'rnn'])}\nunit = {draw.choice([24, 64])}\n"
    return (1, 12, 4), "".join(
        f"[r{n}]\n{layer}return_sequences = true\n" for n in range(depth)
    ) + f"[r]\n{layer}"


def write_set(directory, split_name, kind, x, y, classes):
    """Returns the file or directory, and the keys of its section."""
    flat, one_hot = x.reshape(len(x), -1), (y[:, None] == np.arange(classes)).astype(np.float32)
    if kind == "file":
        np.hstack([flat, one_hot]).tofile(path := directory / f"{split_name}.dat")
    elif kind == "csv":
        header = ",".join([*(f"x{n}" for n in range(flat.shape[1])), "label"])
        np.savetxt(
            path := directory / f"{split_name}.csv", np.c_[flat, y], "%g", ",", header=header, comments=""
        )
    elif kind == "images":
        from PIL import Image

        for index, (image, label) in enumerate(zip(x, y, strict=True)):
            ((path := directory / split_name) / str(label)).mkdir(parents=True, exist_ok=True)
            pixels = (image.transpose(1, 2, 0) * 255).astype(np.uint8)
            Image.fromarray(pixels).resize((320, 240)).save(path / str(label) / f"{index}.jpg")
    else:
        labels = 0.9 * one_hot + 0.1 / classes if kind == "shares" else y
        np.savez_compressed(path := directory / f"{split_name}.npz", x=x, y=labels)
    names = f"classes = {', '.join(map(str, range(classes)))}\n" if kind == "images" else ""
    return (
        path,
        f"[{split_name}_set]\ntype = {'numpy' if kind == 'shares' else kind}\npath = {path.name}\n{names}",
    )


def draw_case(seed, directory):
    """The model file, its test set, and options that every command takes."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    family = [transformer, residual, dense, recurrent][seed % 4]
    shape, layers = family(draw, draw.choice([1, 4, 12, 30, 60]))
    batch, classes = draw.choice([2, 8, 13, 32, 64]), draw.choice([3, 10, 250, 3000])
    kind = draw.choice(["numpy", "shares", "file", "images" if family is residual else "csv"])
    keys = [f"batch_size = {batch}", "loss = cross", "epochs = 2"]
    keys += draw.choice([[], [], ["model_tensor_type = FP32-FP16"], ["model_tensor_type = FP16-FP16"]])
    keys += draw.choice([[], [], ["clip_grad_by_norm = 1"], ["class_weights = balanced"]])
    keys += draw.choice(
        [[], [], [f"micro_batch = {draw.randint(1, batch)}", "micro_batch_statistics = true"]]
    )
    suffix = draw.choice(["bin", "safetensors"])  # an FP16 `.bin` rounds the biases too, as NNTrainer's does
    keys += [f"save_path = w.{'safetensors' if 'model_tensor_type = FP16-FP16' in keys else suffix}"]
    text = "[Model]\n" + "\n".join(keys) + f"\n[Optimizer]\ntype = {draw.choice(['sgd', 'adam'])}\n"
    text += "learning_rate = 1e-5\n"
    for split_name in ("train", "valid", "test"):
        count = draw.randint(1, 2 * batch + 1)
        x = numbers.random((count, *shape), np.float32)
        x = np.floor(500 * x) if family is transformer else x
        path, section = write_set(
            directory, split_name, kind, x, numbers.integers(classes, size=count), classes
        )
        text += section
    text += f"[in]\ntype = input\ninput_shape = {':'.join(map(str, shape))}\n{layers}[flat]\ntype = flatten\n"
    text += f"[out]\ntype = fully_connected\nunit = {classes}\nactivation = softmax\n"
    return write_ini(directory, text), path, draw_options(draw, directory)


def draw_options(draw, swap_directory):
    """The first four items choose the threads and the engine."""
    options = ["--threads", draw.choice([1, 2, 5]), "--engine", draw.choice(["native"] * 4 + ["numpy"])]
    return options + draw.choice([[], ["--swap", swap_directory]])


def train_within_budgets(draw, model, options):
    """Train to the end at the minimum budget, and at one drawn from there to beyond the unconstrained peak."""
    arguments = ["train", model, *options, "--json"]
    minimum = get_stated_minimum(*arguments)
    inspected = nntrainer_process("inspect-memory", model, *options[:4], "--json").json
    headroom = max(inspected["predicted_peak_rss_bytes"] - minimum, 2**20)
    results = []
    for budget in (minimum, minimum + int(draw.uniform(0.1, 1.3) * headroom)):
        outcome, peak = measured(*arguments, "--memory-budget", budget)
        predicted = outcome.json["predicted_peak_rss_bytes"]
        print(
            f"train: a peak of {peak / 2**20:.1f} MiB in {predicted / 2**20:.1f}, budget {budget / 2**20:.1f}"
        )
        assert peak <= predicted <= budget
        results.append(outcome.json)
    assert results[0]["valid"]["samples"] and results[0]["test"]["samples"]
    assert results[0]["test"] == results[1]["test"]
    return results[0]


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_every_job_stays_inside_its_stated_minimum(seed, tmp_path):
    model, data, options = draw_case(seed, tmp_path)
    trained = train_within_budgets(random.Random(seed), model, options)
    scored = at_minimum("eval", model, *options, "--json").json
    assert scored["loss"] == pytest.approx(trained["test"]["loss"], rel=1e-4)
    labelled = ["--with-labels"] if data.suffix == ".dat" else []
    predictions = at_minimum("infer", model, data, *labelled, *options, "--json", "--top", 2).json
    assert predictions["samples"] == scored["samples"]


def repeat_blocks(shapes, block_count):
    """A checkpoint's tensor shapes, with those of its first block for each of `block_count` blocks."""
    return {
        re.sub(r"\.0\.", f".{index}.", name, count=1): shape
        for name, shape in shapes.items()
        if ".0." in name or not re.search(r"\.\d+\.", name)
        for index in range(block_count)
    }


def draw_text(draw, max_words):
    return " ".join(draw.choices([*tiny_encoders.WORDS, "\U0001f600"], k=draw.randint(1, max_words)))


def draw_language_model(draw, directory):
    name, block_count = draw.choice(["llama", "qwen2", "qwen3", "gemma3", "gpt2"]), draw.choice([2, 12, 30])
    config = tiny_language.CONFIGS[name] | {"n_layer" if name == "gpt2" else "num_hidden_layers": block_count}
    shapes = repeat_blocks(language_support.shapes(name), block_count)
    source = tiny_language.write_model(directory / "source", config, shapes)
    quantization = draw.choice([[], ["--quantize", "BF16"], ["--quantize", "Q8_0"]])
    nntrainer("import", source, "-o", directory / "base", *quantization)
    max_words = draw.choice([3, 12])
    for file_name in ("chats.jsonl", "test.jsonl"):
        chats = [
            [(split_name, draw_text(draw, max_words)) for split_name in ("user", "assistant")]
            for _ in range(draw.randint(6, 40))
        ]
        tiny_language.write_chats(directory / file_name, chats)
    keys = {"batch_size": draw.choice([1, 4, 7]), "max_length": draw.choice([96, 128]), "epochs": 2}
    keys |= {"lora_rank": 4} if quantization else draw.choice([{}, {"lora_rank": 4}])
    keys |= draw.choice([{}, {"clip_grad_by_norm": 1}])
    model = language_support.tuning(directory, optimizer="type = adamw\nlearning_rate = 1e-5", **keys)
    model.write_text(model.read_text() + "valid_split = 0.3\n[test_set]\ntype = text\npath = test.jsonl\n")
    return model


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_a_language_model_stays_inside_its_budgets(seed, tmp_path):
    draw = random.Random(seed)
    model, options = draw_language_model(draw, tmp_path), draw_options(draw, tmp_path)
    trained = train_within_budgets(draw, model, options)
    scored = at_minimum("eval", model, *options, "--json").json
    assert scored["loss"] == pytest.approx(trained["test"]["loss"], rel=1e-4)
    turns = "".join(draw_text(draw, 8) + "\n" for _ in range(4))
    outcome = at_minimum("generate", model, *options, "--max-tokens", 8, "--json", stdin=turns)
    assert outcome.out.count('"stopped_by"') == 4


def draw_encoder(draw, directory):
    """The model file that `init` writes for a text or an image encoder, and the data."""
    name = draw.choice(["bert, mean", "roberta", "distilbert", "vit", "dinov2, bare"])
    block_count = draw.choice([2, 6, 24])
    changes = {"config.json": {"n_layers" if name == "distilbert" else "num_hidden_layers": block_count}}
    shapes = repeat_blocks(encoder_support.reference(name)["shapes"], block_count)
    source = tiny_encoders.write_model(directory / "source", name, shapes, changes)
    if tiny_encoders.reads_text(name):
        rows = [(f"{draw_text(draw, 20)} {index}", "ab"[index % 2]) for index in range(draw.randint(60, 150))]
        data, options = write_table(directory / "texts.csv", rows=rows), ["--label", "score"]
    else:
        data, options = directory / "images", []
        for scale in range(1, 7):
            for path in tiny_encoders.write_images(data / "ab"[scale % 2], scale)[:4]:
                path.rename(path.with_stem(f"scale{scale}_{path.stem}"))
    options += ["--set", "model.epochs=2", "--set", f"model.batch_size={draw.choice([3, 16])}"]
    options += draw.choice([[], ["--set", "model.lora_rank=2", "--set", "model.cache_features=false"]])
    nntrainer("init", data, "--from", source, "-o", directory / "tuned", *options)
    model = directory / "tuned/model.ini"
    reader_keys = "type = images" if data.is_dir() else "type = sentences\ntext = review\nlabel = score"
    model.write_text(f"{model.read_text()}\n[test_set]\n{reader_keys}\npath = {data}\n")
    return model, data


@pytest.mark.parametrize("seed", range(CASE_COUNT))
def test_an_encoder_stays_inside_its_budgets(seed, tmp_path):
    draw = random.Random(seed)
    (model, data), options = draw_encoder(draw, tmp_path), draw_options(draw, tmp_path)
    trained = train_within_budgets(draw, model, options)
    assert at_minimum("eval", model, *options, "--json").json["samples"] == trained["test"]["samples"]
    assert at_minimum("infer", model, data, *options, "--json").json["samples"] == trained["test"]["samples"]
