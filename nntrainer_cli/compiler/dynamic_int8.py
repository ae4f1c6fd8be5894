"""`compute_type = INT8` in a language model: matmuls quantize their inputs, and keys and values are float16."""

from nntrainer_cli.compiler.options import CompileOptions
from nntrainer_cli.ops.arithmetic import RoundToHalf
from nntrainer_cli.ops.causal_attention import CausalAttention
from nntrainer_cli.ops.schedule import Schedule


def quantize_activations(schedule: Schedule, options: CompileOptions) -> None:
    """Attention without a cache rounds as the cache does, so that evaluation measures what generation computes."""
    for call in schedule.restart():
        call.kernel = call.kernel.in_dynamic_int8()
        if isinstance(call.kernel, CausalAttention):
            q, k, v, positions = call.inputs
            with schedule.trace.at(call.layer, call.phase):
                call.inputs = q, RoundToHalf()(k), RoundToHalf()(v), positions
        schedule.calls.append(call)
