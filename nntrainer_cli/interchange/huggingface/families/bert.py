"""BERT, and with it MiniLM, E5 and BGE."""

from nntrainer_cli.interchange.huggingface.encoder import linear
from nntrainer_cli.interchange.huggingface.family import Config, Encoder, Sections
from nntrainer_cli.interchange.huggingface.sentences import SPARE, bert_blocks, join_positions, text_encoder


def _describe(config: Config) -> Sections:
    block, blocks = bert_blocks(config)
    return text_encoder(
        config, block, blocks, {"pooler.dense": linear(block.width, activation="tanh")}, "classifier"
    )


FAMILY = Encoder(_describe, "bert", SPARE, join_positions)
