"""Classifiers on pretrained encoders, beside Transformers with PEFT.

    python -m benchmarks.encoders [--peer-python PATH] [--parts texts pictures pairs]

texts     LoRA on MiniLM, for one epoch over some of those reviews.
pictures  LoRA on DINOv2-small, for one epoch over a few Fashion-MNIST pictures at 224 x 224.
pairs     LoRA on MiniLM with in-batch negatives, beside sentence-transformers. A pair is two parts of a review.

With LoRA, both programs start from the same adapters and see the same batches, so they should end with the same
numbers. The peer needs torch, transformers, sentence-transformers, peft and pillow. Each row comes from a process
of its own, and a peak is that whole process's. Run it on a quiet machine.
"""

import argparse
import csv
import itertools
import json
import os
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.language import NNTRAINER, run

DATASETS = Path(__file__).absolute().parent.parent / "datasets"
MYSELF = "-m", "benchmarks.encoders"
MODELS = {"texts": "sentence-transformers/all-MiniLM-L6-v2", "pictures": "facebook/dinov2-small"}
PARTS = [*MODELS, "pairs"]
#: Samples for training and for testing, and in a batch.
SIZES = {"texts": (256, 128, 8), "pictures": (16, 16, 2)}
MAX_LENGTH, RANK, RATE = 128, 8, 0.001
CLASSES = {"texts": ("great", "other"), "pictures": ("0", "1", "7", "8")}
TUNING = """
[Model]
batch_size = {batch_size}
loss = cross
lora_rank = {rank}
unfreeze = output
{own}
[Optimizer]
type = adamw
learning_rate = {rate}
weight_decay = 0
epsilon = 1e-8
[train_set]
type = {reader}
path = train.csv
{columns}
classes = {classes}
[test_set]
type = {reader}
path = test.csv
[pretrained]
backbone = base/model.ini
weights = base/model.safetensors
keep_apart = true
[scaled]
type = rms_normalization
epsilon = 1e-12
[output]
type = fully_connected
unit = {units}
activation = softmax
weight_initializer = zeros
"""


#: The pairs for training and for testing, those in a batch, and the words of each text.
PAIR_COUNTS, PAIR_BATCH_SIZE, PAIR_WORDS, PAIR_LENGTH = (256, 64), 16, (8, 24), 64
PAIR_TUNING = f"""
[Model]
batch_size = {PAIR_BATCH_SIZE}
lora_rank = {RANK}
tokenizer = base
max_length = {PAIR_LENGTH}
[Optimizer]
type = adamw
learning_rate = {RATE}
weight_decay = 0
epsilon = 1e-8
[train_set]
type = sentences
path = train.csv
text = first, second
[test_set]
type = sentences
path = test.csv
[pretrained]
backbone = base/model.ini
weights = base/model.safetensors
keep_apart = true
[first]
type = select_text
index = 0
[second]
type = select_text
index = 1
input_layers = pretrained
[similarity]
type = in_batch_negatives
input_layers = first, second
"""


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


def write_data(part, directory):
    """Two tables whose last columns are the sample and its label."""
    for split_name, count in zip(("train", "test"), SIZES[part], strict=False):
        if part == "texts":
            rows = [row[1:] for row in read_rows(DATASETS / f"reviews/{split_name}.csv")[:count]]
        else:
            data, classes, rows = np.load(DATASETS / f"fashion/{split_name}.npz"), CLASSES[part], []
            for index in range(count):
                turn, label = divmod(index, len(classes))
                rows.append([f"{split_name}{index}.png", classes[label]])
                pixels = data["x"][data["y"] == int(classes[label])][turn]
                Image.fromarray(pixels).convert("RGB").resize((224, 224)).save(directory / rows[-1][0])
        with (directory / f"{split_name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["sample", "label"], *rows])


def checksum(weight):
    """A projection is known by its values, since Transformers renames its modules from release to release."""
    return str(zlib.crc32(weight.tobytes()))


def add_peer_adapters(encoder, directory, rank):
    """Return `encoder` with PEFT's adapters, which start as those that `first_adapters` saved."""
    import peft
    import torch

    start = np.load(directory / "adapters.npz")
    projections = (each for each in encoder.named_modules() if isinstance(each[1], torch.nn.Linear))
    keys = {
        name: key for name, layer in projections if (key := checksum(layer.weight.detach().numpy())) in start
    }
    assert len(keys) == len(start)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(keys))
    encoder = peft.inject_adapter_in_model(config, encoder)
    for name, key in keys.items():
        encoder.get_submodule(name).lora_A["default"].weight.data[...] = torch.tensor(start[key])
    return encoder


def peer_tuning(part, directory, threads):
    import torch
    import transformers

    torch.set_num_threads(threads)
    encoder, classes = transformers.AutoModel.from_pretrained(MODELS[part]), CLASSES[part]
    encoder = add_peer_adapters(encoder, directory, RANK)
    head = torch.nn.Linear(encoder.config.hidden_size, len(classes))
    for weight in head.parameters():
        torch.nn.init.zeros_(weight)
    encoder.eval()  # no dropout, as in the imported model
    if part == "texts":
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[part])
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(MODELS[part], backend="pil")

    def batches(split_name):
        rows, size = read_rows(directory / f"{split_name}.csv"), SIZES[part][2]
        for samples, labels in (zip(*rows[at : at + size], strict=True) for at in range(0, len(rows), size)):
            if part == "texts":
                inputs = tokenizer(
                    list(samples), padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt"
                )
            else:
                inputs = processor([Image.open(directory / name) for name in samples], return_tensors="pt")
            yield inputs, torch.tensor([classes.index(label) for label in labels])

    def logits(inputs):
        states = encoder(**inputs).last_hidden_state
        pooled = states[:, 0] if part == "pictures" else (states * inputs["attention_mask"][..., None]).sum(1)
        return head(torch.nn.functional.rms_norm(pooled, pooled.shape[1:], eps=1e-12))

    trained = [each for each in (*encoder.parameters(), *head.parameters()) if each.requires_grad]
    optimizer, training = torch.optim.AdamW(trained, RATE, weight_decay=0), list(batches("train"))
    began = time.perf_counter()
    for inputs, labels in training:
        torch.nn.functional.cross_entropy(logits(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    seconds = time.perf_counter() - began
    with torch.no_grad():
        pairs = [(logits(inputs), labels) for inputs, labels in batches("test")]
    scores, labels = map(torch.cat, zip(*pairs, strict=True))
    loss, accuracy = (
        torch.nn.functional.cross_entropy(scores, labels),
        (scores.argmax(1) == labels).float().mean(),
    )
    return {"history": [{"seconds": seconds}], "test": {"loss": loss.item(), "accuracy": accuracy.item()}}


def write_pairs(directory):
    """The start of each review is a query, and the words after it are its match."""
    start, length = PAIR_WORDS
    for split_name, count in zip(("train", "test"), PAIR_COUNTS, strict=True):
        reviews = (row[1].split() for row in read_rows(DATASETS / f"reviews/{split_name}.csv"))
        pairs = {
            " ".join(words[:start]): " ".join(words[start:][:length]) for words in reviews if words[start:]
        }
        with (directory / f"{split_name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("first", "second"), *list(pairs.items())[:count]])


def tune_peer_on_pairs(directory, threads):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    torch.set_num_threads(threads)
    model = SentenceTransformer(MODELS["texts"], device="cpu")
    model.max_seq_length = PAIR_LENGTH
    add_peer_adapters(model[0].auto_model, directory, RANK)
    model.eval()  # no dropout, as in the imported model
    compute_loss = MultipleNegativesRankingLoss(model)

    def read_batches(split_name):
        batches = itertools.batched(read_rows(directory / f"{split_name}.csv"), PAIR_BATCH_SIZE, strict=True)
        return [[model.preprocess(list(texts)) for texts in zip(*batch, strict=True)] for batch in batches]

    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], RATE, weight_decay=0
    )
    training, began = read_batches("train"), time.perf_counter()
    for features in training:
        compute_loss(features, None).backward()
        optimizer.step()
        optimizer.zero_grad()
        for each in features:  # The model stores its activations there.
            each.clear()
    seconds = time.perf_counter() - began
    with torch.no_grad():
        losses = [compute_loss(features, None).item() for features in read_batches("test")]
    return {"history": [{"seconds": seconds}], "test": {"loss": sum(losses) / len(losses)}}


def compare_on_pairs(arguments, directory):
    write_pairs(directory)
    run(*NNTRAINER, "import", f"hf:{MODELS['texts']}", "-o", directory / "base", "--json")
    (directory / "tune.ini").write_text(PAIR_TUNING)
    run(sys.executable, *MYSELF, "--child", "adapters", "--folder", directory)
    ours = *NNTRAINER, "train", directory / "tune.ini", "--no-shuffle", "--json"
    commands = {
        f"nntrainer in {arguments.budget}": (*ours, "--memory-budget", arguments.budget),
        "nntrainer": ours,
        "sentence-transformers": (arguments.peer_python, *MYSELF, "--child", "pairs", "--folder", directory),
    }
    print("\n| In-batch negatives | Test loss | Peak MiB | Pairs/s |\n|---|--:|--:|--:|")
    for name, command in commands.items():
        result, peak, _ = run(*command, "--threads", arguments.threads)
        speed = PAIR_COUNTS[0] / result["history"][0]["seconds"]
        print(f"| {name} | {result['test']['loss']:.5f} | {peak:.0f} | {speed:.1f} |", flush=True)


def first_adapters(model_path):
    from nntrainer_cli import Model

    weights = Model.load(model_path).get_weights()
    layers = [name.removesuffix(":loraA") for name in weights if name.endswith(":loraA")]
    np.savez(
        model_path.with_name("adapters.npz"),
        **{checksum(weights[f"{n}:weight"]): weights[f"{n}:loraA"] for n in layers},
    )
    return {}


def tuning(part, arguments, directory):
    write_data(part, directory)
    run(*NNTRAINER, "import", f"hf:{MODELS[part]}", "-o", directory / "base", "--json")
    keys = {"reader": "files", "columns": "pictures = sample", "own": ""}
    if part == "texts":
        keys = {
            "reader": "sentences",
            "columns": "text = sample",
            "own": f"tokenizer = base\nmax_length = {MAX_LENGTH}",
        }
    samples, _, batch_size = SIZES[part]
    keys |= {"classes": ", ".join(CLASSES[part]), "units": len(CLASSES[part])}
    (directory / "tune.ini").write_text(TUNING.format(batch_size=batch_size, rank=RANK, rate=RATE, **keys))
    run(sys.executable, *MYSELF, "--child", "adapters", "--folder", directory)
    ours = *NNTRAINER, "train", directory / "tune.ini", "--no-shuffle", "--json"
    commands = {
        f"nntrainer in {arguments.budget}": (*ours, "--memory-budget", arguments.budget),
        "nntrainer": ours,
        "Transformers with PEFT": (arguments.peer_python, *MYSELF, "--child", part, "--folder", directory),
    }
    print(
        f"\n| LoRA on {MODELS[part]} | Test loss | Test accuracy | Peak MiB | Samples/s |\n|---|--:|--:|--:|--:|"
    )
    for name, command in commands.items():
        result, peak, _ = run(*command, "--threads", arguments.threads)
        test, seconds = result["test"], result["history"][0]["seconds"]
        print(
            f"| {name} | {test['loss']:.5f} | {test['accuracy']:.1%} | {peak:.0f} | {samples / seconds:.2f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--budget", default="160MiB")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child in MODELS:
        print(json.dumps(peer_tuning(arguments.child, arguments.folder, arguments.threads)))
    elif arguments.child == "pairs":
        print(json.dumps(tune_peer_on_pairs(arguments.folder, arguments.threads)))
    elif arguments.child:
        print(json.dumps(first_adapters(arguments.folder / "tune.ini")))
    for part in () if arguments.child else arguments.parts:
        with tempfile.TemporaryDirectory() as name:
            if part == "pairs":
                compare_on_pairs(arguments, Path(name))
            else:
                tuning(part, arguments, Path(name))


if __name__ == "__main__":
    main()
