"""Scoring the validation split with only those members of an ensemble that did not train on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nntrainer_cli.errors import warn
from nntrainer_cli.formats.sources import array_source
from nntrainer_cli.graph.node import LayerNode
from nntrainer_cli.runtime.run import Run


@contextmanager
def use_validation_coefficients(run: Run, node: LayerNode) -> Iterator[None]:
    """`node` is an `ensemble` layer. Its own coefficients are back when the block ends."""
    name = node.weights["coefficients"].name
    own, held_out = run.weights.copy(name), run.weights.copy(node.weights["validation_coefficients"].name)
    if not held_out.all():
        warn(
            f"only {np.count_nonzero(held_out)} of the ensemble's {len(own)} members are scored, since the others "
            "trained on the validation split; to score them all, pass --data or add a [test_set]"
        )
    run.weights.write(name, array_source(held_out))
    try:
        yield
    finally:
        run.weights.write(name, array_source(own))
