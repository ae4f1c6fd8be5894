"""`compute_type = BF16`: the matmuls of a step round their operands."""

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.ops.schedule import Schedule


def round_operands(schedule: Schedule, options: CompileOptions) -> None:
    """It runs after the gradients are derived, to reach their matmuls too. Later fusions keep the setting."""
    for call in schedule.calls:
        if call.kernel.gains_from_bf16(*call.inputs):
            call.kernel = call.kernel.in_bf16()
