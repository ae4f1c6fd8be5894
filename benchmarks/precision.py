"""What half-precision activations save on resnet18, and what they cost in accuracy on the shipped data."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.memory import WORKLOADS, header, mib, row, run

CONFIG = Path(__file__).parent.parent / "configs" / "fashion_cnn.ini"
SEEDS = 3


def main() -> None:
    header(
        "`model_tensor_type`",
        "`resnet18`: activations at the peak, MiB",
        "Measured peak, MiB",
        "Update, ms",
        f"`fashion_cnn`: test accuracy, mean of {SEEDS} seeds",
    )
    for types in ("FP32-FP32", "FP32-FP16", "FP16-FP16"):
        option, resnet = f"--set=model.model_tensor_type={types}", WORKLOADS / "resnet18.ini"
        plan, smoke = (
            run("inspect-memory", resnet, option),
            run("train", resnet, "--smoke", "--steps", 7, option),
        )
        with tempfile.TemporaryDirectory() as directory:
            accuracy = statistics.mean(
                run("train", CONFIG, option, "--seed", seed, "--save", f"{directory}/w.bin")["test"][
                    "accuracy"
                ]
                for seed in range(SEEDS)
            )
        sizes = plan["bytes_by_kind"]["activation"], smoke["measured_bytes"]
        row(f"`{types}`", *map(mib, sizes), f"{smoke['step_ms']:.0f}", f"{accuracy:.1%}")


if __name__ == "__main__":
    main()
