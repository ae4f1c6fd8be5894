"""What `compute_type = BF16` costs in accuracy, beside FP32. `speed.py --bfloat16` shows what it gains."""

import json
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.memory import header, row, run

CONFIGS = Path(__file__).parent.parent / "configs"
TYPES = ("FP32", "BF16")
SEEDS = 3
VOCABULARY = 128
DECODER = f"""
[Model]
tokenizer = .
max_length = 128
batch_size = 4
epochs = 1
[Optimizer]
type = adamw
learning_rate = 0.003
[train_set]
type = text
path = train.txt
[test_set]
type = text
path = test.txt
[tokens]
type = input
input_shape = 1:1:1
[table]
type = token_embedding
vocabulary = {VOCABULARY}
unit = 64
[blocks]
type = repeat
times = 2
through = block_output
[norm]
type = rms_normalization
[q]
type = linear
input_layers = norm
unit = 64
[k]
type = linear
input_layers = norm
unit = 64
[v]
type = linear
input_layers = norm
unit = 64
[attention]
type = causal_attention
input_layers = q, k, v
num_heads = 4
rope_theta = 10000
[attended]
type = addition
input_layers = blocks, attention
[second_norm]
type = rms_normalization
[up]
type = linear
unit = 128
activation = swish
[down]
type = linear
unit = 64
[block_output]
type = addition
input_layers = attended, down
[last_norm]
type = rms_normalization
[head]
type = next_token
vocabulary = {VOCABULARY}
shared_from = table
"""


def write_language_model(directory: Path) -> Path:
    """A small decoder that learns the text of Python's `help`, letter by letter. Every tenth paragraph is held out."""
    paragraphs = list(dict.fromkeys("".join(topics.values()).split("\n\n")))[:1000]
    parts = {"train": [text for n, text in enumerate(paragraphs) if n % 10], "test": paragraphs[::10]}
    for split_name, part in parts.items():
        (directory / f"{split_name}.txt").write_text("\n\n".join(part), "ascii", "ignore")
    letters = {"type": "BPE", "vocab": {chr(code): code for code in range(VOCABULARY)}, "merges": []}
    (directory / "tokenizer.json").write_text(
        json.dumps({"version": "1.0", "added_tokens": [], "model": letters})
    )
    (directory / "generation_config.json").write_text('{"eos_token_id": 0}')
    (directory / "model.ini").write_text(DECODER)
    return directory / "model.ini"


def score(test: dict[str, float]) -> str:
    return f"{test['accuracy']:.1%}" if test.get("accuracy") else f"{math.exp(test['loss']):.2f}"


def accuracy() -> None:
    header(f"On the test set, for each of {SEEDS} seeds", *(f"`{name}`" for name in TYPES))
    with tempfile.TemporaryDirectory() as directory:
        models = {f"`{name}`: accuracy": CONFIGS / f"{name}.ini" for name in ("fashion_mlp", "fashion_cnn")}
        models["A small language model, from scratch: perplexity"] = write_language_model(Path(directory))
        for title, model in models.items():
            cells = []
            for name in TYPES:
                options = (
                    f"--set=model.compute_type={name}",
                    "--threads=1",
                    f"--save={directory}/w.safetensors",
                )
                results = (run("train", model, *options, "--seed", seed) for seed in range(SEEDS))
                cells.append(", ".join(score(result["test"]) for result in results))
            row(title, *cells)


if __name__ == "__main__":
    accuracy()
