"""LFM2."""

from typing import Any, ClassVar

from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.architecture import Architecture
from nntrainer_cli.interchange.gguf.convolution import export_filters, import_filters
from nntrainer_cli.interchange.huggingface.decoder import FULL, depth_of
from nntrainer_cli.interchange.huggingface.families.lfm2 import CONVOLUTION
from nntrainer_cli.interchange.huggingface.family import Config, Tensors

_FILTERS, _KEY_HEADS = "shortconv.conv.weight", "attention.head_count_kv"


class Lfm2(Architecture):
    """A block with a convolution has 0 key heads."""

    tensor_names: ClassVar = {"model.layers.{}.conv.conv.bias": "blk.{}.shortconv.conv.bias"}

    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        fields = super().read_config(metadata, tensors)
        layer_count = depth_of(metadata, "block_count")
        is_by_layer = isinstance(metadata.values.get(_KEY_HEADS), list)
        key_heads = metadata.get_list(_KEY_HEADS, int, layer_count) if is_by_layer else [1] * layer_count
        fields["norm_eps"] = fields.pop("rms_norm_eps")
        return fields | {
            "layer_types": [FULL if count else CONVOLUTION for count in key_heads],
            "conv_L_cache": metadata.get("shortconv.l_cache", int),
            "block_auto_adjust_ff_dim": False,
        }

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        metadata = super().write_metadata(config, graph, tensors)
        if (
            metadata["attention.head_count"] * metadata["attention.key_length"]
            != metadata["embedding_length"]
        ):
            raise self.error(config, "needs head_dim = hidden_size / num_attention_heads")
        has_filters = (f"blk.{index}.{_FILTERS}" in tensors for index in range(metadata["block_count"]))
        return metadata | {
            _KEY_HEADS: [0 if each else metadata[_KEY_HEADS] for each in has_filters],
            "shortconv.l_cache": config.get("conv_L_cache", int, 3),
        }

    def import_tensors(self, config: Config, tensors: Tensors) -> None:
        import_filters(tensors, _FILTERS)

    def export_tensors(self, config: Config, tensors: Tensors) -> None:
        if config.get("conv_bias", bool, False):
            raise self.error(config, "has no biases, so it cannot load a model with conv_bias")
        export_filters(tensors, _FILTERS)


ARCHITECTURE = Lfm2("lfm2", "lfm2")
