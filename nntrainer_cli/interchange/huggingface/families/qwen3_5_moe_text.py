"""Qwen3.5 MoE's text models: Qwen3.5 with a mixture of experts, and a gated expert that all tokens share."""

from dataclasses import replace

from nntrainer_cli.interchange.huggingface import experts
from nntrainer_cli.interchange.huggingface.decoder import INPUT, Decoder
from nntrainer_cli.interchange.huggingface.families import qwen3_5_text, qwen3_moe
from nntrainer_cli.interchange.huggingface.family import Config, Sections, Tensors

_DEFAULTS = {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


def _build_feed_forward(decoder: Decoder) -> Sections:
    config, shared = decoder.config, "mlp.shared_expert"
    expert_count, expert_width = qwen3_moe.count_experts(config), config.get("moe_intermediate_size", int)
    return {
        **experts.build_experts(decoder, "mlp.gate", expert_count, expert_width),
        **decoder.build_feed_forward(None, config.get("shared_expert_intermediate_size", int), shared),
        **decoder.build_linear(f"{shared}_gate", 1, INPUT, activation="sigmoid"),
        f"{shared}_output": {"type": "multiply", "input_layers": f"{shared}.down_proj, {shared}_gate"},
        "mlp": {"type": "addition", "input_layers": f"mlp.{experts.DOWN}, {shared}_output"},
    }


def _describe(config: Config) -> Sections:
    config.defaults |= _DEFAULTS
    config.skip("intermediate_size")
    config.require("norm_topk_prob", True)
    config.require("decoder_sparse_step", 1)
    experts.reject_auxiliary_loss(config)
    return qwen3_5_text.describe_qwen3_5(config, _build_feed_forward)


def _import_tensors(config: Config, tensors: Tensors) -> None:
    qwen3_5_text.remove_unused_tensors(config, tensors)
    qwen3_moe.stack_experts(config, tensors)


FAMILY = replace(
    qwen3_5_text.FAMILY,
    architecture="Qwen3_5MoeForCausalLM",
    describe=_describe,
    gguf="qwen35moe",
    import_tensors=_import_tensors,
    export_tensors=qwen3_moe.unstack_experts,
    multimodal_types=("qwen3_5_moe",),
)
