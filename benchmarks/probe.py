"""The product's measurements that its commands do not print, as one JSON object. `speed.py` runs this."""

import argparse
import json
import time
from pathlib import Path

import numpy as np

from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.config.values import parse_size
from nntrainer_cli.engines.choice import create_engine, this_machine
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.jobs.workloads import plain_workload, training_workload
from nntrainer_cli.memory.plan import MemoryOptions, make_plan
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.linear import MatMul
from nntrainer_cli.ops.tensor import Spec, Tensor
from nntrainer_cli.training.distributed.launcher import launched_group

#: m, n and k.
MATMUL_SIZES = [(1024, 1024, 1024), (3072, 256, 256)]


def timings(function, seconds):
    times, end = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times


def best_gflops(engine):
    """The rate of the fastest single product."""
    engine.start()
    rates = []
    for m, n, k in MATMUL_SIZES:
        a, b, c = (Tensor.new("", "input", Spec(shape, np.float32)) for shape in [(m, k), (k, n), (m, n)])
        call = Call(MatMul(), (a, b, None), (c,), "", "forward")
        call.launches, specs = engine.work(call)
        call.scratch = tuple(Tensor.new("", "scratch", spec) for spec in specs)
        arrays = [
            tensor and engine.allocate(tensor.buffer.size_bytes, ()).view(tensor.spec, 0)
            for tensor in call.operands
        ]
        for array in arrays[:2]:
            array[...] = np.random.default_rng(0).standard_normal(array.shape)
        rates.append(2 * m * n * k / min(timings(engine.bind(call, arrays), 1)) / 1e9)
    return max(rates)


def measure_matmuls(threads):
    engine = create_engine(this_machine("native", threads))
    return {
        "engine": engine.describe(),
        "gflops": best_gflops(engine),
        "blas_gflops": best_gflops(create_engine(this_machine("numpy", threads))),
    }


def count_flops(schedule):
    return sum(call.kernel.flops(*call.inputs) for call in schedule.calls)


def count_operations(path):
    """They are counted on the numpy engine's schedule, which has the plain formulas."""
    compiled = compile_with_backbones(read_model_file(path))
    [schedule] = make_plan(
        compiled, plain_workload(compiled, "train"), this_machine("numpy"), MemoryOptions()
    ).schedules.values()
    return {"flops": count_flops(schedule)}


def count_planned_operations(path, threads, budget, swap):
    """Count the FLOPs of an update on the native engine, without and with those that `budget` has it recompute."""
    compiled = compile_with_backbones(read_model_file(path))
    memory_options = MemoryOptions() if budget == "none" else MemoryOptions(parse_size(budget), swap)
    workload = training_workload(compiled, memory_options, launched_group(), 1)
    plan = make_plan(compiled, workload, this_machine("native", threads), memory_options)
    schedule = next(iter(plan.schedules.values()))
    return {"flops": count_flops(schedule), "executed_flops": count_flops(plan.layout.main.schedule)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", type=Path, nargs="?", help="without one, the best matrix product is measured"
    )
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--budget", help="count the operations of the plan for this size, or for `none`")
    parser.add_argument("--swap", type=Path, help="with --budget")
    options = parser.parse_args()
    if options.budget:
        result = count_planned_operations(options.model, options.threads, options.budget, options.swap)
    else:
        result = count_operations(options.model) if options.model else measure_matmuls(options.threads)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
