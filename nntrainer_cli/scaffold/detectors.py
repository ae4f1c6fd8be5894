"""The networks and the training keys that `init` writes for images with boxes."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nntrainer_cli.config.values import Dims
from nntrainer_cli.ops.detection import BOX_CHANNEL_COUNT
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.feature_maps import add_feature_maps
from nntrainer_cli.scaffold.networks import SIZES, add_input, add_normalized_convolution
from nntrainer_cli.scaffold.pretrained import Backbone
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import ModelTemplate, Noted
from nntrainer_cli.scaffold.training import add_training

#: In pixels of the input: the side that a detector's small objects should have, and a locator's median object.
_SMALL_OBJECT_SIDE, _LOCATED_OBJECT_SIDE = 16, 20
#: If those objects stay below this side, the grid's stride is 4 instead of 8.
_FINE_GRID_SIDE = 10
#: Objects above this side in pixels need the receptive field of a stage at stride 32.
_LARGE_OBJECT_SIDE = 96
#: The bounds on the square root of the input's area. The second pair keeps an int8 arena below 128 KiB.
_DETECTOR_SIDES, _LOCATOR_SIDES = (224, 416), (64, 112)
#: The channels of a stage that is trained from scratch, by its stride.
_DETECTOR_WIDTHS = {2: 16, 4: 32, 8: 64, 16: 96, 32: 128}
_LOCATOR_WIDTHS = {2: 16, 4: 24, 8: 32, 16: 48}
_DETECTOR_NECK_WIDTH, _LOCATOR_NECK_WIDTH = 64, 32
_BATCH_SIZE = 8
#: The logit of an initial score of 0.018. Nearly all cells are background.
_SCORE_BIAS = -4


class BoxStatistics(NamedTuple):
    #: Of the training set.
    image_count: int
    class_count: int
    #: In one image of any split.
    max_box_count: int
    #: The channels, and the median height and width.
    image_dims: Dims
    #: [n, 2]: the widths and heights of all boxes or of a sample, as fractions of their images.
    box_sizes: Array


class Geometry(NamedTuple):
    input_dims: Dims
    #: In pixels of the input: the stride of the output grid, and that of the last stage.
    grid_stride: int
    top_stride: int


def select_geometry(statistics: BoxStatistics, finds_boxes: bool, scale: float = 1) -> Geometry:
    """Return an input with the images' aspect ratio in which small objects span two cells, and the strides for it.

    `scale` multiplies the sides. An image is enlarged only if its objects would otherwise be too small.
    """
    channels, height, width = statistics.image_dims
    sides = np.sqrt(statistics.box_sizes.prod(axis=1))
    # A locator cannot afford the resolution that the smallest objects need, so it follows the median.
    small, large = np.percentile(sides, (5 if finds_boxes else 50, 95)).tolist()
    min_side, max_side = _DETECTOR_SIDES if finds_boxes else _LOCATOR_SIDES
    image_side = math.sqrt(height * width)
    required_side = (_SMALL_OBJECT_SIDE if finds_boxes else _LOCATED_OBJECT_SIDE) / small
    side = scale * min(max(required_side, min(min_side, image_side)), 2 * image_side, max_side)
    grid_stride = 4 if small * side < _FINE_GRID_SIDE else 8
    top_stride = (32 if large * side > _LARGE_OBJECT_SIDE else 16) if finds_boxes else 2 * grid_stride
    height, width = (
        max(2, round(each * side / image_side / top_stride)) * top_stride for each in (height, width)
    )
    return Geometry(Dims(channels, height, width), grid_stride, top_stride)


def _add_convolution(
    template: ModelTemplate, name: str, filters: int, kernel_size: int = 3, **keys: object
) -> str:
    shape = {"filters": filters, "kernel_size": kernel_size, "padding": kernel_size // 2 or None}
    add_normalized_convolution(template, f"{name}_conv", name, **shape, **keys)
    return name


def _add_stages(template: ModelTemplate, widths: Mapping[int, int], top_stride: int) -> dict[int, str]:
    """Add convolutions to train from scratch. Returns the last layer at each stride."""
    names = {}
    for stride in (each for each in widths if each <= top_stride):
        names[stride] = _add_convolution(template, f"down{stride}", widths[stride], stride=2)
        if stride >= 8:
            names[stride] = _add_convolution(template, f"stage{stride}", widths[stride])
    return names


def _add_neck(
    template: ModelTemplate, feature_maps: Mapping[int, str], geometry: Geometry, width: int
) -> str:
    """Merge `feature_maps`, by their strides, from the coarsest down to the grid. Returns the last layer."""
    merged = ""
    for stride in sorted((each for each in feature_maps if each >= geometry.grid_stride), reverse=True):
        lateral = _add_convolution(template, f"lateral{stride}", width, 1, input_layers=feature_maps[stride])
        if merged:
            template.add(
                f"up{stride}", type="upsample2d", upsample="nearest", kernel_size=2, input_layers=merged
            )
            template.add(f"sum{stride}", type="addition", input_layers=f"{lateral}, up{stride}")
        merged = _add_convolution(template, f"merged{stride}", width) if merged else lateral
    return merged


def _add_head(template: ModelTemplate, statistics: BoxStatistics, width: int, finds_boxes: bool) -> None:
    head = _add_convolution(template, "head", width)
    shape = {"type": "conv2d", "kernel_size": 1, "weight_initializer": "zeros"}
    filters, bias = (
        Noted(statistics.class_count, "one for each class"),
        Noted(_SCORE_BIAS, "most cells are empty"),
    )
    template.add("scores", **shape, filters=filters, bias_initializer=bias)
    if finds_boxes:
        template.add("boxes", **shape, filters=BOX_CHANNEL_COUNT, input_layers=head)
    template.add(
        "output",
        type="detection",
        input_layers="scores, boxes" if finds_boxes else "scores",
        max_boxes=Noted(max(100, 2 * statistics.max_box_count), "in the label of one image"),
    )


def _add_training(
    template: ModelTemplate, image_count: int, batch_size: int, backbone: Backbone | None, monitor: str
) -> None:
    rate, sample_count, epochs = (0.002, 6000, (10, 60)) if backbone else (0.005, 16000, (20, 200))
    if backbone and not any(node.type == "batch_normalization" for node in backbone.model.graph.nodes):
        rate /= (
            4  # Its normalization was folded into the filters, so large steps would shift its activations.
        )
    add_training(template, image_count, batch_size, "", rate, sample_count // batch_size, epochs)
    template.add("LearningRateScheduler", warmup_steps=25)
    timeout = int(template.sections["Model"]["epochs"]) // 2
    template.add(
        "Model",
        monitor=monitor,
        early_stopping_patience=Noted(timeout, f"epochs without a higher validation {monitor}"),
    )


def create_detectors(
    request: Request, statistics: BoxStatistics, create_data_template: Callable[[], ModelTemplate]
) -> Iterator[ModelTemplate]:
    """Yield the best detector and then smaller ones. With `--task locate` they find centres, and no boxes.

    `create_data_template` returns a new template that has only the data sections.
    """
    backbone, finds_boxes = Backbone.of(request), request.task != "locate"
    if backbone:
        statistics = statistics._replace(
            image_dims=statistics.image_dims._replace(channel=backbone.input_dims.channel)
        )
    for divisor, batch_divisor in SIZES:
        template = create_data_template()
        geometry = select_geometry(statistics, finds_boxes, divisor**-0.5)
        batch_size, monitor = max(1, _BATCH_SIZE // batch_divisor), "map" if finds_boxes else "f1"
        _add_training(template, statistics.image_count, batch_size, backbone, monitor)
        add_input(template, geometry.input_dims, "channels:height:width")
        width = (_DETECTOR_NECK_WIDTH if finds_boxes else _LOCATOR_NECK_WIDTH) // divisor
        if backbone:
            template.add("train_set", **backbone.get_pixel_keys())
            feature_maps = add_feature_maps(template, backbone, geometry.grid_stride, geometry.top_stride)
        else:
            template.add("train_set", mean=Noted(0.5, "for pixels from 0 to 1"), std=0.25)
            widths = _DETECTOR_WIDTHS if finds_boxes else _LOCATOR_WIDTHS
            widths = {stride: max(8, each // divisor) for stride, each in widths.items()}
            feature_maps = _add_stages(template, widths, geometry.top_stride)
        _add_neck(template, feature_maps, geometry, width)
        _add_head(template, statistics, width, finds_boxes)
        rows, columns = (side // geometry.grid_stride for side in geometry.input_dims[1:])
        origin = f"on {request.pretrained}" if backbone else "trained from scratch"
        template.decided["model"] = (
            f"a detector of {'boxes' if finds_boxes else 'centres'} {origin}, with an input of {geometry.input_dims} "
            f"and a grid of {rows}x{columns} cells"
        )
        yield template
