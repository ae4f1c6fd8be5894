"""Int8 kernels other than convolutions and copies."""

from nntrainer_cli.engines.native.grid import broadcast_grid
from nntrainer_cli.engines.native.routines import implements
from nntrainer_cli.ops.channels_last import Geometry
from nntrainer_cli.ops.int8 import Dequantize, FakeQuantize, FakeQuantizeGradient, Quantize
from nntrainer_cli.ops.int8_activation import Int8Lookup, Int8Softmax
from nntrainer_cli.ops.int8_arithmetic import Int8Add, Int8Binary, Int8Multiply
from nntrainer_cli.ops.int8_image import Int8Mean, Int8Pool, Int8Upsample
from nntrainer_cli.ops.int8_rounding import RoundChannels
from nntrainer_cli.ops.launch import Launch, named
from nntrainer_cli.ops.tensor import Tensor, split_shape


@implements(Quantize)
def _lower_quantize(kernel: Quantize, x: Tensor, y: Tensor) -> Launch:
    return Launch("quantize", count=x.size, **kernel.output._asdict(), values=x, y_codes=y)


@implements(Dequantize)
def _lower_dequantize(kernel: Dequantize, x: Tensor, y: Tensor) -> Launch:
    return Launch("dequantize", count=x.size, **kernel.input._asdict(), codes=x, y=y)


@implements(FakeQuantize)
def _lower_fake_quantize(kernel: FakeQuantize, x: Tensor, y: Tensor) -> Launch:
    return Launch("fake_quantize", count=x.size, **vars(kernel), values=x, y=y)


@implements(FakeQuantizeGradient)
def _lower_fake_quantize_gradient(kernel: FakeQuantizeGradient, dy: Tensor, x: Tensor, dx: Tensor) -> Launch:
    return Launch("fake_quantize", count=x.size, **vars(kernel), values=x, dy=dy, y=dx)


@implements(RoundChannels)
def _lower_round_channels(kernel: RoundChannels, w: Tensor, y: Tensor) -> Launch:
    outer, channels, inner = split_shape(w.shape, kernel.axis)
    return Launch("round_channels", outer=outer, channels=channels, inner=inner, w=w, y=y)


@implements(Int8Add, Int8Multiply, any_type=True)
def _lower_binary(kernel: Int8Binary, a: Tensor, b: Tensor, y: Tensor) -> Launch | None:
    routine = "int8_add" if isinstance(kernel, Int8Add) else "int8_multiply"
    grid = broadcast_grid(y, a=a, b=b)
    return Launch(routine, **grid, **kernel.get_arguments(), a=a, b=b, y=y) if grid else None


@implements(Int8Lookup, any_type=True)
def _lower_lookup(kernel: Int8Lookup, x: Tensor, table: Tensor, y: Tensor) -> Launch:
    return Launch("int8_lookup", count=x.size, x=x, table=table, y=y)


@implements(Int8Softmax, any_type=True)
def _lower_softmax(kernel: Int8Softmax, *tensors: Tensor) -> Launch:
    return Launch("int8_softmax", **named("x[rows,width] table y", tensors))


def _compute_pool_lead(geometry: Geometry) -> int:
    """Return the most pixels by which the output that is written so far ends after the input that is still needed."""
    window, width = geometry.window, geometry.image[1]
    out_height, out_width = geometry.positions
    top, _, left, _ = window.padding
    column_lead = max(
        column + 1 - min(max(column * window.stride[1] - left, 0), width) for column in range(out_width)
    )
    first_rows = [max(row * window.stride[0] - top, 0) for row in range(out_height + 1)]
    # Where the next row of outputs starts on the same row of the input, all of that row is still needed.
    lead = max(
        row * out_width
        - first_rows[row] * width
        + (column_lead if first_rows[row + 1] > first_rows[row] else out_width)
        for row in range(out_height)
    )
    growth = max(0, out_height * out_width - geometry.image[0] * width)
    return max(lead, growth) + (geometry.batch - 1) * growth


@implements(Int8Pool, any_type=True)
def _lower_pool(kernel: Int8Pool, x: Tensor, y: Tensor) -> Launch:
    geometry = kernel.geometry
    unused = ("dilation_y", "dilation_x", "groups", "filters")
    launch = Launch(
        "int8_average_pool" if kernel.average else "int8_max_pool",
        **{name: size for name, size in geometry.arguments().items() if name not in unused},
        **named("zero_point low high x y", (kernel.output.zero_point, *kernel.bounds, x, y)),
    )
    return launch.allow_overlap("y", "x", _compute_pool_lead(geometry) * geometry.channels)


@implements(Int8Mean, any_type=True)
def _lower_mean(kernel: Int8Mean, x: Tensor, y: Tensor) -> Launch:
    return Launch(
        "int8_mean",
        **named("outer count inner", split_shape(x.shape, kernel.axis)),
        **named("y_multiplier y_shift", kernel.compute_multiplier(x.shape[kernel.axis])),
        **named("x_zero_point y_zero_point", (kernel.input.zero_point, kernel.output.zero_point)),
        **named("y_low y_high x y", (*kernel.bounds, x, y)),
    )


@implements(Int8Upsample, any_type=True)
def _lower_upsample(kernel: Int8Upsample, x: Tensor, y: Tensor) -> Launch:
    arguments = named("x[batch,height,width,channels] y factor_y factor_x", (x, y, *kernel.factors))
    if not kernel.bilinear:
        return Launch("int8_repeat", **arguments).allow_overlap("y", "x", y.size - x.size + x.shape[3])
    steps = kernel.compute_step(0, x.shape[1]), kernel.compute_step(1, x.shape[2])
    return Launch("int8_bilinear", **arguments, **named("step_y step_x", steps))
