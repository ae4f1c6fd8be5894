"""Runs `init` projects, workloads and configs here and in another checkout, and prints what differs.

The other checkout needs its kernels built in place. This needs GNU time, a C compiler and the extra `test`.
The status is 1 if a weight or an output differs, or if a command's peak is over 1 MiB higher here. Speed is only
reported: each side has its best round, and the sides take turns unless the other's results come from --cache.
"""

import argparse
import difflib
import hashlib
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.memory import MIB
from benchmarks.release_cases import ROOT, Case, Recorder, Result, list_cases
from tests.released.checkout import Checkout
from tests.released.results import find_differences

PEAK_TOLERANCE_BYTES = MIB
#: Relative, for the predictions of exported models.
EXPORT_TOLERANCE = 1e-5
BYTECODE_DIRECTORY = ROOT / "build/bytecode"
#: The files that decide what a result holds, so a cached result is valid only for their present content.
RECORDING_SOURCES = [
    "benchmarks/release_cases.py",
    *(f"tests/released/{name}.py" for name in ("exports", "model_api", "projects", "results")),
]


def hash_files(directory: Path, *patterns: str) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in directory.glob(pattern)):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(f"{path.relative_to(directory)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def get_bytecode_time() -> float:
    return max((path.stat().st_mtime for path in BYTECODE_DIRECTORY.rglob("*.pyc")), default=0.0)


def run_case(case: Case, checkout: Checkout, input_directory: Path) -> Result:
    """Run in a copy of `input_directory`. Compiling bytecode raises a peak, so a run that did so is repeated."""
    for _ in range(2):
        bytecode_time = get_bytecode_time()
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory).resolve() / "case"
            shutil.copytree(input_directory, directory)
            recorder = Recorder(checkout, directory)
            case.record(recorder)
        if get_bytecode_time() == bytecode_time:
            break
    return recorder.result


def load_or_run_case(case: Case, checkout: Checkout, input_directory: Path, cache_path: Path) -> Result:
    """The file at `cache_path` appears atomically, so several processes may share its directory."""
    if not cache_path.exists():
        result = run_case(case, checkout, input_directory)
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = cache_path.with_suffix(f".{os.getpid()}.tmp")
        temporary_path.write_text(json.dumps(asdict(result)))
        temporary_path.replace(cache_path)
    return Result(**json.loads(cache_path.read_text()))


def is_text(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(line, str) for line in value)


def compare_values(expected: dict[str, Any], actual: dict[str, Any], tolerance: float) -> Iterator[list[str]]:
    """Yield a title and the differences for each name whose value differs."""
    for name in expected | actual:
        if name not in expected or name not in actual:
            lines = ["only here" if name in actual else "only in the other checkout"]
        elif is_text(expected[name]) and is_text(actual[name]):
            diff = difflib.unified_diff(expected[name], actual[name], n=0, lineterm="")
            lines = [line for line in islice(diff, 2, None) if not line.startswith("@@")]
        else:
            differences = find_differences(expected[name], actual[name], tolerance)
            lines = [line.removeprefix(": ") for line in differences]
        if lines:
            yield [name, *lines]


def get_peak_increases(other_results: list[Result], own_results: list[Result]) -> dict[str, float]:
    """Return, by command, by how many bytes the median peak is higher here."""
    all_results = [*other_results, *own_results]
    return {
        name: statistics.median(result.peak_bytes[name] for result in own_results)
        - statistics.median(result.peak_bytes[name] for result in other_results)
        for name in own_results[0].peak_bytes
        if all(name in result.peak_bytes for result in all_results)
    }


def format_speedup(other_times: Iterable[float | None], own_times: Iterable[float | None]) -> str:
    other_best, own_best = (min(filter(None, times), default=None) for times in (other_times, own_times))
    return f"{other_best / own_best:.2f}x" if other_best and own_best else "-"


def report_case(name: str, other_results: list[Result], own_results: list[Result], max_lines: int) -> bool:
    """Print a summary line and the differences. Return whether there are none."""
    expected = other_results[0]
    differences = {}
    for result in own_results:
        for title, *lines in (
            *compare_values(expected.outputs, result.outputs, 0.0),
            *compare_values(expected.predictions, result.predictions, EXPORT_TOLERANCE),
        ):
            differences[title] = lines
    increases = get_peak_increases(other_results, own_results)
    for command, increase in increases.items():
        if increase > PEAK_TOLERANCE_BYTES:
            differences[f"{command}: peak"] = [f"{increase / MIB:+.1f} MiB"]
    sides = other_results, own_results
    step_speedup = format_speedup(*([result.step_ms for result in side] for side in sides))
    cpu_speedup = format_speedup(*([result.cpu_seconds for result in side] for side in sides))
    verdict = "DIFFERS" if differences else "same" if expected.step_ms else "not trained"
    peak = f"{max(increases.values(), default=0) / MIB:+.1f} MiB"
    print(f"{name:30} {verdict:12} peak {peak}, update speed {step_speedup}, speed in CPU time {cpu_speedup}")
    for title, lines in differences.items():
        print(f"  {title}", *lines[:max_lines], sep="\n    ")
        if len(lines) > max_lines:
            print(f"    and {len(lines) - max_lines} more lines")
    sys.stdout.flush()
    return not differences


def compare_case(
    name: str, case: Case, other: Checkout, other_hash: str, options: argparse.Namespace
) -> bool:
    other_results, own_results = [], []
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_directory = Path(temporary_directory, "inputs")
        case.write_inputs(input_directory)
        key = hashlib.sha256((other_hash + hash_files(input_directory, "**/*")).encode()).hexdigest()[:16]
        cache_directory = (options.cache or Path(temporary_directory)) / name

        def run_round() -> None:
            cache_path = cache_directory / f"{key}-{len(own_results)}.json"
            other_results.append(load_or_run_case(case, other, input_directory, cache_path))
            own_results.append(run_case(case, Checkout(ROOT), input_directory))

        for _ in range(options.rounds):
            run_round()
        # One measurement of a peak can be an outlier, so an excess must hold for the median of three.
        if max(get_peak_increases(other_results, own_results).values(), default=0) > PEAK_TOLERANCE_BYTES:
            while len(own_results) < 3:
                run_round()
    return report_case(name, other_results, own_results, options.max_lines)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"The cases are {', '.join(list_cases(False))}.",
    )
    parser.add_argument("other", type=Path, metavar="OTHER_CHECKOUT")
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="CASE",
        help="Selects cases by a full name (init/audio), a part of one (audio, init) or a glob ('text*').",
    )
    parser.add_argument("--cache", type=Path, metavar="DIR", help="Keeps the other checkout's results here.")
    parser.add_argument(
        "--rounds", type=int, default=1, help="Runs each case this often; use 5 to judge speed."
    )
    parser.add_argument("--no-exports", action="store_true", help="Skips the exports of the init projects.")
    parser.add_argument("--max-lines", type=int, default=8, help="Prints this many differences per output.")
    return parser.parse_intermixed_args()


def select_cases(cases: dict[str, Case], patterns: list[str]) -> dict[str, Case]:
    selected = {}
    for pattern in patterns or ["*"]:
        names = [
            name for name in cases if any(fnmatchcase(part, pattern) for part in (name, *name.split("/")))
        ]
        if not names:
            sys.exit(f"no case matches {pattern!r}; the cases are {', '.join(cases)}")
        selected |= {name: cases[name] for name in names}
    return selected


def main() -> None:
    options = parse_options()
    cases = select_cases(list_cases(not options.no_exports), options.patterns)
    other = Checkout(options.other.resolve())
    # Both sides run from bytecode, as an installation does, and nothing is written into the other checkout.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(BYTECODE_DIRECTORY)
    for checkout in (other, Checkout(ROOT)):
        checkout.verify_import()
        checkout.run_python(ROOT, "-m", "compileall", "-q", checkout.path / "nntrainer_cli")
    other_hash = repr(
        (
            hash_files(other.path, "nntrainer_cli/**/*"),
            hash_files(ROOT, *RECORDING_SOURCES),
            sys.version,
            sys.prefix,
            os.process_cpu_count(),
            options.no_exports,
        )
    )
    differing = [
        name for name, case in cases.items() if not compare_case(name, case, other, other_hash, options)
    ]
    sys.exit(f"these cases differ: {' '.join(differing)}" if differing else 0)


if __name__ == "__main__":
    main()
