"""Qwen3 MoE: Qwen3 with a mixture of experts in some or all blocks."""

from collections.abc import Iterator

from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.huggingface import experts
from nntrainer_cli.interchange.huggingface.decoder import QWEN_DEFAULTS, Decoder, read_biases
from nntrainer_cli.interchange.huggingface.family import Config, Family, Sections, Tensors
from nntrainer_cli.interchange.huggingface.rope import read_rope
from nntrainer_cli.interchange.ir.tensors import ExternalTensor

_DEFAULTS = QWEN_DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
}
#: A saved checkpoint has these matrices for each expert, where the layers have one stack.
_SAVED_MATRICES = {experts.GATE_UP: ("gate_proj", "up_proj"), experts.DOWN: ("down_proj",)}


def count_experts(config: Config) -> int:
    """Transformers 5 saves `num_experts` as `num_local_experts`."""
    return config.get_count("num_local_experts", config.get_count("num_experts", 128))


def _describe(config: Config) -> Sections:
    config.defaults |= _DEFAULTS
    config.skip("max_window_layers")  # unlike in Qwen3, a window applies to every layer
    experts.reject_auxiliary_loss(config)
    decoder, expert_count = Decoder(config, read_biases(config)), count_experts(config)
    window = config.get("sliding_window", int, "" if "sliding_window" in config.values else 4096)
    attention = read_rope(config) | {
        "window": window if config.get("use_sliding_window", bool, False) else ""
    }
    mixer = decoder.build_attention(attention, {"group_width": decoder.head_width})
    dense_block = decoder.build_block(mixer)
    dense_layers, step = config.get("mlp_only_layers", list, []), config.get("decoder_sparse_step", int, 1)
    hidden_width, normalize = (
        config.get("moe_intermediate_size", int),
        config.get("norm_topk_prob", bool, False),
    )
    if not expert_count:
        config.skip("num_experts_per_tok")
        return decoder.build_model([dense_block] * decoder.layer_count)
    feed_forward = experts.build_experts(decoder, "mlp.gate", expert_count, hidden_width, normalize)
    sparse_block = decoder.build_block(mixer, feed_forward)
    is_dense = (index in dense_layers or (index + 1) % step for index in range(decoder.layer_count))
    return decoder.build_model([dense_block if each else sparse_block for each in is_dense])


def _iterate_saved_names(config: Config, module: str, matrices: tuple[str, ...]) -> Iterator[str]:
    return (
        f"{module}experts.{index}.{name}.weight"
        for index in range(count_experts(config))
        for name in matrices
    )


def stack_experts(config: Config, tensors: Tensors) -> None:
    for projection, matrices in _SAVED_MATRICES.items():
        for module in experts.find_modules(tensors, f"experts.0.{matrices[0]}.weight"):
            parts: list[ExternalTensor] = []
            for name in _iterate_saved_names(config, module, matrices):
                if name not in tensors:
                    raise InputError(f"{config.origin}: the checkpoint has no tensor '{name}'")
                parts.append(tensors.pop(name))
                if parts[-1].shape != parts[0].shape or not parts[0].shape:
                    raise InputError(
                        f"{config.origin}: '{name}' has shape {parts[-1].shape}, unlike the first expert's"
                    )
            tensors[f"{module}{projection}.weight"] = ExternalTensor.concatenate(parts)
    experts.import_fused_experts(config, tensors, count_experts(config))


def unstack_experts(config: Config, tensors: Tensors) -> None:
    for projection, matrices in _SAVED_MATRICES.items():
        for module in experts.find_modules(tensors, f"{projection}.weight"):
            names = list(_iterate_saved_names(config, module, matrices))
            parts = experts.split_rows(tensors.pop(f"{module}{projection}.weight"), len(names))
            tensors.update(zip(names, parts, strict=True))


FAMILY = Family(
    "Qwen3MoeForCausalLM",
    _describe,
    "qwen3moe",
    import_tensors=stack_experts,
    export_tensors=unstack_experts,
)
