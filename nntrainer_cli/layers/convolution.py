"""Convolutions and pooling: layers that slide a window over an image."""

from typing import Annotated, Literal

from nntrainer_cli.config.limits import MAX_ELEMENTS
from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import Dims, Pair, ValueType, parse_int, split_list
from nntrainer_cli.graph.context import InitContext, RunContext
from nntrainer_cli.graph.layer import Layer, WeightedLayer, register
from nntrainer_cli.ops import convolution, pooling
from nntrainer_cli.ops.tensor import Tensor
from nntrainer_cli.ops.window import Padding, Window


def _padding_type(words: tuple[str, ...], forms: dict[int, str]) -> ValueType:
    """One of `words`, or as many numbers as one of `forms` has."""
    description = f"{', '.join(words)}, {' or '.join(forms.values())}"

    def parse(text: str) -> str | tuple[int, ...]:
        if text.lower() in words:
            return text.lower()
        try:
            amounts = tuple(map(parse_int, split_list(text)))
        except ValueError:
            amounts = ()
        if len(amounts) not in forms or min(amounts) < 0:
            raise ValueError(f"expected {description}, in whole numbers of at least 0")
        return amounts

    return ValueType(description, parse)


Padding2d = Annotated[
    str | tuple[int, ...],
    _padding_type(("valid", "same"), {1: "'all'", 2: "'height,width'", 4: "'top,bottom,left,right'"}),
]
Padding1d = Annotated[
    str | tuple[int, ...], _padding_type(("valid", "same", "causal"), {1: "'both'", 2: "'left,right'"})
]
_SAME = "The value `same` gives ceil(size / stride) outputs, with any odd element of padding at the end."


def _window(
    image: tuple[int, ...], size: Pair, stride: Pair, padding: str | tuple[int, ...], dilation: Pair = (1, 1)
) -> Window:
    """The window over an image of (..., height, width), with its padding turned into four numbers."""
    if isinstance(padding, tuple):
        amounts = [amount for amount in padding for _ in range(4 // len(padding))]
    else:
        amounts = []
        for pixels, cells, step, gap in zip(image[-2:], size, stride, dilation, strict=True):
            needed = (pixels - 1) // step * step + (cells - 1) * gap + 1
            total = 0 if padding == "valid" else max(0, needed - pixels)
            before = total if padding == "causal" else total // 2
            amounts += [before, total - before]
    sides: Padding = (amounts[0], amounts[1], amounts[2], amounts[3])
    return Window(size, stride, sides, dilation)


def _require_fit(layer: Layer, key: str, window: Window, image: Dims) -> None:
    top, bottom, left, right = window.padding
    padded = Dims(image.channel, top + image.height + bottom, left + image.width + right)
    if padded.size > MAX_ELEMENTS:
        raise layer.error(
            "padding",
            f"makes the image {padded}, above the limit of {MAX_ELEMENTS} values; use a smaller window or padding",
        )
    if min(window.output_size(image.height, image.width)) < 1:
        rows, columns = Window(window.size, dilation=window.dilation).image_size(1, 1)
        raise layer.error(
            key, f"the window spans {rows}x{columns}, more than the input {image} with its padding"
        )


class Convolution(WeightedLayer):
    """What the three convolutions share. Weights: `filter`, then `bias` [filters]."""

    filters: int = prop(min=1, doc="Set the number of output channels.")

    def window(self, image: tuple[int, ...]) -> Window:
        raise NotImplementedError

    def request_filter(self, ctx: InitContext, groups: int, *, is_filter: bool) -> None:
        if ctx.input.channel % groups or self.filters % groups:
            raise self.error(
                "groups", f"must divide the {ctx.input.channel} input channels and the {self.filters} filters"
            )
        shape = (self.filters, ctx.input.channel // groups, *self.window(ctx.input).size)
        self.request_matrix(ctx, "filter", shape, is_filter=is_filter)
        self.request_bias(ctx, "bias", self.filters, fans=(self.filters, 1))


class GroupedConvolution(Convolution):
    groups: int = prop(
        1,
        min=1,
        doc="Split the channels and filters into this many independent groups. One group per channel is a "
        "depthwise convolution.",
    )

    def finalize(self, ctx: InitContext) -> None:
        _require_fit(self, "kernel_size", self.window(ctx.input), ctx.input)
        self.request_filter(ctx, self.groups, is_filter=True)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        window = self.window(x.shape)
        kernel = convolution.Conv2d(window.stride, window.padding, window.dilation, self.groups)
        return kernel(x, ctx.weight("filter"), ctx.optional_weight("bias"))


class PlanarConvolution(Convolution):
    kernel_size: Pair = prop(min=1, doc="Set the height and the width of the filter.")
    stride: Pair = prop((1, 1), min=1, doc="Set the step between outputs.")
    dilation: Pair = prop((1, 1), min=1, doc="Set the spacing between the elements of the filter.")
    padding: Padding2d = prop("valid", doc=f"Pad the input with zeros. {_SAME}")

    def window(self, image: tuple[int, ...]) -> Window:
        return _window(image, self.kernel_size, self.stride, self.padding, self.dilation)


@register("conv2d")
class Conv2d(GroupedConvolution, PlanarConvolution):
    """Cross-correlation. Weights: `filter` [filters, C / groups, height, width], `bias` [filters]."""


@register("conv1d")
class Conv1d(GroupedConvolution):
    """Cross-correlation of `C:1:W`. Weights: `filter` [filters, C / groups, 1, size], `bias` [filters].

    NNTrainer stores and uses the bias even under `disable_bias`. So that its files load and give its
    numbers, the bias then still exists here, but starts at zero and is never trained.
    """

    kernel_size: int = prop(min=1, doc="Set the length of the filter.")
    stride: int = prop(1, min=1, doc="Set the step between outputs.")
    dilation: int = prop(1, min=1, doc="Set the spacing between the elements of the filter.")
    padding: Padding1d = prop("valid", doc=f"Pad both ends with zeros. {_SAME} `causal` pads only the start.")

    def window(self, image: tuple[int, ...]) -> Window:
        padding = self.padding if isinstance(self.padding, str) else (0, 0, self.padding[0], self.padding[-1])
        return _window(image, (1, self.kernel_size), (1, self.stride), padding, (1, self.dilation))

    def finalize(self, ctx: InitContext) -> None:
        if ctx.input.height != 1:
            raise self.error(
                "input_layers",
                f"the input is {ctx.input}; expected channels:1:length "
                "(a permute with direction 3,1,2 makes that of a 1:steps:features sequence)",
            )
        super().finalize(ctx)
        if self.disable_bias:
            ctx.request_weight("bias", (self.filters,), "zeros", trainable=False)


@register("conv2dtranspose")
class Conv2dTranspose(PlanarConvolution):
    """The transpose of `conv2d`: the height becomes (H - 1) stride + span - top - bottom, likewise the width.

    Weights: `filter` [filters, C, height, width], `bias` [filters]. `same` removes what `conv2d` would add
    to this input, so the output is not always H times the stride.
    """

    def finalize(self, ctx: InitContext) -> None:
        window = self.window(ctx.input)
        output = Dims(self.filters, *window.image_size(ctx.input.height, ctx.input.width))
        if min(output) < 1:
            raise self.error("padding", f"removes the whole output for the input {ctx.input}")
        if any(window.padding):
            _require_fit(self, "kernel_size", window, output)
        self.request_filter(ctx, 1, is_filter=False)

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        weights = ctx.weight("filter"), ctx.optional_weight("bias")
        return convolution.conv2d_transpose(x, *weights, self.window(x.shape))


@register("pooling2d")
class Pooling2d(Layer):
    """The maximum or the mean of each window, or of each whole channel. Padded cells never take part."""

    pooling: Literal["max", "average", "global_max", "global_average"] = prop(
        doc="Select the pooling function. Global pooling outputs `C:1:1`."
    )
    pool_size: Pair | None = prop(
        None, min=1, doc="Set the size of the window. It is required for `max` and `average`."
    )
    stride: Pair = prop(
        (1, 1), min=1, doc="Set the step between windows. It does not default to `pool_size`."
    )
    padding: Padding2d = prop("valid", doc=_SAME)

    def window(self, image: tuple[int, ...]) -> Window:
        if self.pool_size is None:
            raise self.error(None, f"needs the key 'pool_size' for {self.pooling} pooling, such as 2,2")
        return _window(image, self.pool_size, self.stride, self.padding)

    def finalize(self, ctx: InitContext) -> None:
        if self.pooling.startswith("global"):
            if self.stride != (1, 1):
                raise self.error("stride", "global pooling has one window; expected 1,1")
            if self.padding != "valid" and any(self.padding):
                raise self.error("padding", "global pooling has one window; expected valid")
            return
        window = self.window(ctx.input)
        _require_fit(self, "pool_size", window, ctx.input)
        for axis, positions in enumerate(window.output_size(ctx.input.height, ctx.input.width)):
            before = window.padding[2 * axis]
            last_start = (positions - 1) * window.stride[axis] - before
            if before >= window.size[axis] or last_start >= ctx.input[axis + 1]:
                raise self.error(
                    "padding", "leaves a window with no pixel in it; expected less than 'pool_size'"
                )

    def forward(self, ctx: RunContext, x: Tensor) -> Tensor:
        if self.pooling.startswith("global"):
            kernel = pooling.GlobalMaxPool() if self.pooling == "global_max" else pooling.GlobalAveragePool()
            return kernel(x)
        window = self.window(x.shape)
        kind = pooling.MaxPool2d if self.pooling == "max" else pooling.AveragePool2d
        return kind(window.size, window.stride, window.padding)(x)
