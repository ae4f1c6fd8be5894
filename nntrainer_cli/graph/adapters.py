"""The `lora_` keys of [Model]: adapters on some layers, and all else frozen."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from nntrainer_cli.config.settings import ModelSettings
from nntrainer_cli.errors import suggest
from nntrainer_cli.graph.node import LayerNode


def add_adapters(nodes: Sequence[LayerNode], settings: ModelSettings) -> None:
    able = [node for node in nodes if "lora_rank" in node.layer.properties() and not node.is_external]
    defaults = [node for node in able if getattr(node.layer, "is_default_lora_target", True)]
    targets = [] if settings.lora_targets else [n for n in defaults if n.layer.section.repeated] or defaults
    for pattern in map(str.lower, settings.lora_targets):
        matched = [n for n in able if fnmatchcase(n.name, pattern) or fnmatchcase(n.name, f"*.{pattern}")]
        if not matched:
            suffixes = {node.name.rpartition(".")[2] for node in able}
            raise settings.error(
                "lora_targets", f"'{pattern}' matches no projection; {suggest(pattern, suffixes)}"
            )
        targets += matched
    if not targets:
        raise settings.error("lora_rank", "the model has no linear or fully_connected layer to adapt")
    for node in nodes:
        node.layer.trainable = node.layer.given("lora_rank")
    for node in targets:
        node.layer.trainable = True
        for key in ("lora_rank", "lora_alpha"):
            if not node.layer.given(key):
                setattr(node.layer, key, getattr(settings, key))
