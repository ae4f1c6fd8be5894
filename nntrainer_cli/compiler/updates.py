"""Places the updates of weights. Each follows its gradient at once if it can, so that few gradients exist together."""

from dataclasses import dataclass, field

from nntrainer_cli.compiler.parameters import Parameters
from nntrainer_cli.graph.weight import Weight
from nntrainer_cli.ops.collective import AllReduce
from nntrainer_cli.ops.control import GradientFactor, RequireFinite
from nntrainer_cli.ops.kernel import Call, Trace
from nntrainer_cli.ops.loss import SumOfSquares
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.optimizers.rules import Optimizer


@dataclass
class Updates:
    """Traces the update of each weight whose gradient is passed to `add`.

    An update has to wait for `finish` if it depends on all the gradients: on their global norm, for clipping, or on
    none of them having overflowed, for loss scaling (`scaled`).

    With loss scaling, what waits is stored as float16, and a value beyond that range counts as an overflow. It is the
    gradient itself or, if that is smaller, the derivative from which the gradient will be computed.
    """

    trace: Trace
    parameters: Parameters
    rule: Optimizer
    scaled: bool
    #: Whether each gradient is first added up over the processes that share the batch.
    shared: bool
    #: For each waiting update: the weight, the stored tensor and, if that is a derivative, the call that turns it
    #: into the gradient.
    _deferred: list[tuple[Weight, Tensor, Call | None]] = field(default_factory=list)
    #: Sums of squares, each with whether it counts in the global norm.
    _squares: list[tuple[Tensor, bool]] = field(default_factory=list)

    def add(self, weight: Weight, gradient: Tensor) -> None:
        with self.trace.at(weight.owner, "apply"):
            waiting, source = AllReduce()(gradient) if self.shared else gradient, None
            if self.scaled:
                if not weight.clip and (source := self._smaller_source(waiting)):
                    [waiting] = filter(_is_derivative, source.reads)
                    self._squares += [(SumOfSquares()(x), False) for x in source.reads if x is not waiting]
                from nntrainer_cli.ops.half import CastToHalf

                waiting, squares = CastToHalf(measured=True).emit(waiting)
            elif weight.clip:
                squares = SumOfSquares()(waiting)
            else:
                self._apply(weight, waiting, None)
                return
            self._deferred.append((weight, waiting, source))
            self._squares.append((squares, bool(weight.clip)))

    def _smaller_source(self, gradient: Tensor) -> Call | None:
        """The call that makes this gradient, if its inputs together are smaller than the gradient.

        It must read exactly one derivative. It is linear in that, so dividing the derivative by the loss scale does
        the same to the gradient.
        """
        producers = (
            c for c in reversed(self.trace.calls) if any(y.buffer is gradient.buffer for y in c.writes)
        )
        call = next(producers, None)
        if not (call and call.pure) or len(call.outputs) > 1 or sum(map(_is_derivative, call.reads)) != 1:
            return None
        if any(x.buffer.persistent or x.dtype != gradient.dtype for x in call.reads):
            return None
        return call if self.trace.choose(sum(x.size for x in call.reads) < gradient.size) else None

    def finish(self) -> None:
        clipped = [squares for squares, counts in self._squares if counts]
        with self.trace.at("", "apply"):
            if self.scaled:
                RequireFinite().emit(*(squares for squares, _ in self._squares))
            limits = dict.fromkeys(weight.clip for weight, *_ in self._deferred)
            factors = {limit: GradientFactor(limit)(self.trace.step, *clipped) for limit in limits}
        for weight, waiting, source in self._deferred:
            with self.trace.at(weight.owner, "apply"):
                if not self.scaled:
                    self._apply(weight, waiting, factors[weight.clip])
                    continue
                from nntrainer_cli.ops.half import CastFromHalf

                value = CastFromHalf(self.parameters.dtype.name)(waiting, factors[weight.clip])
                if source:
                    value = source.kernel(*(value if x and _is_derivative(x) else x for x in source.inputs))
                self._apply(weight, value, None)

    def _apply(self, weight: Weight, gradient: Tensor, factor: Tensor | None) -> None:
        stored = self.parameters.stored(weight)
        tensors = (stored, *self.parameters.state(weight))
        self.rule.update(
            self.rule.decay_of(weight), gradient.reshape(*stored.shape), factor, self.trace.step, *tensors
        )


def _is_derivative(tensor: Tensor) -> bool:
    return tensor.buffer.kind in ("derivative", "gradient")
