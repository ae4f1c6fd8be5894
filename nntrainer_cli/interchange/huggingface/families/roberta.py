"""RoBERTa: BERT whose positions start after the number of its padding token."""

from nntrainer_cli.interchange.huggingface import sentences
from nntrainer_cli.interchange.huggingface.encoder import linear
from nntrainer_cli.interchange.huggingface.family import Config, Encoder, Sections


def _describe(config: Config) -> Sections:
    (block, blocks), padding = sentences.bert_blocks(config), sentences.padding_token(config, 1)
    head = {"classifier.dense": linear(block.width, activation="tanh")}
    return sentences.text_encoder(
        config, block, blocks, head, "classifier.out_proj", padding, unused=padding + 1
    )


FAMILY = Encoder(
    _describe,
    "roberta",
    sentences.SPARE,
    lambda config, tensors: sentences.join_positions(config, tensors, sentences.padding_token(config, 1) + 1),
)
