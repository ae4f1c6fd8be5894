"""Gemma 4's text models: embeddings for each layer, shared keys and values, and wider heads in full attention."""

from functools import partial

import numpy as np

from nntrainer_cli.interchange.huggingface import experts
from nntrainer_cli.interchange.huggingface.decoder import (
    BLOCKS,
    FULL,
    GEMMA_DEFAULTS,
    INPUT,
    SANDWICH_NORMS,
    SLIDING,
    Decoder,
    depth_of,
    read_biases,
    read_periodic_layer_types,
)
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections, Tensors
from nntrainer_cli.interchange.huggingface.rope import (
    read_rope_by_layer_type,
)
from nntrainer_cli.interchange.ir.tensors import ExternalTensor

_DEFAULT_ROPES = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    SLIDING: {"rope_type": "default"},
}
_EMBEDDING_WIDTH = "hidden_size_per_layer_input"
_KEY_VALUE_MODULES = ("k_proj", "v_proj", "k_norm")
#: The ends of the names that differ between a checkpoint and the layers.
_LAYER_NAMES = {
    "router.scale": "router.norm.weight",
    "router.per_expert_scale": f"{experts.DOWN}.expert_scale",
}


def _read_head_shapes(config: Config, decoder: Decoder, layer_types: list[str]) -> list[tuple[int, int]]:
    """Return the head width and the number of key heads of each layer."""
    full = {"head_dim": config.get("global_head_dim", int, 512)}
    key_head_count = config.get("num_global_key_value_heads", int, None)
    if config.get("attention_k_eq_v", bool, False):
        full["num_key_value_heads"] = key_head_count
    default = {str(index): full for index, layer_type in enumerate(layer_types) if layer_type == FULL}
    entries = config.get("per_layer_config", dict, default).items()
    overrides = Config(
        {key.lstrip("0") or "0": value for key, value in entries}, f"{config.origin}, in per_layer_config"
    )
    shapes = []
    for index in range(len(layer_types)):
        own = Config(overrides.get(str(index), dict, {}), overrides.origin)
        head_width = own.get("head_dim", int, decoder.head_width)
        shapes.append((head_width, own.get("num_key_value_heads", int, decoder.key_head_count)))
        own.finish()
    overrides.finish()
    return shapes


def _find_key_sources(config: Config, layer_types: list[str]) -> list[int]:
    """Return the layer whose keys and values each layer reads: itself, or the last of its type that has any."""
    owner_count = max(len(layer_types) - config.get_count("num_kv_shared_layers"), 0)
    owners = {layer_type: index for index, layer_type in enumerate(layer_types[:owner_count])}
    if owners.keys() != set(layer_types):
        raise config.error("num_kv_shared_layers", "a layer of each type must have its own keys and values")
    return [index if index < owner_count else owners[each] for index, each in enumerate(layer_types)]


def _build_keys_and_values(
    decoder: Decoder, head_width: int, head_count: int, projects_values: bool
) -> Sections:
    sections = decoder.build_linear("self_attn.k_proj", head_count * head_width, INPUT)
    sections |= decoder.build_norm("self_attn.k_norm", group_width=head_width)
    if projects_values:
        sections |= decoder.build_linear("self_attn.v_proj", head_count * head_width, INPUT)
    source = "self_attn.v_proj" if projects_values else "self_attn.k_proj"
    return sections | decoder.build_norm(
        "self_attn.v_norm", input_layers=source, group_width=head_width, disable_gamma="true"
    )


def _build_mixers(config: Config, decoder: Decoder) -> list[tuple[Sections, bool]]:
    """Return each layer's attention, and whether it reads the keys and values of another."""
    layer_types = [*read_periodic_layer_types(config, 6)[:-1], FULL]  # as Transformers forces it
    keys = read_rope_by_layer_type(config, 1e6, 1e4, _DEFAULT_ROPES)
    keys[SLIDING]["window"] = config.get("sliding_window", int)
    shapes, mixers = _read_head_shapes(config, decoder, layer_types), []
    for index, source in enumerate(_find_key_sources(config, layer_types)):
        head_width, key_head_count = shapes[index]
        sections = decoder.build_linear("self_attn.q_proj", decoder.head_count * head_width, INPUT)
        sections |= decoder.build_norm("self_attn.q_norm", group_width=head_width)
        if source == index:
            projects_values = layer_types[index] == SLIDING or not config.get("attention_k_eq_v", bool, False)
            sections |= _build_keys_and_values(decoder, head_width, key_head_count, projects_values)
        owner = "self_attn" if source == index else f"{BLOCKS}.{source}.self_attn"
        inputs = "self_attn.q_norm", f"{owner}.k_norm", f"{owner}.v_norm"
        sections |= decoder.build_attention_output(inputs, keys[layer_types[index]] | {"scale": 1})
        mixers.append((sections, source != index))
    return mixers


def _build_layer_inputs(config: Config, decoder: Decoder, width: int) -> Sections:
    """Build `layer_inputs`, which has an output of `width` columns for each layer."""
    total_width, vocabulary = (
        decoder.layer_count * width,
        config.get("vocab_size_per_layer_input", int, 262144),
    )
    table = {"input_layers": "tokens", "vocabulary": vocabulary, "unit": total_width, "scale": width**0.5}
    return {
        "model.embed_tokens_per_layer": {"type": "token_embedding", **table},
        **decoder.build_linear("model.per_layer_model_projection", total_width, "model.embed_tokens"),
        "per_layer_scaled": {"type": "scale", "factor": decoder.width**-0.5},
        **decoder.build_norm("model.per_layer_projection_norm", group_width=width),
        "per_layer_sum": {
            "type": "addition",
            "input_layers": "model.embed_tokens_per_layer, model.per_layer_projection_norm",
        },
        "per_layer_mean": {"type": "scale", "factor": 0.5**0.5},
        "layer_inputs": {"type": "split", "axis": 3, "split_number": decoder.layer_count},
    }


def _build_layer_input_residual(decoder: Decoder, index: int, width: int, activation: str) -> Sections:
    sublayer = {
        **decoder.build_linear("per_layer_input_gate", width, INPUT, activation=activation),
        "per_layer_gated": {
            "type": "multiply",
            "input_layers": f"per_layer_input_gate, layer_inputs({index})",
        },
        **decoder.build_linear("per_layer_projection", decoder.width),
    }
    return decoder.build_residual(
        "per_layer_output", "block_output", sublayer, ("", "post_per_layer_input_norm")
    )


def _add_experts(config: Config, decoder: Decoder, dense: Sections, activation: str) -> Sections:
    """Return the sum of the `dense` network and a mixture of experts, whose norms read the residual stream."""
    hidden_width = config.get("moe_intermediate_size", int)
    gate_up = {
        "input_layers": "pre_feedforward_layernorm_2, router.proj",
        "top_k": config.get("top_k_experts", int),
    }
    down = {
        "input_layers": f"{experts.GATE_UP}, router.proj",
        "gate_activation": activation,
        "scale_experts": "true",
    }
    return {
        **dense,
        **decoder.build_norm("post_feedforward_layernorm_1"),
        **decoder.build_norm("router.norm", input_layers="attended"),
        "router.scaled": {"type": "scale", "factor": decoder.width**-0.5},
        **decoder.build_linear("router.proj", config.get("num_experts", int), type="expert_router"),
        **decoder.build_norm("pre_feedforward_layernorm_2", input_layers="attended"),
        experts.GATE_UP: {"type": "expert_gate_up", "unit": hidden_width, **gate_up},
        experts.DOWN: {"type": "expert_down", "unit": decoder.width, **down},
        **decoder.build_norm("post_feedforward_layernorm_2"),
        "feedforward_sum": {
            "type": "addition",
            "input_layers": "post_feedforward_layernorm_1, post_feedforward_layernorm_2",
        },
    }


def describe_gemma4(config: Config, **defaults: int) -> Sections:
    config.defaults |= GEMMA_DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30} | defaults
    config.skip("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")
    config.skip("vocab_size_per_layer_input")
    config.require("use_bidirectional_attention", "vision")  # which leaves the tokens of text causal
    decoder, input_width = Decoder(config, read_biases(config)), config.get_count(_EMBEDDING_WIDTH)
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    hidden_width, doubles = (
        config.get("intermediate_size", int),
        config.get("use_double_wide_mlp", bool, False),
    )
    blocks = []
    for index, (mixer, is_shared) in enumerate(_build_mixers(config, decoder)):
        feed_forward = decoder.build_feed_forward(
            activation, hidden_width * (2 if doubles and is_shared else 1)
        )
        if config.get("enable_moe_block", bool, False):
            feed_forward = _add_experts(config, decoder, feed_forward, activation)
        block = decoder.build_block(mixer, feed_forward, SANDWICH_NORMS)
        if input_width:
            block |= _build_layer_input_residual(decoder, index, input_width, activation)
        output = {"type": "multiply", "input_layers": f"{next(reversed(block))}, layer_scalar"}
        scalar = {"type": "weight", "dim": "1:1:1", "constant": "true"}
        blocks.append(block | {"layer_scalar": scalar, "layer_output": output})
    return decoder.build_model(
        blocks,
        embedding_scale=decoder.width**0.5,
        head_keys={"softcap": config.get("final_logit_softcapping", float, "")},
        shared_sections=_build_layer_inputs(config, decoder, input_width) if input_width else None,
    )


def adapt_scalar(scalar: ExternalTensor | None) -> ExternalTensor:
    """Return a block's `layer_scalar`, which is 1 if the file has none, in the shape of its layer."""
    values = scalar.whole() if scalar else np.ones(1)
    return ExternalTensor.of(values.reshape(1, 1, 1, -1))


def _import_tensors(config: Config, tensors: Tensors) -> None:
    """The published checkpoints also hold unused projections for the layers that share keys and values."""
    layer_count = depth_of(config)
    for index in range(layer_count):
        block = f"{BLOCKS}.{index}"
        tensors[f"{block}.layer_scalar.weight"] = adapt_scalar(tensors.pop(f"{block}.layer_scalar", None))
        for module in (
            _KEY_VALUE_MODULES if index >= layer_count - config.get_count("num_kv_shared_layers") else ()
        ):
            tensors.pop(f"{block}.self_attn.{module}.weight", None)
    for saved_name, name in _LAYER_NAMES.items():
        for block in experts.find_modules(tensors, saved_name):
            tensors[block + name] = tensors.pop(block + saved_name)
    experts.import_fused_experts(config, tensors, config.get_count("num_experts"))


def _export_tensors(config: Config, tensors: Tensors) -> None:
    for name in [name for name in tensors if name.endswith("layer_scalar.weight")]:
        tensors[name.removesuffix(".weight")] = ExternalTensor((1,), tensors.pop(name).source)
    for saved_name, name in _LAYER_NAMES.items():
        for block in experts.find_modules(tensors, name):
            tensors[block + saved_name] = tensors.pop(block + name)
    for name in (experts.GATE_UP, experts.DOWN):
        for block in experts.find_modules(tensors, f"{name}.weight"):
            stack = tensors.pop(f"{block}{name}.weight")
            tensors[block + name] = experts.unflatten_experts(stack, config.get("num_experts", int))


FAMILY = Family(
    "Gemma4ForCausalLM",
    partial(describe_gemma4, sliding_window=512, hidden_size_per_layer_input=256),
    "gemma4",
    import_tensors=_import_tensors,
    export_tensors=_export_tensors,
    multimodal_types=("gemma4",),
)
