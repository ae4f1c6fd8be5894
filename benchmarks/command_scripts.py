"""What a user would write in place of a command's data loading. Each function imports only what it needs.

    python benchmarks/command_scripts.py KIND PATH [OUTPUT.csv]

It reads and encodes the data and, with an output, writes two scores and a class for each sample. It runs no model.
"""

import sys
from pathlib import Path

import numpy as np


def encode_table(path):
    import pandas as pd

    if path.suffix == ".jsonl":
        frame = pd.read_json(path, lines=True)
    else:
        frame = {".parquet": pd.read_parquet, ".xlsx": pd.read_excel}.get(path.suffix, pd.read_csv)(path)
    pd.factorize(frame.pop("label"))
    if "date" in frame:
        frame["date"] = pd.to_datetime(frame["date"]).astype("int64")
    numbers = frame.select_dtypes("number")
    numbers = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
    categories = [pd.get_dummies(frame[name]) for name in frame if name not in numbers]
    return np.hstack([part.to_numpy(np.float32) for part in (numbers, *categories)])


def encode_texts(path):
    """The first call trains the tokenizer, as `init` does."""
    import pandas as pd
    from tokenizers import BertWordPieceTokenizer

    texts, vocabulary = pd.read_csv(path)["text"].tolist(), path.with_name("vocab.txt")
    if not vocabulary.exists():
        trained = BertWordPieceTokenizer()
        trained.train_from_iterator(texts, vocab_size=8000, show_progress=False)
        trained.save_model(str(path.parent))
    return [each.ids for each in BertWordPieceTokenizer(str(vocabulary)).encode_batch(texts)]


def encode_chats(path):
    import json

    from jinja2 import Template
    from tokenizers import Tokenizer

    base = path.with_name("base")
    template = Template(json.loads((base / "tokenizer_config.json").read_text())["chat_template"])
    texts = [template.render(json.loads(line)) for line in path.read_text().splitlines()]
    return [each.ids for each in Tokenizer.from_file(str(base / "tokenizer.json")).encode_batch(texts)]


def encode_images(path):
    from PIL import Image

    images = (Image.open(file) for file in sorted(path.glob("*/*")))
    return [np.asarray(image.resize((64, 64)) if image.width > 64 else image) for image in images]


def encode_audio(path):
    import soundfile
    import soxr

    clips = (soundfile.read(file, dtype="float32") for file in sorted(path.glob("*/*")))
    return [soxr.resample(samples, rate, 16_000) for samples, rate in clips]


def encode_arrays(path):
    values = np.load(path)["x"]
    return (values - values.mean(axis=0)) / values.std(axis=0)


def write_scores(path, sample_count):
    import pandas as pd

    scores = np.random.default_rng(0).random((sample_count, 2), np.float32)
    pd.DataFrame(scores).assign(label=np.array(["no", "yes"])[scores.argmax(axis=1)]).to_csv(path)


if __name__ == "__main__":
    samples = globals()[f"encode_{sys.argv[1]}"](Path(sys.argv[2]))
    for output in sys.argv[3:]:
        write_scores(output, len(samples))
