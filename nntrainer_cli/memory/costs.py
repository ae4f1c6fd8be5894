"""Estimates of time, by which the planner weighs recomputation against swapping. Only their ratios matter."""

from nntrainer_cli.ops.kernel import Call

FLOPS_PER_SECOND = 300e9
MEMORY_BYTES_PER_SECOND = 30e9
#: The default of --storage-speed.
STORAGE_BYTES_PER_SECOND = 2e9
#: Even a transfer that overlaps with computing takes a core from it, to copy the bytes at this rate.
COPY_BYTES_PER_SECOND = 6e9
CALL_SECONDS = 1e-6


def transfer_seconds(size_bytes: int, storage_bytes_per_second: float, transfers: int = 1) -> float:
    return transfers * 30 * CALL_SECONDS + size_bytes / storage_bytes_per_second


def call_seconds(call: Call) -> float:
    moved_bytes = sum([tensor.buffer.size_bytes for tensor in call.inputs + call.outputs if tensor])
    computing = call.kernel.flops(*call.inputs) / FLOPS_PER_SECOND
    return CALL_SECONDS + computing + moved_bytes / MEMORY_BYTES_PER_SECOND
