"""Times a prediction at batch 1 in the product and in ONNX Runtime, and prints a table in Markdown.

    python -m benchmarks.prediction [--torch-python PATH] [--models NAME...]

The two take turns in one process, and each has the median of its best turn. ONNX Runtime is given PyTorch's export
of a workload, where there is a PyTorch, and ours, and the faster one counts. `minilm` is a published ONNX file,
imported for 128 tokens. `resnet50` is imported from Hugging Face, and ONNX Runtime gets our export of it.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks.probe import timings
from benchmarks.speed import HERE, WORKLOADS, compared, figure, print_heading, print_row, processor, run_json
from nntrainer_cli import Model

#: Long enough for the other side's threads to stop spinning.
PAUSE_SECONDS = 0.1
TOKENS = 128


def nntrainer(*arguments):
    return run_json(sys.executable, "-m", "nntrainer_cli", *arguments, "--json")


def read_speed(threads):
    """Bytes a second, over an array that no cache holds."""
    parts = np.ones((threads, (512 << 20) // threads), np.uint8)
    with ThreadPoolExecutor(threads) as pool:
        return parts.nbytes / min(timings(lambda: list(pool.map(np.max, parts)), 1))


def session(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def random_feeds(peer):
    shapes = {
        feed.name: [size if isinstance(size, int) else 1 for size in feed.shape] for feed in peer.get_inputs()
    }
    return {name: np.random.default_rng(0).random(shape, np.float32) for name, shape in shapes.items()}


def loaded(path, threads):
    return (
        Model.load(path, engine="native", threads=threads)
        .compile(training=False)
        .initialize()
        .set_batch_size(1)
    )


def sides_on_a_sample(model, files, threads):
    """The model, its prediction, and those of the peer."""
    [shape] = model.input_shapes.values()
    sample = np.random.default_rng(0).random((1, *shape), np.float32)
    peers = [session(file, threads) for file in files]
    return model, partial(model.infer, sample), [partial(p.run, None, random_feeds(p)) for p in peers]


def workload_sides(name, options, directory):
    path = HERE / "workloads" / f"{name}.ini"
    model, files = loaded(path, options.threads), [directory / "ours.onnx"]
    model.save(directory / "weights.safetensors")
    nntrainer("export", path, "--weights", directory / "weights.safetensors", "-o", files[0])
    if options.torch_python:
        files.append(directory / "torch.onnx")
        run_json(options.torch_python, HERE / "torch_peer.py", path, "--threads", 1, "--onnx", files[1])
    return sides_on_a_sample(model, files, options.threads)


def resnet50_sides(options, directory):
    nntrainer("import", "hf:microsoft/resnet-50", "-o", directory)
    nntrainer("export", directory / "model.ini", "-o", directory / "ours.onnx")
    return sides_on_a_sample(
        loaded(directory / "model.ini", options.threads), [directory / "ours.onnx"], options.threads
    )


def minilm_sides(options, directory):
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    nntrainer("import", file, "--input-shape", TOKENS, "-o", directory)
    model = loaded(directory / "model.ini", options.threads).load_weights(directory / "model.safetensors")
    tokens = np.random.default_rng(0).integers(1000, 20000, (1, TOKENS))
    feeds = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }
    return model, partial(model.infer, feeds), [partial(session(file, options.threads).run, None, feeds)]


MODELS = {name: partial(workload_sides, name) for name in WORKLOADS}
MODELS |= {"minilm": minilm_sides, "resnet50": resnet50_sides}


def best_times(sides, options):
    """Milliseconds for each side."""
    best = [float("inf")] * len(sides)
    for _ in range(options.rounds):
        for index, side in enumerate(sides):
            time.sleep(PAUSE_SECONDS)
            best[index] = min(best[index], 1000 * statistics.median(timings(side, options.seconds)))
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="NAME", help="which to run")
    add("--torch-python", help="an interpreter that has PyTorch and onnx")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for both")
    add("--seconds", type=float, default=0.15, help="the length of a turn")
    add("--rounds", type=int, default=20, help="how many turns each side has")
    options = parser.parse_args()
    print(f"{processor()}, {options.threads} threads, ONNX Runtime {onnxruntime.__version__}.")
    print(f"Memory is read at {read_speed(options.threads) / 1e9:.1f} GB/s.")
    print_heading("Prediction ms", "ONNX Runtime ms", "Ratio", "Weights over time, GB/s")
    for name in options.models:
        with tempfile.TemporaryDirectory() as directory:
            model, ours, theirs = MODELS[name](options, Path(directory))
            own_ms, *peer_ms = best_times([ours, *theirs], options)
            weight_bytes = sum(weight.nbytes for weight in model.get_weights().values())
        print_row(name, *compared(own_ms, min(peer_ms)), figure(weight_bytes / own_ms / 1e6))


if __name__ == "__main__":
    main()
