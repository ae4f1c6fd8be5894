"""A program that runs TFLite Micro: `python micro_process.py MODEL.tflite ARENA_BYTES`.

Its standard input is an .npz archive with the samples of each model input, and its standard output one with those of
each model output. It is a process of its own because TFLite Micro aborts where it meets values that it cannot handle.
"""

import io
import sys
from importlib import import_module

import numpy as np


def main() -> None:
    runtime = import_module(
        "tflite_micro.python.tflite_micro.runtime"
    )  # by name, as it has no type annotations
    path, arena_bytes = sys.argv[1:]
    with open(path, "rb") as file:
        content = file.read()
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=int(arena_bytes))
    output_count = len(runtime.convert_bytearray_to_object(content).subgraphs[0].outputs)
    results = []
    for sample in zip(*np.load(io.BytesIO(sys.stdin.buffer.read())).values(), strict=True):
        for index, values in enumerate(sample):
            interpreter.set_input(np.ascontiguousarray(values), index)
        interpreter.invoke()
        results.append([np.array(interpreter.get_output(index)) for index in range(output_count)])
    archive = io.BytesIO()
    np.savez(archive, *map(np.stack, zip(*results, strict=True)))
    sys.stdout.buffer.write(archive.getvalue())


if __name__ == "__main__":
    main()
