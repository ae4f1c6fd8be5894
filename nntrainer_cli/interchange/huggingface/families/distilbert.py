"""DistilBERT: BERT under other names, without types of tokens."""

from nntrainer_cli.interchange.huggingface.decoder import depth_of
from nntrainer_cli.interchange.huggingface.encoder import Block, Names, linear
from nntrainer_cli.interchange.huggingface.family import Config, Encoder, Sections
from nntrainer_cli.interchange.huggingface.sentences import SPARE, text_encoder

_NAMES = Names(
    "attention.q_lin",
    "attention.k_lin",
    "attention.v_lin",
    "attention.out_lin",
    "sa_layer_norm",
    "ffn.lin1",
    "ffn.lin2",
    "output_layer_norm",
)


def _describe(config: Config) -> Sections:
    config.defaults |= {"vocab_size": 30522, "dim": 768, "n_layers": 6, "n_heads": 12, "hidden_dim": 3072}
    config.skip("sinusoidal_pos_embds", "tie_weights_", "output_past")  # the sinusoids are stored as weights
    width, heads, hidden = (config.get(key, int) for key in ("dim", "n_heads", "hidden_dim"))
    block = Block(_NAMES, width, heads, hidden, config.activation("activation", "gelu"), 1e-12)
    blocks = block.repeated("transformer.layer", depth_of(config, "n_layers"))
    return text_encoder(
        config, block, blocks, {"pre_classifier": linear(width, activation="relu")}, "classifier"
    )


FAMILY = Encoder(_describe, "distilbert", SPARE)
