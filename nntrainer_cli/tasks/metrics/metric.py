"""The interface of a metric, built-in or plug-in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

from nntrainer_cli.ops.tensor import Array

#: Rows of cells, the header first.
type Table = Sequence[Sequence[object]]
#: Takes a value from each rank, and returns them all to each.
type Gather = Callable[[Any], list[Any]]


class Scalar(NamedTuple):
    """A number in a metric's result."""

    #: Its name in JSON, in Python and in `monitor`.
    name: str
    #: Its label in the summary of `eval`, and the format specification of its value there.
    title: str
    format: str = ".6g"
    #: Which end is better. None if it cannot rank epochs.
    goal: Literal["max", "min"] | None = None
    #: Whether `quantize` only reports it. Its verdicts need all other scalars to agree, which many seldom do.
    is_secondary: bool = False


class Batch(NamedTuple):
    """One head's arrays [samples, channel, height, width]. They are views of the arena, valid during one call."""

    outputs: Array
    #: Shaped like `outputs`, or int32 class ids with a width of 1.
    labels: Array
    #: In validation with `class_weights`: the weight of each row, as [rows, 1].
    row_weights: Array | None = None
    #: For a classifier with decision thresholds: scores shaped like `outputs`, whose best classes are those predicted.
    decisions: Array | None = None

    def get_decisions(self) -> Array:
        return self.outputs if self.decisions is None else self.decisions


class Totals(NamedTuple):
    """What the graph itself sums over a pass, for one head."""

    loss: float
    sample_count: int
    #: The sums of `Task.trace_counters`, by name, and for text the number of supervised `tokens`.
    counters: Mapping[str, float]


class Metric:
    """Accumulates over the batches of one pass. Under MPI it is pickled, so it should hold plain data alone."""

    scalars: ClassVar[Sequence[Scalar]] = ()
    #: False if `compute` needs only its `Totals`. No output is then kept for it, and `update` is not called.
    reads_outputs: ClassVar[bool] = True
    #: Whether small batches may be joined: its state depends neither on their bounds nor on `row_weights`.
    joins_batches: ClassVar[bool] = False
    #: Whether each epoch reports it without `monitor`. Such a metric must not read outputs.
    is_always_reported: ClassVar[bool] = False

    def update(self, batch: Batch) -> None:
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        """Add the state of the same metric over other samples."""
        raise NotImplementedError

    def merge_ranks(self, gather: Gather) -> Self:
        """Return the metric over the samples of all ranks. Override it if the state is too large to pickle."""
        merged: Self
        merged, *others = gather(self)
        for other in others:
            merged.merge(other)
        return merged

    def compute(self, totals: Totals) -> dict[str, Any]:
        """Return the `scalars` by name, None for one that is undefined, and any other values that JSON can hold.

        `baseline` may hold the scalars of a trivial predictor, by name. Those of a head's metrics are joined.
        """
        raise NotImplementedError

    def estimate_memory(self) -> int:
        """Return a bound in bytes on the state and the printed result, if they are more than a few numbers."""
        return 0

    def create_tables(self, result: Mapping[str, Any]) -> Iterable[Table]:
        """Return what `eval` prints below the summary, given the `result` of `compute` without its None values."""
        return ()

    def get_note(self, result: Mapping[str, Any]) -> str | None:
        """Return a remark for `eval` to print, such as why a value of `result` is undefined."""
        return None
