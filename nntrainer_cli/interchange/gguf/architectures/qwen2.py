"""Qwen2 and Qwen2.5."""

from nntrainer_cli.interchange.gguf.architecture import Architecture
from nntrainer_cli.interchange.huggingface.family import Config, Tensors


class Qwen2(Architecture):
    def export_tensors(self, config: Config, tensors: Tensors) -> None:
        width, attention_width = tensors["blk.0.attn_output.weight"].shape
        if width != attention_width:
            raise self.error(
                config,
                f"requires head_dim * num_attention_heads = hidden_size, not {attention_width} and {width}",
            )
        super().export_tensors(config, tensors)


ARCHITECTURE = Qwen2("qwen2", "qwen2")
