"""Taking a sum over several axes apart into sums over one."""

import math
from collections.abc import Iterator
from itertools import groupby

from nntrainer_cli.engines.registry import temporary
from nntrainer_cli.ops.tensor import Tensor


def reductions(large: Tensor, small: Tensor) -> Iterator[tuple[Tensor, Tensor, int, int, int]]:
    """The way from one to the other, a run of neighbouring axes at a time, the outermost first.

    Each step is its tensor before and after, and the sizes before the run, of it, and after it.
    """
    axes = [sizes for sizes in zip(large.shape, small.shape, strict=True) if sizes[0] > 1]
    outer, inner, before = 1, large.size, large
    for reduced, run in groupby(axes, lambda sizes: sizes[1] == 1):
        count = math.prod(size for size, _ in run)
        inner //= count
        if reduced:
            after = small if outer * inner == small.size else temporary(outer * inner)
            yield before, after, outer, count, inner
            before = after
        else:
            outer *= count
    if before is large:  # equal shapes
        yield large, small, 1, 1, large.size
