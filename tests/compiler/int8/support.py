"""Small int8 models with random weights."""

import numpy as np

from nntrainer_cli.formats.sources import array_source, source_chunks
from nntrainer_cli.formats.weights import save_weights
from nntrainer_cli.jobs.persistence.weights import load_weights
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.runtime.run import Run
from tests.support import compiled, plan_of, write_ini

#: Values of the `quantization` keys, by the name that stands for them in a model's text.
QUANTIZATIONS = {"A": "0.03, -3", "B": "0.045, 7", "C": "0.02, -128", "P": "0.00390625, -128"}
#: The overrides with which float32 kernels compute the model, from the values of its codes.
SIMULATED = {"model.compute_type": "FAKE_INT8", "model.freeze": "*"}
_KEY_NAMES = {
    "q": "quantization",
    "pre": "preactivation_quantization",
    "inq": "input_quantization",
    "from": "input_layers",
}


def format_model(layers, settings="", batch_size=3):
    """`layers` has a section on each line or after each `;`: a name, a type, and keys without spaces."""
    lines = ["[Model]", "compute_type = INT8", f"batch_size = {batch_size}", *settings.split()]
    for section in filter(str.strip, layers.replace(";", "\n").splitlines()):
        name, layer_type, *entries = section.split()
        lines += [f"[{name}]", f"type = {layer_type}"]
        for key, value in (entry.split("=") for entry in entries):
            lines.append(f"{_KEY_NAMES.get(key, key)} = {QUANTIZATIONS.get(value, value)}")
    return "\n".join(lines) + "\n"


def create_sources(graph, seed=0):
    generator, sources = np.random.default_rng(seed), {}
    for name, weight in graph.weights.items():
        if weight.has_int8_codes:
            encoding = Encoding(weight.file_type, weight.shape)
            scales = generator.uniform(0.5, 1, encoding.scale_count) / (
                70 * (weight.size / encoding.scale_count) ** 0.5
            )
            sources[name] = encoding.wrap(generator.integers(-127, 128, weight.shape, np.int8), scales)
        elif not weight.is_adapter:
            values = generator.uniform(0.1, 0.5, weight.shape)
            sources[name] = array_source(values if weight.file_type else values.astype(np.float32))
        else:
            sources[name] = array_source(weight.initial_values(seed, 0, weight.size).astype(np.float32))
    return sources


def save_sources(path, graph, sources):
    save_weights(path, graph, lambda name: source_chunks(sources[name], graph.weights[name].size))
    return path


def write_model(directory, layers, settings="", batch_size=3):
    """Return the paths of the model file and of its weights."""
    path = write_ini(directory, format_model(layers, settings, batch_size))
    graph = compiled(path).graph
    return path, save_sources(directory / "int8.safetensors", graph, create_sources(graph))


def start_run(path, weights, modes=("infer",), overrides=None, **options):
    run = Run(plan_of(path, modes, overrides, threads=1, **options), checked=True)
    run.start_from(load_weights(run.plan.model, weights))
    return run


def infer(run, row_count=3):
    """Return the outputs for the first `row_count` of the same random samples."""
    program = run.program("infer", row_count)
    for index, array in enumerate(program.inputs):
        array[...] = np.random.default_rng(index).normal(size=array.shape)
    program.run()
    return [array.copy() for array in program.results.values()]


def get_kernel_names(run):
    return [call.kernel.name for call in next(iter(run.plan.schedules.values())).calls]
