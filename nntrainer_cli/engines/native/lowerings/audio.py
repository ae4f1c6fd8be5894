"""The mel spectrogram."""

from nntrainer_cli.engines.native.routines import add_routine
from nntrainer_cli.ops.audio import LogMel

add_routine(LogMel, "log_mel", "x[rows,samples] y")
