"""A process's rows within a shared batch."""

from nntrainer_cli.engines.native.routines import add_routine
from nntrainer_cli.ops.batch_gather import GatherBatch, GatherBatchGradient

add_routine(GatherBatch, "gather_batch", "x[samples,width] step y")
add_routine(
    GatherBatchGradient, "gather_batch_gradient", "x[batch_size,width] step y[samples,_]", lambda _: {}
)
