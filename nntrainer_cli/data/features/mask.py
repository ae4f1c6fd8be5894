"""Masks: images whose colours are the classes of another image's pixels."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.decoders.mask import colour_code, colour_text, read_mask, upright_size, write_mask
from nntrainer_cli.data.decoders.mask_edges import restore_colours
from nntrainer_cli.data.disk_arrays import DiskArray, Origin
from nntrainer_cli.data.features.class_id import ClassIdFeature
from nntrainer_cli.data.features.image import DecodingMemory
from nntrainer_cli.data.keys.media import MaskKeys
from nntrainer_cli.data.sources.source import SourceBatch
from nntrainer_cli.errors import warn
from nntrainer_cli.ops.tensor import Array


class MaskFeature(ClassIdFeature):
    """For a label [height, width, classes]. It stores a uint8 for each pixel: its colour, in order of appearance.

    An ignored pixel is stored as the number of classes, and encoded as a row of zeros.
    """

    columns = ("mask", "path")

    def __init__(self, dims: Dims, keys: MaskKeys, memory: DecodingMemory, is_training: bool) -> None:
        """Without `keys.mask_colours`, the colours are fitted."""
        super().__init__(dims)
        self._colours, self._memory, self._is_training = keys.mask_colours, memory, is_training
        self._codes, self._is_smoothed = list(map(colour_code, self._colours)), keys.mask_smoothed
        self._aliases = [tuple(map(colour_code, alias.split(":"))) for alias in keys.mask_aliases]
        self._ignored_codes = list(map(colour_code, keys.mask_ignore))
        self.gives_class_ids = not keys.mask_ignore

    def preload(self, batch: SourceBatch) -> dict[Path, Array]:
        """The memory is that of the image's worker, which decodes the masks of a batch after its images."""
        pairs = zip(batch["mask"], batch["path"], strict=True)
        return {mask: self._decode_mask(mask, batch.origin, image, True) for mask, image in pairs}

    def parse(self, batch: SourceBatch) -> list[Array]:
        preloaded, values = batch.preloaded.get(self), []
        for mask, image in zip(batch["mask"], batch["path"], strict=True):
            origin = Origin(str(mask), batch.origin.lead)
            pixels = preloaded[mask] if preloaded else self._decode_mask(mask, origin, image, False)
            values.append(self._assign_ids(pixels, origin))
        return values

    def _decode_mask(self, mask: Path, origin: Origin, image: Path, is_worker: bool) -> Array:
        """Return the colour code of each pixel."""
        height, width, _ = self.dims
        capacity_bytes = self._memory.worker_bytes if is_worker else self._memory.capacity_bytes
        decoded = read_mask(mask, origin, (width, height), capacity_bytes, not is_worker)
        pixels, (mask_width, mask_height) = decoded.codes, decoded.size
        if decoded.is_jpeg and not self._is_smoothed:
            raise origin.error("JPEG blurs a mask's colours; export the masks as PNG, or set 'mask_smoothed'")
        image_width, image_height = upright_size(image, Origin(str(image), origin.lead), not is_worker)
        tolerance = max(image_width, image_height, mask_width, mask_height)
        if abs(mask_width * image_height - mask_height * image_width) > tolerance:
            raise origin.error(
                f"is {mask_width} x {mask_height}, which does not fit {image}, of {image_width} x {image_height}"
            )
        return pixels

    def _assign_ids(self, pixels: Array, origin: Origin) -> Array:
        if self._is_smoothed:
            aliases = [alias for alias, _ in self._aliases]
            pixels = restore_colours(pixels, [*self._codes, *self._ignored_codes, *aliases])
        for alias, code in self._aliases:
            pixels = np.where(pixels == alias, code, pixels)
        codes, class_count = np.unique_counts(pixels).values, self.dims.width
        known_codes = {*self._codes, *self._ignored_codes}
        new_codes = [
            code for code in codes[: len(known_codes) + class_count + 1].tolist() if code not in known_codes
        ]
        if new_codes and (self._colours or len(self._codes) + len(new_codes) > class_count):
            known = f"beside {', '.join(map(colour_text, sorted(self._codes))):.200} " if self._codes else ""
            raise origin.error(
                f"has the colour(s) {', '.join(map(colour_text, new_codes[:8]))}, {known}"
                f"for the model's {class_count} classes; a mask needs one colour for each, or see the keys "
                "'mask_ignore', 'mask_aliases' and 'mask_smoothed'"
            )
        self._codes += new_codes
        ids = [
            class_count if code in self._ignored_codes else self._codes.index(code) for code in codes.tolist()
        ]
        return np.array(ids, np.uint8).take(codes.searchsorted(pixels))

    def fit(self, values: DiskArray, rows: DiskArray | None = None) -> None:
        """Grey levels below the class count are class ids, and then some may be absent. Other colours are sorted."""
        ordered, class_count = self._codes, self.dims.width
        if not self._colours:
            are_ids = all(0 <= code < class_count for code in self._codes)
            ordered = list(range(class_count)) if are_ids else sorted(self._codes)
        message = (
            f"the masks have {len(self._codes)} colour(s), but the model has {class_count} channels; "
            "change that, or list 'mask_colours'"
        )
        if len(ordered) != class_count:
            raise values.origin.error(message)
        if len(self._codes) < class_count and self._is_training:
            warn(values.origin.about(message))
        self._colours = tuple(map(colour_text, ordered))
        self.renumbering = np.array([ordered.index(code) for code in self._codes], np.uint8)

    def encode(self, values: Array, out: Array, augmentation: Sequence[Any] | None = None) -> None:
        is_ignored = values == self.dims.width if self._ignored_codes else None
        super().encode(values if is_ignored is None else values * ~is_ignored, out)
        if is_ignored is not None:
            out[is_ignored.reshape(out.shape[:3])] = 0

    def get_state(self) -> dict[str, Any]:
        return {"mask_colours": self._colours}

    def write_mask(self, file: IO[bytes], image: Path, origin: Origin, class_ids: Array) -> None:
        """Write `class_ids` [height, width] as a PNG in the training masks' colours, at the size of `image`."""
        colours = self._colours or tuple(map(str, range(self.dims.width)))
        write_mask(file, class_ids, colours, upright_size(image, origin), self._memory.capacity_bytes, origin)
