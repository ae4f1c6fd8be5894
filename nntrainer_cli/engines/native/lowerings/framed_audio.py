"""The mel spectrogram of a microcontroller."""

from nntrainer_cli.engines.native.routines import implements
from nntrainer_cli.ops.framed_audio import FramedLogMel, StreamedLogMel
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor


@implements(FramedLogMel, StreamedLogMel)
def _framed_log_mel(kernel: FramedLogMel | StreamedLogMel, source: Tensor, *tensors: Tensor) -> Launch:
    settings = {name: getattr(kernel.spectrogram, name) for name in ("size", "hop", "bands", "epsilon")}
    settings |= named("window turns reversed bins weights[weight_count] y", tensors)
    if isinstance(kernel, StreamedLogMel):
        settings |= {"readers": source, "channels": kernel.channels}
    else:
        settings |= {"x": source, "channels": 1}
    return Launch("framed_log_mel", clips=source.shape[0], samples=kernel.samples, **settings)
