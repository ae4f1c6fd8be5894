"""Measures the entries of `nntrainer_cli/system/overheads.py` again, and prints each beside its value in the table.

    python -m benchmarks.overheads [NAME_PART ...] [--tokenizer DIRECTORY ...] [--tflite FILE ...]

Each probe runs in a process of its own, after a small training run has loaded what `PROCESS_BYTES` covers. The result
is the growth of resident memory, the largest over the probe's cases. Run it with each supported Python. The exit status
is 1 if a measurement is over its entry. An entry without a measurement is only checked as a part of a sum, by
`benchmarks/data_memory.py` and `tests/memory`.
"""

import importlib
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

from nntrainer_cli.cli.main import cli, load_numpy
from nntrainer_cli.system import overheads
from nntrainer_cli.system.heap import release_freed_memory
from nntrainer_cli.system.mapped_code import get_code_correction_bytes

ROOT = Path(__file__).absolute().parents[1]
WORKLOADS = ROOT / "benchmarks/workloads"
#: The probes by name, each with its cases. A probe takes a case, and reports through `record`.
PROBES: dict[str, tuple[Callable[[str], None], list[str]]] = {}
#: The child process's results, by the name of the entry.
RESULTS: dict[str, float] = {}
#: The size up to which a starting process gets the fixed memory overhead, so that its minimum budget is repeatable.
STARTUP = "PROCESS_BYTES - PROCESS_GROWTH_BYTES"


def register_probe(*cases: str):
    def register(probe):
        PROBES[probe.__name__] = probe, list(cases)
        return probe

    return register


def read_status_bytes(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))


def record(name: str, size_bytes: float) -> None:
    RESULTS[name] = max(RESULTS.get(name, 0), size_bytes)


class Growth:
    """What a block added to resident memory: at its peak, and at its end with the heap trimmed."""

    peak_bytes = retained_bytes = 0


@contextmanager
def measure_growth(name: str | None = None, item_count: int = 1) -> Iterator[Growth]:
    """With a `name`, records the peak growth divided by `item_count` for that entry."""
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    growth, start_bytes = Growth(), read_status_bytes("VmRSS")
    yield growth
    growth.peak_bytes = read_status_bytes("VmHWM") - start_bytes
    release_freed_memory()
    growth.retained_bytes = read_status_bytes("VmRSS") - start_bytes
    if name:
        record(name, growth.peak_bytes / item_count)


def run_command(*arguments: object) -> str:
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()):
        status = cli([*map(str, arguments)], standalone_mode=False)
    assert not status, arguments
    return output.getvalue()


def run_smoke_test(*options: object) -> None:
    run_command(
        "train", WORKLOADS / "lenet.ini", "--smoke", *(options or ("--batch-size", 2, "--threads", 1))
    )


# The process


@register_probe("lenet", "lstm", "transformer")
def probe_process(workload: str) -> None:
    """The size before planning, and the part of a whole run's peak that no other entry covers."""
    from nntrainer_cli.cli import train  # noqa: F401

    release_freed_memory()
    start_bytes = read_status_bytes("VmRSS") + get_code_correction_bytes()
    arguments = [WORKLOADS / f"{workload}.ini", "--smoke", "--batch-size", 2, "--threads", 1, "--json"]
    arguments += ["--swap", "."] if workload == "transformer" else []
    output = run_command("train", *arguments, "--save", "w.safetensors")
    result = sys.modules["json"].loads(output)

    other_bytes = result["predicted_peak_rss_bytes"] - overheads.PROCESS_BYTES
    record("PROCESS_BYTES", result["peak_rss_bytes"] - other_bytes)
    record("PROCESS_GROWTH_BYTES", result["peak_rss_bytes"] - other_bytes - start_bytes)
    record(STARTUP, start_bytes)


# Libraries, and this package's lazily imported parts

#: The entries that are only imports.
MODULES = {
    "SPOOL_IMPORT_BYTES": ["tempfile"],
    "SWAP_BYTES": ["nntrainer_cli.system.worker", "nntrainer_cli.runtime.swap_file"],
    "EVICTION_BYTES": ["nntrainer_cli.memory.eviction", "nntrainer_cli.memory.lookahead"],
    "PROGRESS_BAR_BYTES": ["tqdm"],
    "OPENCL_BYTES": ["pyopencl", "threadpoolctl"],
    "TFLITE_IMPORT_BYTES": ["nntrainer_cli.interchange.tflite.backbone"],
    "PREDICTION_WRITER_BYTES": ["nntrainer_cli.cli.predictions"],
    "SAMPLING_BYTES": ["nntrainer_cli.jobs.sampling"],
    "RAW_READER_BYTES": ["nntrainer_cli.data.sections.raw"],
    "IDX_READER_BYTES": ["nntrainer_cli.data.sections.idx"],
    "NPY_READER_BYTES": ["nntrainer_cli.data.sections.npy", "zipfile"],
    "TABLE_READER_BYTES": ["nntrainer_cli.data.sections.table"],
    "TEXT_READER_BYTES": ["nntrainer_cli.data.sections.text"],
}


@register_probe(*MODULES)
def probe_imports(name: str) -> None:
    # The table of interned strings doubles once in a process, at whichever import fills it.
    _interned = [sys.intern(f"name{index}") for index in range(30_000)]
    if name == "TEXT_READER_BYTES":  # its workload counts SPOOL_IMPORT_BYTES separately
        importlib.import_module("tempfile")
    with measure_growth(name):
        for module in MODULES[name]:
            importlib.import_module(module)


@register_probe("")
def probe_engines(_: str) -> None:
    import numpy as np

    values = np.ones((64, 64), np.float32)
    with measure_growth("NUMPY_FALLBACK_BYTES") as loops:
        for function in (np.exp, np.tanh, np.log, np.sqrt, np.argmax, np.cumsum, np.isfinite):
            function(values)
    with measure_growth() as blas:
        run_smoke_test("--engine", "numpy", "--batch-size", 1, "--threads", 1)
    record("NUMPY_ENGINE_BYTES", loops.retained_bytes + blas.retained_bytes)
    run_smoke_test("--threads", 1)
    with measure_growth() as threads:
        run_smoke_test("--threads", 33)
    record("THREAD_STACK_BYTES", threads.retained_bytes / 32)
    library = next(
        module for name, module in sys.modules.items() if ".native._" in name and "_cpu" not in name
    )
    mappings = Path("/proc/self/smaps").read_text().split(library.__file__)[1:]
    record("NATIVE_ENGINE_BYTES", sum(int(each.split("Rss:")[1].split()[0]) << 10 for each in mappings))


@register_probe("native")
def probe_int8(engine: str) -> None:
    """A small model, whose schedules and arena are negligible."""
    layers = [
        "type = input\ninput_shape = 3:8:8",
        "type = conv2d\nfilters = 4\nkernel_size = 3\nactivation = tanh\npreactivation_quantization = 0.1, 0",
        "type = pooling2d\npooling = max\npool_size = 2\nflatten = true",
        "type = fully_connected\nunit = 4\nactivation = softmax\npreactivation_quantization = 0.1, 0",
    ]
    sections = "".join(
        f"[layer{index}]\n{keys}\nquantization = 0.1, 0\n" for index, keys in enumerate(layers)
    )
    Path("int8.ini").write_text(f"[Model]\ncompute_type = INT8\n{sections}")
    from nntrainer_cli import Model

    _interned = [sys.intern(f"name{index}") for index in range(30_000)]  # as in `probe_imports`

    Model.load("int8.ini", {"model.compute_type": None}, engine=engine, threads=1).allocate()
    with measure_growth("INT8_BYTES"):
        Model.load("int8.ini", engine=engine, threads=1).allocate()


@register_probe("1", "4")
def probe_mpi(rank_count: str) -> None:
    """`main` starts this one under `mpiexec`."""
    import numpy as np

    from nntrainer_cli.training.distributed.launcher import launched_group

    values = np.ones(1 << 18, np.float32)
    with measure_growth() as growth:
        group = launched_group()
        group.connect()
        group.add_up(values)
    peer_bytes = overheads.MPI_BYTES_PER_PEER * (group.size - 1)
    record("MPI_BYTES", growth.peak_bytes - peer_bytes)


@register_probe("")
def probe_database(_: str) -> None:
    with measure_growth("DATABASE_BYTES"):
        from nntrainer_cli.data.on_disk import sorted_on_disk

        for _item in sorted_on_disk((b"%020d" % (index * 7919 % 100_003), b"") for index in range(100_000)):
            pass


@register_probe("")
def probe_images(_: str) -> None:
    def decode(format_name: str) -> None:
        from PIL import Image

        from nntrainer_cli.data.decoders.image import open_image

        Image.new("RGB", (64, 64)).save(file := io.BytesIO(), format_name)
        open_image(file).resize((8, 8))

    with measure_growth("IMAGE_LIBRARY_BYTES"):
        for format_name in ("JPEG", "PNG", "BMP"):
            decode(format_name)
    with measure_growth("OTHER_DECODERS_BYTES"):
        for format_name in ("GIF", "TIFF"):
            decode(format_name)


@register_probe("")
def probe_audio(_: str) -> None:
    import numpy as np

    with measure_growth("AUDIO_LIBRARY_BYTES"):
        import soundfile
        import soxr

        for name in ("a.wav", "a.flac", "a.ogg"):
            soundfile.write(name, np.zeros(44100, np.float32), 44100)
            soxr.resample(soundfile.read(name, dtype="float32")[0], 44100, 16000)


@register_probe()
def probe_tflite(path: str) -> None:
    from nntrainer_cli.interchange.tflite.backbone import read_backbone
    from nntrainer_cli.interchange.tflite.file import read_tflite

    with measure_growth() as growth:
        backbone = read_backbone(Path(path))
    operator_count = len(read_tflite(Path(path)).operators)
    fixed_bytes = overheads.TFLITE_IMPORT_BYTES + overheads.BYTES_PER_TFLITE_OPERATOR * operator_count
    weight_bytes = backbone.memory_overheads[0].size_bytes - fixed_bytes
    record("BYTES_PER_TFLITE_OPERATOR", (growth.retained_bytes - weight_bytes) / operator_count)


# Texts


@register_probe()
def probe_tokenizer(directory: str) -> None:
    from nntrainer_cli.data.tokenizer import Tokenizer
    from nntrainer_cli.data.tokenizer_memory import scan_tokenizer_file

    with measure_growth() as imports:
        import tokenizers  # noqa: F401

        from nntrainer_cli.data.chat_template import compile_template

        compile_template("{% for m in messages %}{{ m.content }}{% endfor %}")
    tokenizer = Tokenizer(Path(directory), 1 << 24)
    code_start_bytes = read_status_bytes("RssFile")
    with measure_growth() as loading:
        tokenizer.decode(tokenizer.encode("The library's code is paged in as it runs.", True))
    code_bytes = read_status_bytes("RssFile") - code_start_bytes
    record("TOKENIZER_IMPORT_BYTES", imports.peak_bytes + code_bytes)
    model_type, string_count, file_bytes = scan_tokenizer_file(Path(directory))
    record(name := f"BYTES_PER_{model_type}_STRING", (loading.retained_bytes - code_bytes) / string_count)
    peak_bytes_per_string = (loading.peak_bytes - code_bytes - file_bytes) / string_count
    record("LOADING_BYTES_PER_TOKENIZER_STRING", peak_bytes_per_string - getattr(overheads, name))
    for text in ("\U0001f600" * 50_000, "\U0001f600," * 25_000, "a b " * 12_500):
        with measure_growth("BYTES_PER_PROMPT_CHARACTER", len(text)):
            tokenizer.encode(text, True)
    record("BYTES_PER_SAMPLE_CHARACTER", RESULTS["BYTES_PER_PROMPT_CHARACTER"])


@register_probe("")
def probe_sampling(_: str) -> None:
    import numpy as np

    from nntrainer_cli.jobs.sampling import Sampling

    logits = np.sin(np.arange(250_000, dtype=np.float32))
    sampling = Sampling(temperature=1.0, top_p=0.99, repetition_penalty=1.1)
    with measure_growth("SAMPLING_BYTES_PER_TOKEN", logits.size):
        sampling.choose(logits, [1, 2], 0, 0)


# Objects


@register_probe("")
def probe_metrics(_: str) -> None:
    from nntrainer_cli.cli.output import print_json
    from nntrainer_cli.runtime.metrics import MetricAccumulator, MetricCollection
    from nntrainer_cli.tasks.metrics.classes import MAX_CONFUSION_CLASSES, ClassScores, ConfusionMatrix
    from nntrainer_cli.tasks.metrics.metric import Metric

    long_names = [f"{index}".rjust(255, "\U0001f600") for index in range(2000)]

    def report(class_count: int, names: Sequence[str] = ()) -> None:
        metrics: list[Metric] = [ClassScores(class_count, names)]
        if class_count <= MAX_CONFUSION_CLASSES:
            metrics.append(confusion := ConfusionMatrix(class_count, names))
            confusion._matrix += 1000  # smaller integers are shared objects
        with open(os.devnull, "w") as output, redirect_stdout(output):
            print_json(MetricCollection({"": metrics}).compute(MetricAccumulator()).to_json())

    report(2)
    with measure_growth("BYTES_PER_CONFUSION_CELL", MAX_CONFUSION_CLASSES**2):
        report(MAX_CONFUSION_CLASSES)
    with measure_growth("BYTES_PER_CLASS_METRICS", 20_000):
        report(20_000)
    with measure_growth("BYTES_PER_CLASS_NAME_CHARACTER", 2000 * 255):
        report(2000, long_names)


@register_probe("")
def probe_header(_: str) -> None:
    from nntrainer_cli.formats.safetensors import open_safetensors

    entries = (
        f'"fc{index}:bias":{{"dtype":"F32","shape":[1],"data_offsets":[{4 * index},{4 * index + 4}]}}'
        for index in range(20_000)
    )
    header = f"{{{','.join(entries)}}}".encode()
    Path("w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(80_000))
    with measure_growth("BYTES_PER_HEADER_BYTE", len(header)):
        open_safetensors(Path("w.safetensors"))


#: A block that is repeated, its input shape, and the number of repetitions.
BLOCKS = {
    "dense": ("[b{next}]\ntype = fully_connected\nunit = 16\nactivation = tanh\n", "1:1:16", 400),
    "residual": (
        "[c{n}]\ntype = conv2d\nfilters = 16\nkernel_size = 3\npadding = same\n"
        "[n{n}]\ntype = batch_normalization\nactivation = relu\n"
        "[b{next}]\ntype = addition\ninput_layers = b{n}, n{n}\n",
        "16:32:32",
        120,
    ),
    "attention": (
        "[a{n}]\ntype = multi_head_attention\ninput_layers = b{n}, b{n}, b{n}\nnum_heads = 2\n"
        "[d{n}]\ntype = fully_connected\nunit = 32\nlora_rank = 2\nactivation = gelu\n"
        "[s{n}]\ntype = addition\ninput_layers = b{n}, d{n}\n[b{next}]\ntype = layer_normalization\naxis = 3\n",
        "1:64:32",
        80,
    ),
}


@register_probe(*BLOCKS)
def probe_schedules(name: str) -> None:
    """The entries for added calls are what the minimum budget's plan takes beyond the entries for operands."""
    from nntrainer_cli.compiler.model import compile_model
    from nntrainer_cli.config.model_file import read_model_file
    from nntrainer_cli.jobs.options import Options
    from nntrainer_cli.jobs.workloads import plain_workload
    from nntrainer_cli.memory.plan import count_operands, make_plan
    from nntrainer_cli.runtime.run import Run

    block, input_shape, block_count = BLOCKS[name]

    def write_model(count: int) -> Path:
        text = "[Model]\nloss = mse\nbatch_size = 16\n[Optimizer]\ntype = adam\n"
        text += f"[b0]\ntype = input\ninput_shape = {input_shape}\n"
        Path("model.ini").write_text(text + "".join(block.format(n=n, next=n + 1) for n in range(count)))
        return Path("model.ini")

    run_command("train", write_model(2), "--smoke", "--threads", 1, "--swap", ".")  # imports the modules
    with measure_growth() as parsing:
        model_file = read_model_file(write_model(block_count))
    with measure_growth() as compiling:
        model = compile_model(model_file)
    record("BYTES_PER_LAYER", parsing.retained_bytes / len(model_file.layers))
    record("BYTES_PER_GRAPH_NODE", compiling.retained_bytes / len(model.graph.nodes))
    workload, kept = replace(plain_workload(model, "train"), smaller_batches=2), []
    for budget_bytes in (None, 1):
        options = Options(threads=1, memory_budget=budget_bytes)
        with measure_growth() as planning:
            plan = make_plan(model, workload, options.target(model), options.memory_options(model))
        run = Run(replace(plan, memory_options=replace(plan.memory_options, budget_bytes=None)))
        run.set_step({})  # writes the weights
        kept.append(run)
        binding = []
        for rows in (16, 15, 14):
            with measure_growth() as growth:
                run.program("train", rows)
            binding.append(growth.peak_bytes)
        schedule = plan.schedules["train", 16]
        operand_count = count_operands(schedule)
        planned_bytes = planning.retained_bytes - plan.compile_options.parameters.overhead().size_bytes
        if budget_bytes is None:
            record("BYTES_PER_PLANNED_OPERAND", planned_bytes / operand_count)
            record(
                "BYTES_PER_BOUND_OPERAND",
                sum(binding) / 3 / operand_count - overheads.BYTES_PER_RETRACED_OPERAND / 3,
            )
            record("BYTES_PER_RETRACED_OPERAND", (binding[1] - binding[2]) / operand_count)
        elif added_count := len(plan.layout.main.schedule.calls) - len(schedule.calls):
            planned_bytes -= overheads.BYTES_PER_PLANNED_OPERAND * operand_count
            bound_bytes = (sum(binding) - overheads.BYTES_PER_RETRACED_OPERAND * operand_count) / 3
            bound_bytes -= overheads.BYTES_PER_BOUND_OPERAND * operand_count
            record("BYTES_PER_PLANNED_ADDED_CALL", planned_bytes / added_count)
            record("BYTES_PER_BOUND_ADDED_CALL", bound_bytes / added_count)


def run_probe(name: str, case: str) -> dict[str, float]:
    """Returns nothing if the probe fails, which it does without its library. The process is measured uncached."""
    import json
    import subprocess
    import tempfile

    command = [sys.executable, "-m", "benchmarks.overheads", "--child", name, case]
    if name == "probe_mpi":
        command = [str(Path(sys.executable).with_name("mpiexec")), "-n", case, *command]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as directory:
        if name == "probe_process":
            environment |= {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONPYCACHEPREFIX": directory}
        try:
            subprocess.run(
                command, cwd=directory, env=environment, capture_output=True, text=True, check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or str(error)
            print(f"{name}({case!r}) failed: {cause.strip().splitlines()[-1]}", file=sys.stderr)
            return {}
        return json.loads(Path(directory, "results0.json").read_text())


def run_child(name: str, case: str) -> None:
    """This script imports libraries only where it needs them, or a probe would find them loaded already."""
    if name in (
        "probe_process",
        "probe_engines",
    ):  # other entries exclude the start-up code that faults back in
        load_numpy()
    if name == "probe_mpi":  # `train` would start MPI
        import nntrainer_cli.cli.train  # noqa: F401
    elif name != "probe_process":
        run_smoke_test()
    PROBES[name][0](case)
    import json

    Path(f"results{os.environ.get('PMI_RANK', 0)}.json").write_text(json.dumps(RESULTS))


def main() -> None:
    import argparse

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("probes", nargs="*", metavar="NAME_PART", help=f"of {', '.join(PROBES)}")
    parser.add_argument(
        "--tokenizer", nargs="+", default=[], type=os.path.abspath, help="has a tokenizer.json"
    )
    parser.add_argument("--tflite", nargs="+", default=[], type=os.path.abspath)
    options = parser.parse_args()
    PROBES["probe_tokenizer"][1].extend(options.tokenizer)
    PROBES["probe_tflite"][1].extend(options.tflite)
    for name, (_, cases) in PROBES.items():
        if not options.probes or any(part in name for part in options.probes):
            for case in cases:
                for entry, size_bytes in run_probe(name, case).items():
                    record(entry, size_bytes)
    table = {STARTUP: overheads.PROCESS_BYTES - overheads.PROCESS_GROWTH_BYTES}
    table |= {name: value for name, value in vars(overheads).items() if name.isupper() and name[0] != "_"}
    exceeded = [name for name, size_bytes in RESULTS.items() if size_bytes > table[name]]
    print(f"{f'Python {sys.version.split()[0]}, bytes':40}{'table':>12}{'measured':>12}")
    for name, size_bytes in table.items():
        measured = f"{RESULTS[name]:,.0f}" if name in RESULTS else "-"
        print(f"{name:40}{size_bytes:12,}{measured:>12}{'  over' if name in exceeded else ''}")
    sys.exit(bool(exceeded))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        run_child(*sys.argv[2:])
    else:
        main()
