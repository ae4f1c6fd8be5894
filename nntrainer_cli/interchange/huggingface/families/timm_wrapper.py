"""timm's plain ResNets, wide ResNets and ResNeXts. Its config gives only the name of the architecture."""

import re

from nntrainer_cli.errors import warn
from nntrainer_cli.interchange.huggingface.encoder import class_names, linear
from nntrainer_cli.interchange.huggingface.family import Config, Encoder, Sections
from nntrainer_cli.interchange.huggingface.images import image_input, size_of, statistics
from nntrainer_cli.interchange.huggingface.residual import SPARE, Residual

_DEPTHS = {
    18: (2, 2, 2, 2),
    26: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_NAME = re.compile(r"resnet(18|26|34|50|101|152)|wide_resnet(50|101)_2|resnext(50|101)_(32|64)x(4|8|16|32)d")


def _input(model: Config) -> Sections:
    """As timm's transform for evaluation. The rest of `pretrained_cfg` describes the weights, and changes nothing."""
    config = Config(model.get("pretrained_cfg", dict), f"{model.origin}, in its pretrained_cfg")
    channels, *sides = config.get("input_size", list, [3, 224, 224]) or [3]
    size = size_of(Config({"input_size": sides}, config.origin), "input_size")
    resample = config.get_choice(
        "interpolation", ("bilinear", "bicubic"), "bicubic", "expected bilinear or bicubic"
    )
    mode = config.get_choice("crop_mode", ("center", "squash"), "center", "expected center or squash")
    if (share := config.get("crop_pct", float, 0.875)) > 1:
        raise config.error("crop_pct", "expected at most 1")
    resized = [int(side / share) for side in size]
    if mode == "squash" and any((whole - side) % 4 == 3 for whole, side in zip(resized, size, strict=True)):
        warn(f"{config.origin}: with this crop_pct, images are cut one pixel beside where timm cuts them")
    stored = {
        "scale": [1 / 255],
        "mean": statistics(config, "mean", [0.485, 0.456, 0.406]),
        "std": statistics(config, "std", [0.229, 0.224, 0.225]),
        "resize": resized,
        "fit": "torchvision" if mode == "center" else "stretch",
        "resample": resample,
        "classes": class_names(model.get("label_names", list, [])),
    }
    return image_input(Config({"num_channels": channels}, config.origin), size, stored)


def _describe(config: Config) -> Sections:
    if not (name := _NAME.fullmatch(config.get("architecture", str))):
        raise config.error(
            "architecture",
            "of timm's models, only the likes of resnet18, wide_resnet50_2 and resnext50_32x4d are supported",
        )
    config.get_choice("global_pool", ["avg"], "avg", "not supported; expected avg")
    config.skip("num_features", "label_descriptions", "architectures", "num_classes")
    config.require("do_pooling", True)
    config.defaults["num_classes"] = config.get("pretrained_cfg", dict).get("num_classes")
    depth, groups = int(name[1] or name[2] or name[3]), int(name[4] or 1)
    widening, bottleneck = 2 if name[2] else groups * int(name[5] or 64) // 64, depth not in (18, 34)
    inner, shortcut = [(f"conv{n}", f"bn{n}") for n in (1, 2, 3)], ("downsample.0", "downsample.1")
    network = Residual(inner[0], inner, shortcut, bottleneck, widening=widening, groups=groups)
    stages = [
        (f"layer{index + 1}", blocks, (256 if bottleneck else 64) << index, 2 if index else 1)
        for index, blocks in enumerate(_DEPTHS[depth])
    ]
    is_headless = config.values.get("num_classes", config.defaults["num_classes"]) == 0
    head = {} if is_headless else {"fc": linear(config.get("num_classes", int, 1000))}
    return _input(config) | network.sections(64, stages) | head


FAMILY = Encoder(_describe, "timm_model", SPARE)
