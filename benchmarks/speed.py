"""Runs the workloads in the product and in PyTorch, side by side, and prints tables in Markdown.

Every measurement is a process of its own. The product and the peer's faster settings take turns for some rounds,
and each has the time of its best round. The peer's memory is that of its smallest setting. On a processor with
bfloat16 instructions, a second table sets `compute_type = BF16` beside PyTorch's autocast.
"""

import argparse
import configparser
import json
import os
import platform
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import run_command

HERE = Path(__file__).resolve().parent
WORKLOADS = [
    *("lenet", "mlp", "wide_linear", "conv_224", "lstm", "transformer"),
    *("vgg16", "resnet18", "resnet18_finetune", "mobilenet_v2"),
]
PEER_MODES = ["eager", "channels-last", "compile"]
VARIANTS = ["stock", "small-batch", "large-batch", "odd"]
MIN_STEPS = 7
#: A setting of the peer goes on to the further rounds if it is within this factor of its fastest.
CONTENDING = 1.3
MIB = 1 << 20


def run_json(*command):
    return json.loads(run_command(*command, cwd=HERE.parent).stdout)


def write_variant(workload, variant, directory, compute_type="FP32"):
    """`odd` has three quarters of the batch and about 0.8 of each hidden width, all made odd.

    Where attention splits widths into heads, it is the width of a head that is odd.
    """
    config = configparser.ConfigParser()
    config.read(HERE / "workloads" / f"{workload}.ini", encoding="utf-8")
    batch = config["Model"].getint("batch_size")
    batches = {"stock": batch, "small-batch": batch // 4, "large-batch": batch * 2, "odd": batch * 3 // 4 | 1}
    config["Model"]["batch_size"] = str(batches[variant])
    config["Model"]["compute_type"] = compute_type
    sections = [config[name] for name in config.sections()]
    heads = max(section.getint("num_heads", 1) for section in sections)
    for section in sections if variant == "odd" else []:
        is_classifier = section.get("activation") == "softmax"
        for key in {"unit", "filters"} & set(section) if not is_classifier else ():
            section[key] = str((section.getint(key) * 4 // 5 // heads | 1) * heads)
    path = Path(directory, f"{workload}-{variant}-{compute_type}.ini")
    with path.open("w", encoding="utf-8") as file:
        config.write(file)
    return path


class Comparison:
    def __init__(self, options):
        self.options = options
        self.threads = ("--threads", options.threads)

    def probe(self, *arguments):
        return run_json(sys.executable, "-m", "benchmarks.probe", *arguments, *self.threads)

    def train(self, model, steps):
        command = ("train", model, "--smoke", "--steps", steps, "--engine", "native", "--json")
        return run_json(sys.executable, "-m", "nntrainer_cli", *command, *self.threads)

    def peer(self, model, modes, autocast):
        """A report for each setting. Channels-last exists only for images, and then is what gets compiled."""
        images = "conv2d" in model.read_text(encoding="utf-8")
        reports = []
        for mode in modes:
            if mode == "channels-last" and not images:
                continue
            setting = "compile+channels-last" if mode == "compile" and images else mode
            start = time.time()
            report = run_json(
                *(self.options.torch_python, HERE / "torch_peer.py", model, *self.threads),
                *("--mode", setting + "+autocast" * autocast, "--seconds", self.options.seconds),
            )
            reports.append({**report, "mode": mode, "first_update_s": report["first_step_at"] - start})
        return reports

    def measure(self, model, in_float32=None):
        """With `in_float32`, the same model without BF16, that takes turns too and the peer uses autocast."""
        autocast, starts = in_float32 is not None, []
        for _ in range(2):
            start = time.perf_counter()
            trial = self.train(model, 1)
            starts.append(time.perf_counter() - start)
        # A first step also pays for page faults, so a few more are needed to tell how long one takes.
        trial = self.train(model, 30) if trial["step_ms"] < 30 else trial
        steps = max(MIN_STEPS, int(1000 * self.options.seconds / trial["step_ms"]))
        products, in_float32_too, peer, modes = [], [], [], self.options.peer_modes
        for _ in range(self.options.rounds):
            products.append(self.train(model, steps))
            if in_float32:
                in_float32_too.append(self.train(in_float32, steps))
            peer += self.peer(model, modes, autocast)
            close = {
                each["mode"] for each in peer if each["step_ms"] <= CONTENDING * minimum(peer, "step_ms")
            }
            modes = [mode for mode in modes if mode in close]
        result = {"product": min(products, key=lambda report: report["step_ms"]), "float32": in_float32_too}
        return result | {"first_update_s": min(starts), "peer": peer} | self.probe(model)


def minimum(reports, key):
    return min((report[key] for report in reports), default=float("nan"))


def figure(value):
    return "-" if value != value else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def compared(ours, theirs):
    return [figure(ours), figure(theirs), figure(theirs / ours)]


def training_row(result, best_gflops):
    product, peer = result["product"], result["peer"]
    gflops = result["flops"] / product["step_ms"] / 1e6
    return [
        *compared(product["step_ms"], minimum(peer, "step_ms")),
        min(peer, key=lambda report: report["step_ms"])["mode"] if peer else "-",
        figure(gflops),
        f"{gflops / best_gflops:.0%}",
        *compared(product["peak_rss_bytes"] / MIB, minimum(peer, "peak_rss_bytes") / MIB)[:2],
        *compared(result["first_update_s"], minimum(peer, "first_update_s"))[:2],
    ]


def bfloat16_row(result):
    step_ms = result["product"]["step_ms"]
    return [
        *compared(step_ms, minimum(result["peer"], "step_ms")),
        figure(minimum(result["float32"], "step_ms") / step_ms),
    ]


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(*titles):
    print()
    print_row("Workload", *titles)
    print_row("---", *["--:"] * len(titles))


def processor():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )


def has_bfloat16():
    return not {"avx512_bf16", "bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())


def print_training(machine, results, threads):
    print(f"{processor()}, {threads} threads, {machine['engine']}.")
    print(
        f"Best matrix product: {machine['gflops']:.0f} GFLOP/s (NumPy's BLAS: {machine['blas_gflops']:.0f})."
    )
    print_heading(
        *("Update ms", "PyTorch ms", "Ratio", "Its setting", "GFLOP/s", "Of best"),
        *("Peak MiB", "PyTorch MiB", "Start s", "PyTorch s"),
    )
    for name, result in results.items():
        print_row(name, *training_row(result, max(machine["gflops"], machine["blas_gflops"])))


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, metavar="NAME", help="which to run")
    add("--variants", nargs="+", choices=VARIANTS, default=["stock"], help="other batch sizes and widths")
    add("--peer-modes", nargs="*", choices=PEER_MODES, default=PEER_MODES, help="none: the product alone")
    add("--torch-python", default=sys.executable, help="an interpreter that has PyTorch")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for both")
    add("--seconds", type=float, default=1.5, help="how long each setting is timed")
    add("--rounds", type=int, default=3, help="how often each side is timed")
    add("--bfloat16", action=argparse.BooleanOptionalAction, default=has_bfloat16(), help="the second table")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    return parser.parse_args()


def main():
    options = parse_options()
    comparison = Comparison(options)
    cases = {
        workload if variant == "stock" else f"{workload}, {variant}": (workload, variant)
        for variant in options.variants
        for workload in options.workloads
    }
    results, probes = {}, []
    with tempfile.TemporaryDirectory() as directory:
        for name, case in cases.items():
            print(f"Timing {name}", file=sys.stderr)
            probes.append(comparison.probe())  # each time: a single slow one would flatter every share of it
            results[name] = comparison.measure(write_variant(*case, directory))
        machine = {key: max(probe[key] for probe in probes) for key in probes[0]}
        print_training(machine, results, options.threads)
        if options.bfloat16:
            print_heading("BF16 update ms", "PyTorch autocast ms", "Ratio", "Times our float32")
            for name, case in cases.items():
                result = comparison.measure(
                    write_variant(*case, directory, "BF16"), in_float32=write_variant(*case, directory)
                )
                results[f"{name}, BF16"] = result
                print_row(name, *bfloat16_row(result))
    for version in {report["version"] for result in results.values() for report in result["peer"]}:
        print(f"\nPyTorch {version}.")
    if options.json:
        options.json.write_text(
            json.dumps({"machine": machine, "workloads": results}, indent=1), encoding="utf-8"
        )


if __name__ == "__main__":
    main()
