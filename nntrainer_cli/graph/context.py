"""What a layer sees while it is finalized, and while its forward is traced."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.weight import Initializer, Weight, default_fans
from nntrainer_cli.ops.kernel import Kernel, Trace
from nntrainer_cli.ops.random import Noise, make_key
from nntrainer_cli.ops.tensor import Shape, Tensor


@dataclass
class InitContext:
    """Per-sample input shapes in, requests for weights out. It knows no batch size and no memory."""

    inputs: tuple[Dims, ...]
    #: One more than the highest output number that another layer reads; 0 if none does.
    outputs_used: int
    weights: dict[str, Weight] = field(default_factory=dict)
    #: In a language model, the most tokens that a text has.
    max_length: int | None = None

    @property
    def input(self) -> Dims:
        return self.inputs[0]

    def request_weight(
        self,
        role: str,
        shape: Shape,
        init: Initializer | float | tuple[float, ...] = "xavier_uniform",
        *,
        trainable: bool = True,
        l2norm: float = 0.0,
        decay: float = 0.0,
        fans: tuple[int, int] | None = None,
        is_filter: bool = False,
    ) -> None:
        """Ask for a weight. Files hold a layer's weights in the order of these requests.

        Freezing, sharing and clipping are applied by the graph. With `trainable=False` the weight is saved
        but never optimised; a kernel that declares so may mutate it.
        """
        shape = tuple(shape)
        fans = fans or default_fans(shape)
        self.weights[role] = Weight(
            role, shape, init, fans, trainable, trainable, l2norm, decay, is_filter=is_filter
        )

    def request_state(self, role: str, shape: Shape, init: Initializer | tuple[float, ...] = "zeros") -> None:
        """Ask for values that outlive a step and are not in weight files. `RunContext.weight` gives them."""
        self.request_weight(role, shape, init, trainable=False)
        self.weights[role].saved = False


class Tokens(NamedTuple):
    """In a language model, and after a `text_input`, each row of a trace is one token, and texts follow each other."""

    #: Of each token in its text; -1 for one that only fills up.
    positions: Tensor
    #: While generating: the slot of each token's sequence; -1 for a filler. The rows of a slot are adjacent, at
    #: consecutive positions, and continue where its last run ended or start again at an earlier position.
    slots: Tensor | None = None
    #: While generating: (layer, role, width) -> a tensor [slots, positions, width] that outlives a run.
    cache: Callable[[str, str, int], Tensor] | None = None
    #: While generating: (layer, role, shape) -> a recurrent state [slots or more, *shape] that outlives a run. A kernel
    #: must reset a slot's entry at position 0. At any other, the entry is the state after the position before it.
    state: Callable[[str, str, Shape], Tensor] | None = None
    #: While generating: the indices of the rows whose logits are computed.
    last: Tensor | None = None
    #: While generating, if a layer has a `long_text_threshold`: the number of tokens that each row's sequence has.
    lengths: Tensor | None = None
    #: While generating: the KV caches that this trace has updated, by what determines their contents.
    updated_caches: dict[Hashable, tuple[Tensor, Tensor]] | None = None
    #: After a `text_input`: the outputs of `LayOut` that have these names.
    reach: Tensor | None = None
    places: Tensor | None = None
    shares: Tensor | None = None


@dataclass
class RunContext:
    """One layer's view of one trace."""

    name: str
    training: bool
    #: Samples in the traced batch. Under `distribute` the first axis of a tensor is a multiple of it.
    batch_size: int
    _weights: dict[str, Weight]
    _tensor_of: Callable[[Weight], Tensor]
    _label_for: Callable[[Shape], Tensor]
    losses: list[tuple[Tensor, float]] = field(default_factory=list)
    tokens: Tokens | None = None
    #: 2 in a layer that runs on both texts of each pair. `batch_size` then counts texts.
    text_count: int = 1
    #: The samples in a full batch, if several processes share it. Else 0.
    shared_batch_size: int = 0

    def weight(self, role: str) -> Tensor:
        return self._tensor_of(self._weights[role])

    def optional_weight(self, role: str) -> Tensor | None:
        """None if the layer did not request it."""
        return self.weight(role) if role in self._weights else None

    def label(self, shape: Shape) -> Tensor:
        """The label of a layer that `takes_label`; `shape` is the batch size and its `get_label_dims`."""
        return self._label_for(shape)

    def add_loss(self, total: Tensor, divisor: float = 1.0) -> None:
        """Add total / (divisor * samples in the batch) to the loss. `total` is one number, a sum over samples."""
        self.losses.append((total, divisor))

    @property
    def step(self) -> Tensor:
        """The run-time values listed in `Step`."""
        return Trace.current().step

    def gather_batch(self, x: Tensor) -> Tensor:
        """Return the rows [samples, width] of `x` from all processes. Rows of zeros may fill up the batch."""
        if not self.shared_batch_size:
            return x
        from nntrainer_cli.ops.batch_gather import GatherBatch

        return GatherBatch(self.shared_batch_size)(x, self.step)

    def noise(self, use: int = 0) -> Noise:
        """Random numbers of this layer. Give each independent use its own number."""
        return Noise(make_key(self.name, use) & 0xFFFFFFFF, self.batch_size // self.text_count)

    def after_step(self, kernel: Kernel, *inputs: Tensor | None) -> None:
        """Trace a call that mutates state and runs last, so that an abandoned step leaves no mark."""
        with Trace.current().at(self.name, "apply"):
            kernel.emit(*inputs)
