"""The gated delta rule of Gated DeltaNet, on a stream of tokens (see `token_stream`).

Each value head has a state S [key_depth, value_depth], which is zero at the start of a sample. For each token:

    S = exp(log_decay) * S
    S = S + outer(k, beta * (v - k @ S))
    y = q @ S

A row of `qkv` has the queries, the keys and then the values of all heads. k is scaled to length 1, and q to length
key_depth ** -0.5. `log_decay` and `beta` are [rows, value_heads]. Padding gives zeros.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nntrainer_cli.ops.kernel import Call, Gradients, Kernel
from nntrainer_cli.ops.tensor import Array, Shape, Spec, Tensor
from nntrainer_cli.ops.token_stream import get_position, get_slot_state

#: Added to the squared length of a query or a key.
LENGTH_EPSILON = 1e-6
#: The NumPy body of the gradient keeps one state for so many tokens, and recomputes those in between.
_CHECKPOINT_INTERVAL = 16


def _compute_inverse_lengths(x: Array) -> Any:
    return 1 / np.sqrt(np.vecdot(x, x)[..., None] + LENGTH_EPSILON)


def _add_outer(matrices: Array, left: Array, right: Array, work: Array) -> None:
    matrices += np.multiply(left[:, :, None], right[:, None, :], out=work)


@dataclass(frozen=True)
class _DeltaRule(Kernel):
    """Value head j reads query and key head j // (value_heads / key_heads)."""

    key_heads: int
    value_heads: int
    key_depth: int
    value_depth: int
    steps: int = 1

    @property
    def state_shape(self) -> Shape:
        return self.value_heads, self.key_depth, self.value_depth

    def split_row(self, row: Array) -> tuple[Array, Array]:
        """Return views of a row of `qkv`: [2, key_heads, key_depth] and [value_heads, value_depth]."""
        start = 2 * self.key_heads * self.key_depth
        return row[:start].reshape(2, self.key_heads, -1), row[start:].reshape(self.value_heads, -1)

    def read_token(self, row: Array) -> tuple[Array, Array, Array]:
        """Return the scaled q and k, and v, of a row of `qkv`. Each has a row for each value head."""
        qk, v = self.split_row(row)
        q, k = np.repeat(qk * _compute_inverse_lengths(qk), self.value_heads // self.key_heads, axis=1)
        return q * self.key_depth**-0.5, k, v

    def advance_state(self, state: Array, position: int, token: list[Array], work: Array) -> Any:
        """Update `state` with a token's rows of `qkv`, `log_decay` and `beta`, and return its output."""
        qkv, log_decay, beta = token
        if position <= 0:
            state.fill(0)
        if position < 0:
            return 0
        q, k, v = self.read_token(qkv)
        state *= np.exp(log_decay)[:, None, None]
        _add_outer(state, k, beta[:, None] * (v - np.vecmat(k, state)), work)
        return np.vecmat(q, state).reshape(-1)


class DeltaRule(_DeltaRule):
    """(qkv, log_decay, beta, positions) -> y [rows, value_heads * value_depth]."""

    def outputs(self, qkv: Tensor, *_: Tensor | None) -> list[Spec]:
        return [qkv.like(qkv.shape[0], self.value_heads * self.value_depth)]

    def scratch(self, qkv: Tensor, *_: Tensor | None) -> list[Spec]:
        return [qkv.like(2, *self.state_shape)]

    def flops(self, qkv: Tensor, *_: Tensor | None) -> int:
        return 7 * qkv.shape[0] * math.prod(self.state_shape)

    def run(self, *arrays: Any) -> None:
        *inputs, positions, y, (state, work) = arrays
        state.fill(0)
        for row in range(len(y)):
            position = get_position(positions, self.steps, row)
            y[row] = self.advance_state(state, position, [x[row] for x in inputs], work)

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return DeltaRuleGradient(**vars(self)).emit(dy, *call.inputs)


class StatefulDeltaRule(DeltaRule):
    """(qkv, log_decay, beta, positions, slots, states [slot count, *state_shape]) -> y, for generation.

    A slot's tokens must come in the order of their positions. Position 0 resets its state.
    """

    mutates = (5,)

    def run(self, *arrays: Any) -> None:
        *inputs, positions, slots, states, y, (_, work) = arrays
        for row, position in enumerate(positions):
            if position < 0 or (state := get_slot_state(states, slots, row)) is None:
                y[row] = 0
            else:
                y[row] = self.advance_state(state, position, [x[row] for x in inputs], work)


class DeltaRuleGradient(_DeltaRule):
    """(dy, qkv, log_decay, beta, positions) -> (dqkv, dlog_decay, dbeta). The states are computed again."""

    def outputs(self, dy: Tensor, qkv: Tensor, log_decay: Tensor, beta: Tensor, *_: Any) -> list[Spec]:
        return [qkv.spec, log_decay.spec, beta.spec]

    def scratch(self, dy: Tensor, *_: Tensor | None) -> list[Spec]:
        counts = math.ceil(dy.shape[0] / _CHECKPOINT_INTERVAL), _CHECKPOINT_INTERVAL + 1, 2
        return [dy.like(count, *self.state_shape) for count in counts]

    def flops(self, dy: Tensor, *_: Tensor | None) -> int:
        return 26 * dy.shape[0] * math.prod(self.state_shape)

    def _backpropagate_token(
        self,
        dstate: Array,
        states: tuple[Array, Array],
        token: list[Array],
        gradients: list[Array],
        work: Array,
    ) -> None:
        """Move `dstate` from the second of `states`, which follows the token, to the first, which precedes it."""
        (before, after), (dy, qkv, log_decay, beta), (dqkv, dlog_decay, dbeta) = states, token, gradients
        (q, k, v), (dqk, dv) = self.read_token(qkv), self.split_row(dqkv)
        dy, decay = dy.reshape(v.shape), np.exp(log_decay)[:, None]
        error = v - decay * np.vecmat(k, before)
        _add_outer(dstate, q, dy, work)
        dupdate = np.vecmat(k, dstate)
        dbeta[...], dv[...] = np.vecdot(dupdate, error), beta[:, None] * dupdate
        dq = np.matvec(after, dy) * self.key_depth**-0.5
        dk = np.matvec(dstate, beta[:, None] * error) - decay * np.matvec(before, dv)
        _add_outer(dstate, k, -dv, work)
        dstate *= decay[:, :, None]
        np.einsum("hij,hij->h", dstate, before, out=dlog_decay)
        dunit = np.stack([dq, dk]).reshape(2, self.key_heads, -1, self.key_depth).sum(axis=2)
        qk = self.split_row(qkv)[0]
        factors = _compute_inverse_lengths(qk)
        dqk[...] = factors * (dunit - qk * factors**2 * np.vecdot(dunit, qk)[..., None])

    def run(self, *arrays: Any) -> None:
        dy, *inputs, positions = arrays[:5]
        *gradients, checkpoints, states, (dstate, work) = arrays[5:]
        chunks = [
            range(len(dy))[start:][:_CHECKPOINT_INTERVAL] for start in range(0, len(dy), _CHECKPOINT_INTERVAL)
        ]

        def recompute_states(index: int) -> None:
            states[0] = checkpoints[index]
            for offset, row in enumerate(chunks[index], 1):
                states[offset] = states[offset - 1]
                position = get_position(positions, self.steps, row)
                self.advance_state(states[offset], position, [x[row] for x in inputs], work)

        checkpoints[0] = dstate[...] = 0
        for index in range(1, len(chunks)):
            recompute_states(index - 1)
            checkpoints[index] = states[-1]
        for gradient in gradients:
            gradient.fill(0)
        for index, rows in reversed(list(enumerate(chunks))):
            recompute_states(index)
            for offset, row in reversed(list(enumerate(rows))):
                position = get_position(positions, self.steps, row)
                if position >= 0:
                    token = [x[row] for x in (dy, *inputs)]
                    before = (
                        states[offset] if position else np.broadcast_to(dy.dtype.type(0), self.state_shape)
                    )
                    pair = before, states[offset + 1]
                    self._backpropagate_token(dstate, pair, token, [x[row] for x in gradients], work)
                if position <= 0:
                    dstate.fill(0)
