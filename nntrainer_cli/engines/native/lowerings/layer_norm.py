"""Layer normalisation."""

from nntrainer_cli.engines.native.routines import add_routine
from nntrainer_cli.ops.layer_norm import LayerNorm, LayerNormGradient

add_routine(LayerNorm, "layer_norm", "x[rows,width] gamma beta y moments")
add_routine(
    LayerNormGradient,
    "layer_norm_gradient",
    "dy[rows,width] x moments gamma dx dgamma dbeta",
    lambda kernel: {"centred": kernel.centred},
)
