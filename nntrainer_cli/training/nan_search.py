"""Finding where a loss that is not finite came from."""

import math
from contextlib import suppress

from nntrainer_cli.ops.control import LossNotFiniteError
from nntrainer_cli.ops.kernel import Call
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.runtime.program import Program
from nntrainer_cli.training.distributed.group import ProcessGroup

_ADVICE = "A lower learning rate, scaled inputs or clip_grad_by_norm may help"


def locate_nan(program: Program, group: ProcessGroup) -> str:
    """Run the abandoned step again, which has changed nothing yet, and say where the first NaN appears."""
    order = {name: index for index, name in enumerate(dict.fromkeys(c.layer for c in program.schedule.calls))}
    findings = [
        (-1, f"the {input_buffer.buffer.kind} of '{input_buffer.buffer.layer}' holds a NaN")
        for input_buffer in program.placement.schedule.input_buffers
        if math.isnan(program.values(input_buffer).max())
    ]

    def spoiled(tensor: Tensor) -> bool:
        """Minus infinity is a legal attention mask."""
        return bool(tensor.size) and tensor.dtype.kind == "f" and not program.values(tensor).max() < math.inf

    def inspect(call: Call) -> None:
        if not findings and call.layer and call.phase == "forward" and any(map(spoiled, call.writes)):
            cause = f"the layer '{call.layer}' is the first to give a NaN or an infinity. {_ADVICE}"
            findings.append((order[call.layer], cause))

    # The step goes on after a finding, up to the loss, since other ranks may be waiting for this one's sums.
    with suppress(LossNotFiniteError):
        program.run(after_call=inspect)
    found = [finding for each in group.gather(findings[:1]) for finding in each]
    return min(found)[1] if found else f"it overflowed. {_ADVICE}"
