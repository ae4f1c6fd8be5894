"""How the recurrent kernels find the sequences in a stream of tokens.

Each row of a matrix is one token. `positions` [rows] gives its index in its sample, or -1 for padding. Without it,
every sample has `steps` rows. In generation, `slots` [rows] selects each token's entry of a state.
"""

from nntrainer_cli.ops.tensor import Array


def get_position(positions: Array | None, steps: int, row: int) -> int:
    return row % steps if positions is None else int(positions[row])


def get_slot_state(states: Array, slots: Array, row: int) -> Array | None:
    """Return the entry of `states` for `row`, or None if its slot is out of range. Such a row counts as padding."""
    return states[slots[row]] if 0 <= slots[row] < len(states) else None
