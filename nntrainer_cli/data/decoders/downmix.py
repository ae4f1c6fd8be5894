"""Mixing the channels of a recording into one, a block at a time."""

import numpy as np

from nntrainer_cli.ops.tensor import Array

#: A channel with less than this fraction of the loudest one's energy is not connected: 40 dB below it.
_SILENT_ENERGY_RATIO = 1e-4
#: Below this correlation with the reference channel, a channel's polarity is inverted.
_INVERTED_CORRELATION = -0.6


class Downmixer:
    """Averages the channels that carry sound, after aligning their polarity, by the recording so far."""

    def __init__(self, channel_count: int) -> None:
        self._products = np.zeros((channel_count, channel_count))

    def mix_block(self, block: Array) -> Array:
        """Map [frames, channels] to [frames, 1]."""
        deviations = block - block.mean(axis=0, dtype=np.float64)
        self._products += np.einsum("fi,fj->ij", deviations, deviations)
        energies = self._products.diagonal()
        # The first of the loud channels, since the loudest of two equal ones would keep changing.
        reference = np.argmax(energies >= energies.max() / 4)
        is_inverted = self._products[reference] < _INVERTED_CORRELATION * np.sqrt(
            energies[reference] * energies
        )
        is_active = energies >= _SILENT_ENERGY_RATIO * energies.max()
        if is_inverted.any() or not is_active.all():
            block = np.where(is_inverted, -block, block)[:, is_active]
        mixed: Array = block.mean(axis=1, keepdims=True)
        return mixed
