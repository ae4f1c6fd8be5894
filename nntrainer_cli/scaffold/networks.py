"""The layers that `init` chooses from. Each function adds its own behind the input, and ends in `[output]`."""

from typing import NamedTuple

from nntrainer_cli.config.values import Dims
from nntrainer_cli.scaffold.template import ModelTemplate, Noted

#: To try under a memory budget, from the best to the smallest: what divides the layers' widths, and the batch.
SIZES = ((1, 1), (1, 2), (2, 2), (2, 4), (4, 4), (4, 16))


class Output(NamedTuple):
    units: int
    #: softmax for classes, sigmoid for any number of them, None for values.
    activation: str | None = "softmax"

    @property
    def loss(self) -> str:
        return "cross" if self.activation else "mse"


def add_input(template: ModelTemplate, dims: Dims, remark: str = "") -> None:
    template.add("input", type="input", input_shape=Noted(dims, remark))


def add_output(template: ModelTemplate, output: Output, **keys: object) -> None:
    template.add("output", type="fully_connected", unit=output.units, activation=output.activation, **keys)


def add_normalized_convolution(template: ModelTemplate, name: str, norm_name: str, **keys: object) -> None:
    """Add a conv2d with `keys`, then batch normalization and ReLU."""
    template.add(name, type="conv2d", **keys, disable_bias=True)
    template.add(norm_name, type="batch_normalization", momentum=0.9, activation="relu")


def add_columns(template: ModelTemplate, width: int) -> str:
    """Add the input `columns`, for a table's features beside other inputs. Return the branch's last layer."""
    template.add("columns", type="input", input_shape=Dims(1, 1, width))
    return template.add("columns_hidden", type="fully_connected", unit=32, activation="relu")


def add_dense(template: ModelTemplate, output: Output, samples: int, divisor: int = 1) -> None:
    """For a flat input. A straight path gives the linear part, and the hidden layers what is left."""
    width = 128 // divisor
    for number in (1, 2):
        template.add(f"hidden{number}", type="fully_connected", unit=width, activation="relu")
        template.add(f"drop{number}", type="dropout", dropout_rate=0.3 if samples < 10_000 else 0.1)
    template.add("both", type="concat", input_layers=Noted("input, drop2", "a straight path"), axis=3)
    add_output(template, output, weight_initializer="zeros")
    template.decided["model"] = f"two dense layers of {width} units, beside a linear path"


def add_convolutions(template: ModelTemplate, dims: Dims, output: Output, divisor: int = 1) -> None:
    """For images: each stage halves them, until they are a few pixels wide."""
    height, width, stages = dims.height, dims.width, 0
    while not stages or (min(height, width) >= 6 and stages < 4):
        stages += 1
        filters, stride = min(16 << stages - 1, 64) // divisor, 2 if min(height, width) > 64 else None
        shape = {"filters": filters, "kernel_size": 3, "stride": stride, "padding": "same"}
        add_normalized_convolution(template, f"conv{stages}", f"norm{stages}", **shape)
        template.add(f"pool{stages}", type="pooling2d", pooling="max", pool_size=2, stride=2)
        height, width = (-(-side // (stride or 1)) // 2 for side in (height, width))
    template.add(f"pool{stages}", flatten=True)
    template.add("drop", type="dropout", dropout_rate=0.2)
    add_output(template, output)
    template.decided["model"] = f"{stages} stages of convolution, trained from scratch"


def add_series_convolutions(template: ModelTemplate, dims: Dims, output: Output, divisor: int = 1) -> None:
    """For `channels:1:steps`, in which a pattern may come at any time."""
    steps, layers = dims.width, 0
    while layers < 2 or (steps > 8 and layers < 6):
        layers += 1
        stride = 2 if layers > 1 and steps > 8 else None
        shape = {"filters": 32 // divisor, "kernel_size": 5, "stride": stride, "padding": "same"}
        template.add(f"conv{layers}", type="conv1d", **shape, activation="relu")
        steps = -(-steps // (stride or 1))
    template.add(f"conv{layers}", flatten=True)
    add_output(template, output)
    template.decided["model"] = f"{layers} convolutions over time"
