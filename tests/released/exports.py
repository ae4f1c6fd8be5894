"""Running an exported ONNX model or C program on fixed inputs."""

import re
import subprocess

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

#: Prints what `model_encode` makes of numbers, category indices, missing values and a date.
ENCODING_PROGRAM = r"""
#include <math.h>
#include <stdio.h>
#include "model.h"
int main(void) {
    static const double values[] = {0, 1, 2, -1, NAN, 13, 19000};
    static READING rows[MODEL_WINDOW * MODEL_FEATURES];
    static float input[MODEL_INPUT_SIZE];
    for (int offset = 0; offset < 7; offset++) {
        for (int i = 0; i < MODEL_WINDOW * MODEL_FEATURES; i++) rows[i] = values[(3 * i + offset) % 7];
        model_encode(rows, input);
        fwrite(input, sizeof input, 1, stdout);
    }
}
"""


def generate_values(*shape):
    """Return integers from 0 to 3, which are valid as readings, pixels, category indices and token ids."""
    squares = np.arange(np.prod(shape)) ** 2
    return (squares % 23 % 4).astype(np.float32).reshape(shape)


def run_onnx_model(path):
    """Return the flattened outputs for a batch of two samples, by output name."""
    model = onnx.load(path)
    inputs = {
        each.name: generate_values(2, *(axis.dim_value for axis in each.type.tensor_type.shape.dim[1:]))
        for each in model.graph.input
    }
    outputs = ReferenceEvaluator(model).run(None, inputs)
    return {each.name: y.ravel().tolist() for each, y in zip(model.graph.output, outputs, strict=True)}


def read_c_constant(project_directory, name):
    """Return the integer MODEL_`name` of a project that was exported with `--prefix model`."""
    return int(
        re.search(rf"#define MODEL_{name} (\d+)", (project_directory / "include/model.h").read_text())[1]
    )


def run_c_program(project_directory, *arguments):
    """Run the built program `model`. Relative paths in `arguments` start at the parent of `project_directory`."""
    command = [project_directory.absolute() / "model", *map(str, arguments)]
    process = subprocess.run(command, cwd=project_directory.parent, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def predict_in_c(project_directory, *options):
    """Return the flattened outputs of `model infer` for two samples."""
    input_path, output_path = (project_directory.absolute() / name for name in ("in.dat", "out.dat"))
    generate_values(2, read_c_constant(project_directory, "INPUT_SIZE")).tofile(input_path)
    run_c_program(project_directory, "infer", input_path, "-o", output_path, *options)
    return np.fromfile(output_path, np.float32).tolist()


def write_c_samples(project_directory, path, sample_count=8):
    """Write samples for `model train`, with one-hot labels."""
    inputs = generate_values(sample_count, read_c_constant(project_directory, "INPUT_SIZE"))
    label_size = read_c_constant(project_directory, "LABEL_SIZE")
    labels = np.arange(label_size) == np.arange(sample_count)[:, None] % max(label_size, 1)
    np.hstack([inputs, labels]).astype(np.float32).tofile(path)


def encode_in_c(project_directory):
    """Return the flattened results of `model_encode` in a built project, or None if it has no such function."""
    declaration = re.search(r"model_encode\(const (\w+)", (project_directory / "include/model.h").read_text())
    if not declaration:
        return None
    program = project_directory.absolute() / "encode"
    objects = [path for path in project_directory.glob("build/**/*.o") if path.parent.name != "program"]
    options = [f"-DREADING={declaration[1]}", f"-I{project_directory}/include", "-o", program, "-lm"]
    subprocess.run(["cc", *objects, "-xc", "-", *options], input=ENCODING_PROGRAM, text=True, check=True)
    return np.frombuffer(subprocess.check_output(program), np.float32).tolist()
