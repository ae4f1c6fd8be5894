"""From a waveform to an image of its frequencies over time."""

import math

import numpy as np

from nntrainer_cli.config.properties import prop
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, register
from nntrainer_cli.ops.audio import LogMel
from nntrainer_cli.ops.tensor import Tensor


@register("log_mel")
class LogMelSpectrogram(Layer):
    """log(mel spectrogram + epsilon), from `C:1:samples` to `C:frames:n_mels`. It passes no gradient back.

    The spectrogram is librosa's with `center=False, htk=True, norm=None`: a periodic Hann window, the power of
    each bin, and triangles of height 1 on HTK's mel scale. There are 1 + (samples - n_fft) // hop_length frames.
    """

    sample_rate: int = prop(
        16000, min=1, max=768_000, doc="Set the sample rate in hertz. Audio files are resampled to it."
    )
    n_fft: int = prop(
        512, min=4, max=8192, doc="Set the number of samples in a frame, which must be a power of two."
    )
    win_length: int | None = prop(
        None,
        min=2,
        doc="Set the length of the window, which is centred in the frame. The default is `n_fft`.",
    )
    hop_length: int = prop(160, min=1, doc="Set the number of samples from one frame to the next.")
    n_mels: int = prop(40, min=1, max=4096, doc="Set the number of mel bands.")
    f_min: float = prop(0.0, min=0, doc="Start the lowest band at this frequency, in hertz.")
    f_max: float | None = prop(
        None,
        above=0,
        doc="End the highest band at this frequency, in hertz. The default is half the sample rate.",
    )
    epsilon: float = prop(1e-6, min=1e-30, doc="Add this value before taking the logarithm.")

    def get_sample_rate(self) -> int:
        return self.sample_rate

    def _kernel(self) -> LogMel:
        low, high = (math.log1p(hertz / 700) for hertz in (self.f_min, self.f_max or self.sample_rate / 2))
        corner, window = 700 * self.n_fft / self.sample_rate, self.win_length or self.n_fft
        return LogMel(self.n_fft, window, self.hop_length, self.n_mels, low, high, corner, self.epsilon)

    def finalize(self, ctx: InitContext) -> None:
        if self.n_fft.bit_count() != 1:
            larger = 1 << self.n_fft.bit_length()
            raise self.error(
                "n_fft", f"expected a power of two; set 'n_fft = {larger}' and 'win_length = {self.n_fft}'"
            )
        if (self.win_length or 0) > self.n_fft:
            raise self.error("win_length", f"expected at most n_fft, {self.n_fft}")
        if ctx.input.height != 1 or ctx.input.width < self.n_fft:
            raise self.error(
                "input_layers", f"the input is {ctx.input}; expected C:1:N with at least {self.n_fft} samples"
            )
        highest = self.sample_rate / 2
        if (self.f_max or 0) > highest:
            raise self.error("f_max", f"expected at most half the sample rate, {highest:g}")
        if self.f_min >= (self.f_max or highest):
            raise self.error("f_min", f"expected less than f_max, {self.f_max or highest:g}")
        edges = self._kernel().edges()
        if empty := np.count_nonzero(np.floor(edges[:-2]) + 1 >= edges[2:]):
            raise self.error(
                "n_mels",
                f"{empty} band(s) would be too narrow to hold a frequency; lower it, or raise 'n_fft'",
            )

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        return self._kernel()(x.reshape(-1, x.shape[3])).reshape(*x.shape[:2], -1, self.n_mels)
