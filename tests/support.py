"""Ways to run a model that many tests need."""

import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from nntrainer_cli.cli.main import cli
from nntrainer_cli.compiler.gradients import add_gradients
from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.compiler.parameters import Parameters
from nntrainer_cli.compiler.passes import AFTER_GRADIENTS, BEFORE_GRADIENTS, run_passes
from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.engines.choice import create_engine, this_machine
from nntrainer_cli.formats.sources import array_source
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.jobs.options import Options
from nntrainer_cli.jobs.workloads import plain_workload
from nntrainer_cli.memory.plan import MemoryOptions, make_plan, plan_schedules
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.channels_last import FILTER_AXES, Convolve
from nntrainer_cli.ops.control import LossSeed
from nntrainer_cli.ops.elementwise import Add, Affine
from nntrainer_cli.ops.kernel import Step, Trace
from nntrainer_cli.ops.schedule import Schedule
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.runtime.run import Run

ROOT = Path(__file__).absolute().parent.parent
SHARED = ROOT.parent / "shared"


def _native_is_built():
    try:
        return bool(__import__("nntrainer_cli.engines.native"))
    except ImportError:
        return False


needs_native = pytest.mark.skipif(not _native_is_built(), reason="the native engine was not built")
#: The engine of the tests that need a device: by default `opencl`.
GPU_ENGINE = os.environ.get("NNTRAINER_TEST_GPU", "opencl")
#: Tests with the mark `opencl` run only when `-m opencl` asks, because a driver builds a program in about a second.
ENGINES = [
    "numpy",
    pytest.param("native", marks=needs_native),
    pytest.param(GPU_ENGINE, marks=pytest.mark.opencl),
]


def shared_path():
    """The reference data beside the checkout. Without it a test skips, or fails in CI."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{SHARED} is absent")
    return SHARED


def write_ini(directory, text, name="model.ini"):
    path = Path(directory) / name
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def compiled(text, overrides=None):
    """A model that is given as text or as a path."""
    with tempfile.TemporaryDirectory() as directory:
        return compile_with_backbones(
            read_model_file(text if isinstance(text, Path) else write_ini(directory, text), overrides)
        )


def plan_of(text, modes=("train",), overrides=None, **options):
    model, options = compiled(text, overrides), Options(**options)
    workload = replace(plain_workload(model, *modes), smaller_batches=1)
    return make_plan(model, workload, options.target(model), options.memory_options(model))


def run_of(text, modes=("train", "eval"), overrides=None, checked=False, **options):
    return Run(plan_of(text, modes, overrides, **options), checked=checked)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def nntrainer(*arguments, status=0, stdin=None):
    """Run the command in this process. It must end with `status`, unless that is None. A traceback propagates."""
    with suppress(OSError):  # reset the peak RSS, which `train` compares with its budget
        Path("/proc/self/clear_refs").write_text("5")
    result = CliRunner().invoke(cli, [str(argument) for argument in arguments], stdin, catch_exceptions=False)
    assert status in (None, result.exit_code), result.stderr
    return Outcome(result.exit_code, result.stdout, result.stderr)


COMMAND = [sys.executable, "-m", "nntrainer_cli"]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
}


def nntrainer_process(*arguments, status=0, **options):
    """The same in a process of its own, for what depends on the process: memory, signals, imports."""
    options = {"env": ENVIRONMENT, "timeout": 300} | options
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert status in (None, result.returncode), result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return Outcome(result.returncode, result.stdout, result.stderr)


_MEASURING = """
import atexit, os, sys
from nntrainer_cli.cli.main import main
atexit.register(lambda: os.write(2, open("/proc/self/status").read().partition("VmHWM:")[2].split()[0].encode()))
main()
"""


def measured(*arguments, status=0, stdin=None):
    """The outcome of the command in a process of its own, and the peak of that process in bytes."""
    command = [sys.executable, "-c", _MEASURING, *map(str, arguments)]
    result = subprocess.run(
        command, env=ENVIRONMENT, input=stdin, capture_output=True, text=True, timeout=600
    )
    errors, _, peak = result.stderr.rpartition("\n")
    assert status in (None, result.returncode) and "Traceback" not in errors, errors
    return Outcome(result.returncode, result.stdout, errors), int(peak) << 10


def get_stated_minimum(*arguments):
    """The budget in bytes that the command names when it rejects a budget of 1 byte."""
    rejection, _ = measured(*arguments, "--memory-budget", 1, status=3)
    return int(re.search(r"--memory-budget (\d+)", rejection.err)[1])


def at_minimum(*arguments, **options):
    """Run the command at the budget that its rejection names, and hold its peak to that. Returns the outcome."""
    minimum = get_stated_minimum(*arguments)
    outcome, peak = measured(*arguments, "--memory-budget", minimum, **options)
    print(f"{arguments[0]}: a peak of {peak / 2**20:.1f} MiB in {minimum / 2**20:.1f}")
    assert peak <= minimum
    return outcome


class Probe:
    """One forward and backward pass of a model, without an optimizer.

    The objective is the model's loss plus sum(output * output gradient) over all outputs of its sinks.
    Fill `inputs`, `labels` and `output_gradients` (arrays in the arena, all zero at first) and call `run`.
    `differentiate` is "all", "weights" or None.
    """

    def __init__(
        self, text, batch_size, engine="numpy", dtype=np.float32, training=True, differentiate="all"
    ):
        model, engine = compiled(text), create_engine(this_machine(engine))
        self.graph = graph = model.graph
        parameters = Parameters(
            graph.weights.values(), dtype, FILTER_AXES if engine.supports(Convolve) else None
        )
        compile_options, mode = CompileOptions(model, parameters, engine), "train" if training else "score"
        schedule = Schedule(Trace(parameters.step), training)
        traced = graph.trace(schedule.trace, batch_size, training, dtype, parameters.present)
        outputs = [y for node in graph.outputs for y in traced.values[node.name]]
        schedule.input_buffers, schedule.losses = traced.inputs + traced.labels, traced.losses
        schedule.results = {f"output{i}": y for i, y in enumerate(outputs)}
        schedule.results |= {f"total{i}": total for i, (total, _) in enumerate(traced.losses)}
        self._divisors = [divisor * batch_size for _, divisor in traced.losses]
        run_passes(BEFORE_GRADIENTS, schedule, compile_options, mode)
        schedule.drop_dead_calls()
        incoming = [Tensor.new(f"output_gradient{i}", "label", y.spec) for i, y in enumerate(outputs)]
        schedule.input_buffers += incoming
        if differentiate:
            self._differentiate(
                schedule, parameters, incoming, traced.inputs if differentiate == "all" else []
            )
        run_passes(AFTER_GRADIENTS, schedule, compile_options, mode)
        workload = Workload(("train",), batch_size, batch_size)
        plan = plan_schedules(compile_options, workload, MemoryOptions(), {("train", batch_size): schedule})
        self._run = Run(plan, checked=True)
        self._run.write({name: partial(weight.initial_values, 0) for name, weight in graph.weights.items()})
        self._run.set_step({Step.SAMPLES: batch_size})
        self.program = self._run.program("train", batch_size)
        self.inputs, labels = self.program.inputs, self.program.labels
        self.labels, self.output_gradients = labels[: len(traced.labels)], labels[len(traced.labels) :]

    def _differentiate(self, schedule, parameters, incoming, inputs):
        seeds, trace = {}, schedule.trace
        with trace.at("", "derivative"):
            pairs = [(schedule.results[f"output{i}"], Affine()(dy)) for i, dy in enumerate(incoming)]
            pairs += [(total, LossSeed(divisor)(trace.step)) for total, divisor in schedule.losses]
            for y, dy in pairs:
                seeds[y.buffer] = Add()(seeds[y.buffer].reshape(*dy.shape), dy) if y.buffer in seeds else dy
        targets = {
            parameters.stored(w).buffer: parameters.stored(w)
            for w in self.graph.weights.values()
            if w.trainable
        }
        targets |= {x.buffer: x for x in inputs}

        def ready(buffer, gradient):
            gradient, permute = (
                gradient.reshape(*targets[buffer].shape),
                parameters.to_declared.get(buffer.name),
            )
            with trace.at("", "gradient"):
                schedule.results[f"gradient {buffer.name}"] = permute(gradient) if permute else gradient

        add_gradients(schedule, seeds, targets, ready)

    def set_weight(self, name, values):
        self._run.weights.write(name, array_source(np.asarray(values)))

    def weight(self, name):
        return self._run.weights.copy(name).reshape(self.graph.weights[name].shape)

    def run(self):
        """Returns the objective."""
        self.program.run()
        loss = sum(self.program.results[f"total{i}"].item() / d for i, d in enumerate(self._divisors))
        return loss + sum(
            float(np.vdot(y, dy)) for y, dy in zip(self.outputs, self.output_gradients, strict=True)
        )

    @property
    def outputs(self):
        return [array for name, array in self.program.results.items() if name.startswith("output")]

    def weight_gradient(self, name):
        """None where no gradient arrives."""
        return self.program.results.get(f"gradient {name}")

    def input_gradient(self, number):
        return self.program.results.get(f"gradient {self.graph.inputs[number].name}:input")
