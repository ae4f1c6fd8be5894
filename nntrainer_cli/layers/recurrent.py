"""Recurrent layers over a sequence, and their cells for single steps."""

from typing import ClassVar

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import ActivationName, WeightedLayer, register
from nntrainer_cli.ops import recurrent_cells as cells
from nntrainer_cli.ops.dropout import Dropout, create_dropout
from nntrainer_cli.ops.elementwise import add
from nntrainer_cli.ops.linear import linear
from nntrainer_cli.ops.recurrent import Recurrence, Zoneout
from nntrainer_cli.ops.shape import Slice, concat
from nntrainer_cli.ops.tensor import Tensor

_REVERSE = "reverse_"


class _Recurrent(WeightedLayer):
    """The weights of a cell, and the sweep that uses them."""

    unit: int = prop(min=1, doc="Set the width of the hidden state.")
    hidden_state_activation: ActivationName = prop(
        "tanh", doc="Select the activation of the state and its candidate, `hidden` in the formula."
    )
    integrate_bias: bool = prop(False, doc="Use one bias, `bias_h`, instead of `bias_ih` and `bias_hh`.")

    def cell(self) -> cells.Cell:
        return cells.RnnCell(self.hidden_state_activation)

    def dropout(self, ctx: RunContext, reverse: bool) -> Dropout | None:
        return None

    def request_cell(self, ctx: InitContext, prefix: str = "") -> None:
        width = self.cell().gates * self.unit
        self.request_matrix(ctx, f"{prefix}weight_ih", (ctx.input.width, width))
        self.request_matrix(ctx, f"{prefix}weight_hh", (self.unit, width))
        for role in ("bias_h",) if self.integrate_bias else ("bias_ih", "bias_hh"):
            self.request_bias(ctx, prefix + role, width)

    def sweep(self, ctx: RunContext, x: Tensor, *state: Tensor, reverse: bool = False) -> list[Tensor]:
        """h for each row of x[samples, 1, steps, features], and for an LSTM also c."""
        prefix = _REVERSE if reverse else ""
        cell, dropout = self.cell(), self.dropout(ctx, reverse)
        bias = ctx.optional_weight(prefix + ("bias_h" if self.integrate_bias else "bias_ih"))
        bias_hh = ctx.optional_weight(f"{prefix}bias_hh")
        if bias and bias_hh and not isinstance(cell, cells.GruCell):  # no gate stands between the two
            bias, bias_hh = add(bias, bias_hh), None
        a = linear(x.reshape(x.shape[0], *x.shape[2:]), ctx.weight(f"{prefix}weight_ih"), bias)
        h0, c0, *_ = *(part.reshape(-1, self.unit) for part in state), None, None
        h, c, _sums = Recurrence(cell, reverse, dropout).emit(
            a, ctx.weight(f"{prefix}weight_hh"), bias_hh, h0, c0, ctx.step if dropout else None
        )
        parts = (h, c) if isinstance(cell, cells.LstmCell) else (h,)
        return [part.reshape(*x.shape[:3], self.unit) for part in parts]


class _WithDropout(_Recurrent):
    dropout_rate: float = prop(
        0.0,
        min=0,
        max=1,
        doc="In training, drop this fraction of each step's output, which is also the state.",
    )

    def dropout(self, ctx: RunContext, reverse: bool) -> Dropout | None:
        return create_dropout(self.dropout_rate, ctx.noise(int(reverse)), ctx.training)


class _Gated(_Recurrent):
    recurrent_activation: ActivationName = prop(
        "sigmoid", doc="Select the activation of the gates, `gate` in the formula."
    )


class _Lstm(_Gated):
    def cell(self) -> cells.Cell:
        return cells.LstmCell(self.hidden_state_activation, self.recurrent_activation)


class _Gru(_Gated):
    reset_after: bool = prop(
        True, doc="Apply the reset gate after the matmul with `weight_hh`, instead of before it."
    )

    def cell(self) -> cells.Cell:
        kind = cells.GruCell if self.reset_after else cells.EarlyResetGruCell
        return kind(self.hidden_state_activation, self.recurrent_activation)


class _OverSequence(_WithDropout):
    """`1:T:F` in; the state starts at zero for every sample."""

    return_sequences: bool = prop(
        False, doc="Return every step, `1:T:unit`, instead of only the last, `1:1:unit`."
    )

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.channel != 1:
            raise self.error(None, f"its input is {ctx.input}; expected one channel, as in 1:steps:features")
        self.request_cell(ctx)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        h = self.sweep(ctx, x)[0]
        return h if self.return_sequences else _last_step(h)


def _last_step(x: Tensor) -> Tensor:
    steps = x.shape[2]
    return Slice(2, steps - 1, steps)(x) if steps > 1 else x


@register("rnn")
class Rnn(_OverSequence):
    """h' = hidden(x @ weight_ih + bias_ih + h @ weight_hh + bias_hh) for each row x of a `1:T:F` input.

    h starts at zero. Weights: `weight_ih` [F, unit], `weight_hh` [unit, unit], `bias_ih`, `bias_hh`.
    """


@register("lstm")
class Lstm(_Lstm, _OverSequence):
    """c' = gate(f) * c + gate(i) * hidden(g) and h' = gate(o) * hidden(c') for each row x of a `1:T:F` input.

    i, f, g and o are the column blocks of x @ weight_ih + bias_ih + h @ weight_hh + bias_hh; h and c start at
    zero. Weights: `weight_ih` [F, 4 unit], `weight_hh` [unit, 4 unit], `bias_ih`, `bias_hh`; then, if
    bidirectional, the same again under `reverse_` names.
    """

    bidirectional: bool = prop(
        False,
        doc="Append the output of a second pass in reverse order. At the last step, that pass has seen only "
        "the last row.",
    )
    max_timestep: int | None = prop(
        None, min=1, doc="This key has no effect: the input gives the number of steps."
    )

    def finalize(self, ctx: InitContext) -> None:
        super().finalize(ctx)
        if self.bidirectional:
            self.request_cell(ctx, _REVERSE)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        y = super().forward(ctx, x)
        if not self.bidirectional:
            return y
        return concat([y, self.sweep(ctx, x if self.return_sequences else _last_step(x), reverse=True)[0]], 3)


@register("gru")
class Gru(_Gru, _OverSequence):
    """h' = gate(z) * h + (1 - gate(z)) * hidden(g) for each row x of a `1:T:F` input; h starts at zero.

    With a = x @ weight_ih + bias_ih and b = h @ weight_hh + bias_hh in column blocks z, r and g: z and r are
    those of a + b, and g = a_g + gate(r) * b_g. Without `reset_after`, g = a_g + b_g with gate(r) * h in the
    place of h. Weights: `weight_ih` [F, 3 unit], `weight_hh` [unit, 3 unit], `bias_ih`, `bias_hh`.
    """


class _SingleStep(_Recurrent):
    """The inputs are x and the state; the outputs are the new state."""

    arity: ClassVar[tuple[int, int]] = (2, 2)

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.size != ctx.input.width:
            raise self.error(None, f"its input x is {ctx.input}; expected one step, as in 1:1:features")
        for name, dims in zip("hc", ctx.inputs[1:], strict=False):
            if dims != Dims(1, 1, self.unit):
                raise self.error("unit", f"its state {name} is {dims}; expected 1:1:{self.unit}")
        self.request_cell(ctx)

    def forward(self, ctx: RunContext, x: Tensor, *state: Tensor) -> list[Tensor]:
        return self.sweep(ctx, x, *state)


@register("rnncell")
class RnnCell(_WithDropout, _SingleStep):
    """One step of `rnn`, with its weights: x `1:1:F` and h `1:1:unit` in, h' out."""


@register("lstmcell")
class LstmCell(_Lstm, _WithDropout, _SingleStep):
    """One step of `lstm`, with its weights: x `1:1:F`, h and c `1:1:unit` in, h' and c' out."""

    arity = (3, 3)


@register("grucell")
class GruCell(_Gru, _WithDropout, _SingleStep):
    """One step of `gru`, with its weights: x `1:1:F` and h `1:1:unit` in, h' out."""


@register("zoneout_lstmcell")
class ZoneoutLstmCell(_Lstm, _SingleStep):
    """An `lstmcell` in which, during training, some elements of h' and c' keep their previous values.

    With `test`, two untrained weights follow: `hidden_state_zoneout_mask` and `cell_state_zoneout_mask`
    [max_timestep, unit], in which 1 takes the new value. Row `timestep` serves every sample.
    """

    arity = (3, 3)

    hidden_state_zoneout_rate: float = prop(
        0.0, min=0, max=1, doc="Keep each element of the hidden state h with this probability."
    )
    cell_state_zoneout_rate: float = prop(
        0.0, min=0, max=1, doc="Keep each element of the cell state c with this probability."
    )
    max_timestep: int = prop(min=1, doc="Set the number of cells in the unrolled sequence.")
    timestep: int = prop(min=0, doc="Set the index of this cell in the unrolled sequence, counting from 0.")
    test: bool = prop(False, doc="Read the masks from weights instead of drawing them.")

    @property
    def rates(self) -> dict[str, float]:
        """By the name of the mask."""
        return {
            "hidden_state_zoneout_mask": self.hidden_state_zoneout_rate,
            "cell_state_zoneout_mask": self.cell_state_zoneout_rate,
        }

    def finalize(self, ctx: InitContext) -> None:
        if self.timestep >= self.max_timestep:
            raise self.error("timestep", f"expected less than max_timestep, which is {self.max_timestep}")
        super().finalize(ctx)
        if self.test:
            for role in self.rates:
                ctx.request_weight(role, (self.max_timestep, self.unit), "ones", trainable=False)

    def forward(self, ctx: RunContext, x: Tensor, *state: Tensor) -> list[Tensor]:
        new = self.sweep(ctx, x, *state)
        for part, (role, rate) in enumerate(self.rates.items()):
            if ctx.training and (rate or self.test):
                zoneout = Zoneout(rate, ctx.noise(part), self.timestep)
                new[part] = zoneout(new[part], state[part], ctx.optional_weight(role), ctx.step)
        return new
