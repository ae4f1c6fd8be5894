"""The loss of direct preference optimization."""

from nntrainer_cli.engines.native.routines import add_routine
from nntrainer_cli.ops.preference import PreferenceLoss, PreferenceLossGradient

add_routine(PreferenceLoss, "preference_loss", "scores[m,_] members offsets total correct margin_sum")
add_routine(PreferenceLossGradient, "preference_loss_gradient", "scores[m,_] members offsets dtotal dscores")
