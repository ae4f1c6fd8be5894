"""A mixture of experts: routing, and matmuls in which each token selects its matrices.

`indices` [tokens, top_k] has the experts of each token, or -1 in a padding row. Each element is an *assignment*. A
tensor has either a row for each assignment, [tokens, top_k, width], or one for each token, [tokens, 1, width].
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nntrainer_cli.ops.activation import FUNCTIONS, softmax
from nntrainer_cli.ops.blocks import BLOCK, row_blocks
from nntrainer_cli.ops.encoding import Encoding
from nntrainer_cli.ops.kernel import Call, Gradients, Kernel, Selection
from nntrainer_cli.ops.linear import MatMul, PackedMatMul
from nntrainer_cli.ops.tensor import INDEX, Array, Shape, Spec, Tensor

#: The NumPy bodies multiply at most this many assignments of an expert at once.
_CHUNK_ROWS = 64
#: With more assignments for each expert than this, nearly all are selected. It is then faster to read them all from
#: storage, which need not wait for the routing.
_SPARSE_ASSIGNMENTS = 4


@dataclass(frozen=True)
class Route(Kernel):
    """(logits [tokens, experts], positions) -> (indices, weights), both [tokens, top_k].

    The indices are those of the largest logits, in descending order; ties go to the lower index. The weights are the
    softmax over the selected logits if `normalize`, and otherwise over all. A token whose position is negative gets
    indices of -1 and weights of 0. `positions` may be None.
    """

    top_k: int
    normalize: bool = True
    needs_exact_inputs = True

    def outputs(self, logits: Tensor, positions: Tensor | None) -> list[Spec]:
        shape = logits.shape[0], self.top_k
        return [Spec(shape, INDEX), logits.like(*shape)]

    def run(self, logits: Array, positions: Array | None, indices: Array, weights: Array) -> None:
        for rows, row_indices, row_weights in row_blocks(logits, indices, weights):
            keys = np.where(np.isnan(rows), -np.inf, -rows)  # a NaN is selected, so that it reaches the loss
            row_indices[...] = np.argsort(keys, axis=1, kind="stable")[:, : self.top_k]
            selected = np.take_along_axis(rows if self.normalize else softmax(rows), row_indices, axis=1)
            row_weights[...] = softmax(selected) if self.normalize else selected
        if positions is not None:
            is_padding = positions.reshape(-1) < 0
            indices[is_padding] = -1
            weights[is_padding] = 0

    def gradient(self, call: Call, _: None, dweights: Tensor) -> Gradients:
        return [RouteGradient(self.normalize)(call.inputs[0], *call.outputs, dweights)]


@dataclass(frozen=True)
class RouteGradient(Kernel):
    """(logits, indices, weights, dweights) -> dlogits. The selection itself counts as a constant."""

    normalize: bool

    def run(self, *arrays: Array) -> None:
        for logits, indices, weights, dweights, dlogits in row_blocks(*arrays):
            terms = weights * dweights
            totals = terms.sum(axis=1, keepdims=True)
            dlogits[...] = 0 if self.normalize else -totals * softmax(logits)
            if self.normalize:
                terms -= weights * totals
            dlogits[np.arange(len(indices))[:, None], indices] += terms


@dataclass(frozen=True)
class _ExpertKernel(Kernel):
    """It handles the assignments of `count` experts from `first` on, whose matrices are stacked by rows."""

    first: int
    count: int

    def _iterate_chunks(self, indices: Array) -> Iterator[tuple[int, Array]]:
        """Yield an expert's index in the stack, with the flat positions in `indices` of some of its assignments."""
        flat = indices.reshape(-1)
        for expert in range(self.count):
            for start in range(0, flat.size, BLOCK):
                assignments = start + np.flatnonzero(flat[start : start + BLOCK] == self.first + expert)
                for offset in range(0, len(assignments), _CHUNK_ROWS):
                    yield expert, assignments[offset : offset + _CHUNK_ROWS]


def _find_rows(x: Array, indices: Array, assignments: Array) -> Array:
    """Return the row of `x` for each assignment, counting over its first two axes."""
    return assignments // (indices.shape[1] if x.shape[1] == 1 else 1)


def _gather_rows(x: Array, indices: Array, assignments: Array, buffer: Array) -> Array:
    rows = _find_rows(x, indices, assignments)
    return np.take(x.reshape(-1, x.shape[2]), rows, axis=0, out=buffer[: len(rows)], mode="clip")


@dataclass(frozen=True)
class ExpertMatMul(_ExpertKernel):
    """(x, matrices, indices, before) -> y = before + the product of each assignment's row of x and its expert's matrix.

    y has a row for each assignment or, if `sums`, their sum for each token. `before` is None for zeros, or the
    result of the call for other experts. With an `encoding`, `matrices` is bytes.
    """

    #: Whether the rows of x are multiplied by the transposes, as for matrices that are stored as [out, in].
    transposed: bool
    sums: bool
    #: How many experts the layer has in all, which only estimates of cost need.
    total: int
    encoding: Encoding | None = None
    bf16: bool = False
    int8: bool = False
    in_place = ((0, 3),)

    def in_dynamic_int8(self) -> Kernel:
        return replace(self, int8=True)

    def in_bf16(self) -> Kernel:
        return replace(self, bf16=True)

    def reading_packed(self, encoding: Encoding) -> Kernel | None:
        return replace(self, encoding=encoding) if encoding.can_split(self.count) else None

    def get_matrix_shape(self, matrices: Tensor | Array) -> Shape:
        """Return the shape of one expert's matrix."""
        height, width = self.encoding.shape if self.encoding else matrices.shape
        return height // self.count, width

    def _create_matmul(self, matrices: Tensor | Array) -> Kernel:
        matmul: Kernel = MatMul(False, self.transposed, self.bf16)
        if self.encoding:
            encoding = replace(self.encoding, shape=self.get_matrix_shape(matrices))
            matmul = PackedMatMul(encoding, self.transposed, bf16=self.bf16)
        return matmul.in_dynamic_int8() if self.int8 else matmul

    def outputs(self, x: Tensor, matrices: Tensor, indices: Tensor, before: Tensor | None) -> list[Spec]:
        token_count, top_k = indices.shape
        width = self.get_matrix_shape(matrices)[0 if self.transposed else 1]
        return [x.like(token_count, 1 if self.sums else top_k, width)]

    def scratch(self, x: Tensor, matrices: Tensor, indices: Tensor, before: Tensor | None) -> list[Spec]:
        """A chunk's rows of x, their products, and the scratch of the matmul."""
        row_count = min(_CHUNK_ROWS, indices.size)
        rows = Tensor.new("rows", "scratch", x.like(row_count, x.shape[2]))
        matrix = Tensor.new("matrix", "scratch", x.like(*self.get_matrix_shape(matrices)))
        matmul = self._create_matmul(matrices)
        products = x.like(row_count, self.outputs(x, matrices, indices, before)[0].shape[2])
        return [rows.spec, products, *matmul.scratch(rows, matrix, None)]

    def flops(self, x: Tensor, matrices: Tensor, indices: Tensor, before: Tensor | None) -> int:
        """For assignments that are spread evenly over the experts."""
        height, width = self.get_matrix_shape(matrices)
        return 2 * indices.size * height * width * self.count // self.total

    def get_selection(
        self, x: Tensor, matrices: Tensor, indices: Tensor, before: Tensor | None
    ) -> Selection | None:
        is_sparse = indices.size <= _SPARSE_ASSIGNMENTS * self.total
        return Selection(matrices, range(self.first, self.first + self.count), indices) if is_sparse else None

    def run(self, *arrays: Any) -> None:
        x, matrices, indices, before, y, gathered, products, *scratch = arrays
        y[...] = 0 if before is None else before
        matmul, y_rows = self._create_matmul(matrices), y.reshape(-1, y.shape[2])
        stack = matrices.reshape(self.count, -1, *matrices.shape[1:])
        for expert, assignments in self._iterate_chunks(indices):
            # The scratch for rounding has a whole chunk's shape, so the rows past the last assignment are zeros.
            gathered[len(_gather_rows(x, indices, assignments, gathered)) :] = 0
            matmul.run(gathered, stack[expert], None, products, *scratch)
            for row, product in zip(_find_rows(y, indices, assignments), products, strict=False):
                y_rows[row] += product

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        x, matrices, indices, _ = call.inputs
        dx = replace(self, transposed=not self.transposed, sums=x.shape[1] == 1)(dy, matrices, indices, None)
        if self.encoding:
            return dx, None, None, dy
        left, right = (dy, x) if self.transposed else (x, dy)
        return dx, ExpertMatrixGradient(self.first, self.count, self.total)(left, right, indices), None, dy


@dataclass(frozen=True)
class ExpertMatrixGradient(_ExpertKernel):
    """(left, right, indices) -> for each expert, the sum over its assignments of left's row.T @ right's row."""

    total: int

    def outputs(self, left: Tensor, right: Tensor, indices: Tensor) -> list[Spec]:
        return [left.like(self.count * left.shape[2], right.shape[2])]

    def scratch(self, left: Tensor, right: Tensor, indices: Tensor) -> list[Spec]:
        row_count, height, width = min(_CHUNK_ROWS, indices.size), left.shape[2], right.shape[2]
        return [left.like(row_count, height), left.like(row_count, width), left.like(height, width)]

    def flops(self, left: Tensor, right: Tensor, indices: Tensor) -> int:
        return 2 * indices.size * left.shape[2] * right.shape[2] * self.count // self.total

    def run(self, *arrays: Array) -> None:
        left, right, indices, dmatrices, left_buffer, right_buffer, product = arrays
        dmatrices.fill(0)
        stack = dmatrices.reshape(self.count, *product.shape)
        for expert, assignments in self._iterate_chunks(indices):
            left_rows = _gather_rows(left, indices, assignments, left_buffer)
            right_rows = _gather_rows(right, indices, assignments, right_buffer)
            stack[expert] += np.matmul(left_rows.T, right_rows, out=product)


@dataclass(frozen=True)
class ExpertActivation(Kernel):
    """(gate_up [..., 2 * width], weights [...]) -> y [..., width] = function(gate) * up * weight.

    `gate` is the first half of each row and `up` the second. `function` is a name in `FUNCTIONS`.
    """

    function: str

    def outputs(self, gate_up: Tensor, weights: Tensor) -> list[Spec]:
        return [gate_up.like(*gate_up.shape[:-1], gate_up.shape[-1] // 2)]

    def run(self, gate_up: Array, weights: Array, y: Array) -> None:
        for rows, row_weights, y_rows in row_blocks(gate_up, weights.reshape(-1, 1), y):
            gate, up = np.split(rows, 2, axis=1)
            y_rows[...] = FUNCTIONS[self.function].value(gate) * up * row_weights

    def gradient(self, call: Call, dy: Tensor) -> Gradients:
        return ExpertActivationGradient(self.function).emit(*call.inputs, dy)


@dataclass(frozen=True)
class ExpertActivationGradient(Kernel):
    """(gate_up, weights, dy) -> (dgate_up, dweights)."""

    function: str
    in_place = ((0, 0),)

    def outputs(self, gate_up: Tensor, weights: Tensor, dy: Tensor) -> list[Spec]:
        return [gate_up.spec, weights.spec]

    def run(self, gate_up: Array, weights: Array, dy: Array, dgate_up: Array, dweights: Array) -> None:
        function = FUNCTIONS[self.function]
        arrays = gate_up, weights.reshape(-1, 1), dy, dgate_up, dweights.reshape(-1, 1)
        for rows, row_weights, dy_rows, drows, drow_weights in row_blocks(*arrays):
            gate, up = np.split(rows, 2, axis=1)
            activated = function.value(gate)
            derivative = function.derivative(activated if function.derivative_takes_output else gate)
            drow_weights[...] = (dy_rows * activated * up).sum(axis=1, keepdims=True)
            scaled = dy_rows * row_weights
            drows[...] = np.concatenate((scaled * up * derivative, scaled * activated), axis=1)
