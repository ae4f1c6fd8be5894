"""Comparing an imported model with its format's own runtime."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from nntrainer_cli.compiler.model import compile_model
from nntrainer_cli.config.model_file import ModelFile
from nntrainer_cli.engines.choice import this_machine
from nntrainer_cli.errors import BudgetError, InputError, NNTrainerError, RunError, warn
from nntrainer_cli.formats.sources import WeightSource
from nntrainer_cli.interchange.ir.converted import Converted
from nntrainer_cli.interchange.ir.node import ROUNDING
from nntrainer_cli.interchange.ir.sections import in_order
from nntrainer_cli.memory.plan import MemoryOptions, make_plan
from nntrainer_cli.memory.workload import Workload
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system.extras import require_extra

#: As a share of the largest value of an output on which the two differ.
TOLERANCE = 1e-3
#: The same, beside a runtime that rounds every layer's values to 8 bits.
_ROUNDED_TOLERANCE = 0.1
#: The samples of an exact comparison. One would prove little, where a softmax leaves few distinct codes.
_EXACT_SAMPLE_COUNT = 8
#: A comparison that nobody asked for is not made if a batch has more values than this in all layers together.
_MAX_UNASKED_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class Peer:
    """A runtime with the external model."""

    name: str
    #: The Python package that has it.
    package: str
    #: From the inputs to the outputs, both as the imported model has them. It may raise anything.
    run: Callable[[Mapping[str, Array]], list[Array]]
    #: Whether it computes in small integers, so that a difference proves no fault.
    rounds: bool = False
    #: Whether the imported model must give its outputs bit for bit. It then takes any number of samples.
    is_exact: bool = False
    #: The only platform for which the package is built, if there is only one.
    platform: str = ""


class IncomparableError(Exception):
    """It cannot be told whether the two agree. `kind` is the error that this is for one who must know."""

    def __init__(self, reason: str, kind: type[NNTrainerError] = RunError) -> None:
        super().__init__(" ".join(reason.split())[:400])
        self.kind = kind


def _create_missing_peer_error(peer: Peer, message: str) -> IncomparableError:
    remark = " on Python 3.14: it has no build for Python 3.15" if sys.version_info >= (3, 15) else ""
    remark += f" (it is built only for {peer.platform})" if peer.platform else ""
    return IncomparableError(message + remark, InputError)


def _count_samples(peer: Peer, converted: Converted) -> int:
    return _EXACT_SAMPLE_COUNT if peer.is_exact else converted.batch_size or 2


def compare(
    peer: Peer,
    path: Path,
    converted: Converted,
    file: ModelFile,
    weights: Mapping[str, WeightSource],
    required: bool,
) -> float | None:
    """The largest difference. Where there is none to be had, that is an error if `required`, else a warning."""
    layers = (layer for layer in converted.written.names if layer.type != ROUNDING)
    elements = _count_samples(peer, converted) * sum(layer.dims.size for layer in layers)
    try:
        require_extra(peer.package, partial(_create_missing_peer_error, peer))
        if elements > _MAX_UNASKED_ELEMENTS and not required:
            raise IncomparableError("a batch is so large that this is done only under --verify")
        return largest_difference(peer, path, converted, file, weights)
    except IncomparableError as error:
        if required:
            raise error.kind(f"{path}: nothing was written, as it cannot be compared: {error}") from None
        reason = str(error)
    except (InputError, BudgetError) as error:  # a random index is out of range, or the memory is too small
        if required:
            raise
        reason = " ".join(str(error).split())
    warn(f"{path}: not compared with {peer.name}, so check it on data of your own: {reason}")
    return None


def largest_difference(
    peer: Peer, path: Path, converted: Converted, file: ModelFile, weights: Mapping[str, WeightSource]
) -> float:
    """Run both on one batch of random input. Raises RunError if they disagree."""
    rows = _count_samples(peer, converted)
    compiled = compile_model(file)
    run = Run(make_plan(compiled, Workload(("infer",), rows, rows), this_machine(), MemoryOptions()))
    run.write(weights)
    program = run.program("infer", rows)
    feeds = _random_inputs(converted, rows)
    read = [feeds[name] for name, x in converted.graph_inputs.items() if x.layer in converted.written.names]
    for array, values in zip(program.inputs, read, strict=True):
        array[...] = values.reshape(array.shape)
    program.run()
    try:
        expected = peer.run(feeds)
    except Exception as error:  # a runtime's exception types share no base of their own
        raise IncomparableError(f"{peer.name} cannot run it: {error}", InputError) from None
    # A root of a negative number is a NaN, which the layers pass on where a runtime may drop it.
    takes_roots = any(layer.type in ("sqrt", "pow") for layer in converted.written.names)
    differences, incomparable = [], []
    for (name, _), ours, theirs in zip(converted.outputs, program.results.values(), expected, strict=True):
        if ours.size != theirs.size:
            raise RunError(
                f"{path}: nothing was written, as the output '{name}' has shape {ours.shape}, "
                f"and {theirs.shape} in {peer.name}"
            )
        ours, theirs = ours.reshape(-1), theirs.reshape(-1).astype(np.float64)
        if takes_roots and (np.isnan(ours) & ~np.isnan(theirs)).any():
            incomparable.append(name)
            continue
        differences.append(_difference(ours, theirs, peer, path, name))
        if not np.isfinite(theirs).any():
            incomparable.append(name)
    if incomparable:
        raise IncomparableError(f"the output '{incomparable[0]}' is not finite for random input")
    return max(differences)


def _difference(ours: Array, theirs: Array, peer: Peer, path: Path, name: str) -> float:
    """What is equal does not set the scale, or the huge numbers of a mask would hide every error beside them."""
    unequal = (ours != theirs) & ~np.isnan(theirs)
    ours, theirs = ours[unequal], theirs[unequal]
    difference = float(np.abs(ours - theirs).max(initial=0))
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    about = f"the output '{name}' differs from {peer.name}'s by {difference:.3g}"
    if peer.rounds and not difference <= _ROUNDED_TOLERANCE * scale:
        raise IncomparableError(f"{about}, which its rounding to integers may or may not explain")
    if not peer.rounds and not difference <= (0 if peer.is_exact else TOLERANCE * scale + 1e-6):
        raise RunError(f"{path}: nothing was written, as {about}; --no-verify skips this test")
    return difference


def _random_inputs(converted: Converted, rows: int) -> dict[str, Array]:
    """An index stays within its tables. Beside indices, any other whole input is taken for a mask."""
    limits: dict[object, int] = {}
    for layer in converted.written.names:
        if layer.type in ("embedding", "gather"):
            axis = int(str(layer.keys.get("axis", 0)))
            size = layer.inputs[0].dims[axis - 1] if axis else layer.weights["Embedding"].shape[0]
            for source in in_order(layer.inputs[-1:]):
                if source.type == "input":
                    limits[source] = min(size, limits.get(source, size))
    masks = limits or any(layer.type == "multi_head_attention" for layer in converted.written.names)
    random, feeds = np.random.default_rng(0), {}
    for name, graph_input in converted.graph_inputs.items():
        shape = (rows, *graph_input.shape)
        if graph_input.bounds:
            values = random.uniform(*graph_input.bounds, shape)
        elif graph_input.dtype.kind == "f" and graph_input.layer not in limits:
            values = random.normal(size=shape)
        else:
            other = 2 if graph_input.dtype.kind == "b" or (masks and graph_input.dtype != np.uint8) else 256
            values = random.integers(limits.get(graph_input.layer, other), size=shape).astype(float)
        feeds[name] = values.astype(graph_input.dtype)
    return feeds
