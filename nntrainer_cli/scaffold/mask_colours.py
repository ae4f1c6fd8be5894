"""Which colours of a set of masks are classes, which are other spellings of those, and which mark no label."""

from collections import Counter
from itertools import combinations, product
from statistics import median

import numpy as np

from nntrainer_cli.data.decoders.mask import TRANSPARENT, Mask, colour_text, is_grey
from nntrainer_cli.data.decoders.mask_edges import NOISE_LEVELS, measure_distances
from nntrainer_cli.scaffold.template import Noted, listed

#: The colours that are counted. Blends make the others, and each is rare.
_MAX_COLOURS = 4096
#: A colour with less than this fraction of its pixels inside an area of it is thin, as a blended edge is.
_MIN_SOLID_FRACTION = 0.1
#: A thin colour is a class if it is so many times as frequent as the median thin colour.
_PEAK_RATIO = 20
#: The value of unlabelled pixels by convention, and the largest class index beside which it is taken for that.
_VOID, _MAX_INDEX = 255, 40
#: How image modes spell the background, and the foreground of a mask with two classes.
_BACKGROUNDS, _FOREGROUNDS = (0, TRANSPARENT), (255, 1, 65535)


class MaskColours:
    """Collects the colours of masks. After `resolve`, `counts` has the pixels of each class."""

    def __init__(self) -> None:
        self.counts, self._solid_counts = Counter[int](), Counter[int]()
        self.has_jpeg = self._is_smoothed = False
        #: The indices that each colour has in palettes, and the colours of the files without one.
        self._indices: dict[int, set[int]] = {}
        self._plain_codes: set[int] = set()
        #: The pairs of backgrounds and of foregrounds that occur in one file.
        self._pairs: set[tuple[int, int]] = set()
        self._aliases: dict[int, int] = {}
        self._ignored: list[int] = []

    def add_mask(self, mask: Mask) -> None:
        pixels, inner = mask.codes, mask.codes[:-1, :-1]
        is_solid = (inner == pixels[1:, :-1]) & (inner == pixels[:-1, 1:]) & (inner == pixels[1:, 1:])
        for counter, values in ((self._solid_counts, inner[is_solid]), (self.counts, pixels)):
            counts = dict(zip(*(each.tolist() for each in np.unique_counts(values)), strict=True))
            counter.update(counts)
            if len(counter) > 2 * _MAX_COLOURS:
                counter &= Counter(dict(counter.most_common(_MAX_COLOURS)))
        self.has_jpeg |= mask.is_jpeg
        for spellings in (_BACKGROUNDS, _FOREGROUNDS):
            self._pairs.update(combinations([code for code in spellings if code in counts], 2))
        if mask.indices is None:
            self._plain_codes.update(filter(self.counts.__contains__, counts))
        else:
            indices, firsts = np.unique(mask.indices, return_index=True)
            for index, code in zip(indices.tolist(), pixels.ravel()[firsts].tolist(), strict=True):
                self._indices.setdefault(code, set()).add(index)

    def resolve(self) -> None:
        self._drop_blends()
        self._aliases = self._find_aliases()
        for alias, code in self._aliases.items():
            self.counts[code] += self.counts.pop(alias)
        indices = {code: min(self._indices.get(code, {code})) for code in self.counts}
        voids = [code for code, index in indices.items() if index == _VOID]
        others = [index for index in indices.values() if index != _VOID]
        if len(others) > 1 and 0 <= min(others) <= max(others) <= max(_MAX_INDEX, min(2 * len(others), 250)):
            self._ignored = voids
            for code in voids:
                del self.counts[code]

    def _drop_blends(self) -> None:
        """Masks are smoothed if most of their colours are thin, and the others are far apart."""
        thin = {
            code: count
            for code, count in self.counts.items()
            if self._solid_counts[code] < _MIN_SOLID_FRACTION * count
        }
        if not (self.has_jpeg or len(thin) > len(self.counts) - len(thin)):
            return
        peak_count = _PEAK_RATIO * median(thin.values() or [0])
        classes: list[int] = []
        for code, count in self.counts.most_common():
            is_area = code not in thin and self._solid_counts[code] > peak_count / _PEAK_RATIO
            if is_area or (count > peak_count and not self.has_jpeg):
                distance = measure_distances(np.array(classes, int), np.array([code])).min(initial=1 << 16)
                if distance > 2 * NOISE_LEVELS:
                    classes.append(code)
                elif not self.has_jpeg and count > peak_count / _PEAK_RATIO * len(thin):
                    return  # Classes this close are indices, which smoothing would have made unusable.
        if len(classes) > 1 or self.has_jpeg:
            self.counts, self._is_smoothed = Counter({code: self.counts[code] for code in classes}), True

    def _find_aliases(self) -> dict[int, int]:
        """Return the colours that only another image mode's files have, each with its spelling in the others."""
        codes, plain = set(self.counts), self._plain_codes.intersection(self.counts)
        aliases = {code: code // 257 for code in codes if is_grey(code) and code > 255 and code % 257 == 0}
        aliases = {alias: code for alias, code in aliases.items() if code in codes}
        colours = {min(own): code for code, own in self._indices.items() if len(own) == 1 and code in codes}
        if plain - set(self._indices) and plain <= colours.keys():
            aliases |= {index: colours[index] for index in plain - set(self._indices)}
        is_binary = codes <= {*_BACKGROUNDS, *_FOREGROUNDS}
        for spellings in (_BACKGROUNDS, _FOREGROUNDS) if is_binary else (_BACKGROUNDS,):
            present = [code for code in spellings if code in codes and code not in aliases]
            if self._pairs.isdisjoint(product(present, present)):
                aliases |= dict.fromkeys(present[1:], present[0]) if present else {}
        return aliases

    def get_class_counts(self) -> dict[str, int]:
        """Return the pixels of each class, by its colour and in the order of the outputs."""
        return {colour_text(code): self.counts[code] for code in sorted(self.counts)}

    def _list_aliases(self) -> str:
        return listed(f"{colour_text(alias)}:{colour_text(code)}" for alias, code in self._aliases.items())

    def get_keys(self) -> dict[str, object]:
        return {
            "mask_colours": Noted(
                listed(self.get_class_counts()), "'classes' can give them names, in this order"
            ),
            "mask_aliases": Noted(self._list_aliases(), "the same classes, in other image modes"),
            "mask_ignore": Noted(listed(map(colour_text, self._ignored)), "pixels without a label"),
            "mask_smoothed": Noted(self._is_smoothed, "blended pixels take the closest class around them"),
        }

    def describe(self) -> dict[str, str]:
        """Return the decisions that `init` prints."""
        decided = {
            "same classes": self._list_aliases(),
            "unlabelled": listed(map(colour_text, self._ignored)),
            "edges": "smoothed, so a blended pixel takes the closest class" if self._is_smoothed else "",
        }
        return {topic: text for topic, text in decided.items() if text}
