"""Peak resident memory of `train --smoke` as GNU time sees it, beside the prediction, with and without budgets.

python -m benchmarks.memory [defaults] [budgets] [planning]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.processes import NNTRAINER, run_command

WORKLOADS = Path(__file__).parent / "workloads"
MIB = 2**20
#: Workload, budget in MiB, and whether it may swap.
BUDGETS = [
    ("resnet18", 320, False),
    ("transformer", 140, False),
    ("resnet18", 140, True),
    ("vgg16", 112, True),
]
#: Constrained and unconstrained runs alternate this often; the ratio is that of their fastest.
ROUNDS = 7


def run(*arguments: object) -> dict[str, Any]:
    """The command's JSON, with GNU time's peak as `measured_bytes`."""
    done = run_command("/usr/bin/time", "-f", "%M", *NNTRAINER, *arguments, "--json", statuses=(0, 3))
    return json.loads(done.stdout) | {"measured_bytes": 1024 * int(done.stderr.split()[-1])}


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def mib(size_bytes: float) -> str:
    return f"{size_bytes / MIB:.1f}"


def defaults() -> None:
    header(
        "Workload",
        "Arena",
        "Over its lower bound",
        "Predicted peak",
        "Measured peak",
        "Minimum budget",
        "With swap",
    )
    for path in sorted(WORKLOADS.glob("*.ini")):
        plan, trained = run("inspect-memory", path), run("train", path, "--smoke")
        minimums = [
            run("inspect-memory", path, "--memory-budget", 0, *swap)["minimum_budget_bytes"]
            for swap in ([], ["--swap", "."])
        ]
        excess = f"{plan['arena_bytes'] / plan['lower_bound_bytes'] - 1:.2%}"
        peaks = plan["predicted_peak_rss_bytes"], trained["measured_bytes"], *minimums
        row(f"`{path.stem}`", mib(plan["arena_bytes"]), excess, *map(mib, peaks))


def budgets() -> None:
    header(
        "Workload",
        "Budget",
        "Measured peak",
        "Calls recomputed",
        "Written a step",
        "Step time, estimated",
        "Measured",
    )
    for name, budget, swaps in BUDGETS:
        with tempfile.TemporaryDirectory(dir=".") as directory:
            path, options = (
                WORKLOADS / f"{name}.ini",
                ["--memory-budget", f"{budget}MiB"] + ["--swap", directory] * swaps,
            )
            plan = run("inspect-memory", path, *options)
            smoke = ["train", path, "--smoke", "--steps", 7, "--save"]
            pairs = [
                (run(*smoke, f"{directory}/free.bin"), run(*smoke, f"{directory}/tight.bin", *options))
                for _ in range(ROUNDS)
            ]
            if Path(directory, "free.bin").read_bytes() != Path(directory, "tight.bin").read_bytes():
                sys.exit(f"{name}: the weights differ under the budget")
        free, tight = (min(result["step_ms"] for result in side) for side in zip(*pairs, strict=True))
        row(
            f"`{name}`" + ", swap" * swaps,
            budget,
            mib(max(result["measured_bytes"] for _, result in pairs)),
            plan["recomputed_calls"],
            mib(plan["swap_written_bytes_per_step"]),
            f"{plan['estimated_slowdown']:.2f}x",
            f"{tight / free:.2f}x",
        )


def residual_net(blocks: int) -> str:
    convolution = "type = conv2d\nfilters = 32\nkernel_size = 3\npadding = same"
    text = (
        f"[Model]\nloss = mse\nbatch_size = 64\n[Optimizer]\n[block0]\n{convolution}\ninput_shape = 3:32:32\n"
    )
    for n in range(1, blocks + 1):
        text += f"[a{n}]\n{convolution}\n[norm_a{n}]\ntype = batch_normalization\nactivation = relu\n"
        text += f"[b{n}]\n{convolution}\n[norm_b{n}]\ntype = batch_normalization\n"
        text += f"[block{n}]\ntype = addition\ninput_layers = norm_b{n}, block{n - 1}\nactivation = relu\n"
    return text


def dense_net(layers: int) -> str:
    text = "[Model]\nloss = mse\nbatch_size = 32\n[Optimizer]\ntype = adam\n[in]\ntype = input\ninput_shape = 64\n"
    return text + "".join(
        f"[fc{n}]\ntype = fully_connected\nunit = 64\nactivation = tanh\n" for n in range(layers)
    )


def fastest(*arguments: object) -> str:
    """The seconds of the whole command, at its best."""
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "nntrainer_cli", *map(str, arguments)], capture_output=True)
        seconds.append(time.perf_counter() - start)
    return f"{min(seconds):.2f}"


def planning() -> None:
    """`inspect-memory` plans training and inference and, under a budget, finds the minimum of each.

    The budget is half way between the minimum and the unconstrained peak.
    """
    header("Model", "No budget", "Under a budget", "`train` refused")
    texts = {f"{count} residual blocks": residual_net(count) for count in (8, 80)}
    texts |= {f"{count:,} dense layers": dense_net(count) for count in (100, 1000)}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.ini")
        for name, text in texts.items():
            path.write_text(text)
            free, minimum = (
                run("inspect-memory", path, "--smoke", *more) for more in ([], ["--memory-budget", 0])
            )
            budget = (free["predicted_peak_rss_bytes"] + minimum["minimum_budget_bytes"]) // 2
            row(
                name,
                fastest("inspect-memory", path),
                fastest("inspect-memory", path, "--memory-budget", budget),
                fastest("train", path, "--smoke", "--memory-budget", 0),
            )


if __name__ == "__main__":
    parts = {"defaults": defaults, "budgets": budgets, "planning": planning}
    for part in sys.argv[1:] or parts:
        parts[part]()
