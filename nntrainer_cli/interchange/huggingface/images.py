"""An encoder of images: how its processor prepares them, and the patches of a vision transformer."""

import re
from typing import Any

import numpy as np

from nntrainer_cli.data.limits import MAX_SIDE
from nntrainer_cli.errors import warn
from nntrainer_cli.interchange.huggingface.encoder import Block
from nntrainer_cli.interchange.huggingface.family import PREPROCESSING, Config, Sections, Tensors
from nntrainer_cli.ops.tensor import Array

Size = tuple[int, int]
#: By Pillow's numbers.
_FILTERS = {2: "bilinear", 3: "bicubic"}
#: The processors that are known, each with its default filter, mean and deviation.
_PROCESSORS = {
    "ViT": (2, [0.5] * 3, [0.5] * 3),
    "ConvNext": (3, [0.5] * 3, [0.5] * 3),
    "Bit": (3, [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]),
}
_POSITIONS = "embeddings.position_embeddings"
#: Far above any published model's. Their positions are made in memory.
_MAX_PATCHES = 1 << 14


def size_of(config: Config, key: str, default: Any = 224) -> Size:
    """From one number, two, or an object with `height` and `width` or with `shortest_edge`."""
    config.skip(key)
    value = config.values.get(key) or default
    if isinstance(value, dict):
        given = {name: side for name, side in value.items() if side is not None}
        value = given["shortest_edge"] if list(given) == ["shortest_edge"] else given
        value = [given["height"], given["width"]] if given.keys() == {"height", "width"} else value
    sides = value if isinstance(value, list) else [value] * 2
    if len(sides) != 2 or not all(type(side) is int and 0 < side <= MAX_SIDE for side in sides):
        raise config.error(key, f"expected a size in pixels, of up to {MAX_SIDE}")
    return sides[0], sides[1]


def statistics(config: Config, key: str, default: list[float]) -> list[float]:
    config.skip(key)
    given = config.values.get(key, default)
    values = given if isinstance(given, list) else [given]
    minimum = 0 if key.endswith("std") else -1e6
    if len(values) not in (1, 3) or not all(
        type(each) in (int, float) and minimum < each < 1e6 for each in values
    ):
        raise config.error(key, "expected a number, or one for each channel")
    return values


def _get_flag(config: Config, key: str, default: bool) -> bool:
    """In an image processor, a flag that is null is off."""
    return bool(config.get(key, bool, default and key not in config.values))


def _resizing(config: Config, kind: str) -> tuple[Size, Size, bool]:
    """The input's size, the size that it is cut from, and whether the image keeps its proportions."""
    size = size_of(config, "size", 384 if kind == "ConvNext" else 224)
    by_edge = kind != "ViT"
    is_square = _get_flag(config, "default_to_square", kind == "ViT")
    match config.values.get("size"):
        case dict(sides):
            by_edge = bool(sides.get("shortest_edge"))
        case list():
            by_edge = False
        case int():
            by_edge = not is_square
    if not _get_flag(config, "do_resize", True):
        raise config.error("do_resize", "not supported: images are always resized")
    if kind == "ConvNext":
        if not by_edge:
            raise config.error("size", "expected 'shortest_edge'")
        share = config.get("crop_pct", float, 224 / 256)
        if share > 1:
            raise config.error("crop_pct", "expected at most 1")
        return (size, (int(size[0] / share),) * 2, True) if size[0] < 384 else (size, size, False)
    crops, crop = _get_flag(config, "do_center_crop", kind == "Bit"), size_of(config, "crop_size")
    if (by_edge and not crops) or (crops and (crop[0] > size[0] or crop[1] > size[1])):
        raise config.error("size", "expected 'height' and 'width', or a 'crop_size' that is cut from it")
    return crop if crops else size, size, by_edge


def image_input(config: Config, size: Size, stored: dict[str, Any]) -> Sections:
    shape = f"{config.get('num_channels', int, 3)}:{size[0]}:{size[1]}"
    return {"Model": {}, PREPROCESSING: stored, "pixels": {"type": "input", "input_shape": shape}}


def _read_processor_config(model: Config) -> Config | None:
    """The image processor's section of processor_config.json takes precedence over preprocessor_config.json."""
    processor = model.beside("processor_config.json")
    if processor and (values := processor.get("image_processor", dict, None)):
        return Config(values, f"{processor.origin}, in image_processor")
    return model.beside("preprocessor_config.json")


def processing(model: Config) -> tuple[Size, dict[str, Any]]:
    """The input's size and the preprocessing, by preprocessor_config.json."""
    own_size = size_of(model, "image_size")
    if (config := _read_processor_config(model)) is None:
        warn(f"{model.directory}: has no preprocessor_config.json, so pixels are only divided by 255")
        return own_size, {"scale": [1 / 255]}
    key = "image_processor_type" if config.values.get("image_processor_type") else "feature_extractor_type"
    default_name = {"resnet": "ConvNext", "dinov2": "Bit"}.get(model.values["model_type"], "ViT")
    kind = re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", config.get(key, str, default_name))
    if kind not in _PROCESSORS:
        raise config.error(key, f"not supported; expected that of {', '.join(_PROCESSORS)}")
    (size, resized, covers), (usual_filter, mean, std) = _resizing(config, kind), _PROCESSORS[kind]
    if (number := config.values.get("resample", usual_filter)) not in tuple(_FILTERS):
        raise config.error("resample", "expected 2 (bilinear) or 3 (bicubic)")
    factor = config.get("rescale_factor", float, 1 / 255)
    stored = {
        "scale": [factor if _get_flag(config, "do_rescale", True) else 1],
        "mean": statistics(config, "image_mean", mean),
        "std": statistics(config, "image_std", std),
        "resize": resized,
        "fit": "shortest_side" if covers else "stretch",
        "resample": _FILTERS[number],
    }
    if not _get_flag(config, "do_normalize", True):
        del stored["mean"], stored["std"]
    config.skip("feature_extractor_type", "processor_class", "resample", "do_convert_rgb", "data_format")
    config.skip("device", "return_tensors", "disable_grouping")
    config.finish()
    return size, stored


def _patch_size(config: Config) -> Size:
    return size_of(config, "patch_size", 14 if config.values["model_type"] == "dinov2" else 16)


def patch_grid(config: Config, size: Size) -> Size:
    patch = _patch_size(config)
    down, across = size[0] // patch[0], size[1] // patch[1]
    if not 0 < down * across <= _MAX_PATCHES:
        cause = f"gives {down * across} patches of an image of {size[0]} x {size[1]}; expected 1 to {_MAX_PATCHES}"
        raise config.error("patch_size", cause)
    return down, across


def patches(config: Config, size: Size, block: Block) -> Sections:
    """A row for the class token, and one for each patch."""
    (down, across), patch = patch_grid(config, size), "{},{}".format(*_patch_size(config))
    convolution = {"type": "conv2d", "filters": block.width, "kernel_size": patch, "stride": patch}
    return {
        "embeddings.patch_embeddings.projection": convolution,
        "channels_last": {"type": "permute", "direction": "2,3,1"},
        "patches": {"type": "reshape", "target_shape": f"1:{down * across}:{block.width}"},
        "embeddings.cls_token": {"type": "weight", "dim": f"1:1:{block.width}"},
        "sequence": {"type": "concat", "input_layers": "embeddings.cls_token, patches", "axis": 2},
        _POSITIONS: {"type": "position_embedding", "max_timestep": 1 + down * across},
    }


def _bicubic(size: int, output_size: int) -> Array:
    """[output_size, size]: Keys' cubic between pixel centres, as PyTorch's `interpolate` has it."""
    from nntrainer_cli.interchange.ir.resize import cubic_shares  # imports the modules of the graph IR

    centres = (np.arange(output_size) + 0.5) * size / output_size - 0.5
    return cubic_shares(centres, size, a=-0.75, excludes_outside=False)


def adapt_patches(config: Config, tensors: Tensors) -> None:
    """The positions are resized once, here, from the grid that they were trained on to that of the input."""
    own, grid = patch_grid(config, size_of(config, "image_size")), patch_grid(config, processing(config)[0])

    def resized(table: Array) -> Array:
        cells = table[0, 1:].reshape(*own, -1)
        if own != grid:
            cells = np.einsum("ya,xb,abw->yxw", *map(_bicubic, own, grid, strict=True), cells, optimize=True)
        return np.concatenate([table[0, :1], cells.reshape(-1, table.shape[2])], dtype=np.float32)

    if (table := tensors.get(_POSITIONS)) and table.shape[:-1] == (1, 1 + own[0] * own[1]):
        tensors[f"{_POSITIONS}.weight"] = tensors.pop(_POSITIONS).mapped(resized)
    elif table:
        raise config.error("image_size", f"does not fit the positions, which have the shape {table.shape}")
    if token := tensors.pop("embeddings.cls_token", None):
        tensors["embeddings.cls_token.weight"] = token.mapped(lambda values: values[None])
