"""Gives each process the rows of the whole batch, for a loss that compares samples with each other."""

from dataclasses import dataclass

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel, Step
from nntrainer_cli.ops.tensor import Array, Spec, Tensor


@dataclass(frozen=True)
class GatherBatch(Kernel):
    """(x [samples, width], step) -> y [batch_size, width]: each row at its index in the batch, and zeros elsewhere.

    The sum of y over the processes is then the whole batch.
    """

    batch_size: int
    batch_sums = (0,)

    def outputs(self, x: Tensor, step: Tensor) -> list[Spec]:
        return [x.like(self.batch_size, x.shape[1])]

    def run(self, x: Array, step: Array, y: Array) -> None:
        y.fill(0)
        y[int(step[Step.FIRST_SAMPLE]) :][: len(x)] = x

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        x, step = call.inputs
        return [GatherBatchGradient(x.shape[0])(dy, step)]


@dataclass(frozen=True)
class GatherBatchGradient(Kernel):
    """This process's rows of dy, once every process has added its part."""

    sample_count: int
    needs_batch_totals = True

    def outputs(self, dy: Tensor, step: Tensor) -> list[Spec]:
        return [dy.like(self.sample_count, dy.shape[1])]

    def run(self, dy: Array, step: Array, dx: Array) -> None:
        dx[...] = dy[int(step[Step.FIRST_SAMPLE]) :][: len(dx)]
