"""How llama.cpp stores a model: its metadata and tensors, in terms of Transformers' config and the layers' tensors."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.graph.network import NetworkGraph
from nntrainer_cli.interchange.gguf.rope import read_rope_metadata, write_rope_metadata
from nntrainer_cli.interchange.huggingface.decoder import FULL, SLIDING, depth_of
from nntrainer_cli.interchange.huggingface.family import Config, Tensors, family_of, list_modules
from nntrainer_cli.layers.decoder import CausalAttentionLayer
from nntrainer_cli.system.mapped_code import release_startup_code

if TYPE_CHECKING:
    from gguf import TensorNameMap

_PACKAGE = f"{__package__}.architectures"
WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def list_architectures() -> list[str]:
    return list_modules(_PACKAGE)


def load_architecture(name: str) -> Architecture:
    architecture: Architecture = import_module(f"{_PACKAGE}.{name}").ARCHITECTURE
    return architecture


@cache
def _get_name_map(architecture: str) -> TensorNameMap:
    """For block 0 only: the other blocks differ in nothing but their index."""
    # `gguf` takes over 3 MiB. The code that only start-up and the tokenizer ran is unmapped first, to offset that.
    release_startup_code(min_bytes=0)
    import gguf

    architectures = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(architectures[architecture], n_blocks=1)


def list_attention_layers(graph: NetworkGraph) -> list[CausalAttentionLayer]:
    return [node.layer for node in graph.nodes if isinstance(node.layer, CausalAttentionLayer)]


def read_layer_types(metadata: Config, default_period: int | None = None) -> list[str]:
    """Return `layer_types` from the window pattern, which is a flag for each layer or the period of full attention."""
    layer_count = depth_of(metadata, "block_count")
    if default_period is None or isinstance(metadata.values.get(WINDOW_PATTERN), list):
        flags = metadata.get_list(WINDOW_PATTERN, bool, layer_count)
    else:
        period = metadata.get(WINDOW_PATTERN, int, default_period)
        flags = [(index + 1) % period > 0 for index in range(layer_count)]
    return [SLIDING if flag else FULL for flag in flags]


def write_windows(graph: NetworkGraph, default_period: int) -> dict[str, Any]:
    """Return the window, the rotary base of its layers and, unless it is the default, the period of full attention."""
    layers = list_attention_layers(graph)
    windows, local_layer = [layer.window for layer in layers], max(layers, key=lambda layer: layer.window)
    period = windows.index(0) + 1 if 0 in windows else max(default_period, len(windows) + 1)
    return {
        WINDOW: local_layer.window or 1,
        "rope.freq_base_swa": local_layer.rope_theta,
        WINDOW_PATTERN: None if period == default_period else period,
    }


def get_logit_softcap(graph: NetworkGraph) -> float | None:
    softcap: float | None = vars(graph.by_name["lm_head"].layer)["softcap"]
    return softcap


class Architecture:
    """A decoder with RMS norms and rotary positions. A subclass extends the methods in which its architecture differs.

    The keys of `metadata` lack the architecture's prefix, and `tensors` have GGUF's names. An export passes what
    `write_metadata` returned to `read_config`, and is rejected unless that describes the same layers.
    """

    #: Whether the two columns of each rotated pair are adjacent in the outputs of the query and key projections.
    interleaves_rotary_pairs = False
    #: Whether llama.cpp loads the biases that `attention_bias` and `mlp_bias` add.
    loads_optional_biases = False
    #: Whether llama.cpp attends to all tokens even in a layer that has a window.
    ignores_windows = False
    #: Those of the tensors of `gguf.rope` that llama.cpp loads.
    rope_tensors: Collection[str] = ()
    #: GGUF's names for the tensors that the `gguf` library names differently or not at all. "{}" is a block's index.
    tensor_names: ClassVar[Mapping[str, str]] = {}

    def __init__(self, name: str, model_type: str) -> None:
        """`model_type` is the family as which a file is imported."""
        self.name, self.model_type = name, model_type

    def get_tensor_name(self, name: str) -> str:
        """Return the name that a GGUF file has for the tensor `name` of the layers."""
        block = re.search(r"\.(\d+)\.", name)
        index = block[1] if block else "0"
        if own_name := self.tensor_names.get(name.replace(f".{index}.", ".{}.", 1)):
            return own_name.format(index)
        layer, _, role = name.replace(f".{index}.", ".0.", 1).rpartition(".")
        return f"{_get_name_map(self.name)[layer]}.{role}".replace(".0.", f".{index}.", 1)

    def read_config(self, metadata: Config, tensors: Tensors) -> dict[str, Any]:
        """Return the fields of config.json, and remove the `tensors` that stand for fields.

        A key of `metadata` that is neither read nor skipped is rejected afterwards.
        """
        width, head_count = metadata.get("embedding_length", int), metadata.get("attention.head_count", int)
        head_width = metadata.get("attention.key_length", int, width // head_count)
        metadata.require("attention.value_length", head_width)
        return {
            "hidden_size": width,
            "num_hidden_layers": metadata.get("block_count", int),
            "num_attention_heads": head_count,
            "num_key_value_heads": self.read_size(metadata, "attention.head_count_kv", head_count),
            "intermediate_size": self.read_size(metadata, "feed_forward_length"),
            "max_position_embeddings": metadata.get("context_length", int),
            "head_dim": head_width,
            "rms_norm_eps": metadata.get("attention.layer_norm_rms_epsilon", float),
            "attention_bias": "blk.0.attn_output.bias" in tensors,
            "mlp_bias": "blk.0.ffn_up.bias" in tensors,
            **read_rope_metadata(metadata, tensors, head_width),
        }

    def read_size(self, metadata: Config, key: str, *default: int) -> int:
        """Return a size that may be a list by layer: then the first that is not 0. The tensors' shapes check it."""
        if not isinstance(metadata.values.get(key), list):
            return int(metadata.get(key, int, *default))
        return next(filter(None, metadata.get_list(key, int, metadata.get("block_count", int))), 0)

    def write_metadata(self, config: Config, graph: NetworkGraph, tensors: Tensors) -> dict[str, Any]:
        """Return the metadata, and add the `tensors` that stand for fields. A value of None is left out."""
        layers = list_attention_layers(graph)
        layer = next((each for each in layers if each.rope_theta and not each.window), layers[0])
        query, key, _ = next(node for node in graph.nodes if node.layer is layer).input_dims
        head_width = query.width // layer.num_heads
        norm = next(node for node in graph.nodes if node.type == "rms_normalization")
        down = tensors.get("blk.0.ffn_down.weight")
        return {
            "context_length": family_of(config).describe(config)["Model"]["max_length"],
            "embedding_length": tensors["token_embd.weight"].shape[1],
            "block_count": depth_of(config),
            "feed_forward_length": down.shape[1] if down else config.get("intermediate_size", int),
            "attention.head_count": layer.num_heads,
            "attention.head_count_kv": key.width // head_width,
            "attention.layer_norm_rms_epsilon": vars(norm.layer)["epsilon"],
            "attention.key_length": head_width,
            "attention.value_length": head_width,
            **write_rope_metadata(layer, head_width, tensors, self.rope_tensors),
        }

    def import_tensors(self, config: Config, tensors: Tensors) -> None:
        """Edit `tensors` in place, from what the file holds to what the layers need, by `get_tensor_name`."""
        self._permute_rotary_rows(config, tensors, inverse=True)

    def export_tensors(self, config: Config, tensors: Tensors) -> None:
        """The inverse of `import_tensors`. It rejects the tensors that llama.cpp would not load."""
        for name, field in (("attn_output", "attention_bias"), ("ffn_up", "mlp_bias")):
            if f"blk.0.{name}.bias" in tensors and not self.loads_optional_biases:
                raise self.error(config, f"has no bias in {name}, so it cannot load a model with {field}")
        self._permute_rotary_rows(config, tensors, inverse=False)

    def _permute_rotary_rows(self, config: Config, tensors: Tensors, inverse: bool) -> None:
        if not self.interleaves_rotary_pairs:
            return
        default_width = config.get("hidden_size", int) // config.get("num_attention_heads", int)
        head_width = config.get("head_dim", int, default_width)
        for name, tensor in tensors.items():
            if re.search(r"\.attn_[qk]\.", name) and not (tensor.shape[0] % head_width or head_width % 2):
                order = np.arange(tensor.shape[0]).reshape(-1, 2, head_width // 2).mT.reshape(-1)
                tensors[name] = tensor.rows((np.argsort(order) if inverse else order).tolist())

    def error(self, config: Config, cause: str) -> InputError:
        return InputError(f"{config.origin}: llama.cpp's {self.name} {cause}")
