"""Times int8 prediction against the product's float32 and against LiteRT, and prints a table in Markdown.

    python -m benchmarks.int8 [INT8.tflite...] [--workloads NAME...] [--avx2-only]

A file is imported, and a workload with random weights is quantized and exported for LiteRT. The three take turns in one
process, and each has the median of its best turn. The product's time is that of `Model.infer`, from floats to floats.
LiteRT's is that of setting its input, `invoke` and getting its output, from codes to codes, with XNNPACK.
`--avx2-only` hides every later instruction set from both (avx2_only.c).
"""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.prediction import best_times, nntrainer
from benchmarks.processes import rerun_on_avx2
from benchmarks.speed import HERE, figure, print_heading, print_row, processor
from nntrainer_cli import Model
from nntrainer_cli.engines.native import library

CLASSIFIERS = ["lenet", "mlp", "vgg16", "resnet18", "mobilenet_v2"]
CALIBRATION_SAMPLES = 8


def import_file(path, directory):
    """Return the float32 model and the int8 model, as arguments of `load_model`, and the file for LiteRT."""
    nntrainer("import", path, "-o", directory)
    files = directory / "model.ini", directory / "model.safetensors"
    return (*files, "FP32"), (*files, "INT8"), path


def quantize_workload(name, directory):
    """Return the same as `import_file`."""
    path, weights, quantized = directory / "float.ini", directory / "float.safetensors", directory / "int8"
    model = Model.load(HERE / "workloads" / f"{name}.ini").compile(training=False).initialize()
    model.save(weights)
    [shape] = model.input_shapes.values()
    samples = np.random.default_rng(0).random((CALIBRATION_SAMPLES, *shape), np.float32)
    np.savez(directory / "train.npz", x=samples, y=np.zeros(len(samples), np.int64))
    data_section = "[train_set]\ntype = numpy\npath = train.npz\n"
    path.write_text((HERE / "workloads" / f"{name}.ini").read_text() + data_section)
    nntrainer("quantize", path, "--weights", weights, "--batch-size", len(samples), "-o", quantized)
    nntrainer("export", quantized / "model.ini", "-o", directory / "int8.tflite")
    int8_model = quantized / "model.ini", quantized / "model.safetensors", "INT8"
    return (path, weights, "FP32"), int8_model, directory / "int8.tflite"


def load_model(path, weights, compute_type, batch_size, threads):
    overrides = {"Model.compute_type": compute_type, "Model.batch_size": batch_size}
    model = Model.load(path, overrides, engine="native", threads=threads)
    return model.compile(training=False).initialize().load_weights(weights)


def create_litert_predictor(path, batch_size, threads):
    """Return a function that predicts on random codes, and the values that those stand for."""
    interpreter = Interpreter(str(path), num_threads=threads)
    [source], [result] = interpreter.get_input_details(), interpreter.get_output_details()
    shape = (batch_size, *source["shape"][1:])
    interpreter.resize_tensor_input(source["index"], shape)
    interpreter.allocate_tensors()
    codes = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    scale, zero_point = source["quantization"]

    def predict():
        interpreter.set_tensor(source["index"], codes)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    assert len(predict()) == batch_size, f"LiteRT cannot resize {path} to batch_size {batch_size}"
    return predict, (codes.astype(np.float32) - zero_point) * scale


def print_rows(name, float_model, int8_model, litert_path, options):
    for batch_size, threads in itertools.product(options.batch_sizes, options.threads):
        models = [load_model(*files, batch_size, threads) for files in (int8_model, float_model)]
        peer, values = create_litert_predictor(litert_path, batch_size, threads)
        [shape] = models[0].input_shapes.values()
        sides = [partial(model.infer, values.reshape(batch_size, *shape)) for model in models]
        times = best_times([*sides, peer], options)
        ratios = [time / times[0] for time in times[1:]]
        print_row(name, str(batch_size), str(threads), *map(figure, [*times, *ratios]))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="int8 TFLite files, such as MLPerf Tiny's")
    add(
        "--workloads",
        nargs="*",
        choices=CLASSIFIERS,
        default=["mlp", "resnet18", "mobilenet_v2"],
        metavar="NAME",
    )
    add("--batch-sizes", nargs="+", type=int, default=[1, 32])
    add("--threads", nargs="+", type=int, default=[1, 2])
    add("--avx2-only", action="store_true", help="time both as on a processor without AVX-512 and VNNI")
    add("--seconds", type=float, default=0.05, help="the length of a turn")
    add("--rounds", type=int, default=5, help="how many turns each side has")
    options = parser.parse_args()
    if options.avx2_only:
        sys.exit(rerun_on_avx2("benchmarks.int8"))
    print(f"{processor()}, {library.own_instruction_set()}, LiteRT {version('ai-edge-litert')}.")
    print_heading("Batch", "Threads", "Int8 ms", "Float32 ms", "LiteRT ms", "Over float32", "Over LiteRT")
    cases = {path.stem: partial(import_file, path.resolve()) for path in options.files}
    cases |= {name: partial(quantize_workload, name) for name in options.workloads}
    for name, prepare in cases.items():
        with tempfile.TemporaryDirectory() as directory:
            print_rows(name, *prepare(Path(directory)), options)


if __name__ == "__main__":
    main()
