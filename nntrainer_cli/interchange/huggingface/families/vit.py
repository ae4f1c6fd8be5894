"""The vision transformer. Without a classifier, its output is the class token's vector."""

from nntrainer_cli.interchange.huggingface import encoder
from nntrainer_cli.interchange.huggingface.decoder import depth_of
from nntrainer_cli.interchange.huggingface.family import Config, Encoder, Sections
from nntrainer_cli.interchange.huggingface.images import adapt_patches, image_input, patches, processing

NAMES = encoder.Names(
    "attention.attention.query",
    "attention.attention.key",
    "attention.attention.value",
    "attention.output.dense",
    "layernorm_before",
    "intermediate.dense",
    "output.dense",
    "layernorm_after",
)


def transformer(config: Config, block: encoder.Block, features: Sections) -> Sections:
    """`features` make a classifier's input of the rows, if that is more than the class token's."""
    encoder.skip_dropout(config)
    block = block._replace(norms_first=True, attention_bias=config.get("qkv_bias", bool, True))
    size, stored = processing(config)
    head: Sections = {"pooling": {"type": "token_pooling", "pooling": "first"}}
    if encoder.classifies(config, "ForImageClassification", ("Model",)):
        last, stored["classes"] = encoder.classifier(config, "classifier")
        head |= features | last
    return {
        **image_input(config, size, stored),
        **patches(config, size, block),
        **block.repeated("encoder.layer", depth_of(config)),
        "layernorm": block.norm(),
        **head,
    }


def _describe(config: Config) -> Sections:
    config.skip("encoder_stride", "pooler_act", "pooler_output_size")  # of heads that are left out
    return transformer(config, encoder.usual_block(config, NAMES), {})


FAMILY = Encoder(_describe, "vit", ("pooler.*",), adapt_patches)
