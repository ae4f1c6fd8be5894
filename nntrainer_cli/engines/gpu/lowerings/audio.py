"""The mel spectrogram."""

from nntrainer_cli.engines.gpu.routines import group_size, implements
from nntrainer_cli.engines.target import Device
from nntrainer_cli.ops.audio import LogMel
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Tensor

#: A longer frame would not fit the 32 KiB of local memory that every device has.
_LONGEST_FRAME = 2048


@implements(LogMel)
def _log_mel(device: Device, kernel: LogMel, x: Tensor, y: Tensor) -> Launch | None:
    if kernel.size > _LONGEST_FRAME:
        return None
    rows, frames, bands = y.shape
    return Launch(
        "audio.log_mel",
        groups=rows * frames,
        THREADS=group_size(device, 64),
        SIZE=kernel.size,
        samples=x.shape[1],
        frames=frames,
        bands=bands,
        window_length=kernel.window_length,
        hop=kernel.hop,
        low=float(kernel.low),
        spacing=float(kernel.high - kernel.low) / (bands + 1),
        corner=float(kernel.corner),
        epsilon=float(kernel.epsilon),
        x=x,
        y=y,
    )
