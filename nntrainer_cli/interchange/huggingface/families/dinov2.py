"""DINOv2: a vision transformer that scales what each half of a block adds. Its classifier sees the patches too."""

from nntrainer_cli.interchange.huggingface.encoder import BASE_DEFAULTS, Block
from nntrainer_cli.interchange.huggingface.families.vit import NAMES, transformer
from nntrainer_cli.interchange.huggingface.family import BACKBONE_FIELDS, Config, Encoder, Sections
from nntrainer_cli.interchange.huggingface.images import adapt_patches, patch_grid, processing

_NAMES = NAMES._replace(attention_norm="norm1", up="mlp.fc1", down="mlp.fc2", feed_forward_norm="norm2")


def _describe(config: Config) -> Sections:
    config.defaults |= BASE_DEFAULTS
    config.skip("layerscale_value", "use_mask_token", *BACKBONE_FIELDS)
    width, heads = config.get("hidden_size", int), config.get("num_attention_heads", int)
    hidden = int(width * config.get("mlp_ratio", float, 4))
    activation, epsilon = config.activation("hidden_act", "gelu"), config.get("layer_norm_eps", float, 1e-6)
    block = Block(_NAMES, width, heads, hidden, activation, epsilon, scaled=True)
    down, across = patch_grid(config, processing(config)[0])
    rows = {"axis": 2, "start_index": 2, "end_index": down * across + 2}
    features: Sections = {
        "patch_rows": {"type": "slice", "input_layers": "layernorm", **rows},
        "patch_mean": {"type": "token_pooling", "pooling": "mean"},
        "features": {"type": "concat", "input_layers": "pooling, patch_mean", "axis": 3},
    }
    return transformer(config, block, features)


FAMILY = Encoder(_describe, "dinov2", ("embeddings.mask_token",), adapt_patches)
