"""Kernels, their calls, and the trace that records calls in order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from nntrainer_cli.errors import InternalError
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Kind, Spec, Tensor

if TYPE_CHECKING:
    from nntrainer_cli.ops.encoding import Encoding

Phase = Literal["forward", "derivative", "gradient", "apply", "recompute", "swap"]
Operands = tuple[Tensor | None, ...]
#: Kernels in order, each with its inputs and then its outputs.
Steps = Sequence[tuple["Kernel", Operands]]
Gradients = Sequence[Tensor | None]


class Step(IntEnum):
    """Positions in the float64 `step` tensor: what changes between runs of one schedule."""

    LEARNING_RATE = 0
    ITERATION = 1  # finished updates, so 0 during the first
    SAMPLES = 2  # in the whole batch, of which this run may see only a part
    FIRST_SAMPLE = 3  # position in the whole batch of this run's first sample
    SEED = 4
    LOSS_SCALE = 5
    FIRST_PART = 6  # 1 unless this process has already run a part of the batch


STEP = Spec((len(Step),), "float64")


class Selection(NamedTuple):
    """`weight` has equal parts, which `parts` numbers, and a call reads only those that occur in `indices`."""

    weight: Tensor
    parts: range
    indices: Tensor


class NoGradientError(Exception):
    """A derivative was asked of a kernel that has no gradient rule. The one argument is its `Call`."""


class Kernel:
    """One coarse operation. A subclass is a frozen dataclass whose fields are its settings.

    `outputs`, `scratch` and `flops` take the input tensors. `run` takes C-contiguous arrays: the inputs,
    the outputs, then the scratch. An optional input or output is None in all of them.
    """

    #: (output, input) positions that may be the same memory. The planner decides whether they are.
    in_place: ClassVar[tuple[tuple[int, int], ...]] = ()
    #: Positions of the inputs that `run` changes. Such a call is never dropped, moved or replayed.
    mutates: ClassVar[tuple[int, ...]] = ()
    #: Whether the call matters although nothing reads its outputs: a check, a write to storage.
    has_effect: ClassVar[bool] = False
    #: False where the outputs count as constants: masks, indices, statistics that another rule covers.
    differentiable: ClassVar[bool] = True
    #: Positions of outputs that are sums over samples. Processes that share a batch add them up before use.
    batch_sums: ClassVar[tuple[int, ...]] = ()
    #: Whether its inputs must be sums over the whole batch, where processes share one.
    needs_batch_totals: ClassVar[bool] = False
    #: Whether one sample's result depends on the others in a way that `batch_sums` does not describe.
    mixes_samples: ClassVar[bool] = False
    #: Whether rows of zeros, appended to its inputs' first axes, leave the rest of its results as they are.
    ignores_zero_rows: ClassVar[bool] = False
    #: Whether it treats all elements alike, so that it works on its operands in any order of their axes.
    element_wise: ClassVar[bool] = False
    #: The same, but for the one axis that its field `axis` names.
    along_axis: ClassVar[bool] = False
    #: Whether each row (the last axis) of its outputs depends on the same row of its inputs alone.
    #: An input may instead have a single row, which all share.
    row_wise: ClassVar[bool] = False
    #: Whether it only gives its one input another form, so cheaply that it is better repeated than kept.
    converts: ClassVar[bool] = False

    @property
    def needs_exact_inputs(self) -> bool:
        """Whether it compares or inverts its inputs, so that rounding them to float16 would spoil it."""
        return False

    def reading_packed(self, encoding: Encoding) -> Kernel | None:
        """A kernel that does the same with the bytes of an FP16 or quantised matrix as input 1."""
        return None

    @property
    def panel_axis(self) -> int | None:
        """The axis along which input 1 may be stored in panels. Such a kernel has their width as its field `panel`."""
        return None

    def gains_from_bf16(self, *inputs: Any) -> bool:
        """False keeps a product in float32 under `compute_type = BF16`. It must not depend on the batch size."""
        return True

    def in_bf16(self) -> Kernel:
        """The kernel to take its place under `compute_type = BF16`: a product then rounds both its factors."""
        return self

    def in_dynamic_int8(self) -> Kernel:
        """The kernel that replaces it in a language model under `compute_type = INT8`. It has no gradient."""
        return self

    @property
    def name(self) -> str:
        return type(self).__name__

    def outputs(self, *inputs: Any, **_: Any) -> Sequence[Spec | None]:
        """The shape rule. By default one output, like the first input."""
        return [inputs[0].spec]

    def scratch(self, *inputs: Any, **_: Any) -> Sequence[Spec]:
        """Work space for `run`, undefined on entry. `run` allocates nothing that grows with its operands."""
        return []

    def flops(self, *inputs: Any, **_: Any) -> int:
        """Multiplications and additions in the products of the plain formula; 0 where memory sets the pace."""
        return 0

    def count_batch_axes(self, *inputs: Any, **_: Any) -> dict[int, int]:
        """For each position of an input, how many of its leading axes are batch axes: the outputs keep them, and
        every index along them is computed alike and on its own. An input that is not listed is read whole.
        """
        ranks = {position: len(x.shape) for position, x in enumerate(inputs) if x}
        if self.along_axis:
            return dict.fromkeys(ranks, vars(self)["axis"])
        if self.row_wise:
            return {position: rank - 1 for position, rank in ranks.items()}
        return ranks if self.element_wise else {}

    def index_limits(self, *inputs: Any, **_: Any) -> dict[int, int]:
        """For each position of an input that holds indices, their exclusive bound. Synthetic data obeys it."""
        return {}

    def get_selection(self, *inputs: Any, **_: Any) -> Selection | None:
        """Return which parts of a weight it reads, if they are so few that the others should stay on storage."""
        return None

    def run(self, *arrays: Any, **_: Any) -> None:
        """The NumPy body. It writes every element of every output, in float32 or float64."""
        raise NotImplementedError

    def gradient(self, call: Call, *output_gradients: Any, **_: Any) -> Gradients:
        """Trace the gradient of each input (None where there is none, or past the end of the result).

        An output that nothing depends on gets None. Trace every gradient: unused calls are dropped.
        Trace those of weights last, so that the update can follow at once.
        """
        raise NoGradientError(call)

    def __call__(self, *inputs: Tensor | None) -> Tensor:
        """Trace a call and return its first output."""
        first: Tensor = self.emit(*inputs)[0]
        return first

    def emit(self, *inputs: Tensor | None) -> tuple[Any, ...]:
        """Trace a call and return all its outputs."""
        return Trace.current().record(self, inputs).outputs


class KernelWithoutOutputs(Kernel):
    """It only mutates its inputs or has an effect."""

    def outputs(self, *inputs: Tensor | None) -> list[Spec]:
        return []


class Composite(Kernel):
    """A fusion that only saves calls. Any compiled engine carries it out with the launches of other kernels."""

    def steps(self, *operands: Any, **_: Any) -> Steps:
        """Given the inputs and the outputs. Any other tensor that it names is scratch."""
        raise NotImplementedError


@dataclass(eq=False, slots=True)
class Call:
    """A kernel applied to tensors: one entry of a schedule."""

    kernel: Kernel
    inputs: tuple[Any, ...]  # Tensor, or None for an absent optional one; likewise the outputs
    outputs: tuple[Any, ...]
    layer: str
    phase: Phase
    scratch: tuple[Tensor, ...] = ()
    #: How the engine carries it out; None for the kernel's NumPy body.
    launches: tuple[Launch, ...] | None = None
    #: For a call that eviction made: the one that it repeats, or stands in for.
    origin: Call | None = None

    @property
    def reads(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for tensor in self.outputs if tensor is not None]

    @property
    def mutated(self) -> list[Tensor]:
        return [self.inputs[i] for i in self.kernel.mutates if self.inputs[i] is not None]

    @property
    def operands(self) -> Operands:
        """The arguments of `Kernel.run`, in order."""
        return (*self.inputs, *self.outputs, *self.scratch)

    @property
    def pure(self) -> bool:
        """Whether the outputs are all that the call gives, so that it may be dropped or run again."""
        return not (self.kernel.mutates or self.kernel.has_effect)

    @property
    def is_float32(self) -> bool:
        """Whether the arithmetic is in float32. Integers and a flat float64 tensor (`step`) may take part."""
        floats = [
            (t.dtype.itemsize, len(t.shape)) for t in (*self.reads, *self.writes) if t.dtype.kind == "f"
        ]
        others = [(size, rank) for size, rank in floats if size != 4]
        return len(others) < len(floats) and all(size == 8 and rank <= 1 for size, rank in others)


_PHASE_KINDS: dict[Phase, Kind] = {"derivative": "derivative", "gradient": "gradient", "apply": "gradient"}
_current: ContextVar[Trace] = ContextVar("trace")


class Trace:
    """Collects the calls that kernels make while it is active, tagged with a layer and a phase."""

    def __init__(self, step: Tensor, choices: Sequence[bool] = ()) -> None:
        """`choices` are those of the trace of a larger batch, for this one to repeat."""
        self.step = step
        self.choices: list[bool] = []
        self._earlier_choices = iter(choices)
        self.calls: list[Call] = []
        self.layer = ""
        self.phase: Phase = "forward"
        self._names: Counter[str] = Counter()

    @staticmethod
    def current() -> Trace:
        try:
            return _current.get()
        except LookupError:
            raise InternalError("a kernel was called outside a trace") from None

    @contextmanager
    def at(self, layer: str, phase: Phase) -> Iterator[None]:
        """Make this the active trace, and tag what it records."""
        before = self.layer, self.phase
        self.layer, self.phase = layer, phase
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            self.layer, self.phase = before

    def choose(self, shortcut: bool) -> bool:
        """Pass every choice that depends on the batch size through here.

        A smaller batch repeats those of the full one, so that it has the same calls and fits the same plan.
        The shortcut must then still be right, if slower or faster.
        """
        self.choices.append(next(self._earlier_choices, shortcut))
        return self.choices[-1]

    def close(self) -> None:
        """No more tensors will be named."""
        self._names.clear()

    def tensor(self, label: str, kind: Kind, spec: Spec) -> Tensor:
        """A new tensor of the current layer, under a name that is unique in this trace."""
        name = f"{self.layer}:{label}"
        self._names[name] += 1
        count = self._names[name]
        return Tensor.new(name if count == 1 else f"{name}.{count}", kind, spec, self.layer)

    def record(self, kernel: Kernel, inputs: Operands) -> Call:
        kind = _PHASE_KINDS.get(self.phase, "activation")
        outputs = tuple(
            None if spec is None else self.tensor(kernel.name, kind, spec) for spec in kernel.outputs(*inputs)
        )
        call = Call(kernel, inputs, outputs, self.layer, self.phase)
        self.calls.append(call)
        return call
