"""One step of each recurrent cell, as operators of whichever format an exporter writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from nntrainer_cli.ops.recurrent_cells import Cell, GruCell, LstmCell, RnnCell


@dataclass(frozen=True)
class StepOperators[T]:
    """The operators of a step, on a format's values `T`."""

    add: Callable[[T, T], T]
    multiply: Callable[[T, T], T]
    #: 1 - x.
    complement: Callable[[T], T]
    #: Takes the name of an activation.
    activate: Callable[[str, T], T]
    #: Cuts the columns into the cell's gates.
    split: Callable[[T], Sequence[T]]
    #: Multiplies by the recurrent matrix and, if its second argument is True, adds the bias.
    project: Callable[[T, bool], T]

    def write_step(self, cell: Cell, h: T, c: T, a: T) -> tuple[T, T]:
        """Return h' and c' by the formulas of `ops.recurrent_cells`. `a` is the projected input."""
        gate, hidden = partial(self.activate, cell.gate), partial(self.activate, cell.hidden)
        add, multiply = self.add, self.multiply
        b = self.project(h, True)
        if isinstance(cell, RnnCell):
            return hidden(add(a, b)), c
        if isinstance(cell, LstmCell):
            i, f, g, o = self.split(add(a, b))
            c = add(multiply(gate(f), c), multiply(gate(i), hidden(g)))
            return multiply(gate(o), hidden(c)), c
        (az, ar, ag), (bz, br, bg) = self.split(a), self.split(b)
        update, reset = gate(add(az, bz)), gate(add(ar, br))
        if isinstance(cell, GruCell):
            g = add(ag, multiply(reset, bg))
        else:
            g = add(ag, self.split(self.project(multiply(reset, h), False))[2])
        return add(multiply(update, h), multiply(self.complement(update), hidden(g))), c
