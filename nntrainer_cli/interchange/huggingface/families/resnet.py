"""The ResNet of Transformers."""

from nntrainer_cli.interchange.huggingface.encoder import classifier, classifies
from nntrainer_cli.interchange.huggingface.family import BACKBONE_FIELDS, Config, Encoder, Sections
from nntrainer_cli.interchange.huggingface.images import image_input, processing
from nntrainer_cli.interchange.huggingface.residual import SPARE, Residual


def _pair(module: str) -> tuple[str, str]:
    return f"{module}.convolution", f"{module}.normalization"


def _counts(config: Config, key: str, default: list[int]) -> list[int]:
    values: list[int] = config.get(key, list, default)
    if not (0 < len(values) <= 16 and all(type(each) is int and each > 0 for each in values)):
        raise config.error(key, "expected a number above 0 for each stage")
    return values


def _describe(config: Config) -> Sections:
    config.skip(*BACKBONE_FIELDS)
    kind = config.get_choice(
        "layer_type", ("basic", "bottleneck"), "bottleneck", "expected basic or bottleneck"
    )
    if config.activation("hidden_act", "relu") != "relu":
        raise config.error("hidden_act", "not supported; expected relu")
    depths = _counts(config, "depths", [3, 4, 6, 3])
    widths = _counts(config, "hidden_sizes", [256, 512, 1024, 2048])
    if len(depths) != len(widths):
        raise config.error("depths", f"hidden_sizes has {len(widths)} stages")
    halves_at_once = config.get("downsample_in_first_stage", bool, False)
    stages = [
        (f"encoder.stages.{index}.layers", depth, width, 2 if index or halves_at_once else 1)
        for index, (depth, width) in enumerate(zip(depths, widths, strict=True))
    ]
    network = Residual(
        _pair("embedder.embedder"),
        [_pair(f"layer.{index}") for index in range(3)],
        _pair("shortcut"),
        kind == "bottleneck",
        config.get("downsample_in_bottleneck", bool, False),
    )
    (size, stored), head = processing(config), Sections()
    if classifies(config, "ForImageClassification", ("Model",)):
        head, stored["classes"] = classifier(config, "classifier.1")
    sections = image_input(config, size, stored)
    return sections | network.sections(config.get("embedding_size", int, 64), stages) | head


FAMILY = Encoder(_describe, "resnet", SPARE)
