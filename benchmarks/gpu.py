"""Runs the workloads on the OpenCL engine and in PyTorch with CUDA, on the same card, and prints a table.

    python -m benchmarks.gpu [--device NAME]

Both compute in float32, PyTorch without TF32. It has the best of its image layouts, once as it is usually written
and once recorded as a CUDA graph. It waits for the device every ten updates; the product does after each.
"""

import argparse
import sys
import tempfile

from benchmarks.speed import (
    HERE,
    MIB,
    VARIANTS,
    WORKLOADS,
    compared,
    figure,
    minimum,
    print_heading,
    print_row,
    run_json,
    write_variant,
)


def product(command, model, options, *arguments):
    device = ("--device", options.device) if options.device else ()
    common = (model, "--smoke", "--engine", "opencl", *device, "--json")
    return run_json(sys.executable, "-m", "nntrainer_cli", command, *common, *arguments)


def peer(model, mode, options):
    layouts = ["", "+channels-last"] if "conv2d" in model.read_text(encoding="utf-8") else [""]
    command = (options.torch_python, HERE / "torch_peer.py", model, "--cuda", "--threads", 1, "--seconds", 1)
    return [run_json(*command, "--mode", mode + layout) for layout in layouts]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME", help="which to run")
    add("--variants", nargs="+", choices=VARIANTS, default=["stock"], help="other batch sizes and widths")
    add("--device", help="the OpenCL device that is PyTorch's first CUDA device")
    add("--torch-python", default=sys.executable, help="an interpreter that has PyTorch")
    add("--steps", type=int, default=200, help="the updates of which the product's median is taken")
    add("--no-graph", action="store_true", help="leave out the CUDA graphs")
    options = parser.parse_args()
    print_heading("Update ms", "PyTorch ms", "Ratio", "As a graph, ms", "Ratio", "Device MiB", "PyTorch MiB")
    with tempfile.TemporaryDirectory() as directory:
        for variant in options.variants:
            for workload in options.workloads:
                model = write_variant(workload, variant, directory)
                plan = product("inspect-memory", model, options)
                step_ms = product("train", model, options, "--steps", options.steps)["step_ms"]
                eager, graphs = (
                    peer(model, "eager", options),
                    [] if options.no_graph else peer(model, "graph", options),
                )
                print_row(
                    workload if variant == "stock" else f"{workload}, {variant}",
                    *compared(step_ms, minimum(eager, "step_ms")),
                    *compared(step_ms, minimum(graphs, "step_ms"))[1:],
                    figure(plan["device_bytes"] / MIB),
                    figure(minimum(eager, "device_bytes") / MIB),
                )
    print(f"\n{plan['device']}, PyTorch {eager[0]['version']}.")


if __name__ == "__main__":
    main()
