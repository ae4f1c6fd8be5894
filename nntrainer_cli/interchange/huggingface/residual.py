"""The residual network, under the names of either Transformers or timm."""

from collections.abc import Sequence
from typing import NamedTuple

from nntrainer_cli.interchange.huggingface.family import Sections

SPARE = ("*.num_batches_tracked",)


class Residual(NamedTuple):
    #: The names of a convolution and its norm: of the stem, of each in a block, and of a shortcut.
    stem: tuple[str, str]
    inner: Sequence[tuple[str, str]]
    shortcut: tuple[str, str]
    bottleneck: bool
    #: Whether a bottleneck halves the image in its first convolution, and not in its second.
    strides_first: bool = False
    #: Multiplies the quarter of its channels that a bottleneck narrows to, and divides them into groups.
    widening: int = 1
    groups: int = 1

    def _convolution(
        self, names: Sequence[str], filters: int, size: int, stride: int, activates: bool, **keys: object
    ) -> Sections:
        shape = {
            "filters": filters,
            "kernel_size": size,
            "stride": stride if stride > 1 else "",
            "padding": size // 2 or "",
        }
        norm = {"type": "batch_normalization", "epsilon": 1e-5, "momentum": 0.9}
        return {
            names[0]: {"type": "conv2d", **keys, **shape, "disable_bias": "true"},
            names[1]: norm | {"activation": "relu" * activates},
        }

    def _block(self, prefix: str, source: str, width: int, stride: int, projects: bool) -> Sections:
        """Without `projects`, the shortcut is the input itself."""
        narrow, early = width // 4 * self.widening, self.strides_first
        steps = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            steps = [(narrow, 1, stride if early else 1), (narrow, 3, 1 if early else stride), (width, 1, 1)]
        sections: Sections = {}
        for index, (names, step) in enumerate(zip(self.inner, steps, strict=False)):
            groups = self.groups if self.groups > 1 and index == 1 else ""
            own = [f"{prefix}.{name}" for name in names]
            sections |= self._convolution(own, *step, index < len(steps) - 1, groups=groups)
        last = list(sections)[-1]
        if projects:
            own = [f"{prefix}.{name}" for name in self.shortcut]
            sections |= self._convolution(own, width, 1, stride, False, input_layers=source)
            source = own[1]
        total = {"type": "addition", "input_layers": f"{last}, {source}", "activation": "relu"}
        return sections | {f"{prefix}.add": total}

    def sections(self, channels: int, stages: Sequence[tuple[str, int, int, int]]) -> Sections:
        """Up to the features. A stage has a name, a depth, a width and a stride; its first block stands alone."""
        sections = self._convolution(self.stem, channels, 7, 2, True)
        window = {"pool_size": 3, "stride": 2, "padding": 1}
        sections["maxpool"] = {"type": "pooling2d", "pooling": "max", **window}
        source = "maxpool"
        for name, depth, width, stride in stages:
            sections |= self._block(f"{name}.0", source, width, stride, stride > 1 or width != channels)
            source, channels = f"{name}.0.add", width
            if depth > 1:
                sections[name] = {"type": "repeat", "first": 1, "times": depth - 1, "through": f"{name}.add"}
                sections, source = sections | self._block(name, name, width, 1, False), name
        sections["global_pool"] = {"type": "pooling2d", "pooling": "global_average", "flatten": "true"}
        return sections
