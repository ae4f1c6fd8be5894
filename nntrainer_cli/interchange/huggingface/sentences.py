"""An encoder of texts: its tokens and positions, and the classifier or the sentence-transformers' pooling after it."""

import json
from itertools import pairwise
from typing import Any

import numpy as np

from nntrainer_cli.data.tokenizer import Tokenizer
from nntrainer_cli.errors import InputError
from nntrainer_cli.interchange.huggingface import encoder
from nntrainer_cli.interchange.huggingface.decoder import depth_of
from nntrainer_cli.interchange.huggingface.family import PREPROCESSING, Config, Sections, Tensors
from nntrainer_cli.interchange.huggingface.sentence_modules import (
    describe_modules,
    read_model_settings,
    read_transformer_config,
)
from nntrainer_cli.interchange.huggingface.tokenizer_config import read_tokenizer_files

#: What the heads of pretraining hold, and buffers that follow from the config.
SPARE = ("cls.*", "lm_head.*", "vocab_*", "pooler.*", "embeddings.position_ids", "embeddings.token_type_ids")
_POSITIONS, _TYPES = "embeddings.position_embeddings.weight", "embeddings.token_type_embeddings.weight"
_BERT = encoder.Names(
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.layernorm"),
    *("intermediate.dense", "output.dense", "output.layernorm"),
)


def bert_blocks(config: Config) -> tuple[encoder.Block, Sections]:
    config.defaults["vocab_size"] = 50265 if config.values["model_type"] == "roberta" else 30522
    config.get_choice("position_embedding_type", ["absolute"], "absolute", "not supported; expected absolute")
    # Of early releases, which no class reads any more.
    config.skip("directionality", "output_past", *(key for key in config.values if key.startswith("pooler_")))
    block = encoder.usual_block(config, _BERT)
    return block, block.repeated("encoder.layer", depth_of(config))


def padding_token(config: Config, default: int) -> int:
    token_id = config.values.get("pad_token_id")
    return 0 if token_id == 0 else int(config.get("pad_token_id", int, default))


def _tokenizers_padding(config: Config, default: int) -> int:
    """The tokenizer's own where it has one: a model that was given another vocabulary may have kept the old number."""
    if config.directory and (config.directory / "tokenizer.json").exists():
        tokenizer = Tokenizer(config.directory, config.get("vocab_size", int))
        tokenizer.encode("a", True)  # A corrupt one is rejected now, and not when the model is first used.
        if (token_id := tokenizer.number_of("pad_token")) is not None:
            return token_id
    return padding_token(config, default)


def _count_segments(config: Config) -> int:
    """Return the rows of the table of segment embeddings, which DistilBERT does not have."""
    return 0 if config.values["model_type"] == "distilbert" else int(config.get("type_vocab_size", int, 2))


def find_separator(config: Config) -> int | None:
    """Return the token that ends the first segment of a pair. None if the model or its tokenizer has one segment."""
    if _count_segments(config) < 2:
        return None
    content = config.directory and read_tokenizer_files(config.directory, config).get("tokenizer.json")
    processor = (json.loads(content).get("post_processor") if content else None) or {}
    try:
        if processor.get("type") == "BertProcessing":
            return int(processor["sep"][1])
        for before, after in pairwise(processor.get("pair", ())):
            if "SpecialToken" in before and next(iter(after.values()))["type_id"]:
                return int(processor["special_tokens"][before["SpecialToken"]["id"]]["ids"][-1])
    except (LookupError, TypeError, AttributeError, ValueError, StopIteration) as error:
        raise InputError(
            f"{config.directory}: tokenizer.json has no valid post_processor: {error!r:.100}"
        ) from None
    return None


def _describe_tokens(config: Config, width: int, padding: int) -> Sections:
    """The input and its embeddings, with those of the segments if a pair has two."""
    vocabulary = config.get("vocab_size", int)
    words, segments = "embeddings.word_embeddings", _TYPES.removesuffix(".weight")
    sections: Sections = {
        "tokens": {"type": "text_input", "padding_token": _tokenizers_padding(config, padding)},
        words: {"type": "token_embedding", "vocabulary": vocabulary, "unit": width},
    }
    if (separator := find_separator(config)) is None:
        return sections
    sections["tokens"] |= {"separator_token": separator, "escape_token": vocabulary}
    segment_table = {"vocabulary": _count_segments(config), "unit": width}
    return sections | {
        segments: {"type": "token_embedding", "input_layers": "tokens(1)", **segment_table},
        "embeddings.sum": {"type": "addition", "input_layers": f"{words}, {segments}"},
    }


def _usual_length(config: Config, positions: int) -> int:
    """Where sentence-transformers would cut a text."""
    length = read_transformer_config(config).get("max_seq_length", int, None)
    if not length and (tokenizer := config.beside("tokenizer_config.json")):
        length = tokenizer.values.get("model_max_length", tokenizer.values.get("max_len"))
    return min(length, positions) if type(length) is int and length > 1 else positions


def text_encoder(
    config: Config,
    block: encoder.Block,
    blocks: Sections,
    hidden_head: Sections,
    last: str,
    padding: int = 0,
    unused: int = 0,
) -> Sections:
    """A classifier has `hidden_head` before its layer `last`. The first `unused` positions are never looked up."""
    encoder.skip_dropout(config)
    config.skip("tie_word_embeddings", "sentence_transformers")
    config.skip("sbert_ce_default_activation_function")  # the output is logits, as in Transformers
    positions = config.get("max_position_embeddings", int, 512) - unused
    head: Sections = {}
    stored: dict[str, Any] = {}
    other_classes = "ForTokenClassification", "Model", "ForMaskedLM", "ForPreTraining"
    if encoder.classifies(config, "ForSequenceClassification", other_classes):
        read_model_settings(config)
        end, stored["classes"] = encoder.classifier(config, last)
        head = {"pooling": {"type": "token_pooling", "pooling": "first"}, **hidden_head, **end}
    elif any(str(name).endswith(other_classes[0]) for name in config.get("architectures", list, [])):
        end, stored["classes"] = encoder.classifier(config, "classifier")
        head = {
            "padded": {"type": "token_pooling", "pooling": "none"},
            **end,
            "tags": {"type": "cross_token"},
        }
    return {
        "Model": {"max_length": positions, "usual_length": _usual_length(config, positions)},
        PREPROCESSING: stored,
        **_describe_tokens(config, block.width, padding),
        "embeddings.position_embeddings": {"type": "position_embedding", "max_timestep": positions},
        "embeddings.layernorm": block.norm(),
        **blocks,
        **(head or describe_modules(config, next(iter(blocks)), block.width)),
    }


def join_positions(config: Config, tensors: Tensors, unused: int = 0) -> None:
    """Drop the `unused` positions. If every token is in the first segment, its vector goes into theirs."""
    positions, types = tensors.get(_POSITIONS), tensors.get(_TYPES)
    if not (positions and types):
        return
    if len(positions.shape) == 2 and positions.shape[1:] == types.shape[1:] and types.shape[0]:
        first = tensors.pop(_TYPES).whole()[0] if find_separator(config) is None else 0
        tensors[_POSITIONS] = positions.mapped(lambda table: table[unused:] + first)


def restore_tables(config: Config, tensors: Tensors) -> None:
    """Give `tensors` the shapes that `config` has before `join_positions`. The rows that it removed become zeros."""
    positions = tensors[_POSITIONS]
    if unused := config.get("max_position_embeddings", int, 512) - positions.shape[0]:
        tensors[_POSITIONS] = positions.mapped(lambda table: np.pad(table, ((unused, 0), (0, 0))))
    if _TYPES not in tensors and (segment_count := _count_segments(config)):
        tensors[_TYPES] = positions.mapped(
            lambda table: np.zeros((segment_count, table.shape[1]), np.float32)
        )
