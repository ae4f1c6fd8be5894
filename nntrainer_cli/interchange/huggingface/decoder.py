"""The parts of Llama's decoder, from which most families assemble their own.

A block has two sublayers, a token mixer and a feed-forward network. A sublayer is some sections, which name its input
`INPUT`; the last of them is its output. A family gives `build_model` a block for each layer, and these may differ.
"""

from collections.abc import Collection, Sequence
from typing import Any

from nntrainer_cli.config.limits import MAX_LAYERS
from nntrainer_cli.interchange.huggingface.family import Config, Sections, each_copy

#: In `input_layers`, the input of the sublayer.
INPUT = "<input>"
#: The name of the repeated block, and inside the block that of its input.
BLOCKS = "model.layers"
FULL, SLIDING = "full_attention", "sliding_attention"
ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
FEED_FORWARD_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
#: The names of the norms before and after the mixer, and before and after the feed-forward network; "" for none.
PRE_NORMS = ("input_layernorm", "", "post_attention_layernorm", "")
POST_NORMS = ("", "post_attention_layernorm", "", "post_feedforward_layernorm")
SANDWICH_NORMS = ("input_layernorm", POST_NORMS[1], "pre_feedforward_layernorm", POST_NORMS[3])
#: Transformers' defaults for Llama, for Qwen2 and Qwen3, and for Gemma.
LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
QWEN_DEFAULTS = LLAMA_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def depth_of(config: Config, key: str = "num_hidden_layers") -> int:
    if (depth := int(config.get(key, int))) > MAX_LAYERS:
        raise config.error(key, f"a model may have at most {MAX_LAYERS} layers")
    return depth


def read_layer_types(
    config: Config, default: list[str], choices: Sequence[str] = (FULL, SLIDING)
) -> list[str]:
    """`default` has a type for each layer."""
    layer_types: list[str] = config.get("layer_types", list, default)
    if len(layer_types) != len(default) or any(each not in choices for each in layer_types):
        raise config.error(
            "layer_types", f"expected {' or '.join(choices)} for each of {len(default)} layers"
        )
    return layer_types


def read_periodic_layer_types(config: Config, period: int) -> list[str]:
    """By default, the last layer of each `period` has full attention and the others a sliding window."""
    return read_layer_types(config, [SLIDING if (n + 1) % period else FULL for n in range(depth_of(config))])


def read_qwen_windows(config: Config) -> list[int | str]:
    """Return each layer's window, or "". If windows are on at all, the layers from `max_window_layers` on have one."""
    window = config.get("sliding_window", int, None if "sliding_window" in config.values else 4096)
    window = window if config.get("use_sliding_window", bool, False) else None
    first = config.get_count("max_window_layers", 28)
    default = [SLIDING if window and n >= first else FULL for n in range(depth_of(config))]
    return [window if window and each == SLIDING else "" for each in read_layer_types(config, default)]


def read_biases(config: Config, has_mlp_bias: bool = False) -> tuple[str, ...]:
    """Return the projections that have a bias. `has_mlp_bias` says whether the family knows that field."""
    biases: tuple[str, ...] = ATTENTION_PROJECTIONS * config.get("attention_bias", bool, False)
    return biases + FEED_FORWARD_PROJECTIONS * (has_mlp_bias and config.get("mlp_bias", bool, False))


def _fold_blocks(blocks: Sequence[Sections]) -> Sections:
    """Return the sections of one repeated block whose copies are `blocks`."""
    names: list[str] = []
    for block in blocks:
        position = 0
        for name in block:
            if name not in names:
                names.insert(position, name)
            position = names.index(name) + 1
    folded: Sections = {}
    for name in names:
        copies = [block[name] for block in blocks if name in block]
        keys = dict.fromkeys(key for copy in copies for key in copy)
        folded[name] = {
            key: each_copy([each.get(name, copies[0]).get(key, "") for each in blocks]) for key in keys
        }
        if len(copies) < len(blocks):
            folded[name]["present"] = each_copy([str(name in block).lower() for block in blocks])
    repeat = {"type": "repeat", "times": len(blocks), "through": names[-1]}
    return {BLOCKS: repeat, **folded}


class Decoder:
    """Builds sections from the fields that the families have in common. A family first sets `config.defaults`."""

    def __init__(
        self,
        config: Config,
        biases: Collection[str] = (),
        epsilon_field: str = "rms_norm_eps",
        epsilon: float = 1e-6,
    ) -> None:
        """`biases` are the last parts of the names of the projections that have one. `epsilon` is the default."""
        self.config, self._biases = config, biases
        self.layer_count = depth_of(config)
        self.width: int = config.get("hidden_size", int)
        self.head_count: int = config.get("num_attention_heads", int)
        self.key_head_count: int = config.get("num_key_value_heads", int, self.head_count)
        self.head_width: int = config.get("head_dim", int, self.width // self.head_count)
        self._epsilon = config.get(epsilon_field, float, epsilon)

    def build_norm(self, name: str, **keys: Any) -> Sections:
        return {name: {"type": "rms_normalization", "epsilon": self._epsilon, **keys}}

    def build_linear(self, name: str, unit: int, source: str = "", **keys: Any) -> Sections:
        """Without a `source`, it reads the previous section."""
        has_bias = name.rpartition(".")[2] in self._biases
        section = {"type": "linear", "input_layers": source, "unit": unit, **keys}
        return {name: section | ({} if has_bias else {"disable_bias": "true"})}

    def build_attention(
        self,
        keys: dict[str, Any],
        norm_keys: dict[str, Any] | None = None,
        norm_name: str = "norm",
        output_name: str = "o_proj",
    ) -> Sections:
        """`keys` go to `causal_attention`. With `norm_keys`, queries and keys get a norm that has those keys."""
        sections: Sections = {}
        sources = []
        for letter, count in (("q", self.head_count), ("k", self.key_head_count), ("v", self.key_head_count)):
            sections |= self.build_linear(f"self_attn.{letter}_proj", count * self.head_width, INPUT)
            if norm_keys is not None and letter != "v":
                sections |= self.build_norm(f"self_attn.{letter}_{norm_name}", **norm_keys)
            sources.append(next(reversed(sections)))
        return sections | self.build_attention_output(sources, keys, output_name)

    def build_attention_output(
        self, sources: Sequence[str], keys: dict[str, Any], output_name: str = "o_proj"
    ) -> Sections:
        """Build the attention of `sources`, which are the query, the key and the value, and its projection."""
        attention = {
            "type": "causal_attention",
            "input_layers": ", ".join(sources),
            "num_heads": self.head_count,
        }
        return {"self_attn": attention | keys} | self.build_linear(f"self_attn.{output_name}", self.width)

    def build_feed_forward(
        self,
        activation: str | None = None,
        hidden_width: int | None = None,
        module: str = "mlp",
        projections: Sequence[str] = FEED_FORWARD_PROJECTIONS,
    ) -> Sections:
        """By default with the config's `hidden_act` and `intermediate_size`."""
        activation = activation or self.config.activation("hidden_act", "silu")
        hidden_width = hidden_width or self.config.get("intermediate_size", int)
        gate, up, down = (f"{module}.{name}" for name in projections)
        return {
            **self.build_linear(gate, hidden_width, INPUT, activation=activation),
            **self.build_linear(up, hidden_width, INPUT),
            f"{module}.gated": {"type": "multiply", "input_layers": f"{gate}, {up}"},
            **self.build_linear(down, self.width),
        }

    def build_residual(
        self, name: str, source: str, sublayer: Sections, norms: Sequence[str], scale: float = 1
    ) -> Sections:
        """Build `name` = `source` + `scale` * `sublayer`(`source`), with the `norms` before and after the sublayer."""
        norm_before, norm_after = norms
        sections = self.build_norm(norm_before) if norm_before else {}
        for layer, keys in sublayer.items():
            sources = keys.get("input_layers", "").replace(INPUT, norm_before or source)
            sections[layer] = keys | ({"input_layers": sources} if sources else {})
        if norm_after:
            sections |= self.build_norm(norm_after)
        if scale != 1:
            sections[f"{name}_branch"] = {"type": "scale", "factor": scale}
        return sections | {
            name: {"type": "addition", "input_layers": f"{source}, {next(reversed(sections))}"}
        }

    def build_block(
        self,
        mixer: Sections,
        feed_forward: Sections | None = None,
        norms: Sequence[str] = PRE_NORMS,
        residual_scale: float = 1,
    ) -> Sections:
        feed_forward = feed_forward or self.build_feed_forward()
        return {
            **self.build_residual("attended", BLOCKS, mixer, norms[:2], residual_scale),
            **self.build_residual("block_output", "attended", feed_forward, norms[2:], residual_scale),
        }

    def build_model(
        self,
        blocks: Sequence[Sections],
        embedding_scale: float | str = "",
        head_keys: dict[str, Any] | None = None,
        norm_name: str = "model.norm",
        shared_sections: Sections | None = None,
    ) -> Sections:
        """`head_keys` go to `next_token`. `shared_sections` come before the blocks, all of which may read them."""
        table = {"vocabulary": self.config.get("vocab_size", int)}
        tied_to = "model.embed_tokens" if self.config.get("tie_word_embeddings", bool, False) else ""
        embedding = {"type": "token_embedding", **table, "unit": self.width, "scale": embedding_scale}
        folded = _fold_blocks(blocks)
        if shared_sections:
            folded[BLOCKS]["input_layers"] = "model.embed_tokens"
        return {
            "Model": {"max_length": self.config.get("max_position_embeddings", int)},
            "tokens": {"type": "input", "input_shape": "1:1:1"},
            "model.embed_tokens": embedding,
            **(shared_sections or {}),
            **folded,
            **self.build_norm(norm_name),
            "lm_head": {"type": "next_token", **table, "shared_from": tied_to, **(head_keys or {})},
        }
