"""Token tagging with LoRA on MiniLM, beside Transformers with PEFT.

    python -m benchmarks.tagging TRAIN VALID [--peer-python PATH]

TRAIN and VALID are CoNLL files with the tag in the last column, such as CoNLL-2003's eng.train and eng.testa.
Sentences are sampled from them at even intervals, and shuffled once. nntrainer runs init's model file. The peer takes
its settings, starts from the same adapters, sees the sentences in the same order, and labels only each word's first
token. It needs torch, transformers, peft and seqeval. An epoch's seconds include validation.
"""

import argparse
import configparser
import json
import os
import random
import re
import resource
import sys
import tempfile
import time
from itertools import batched
from pathlib import Path

from benchmarks.encoders import MODELS, add_peer_adapters, first_adapters
from benchmarks.language import NNTRAINER, print_heading, print_row, run

MYSELF = "-m", "benchmarks.tagging"
_IGNORED_LABEL = -100


def read_sentences(path):
    """Return the words and the IOB2 tags of each sentence."""
    sentences = []
    for block in re.split(r"\n\s*\n", path.read_text(encoding="utf-8").strip()):
        words, *_, tags = zip(*map(str.split, block.split("\n")), strict=True)
        pairs = zip(("O", *tags), tags, strict=False)
        tags = [f"B{tag[1:]}" if tag[0] == "I" and tag[1:] != before[1:] else tag for before, tag in pairs]
        if words[0] != "-DOCSTART-":
            sentences.append((list(words), tags))
    return sentences


def write_sample(source, target, count):
    sentences = read_sentences(source)
    sample = sentences[:: max(1, len(sentences) // count)][:count]
    random.Random(0).shuffle(sample)
    blocks = ("".join(map("{}\t{}\n".format, words, tags, strict=True)) for words, tags in sample)
    target.write_text("\n".join(blocks), encoding="utf-8")


def tune_with_peer(directory, threads):
    import torch
    import transformers
    from seqeval.metrics import f1_score

    torch.set_num_threads(threads)
    settings = configparser.ConfigParser(inline_comment_prefixes="#")
    settings.read(directory / "model.ini")
    classes, keys = settings["train_set"]["classes"].split(", "), settings["Model"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["texts"])
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        MODELS["texts"], num_labels=len(classes)
    )
    model = add_peer_adapters(model, directory, keys.getint("lora_rank"))
    for weight in model.classifier.parameters():
        torch.nn.init.zeros_(weight).requires_grad_()
    model.eval()  # no dropout, as in the imported model

    def encode_batch(sentences):
        inputs = tokenizer(
            [words for words, _ in sentences], is_split_into_words=True, padding=True, return_tensors="pt"
        )
        labels = torch.full_like(inputs["input_ids"], _IGNORED_LABEL)
        for row, (_, tags) in enumerate(sentences):
            for index, tag in enumerate(tags):
                if tokens := inputs.word_to_tokens(row, index):
                    labels[row, tokens.start] = classes.index(tag)
        return dict(inputs, labels=labels)

    train, valid = (
        list(
            map(
                encode_batch,
                batched(read_sentences(directory / name), keys.getint("batch_size"), strict=False),
            )
        )
        for name in ("train.conll", "valid.conll")
    )
    rates, epoch_count = settings["LearningRateScheduler"], keys.getint("epochs")
    first_rate, last_rate = rates.getfloat("max_learning_rate"), rates.getfloat("min_learning_rate")
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, first_rate, weight_decay=settings["Optimizer"].getfloat("weight_decay")
    )
    schedule = torch.optim.lr_scheduler.LinearLR(
        optimizer, 1, last_rate / first_rate, epoch_count * len(train)
    )
    history = []
    for _ in range(epoch_count):
        began, actual, predicted = time.perf_counter(), [], []
        for inputs in train:
            model(**inputs).loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for inputs in valid:
                for labels, ids in zip(inputs["labels"], model(**inputs).logits.argmax(2), strict=True):
                    actual.append([classes[index] for index in labels[labels != _IGNORED_LABEL]])
                    predicted.append([classes[index] for index in ids[labels != _IGNORED_LABEL]])
        history.append({"seconds": time.perf_counter() - began, "valid": {"f1": f1_score(actual, predicted)}})
    return {"history": history}


def measure_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compare_programs(arguments, directory):
    write_sample(arguments.train, directory / "train.conll", arguments.sentences)
    write_sample(arguments.valid, directory / "valid.conll", arguments.valid_sentences)
    epochs = [f"--set=model.epochs={arguments.epochs}"] if arguments.epochs else []
    run(*NNTRAINER, "init", directory, f"--from=hf:{MODELS['texts']}", *epochs, "-o", directory, "--json")
    run(sys.executable, *MYSELF, "-", directory, "--child", "adapters")
    ours = *NNTRAINER, "train", directory / "model.ini", "--no-shuffle", "--json"
    commands = {
        "budget": (f"nntrainer in {arguments.budget}", *ours, "--memory-budget", arguments.budget),
        "plain": ("nntrainer", *ours),
        "peer": ("Transformers with PEFT", arguments.peer_python, *MYSELF, "-", directory, "--child", "peer"),
    }
    print_heading("Program", "Best F1", "Peak MiB", "Seconds an epoch", "CPU seconds in all")
    for name, *command in map(commands.get, arguments.rows):
        before = measure_cpu_seconds()
        result, peak, _ = run(*command, "--threads", arguments.threads)
        f1 = max(epoch["valid"]["f1"] for epoch in result["history"])
        seconds = min(epoch["seconds"] for epoch in result["history"])
        print_row(name, f"{f1:.3f}", f"{peak:.0f}", f"{seconds:.1f}", f"{measure_cpu_seconds() - before:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--valid-sentences", type=int, default=800)
    parser.add_argument("--epochs", type=int, help="by default init's")
    parser.add_argument(
        "--rows", nargs="+", choices=["budget", "plain", "peer"], default=["budget", "plain", "peer"]
    )
    parser.add_argument("--budget", default="160MiB")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child == "peer":
        print(json.dumps(tune_with_peer(arguments.valid, arguments.threads)))
    elif arguments.child:
        print(json.dumps(first_adapters(arguments.valid / "model.ini")))
    else:
        with tempfile.TemporaryDirectory() as name:
            compare_programs(arguments, Path(name))


if __name__ == "__main__":
    main()
