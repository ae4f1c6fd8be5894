"""`init` for a label that compares two texts: a cross-encoder, or a head on the two embeddings of a bi-encoder."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from nntrainer_cli.data.wordpiece import WordCounts, wordpiece_json
from nntrainer_cli.scaffold import networks
from nntrainer_cli.scaffold.columns import written_name
from nntrainer_cli.scaffold.labels import add_heads
from nntrainer_cli.scaffold.pretrained import Backbone
from nntrainer_cli.scaffold.profiling.text_pairs import is_text_pair
from nntrainer_cli.scaffold.sentences import (
    count_words,
    create_text_template,
    join_columns,
    require_text_encoder,
)
from nntrainer_cli.scaffold.table_job import Job
from nntrainer_cli.scaffold.template import ModelTemplate, Noted
from nntrainer_cli.scaffold.training import VALID_SHARE, add_training
from nntrainer_cli.scaffold.validation import Validation
from nntrainer_cli.system.extras import require_extra

#: Of an encoder that is trained from scratch. Random vectors need this width for their cosine to measure overlap.
_VOCABULARY, _WIDTH, _MAX_LENGTH = 8000, 256, 512
_MIN_LENGTH = 64
#: A column with fewer distinct texts holds categories, such as hypotheses that later data repeats.
_MIN_QUERY_COUNT = 20
#: An encoder of single texts first has to learn to compare two.
_CROSS_ENCODER_UPDATE_FACTOR = 2


def has_pair(job: Job) -> bool:
    """Whether the job's text columns are a pair, by the key `pair` or else by the data."""
    if choice := job.request.overridden("train_set").get("pair"):
        return choice.lower() == "true" and len(job.texts) == 2
    return is_text_pair(job.texts, job.profile)


def choose_length(counts: WordCounts, limit: int) -> int:
    """Return a `max_length` with a margin beyond the longest row, whose words are split into subwords."""
    return min(limit, max(_MIN_LENGTH, 16 * (1 + counts.longest * 3 // 32)))


def add_pretrained_encoder(template: ModelTemplate, backbone: Backbone, length: int) -> str:
    """Return the section that gives its embedding."""
    tokenizer = backbone.request.written(require_text_encoder(backbone).tokenizer)
    template.add("Model", tokenizer=tokenizer, max_length=Noted(length, "tokens; longer texts are truncated"))
    return backbone.add_layers(template)


def add_word_encoder(template: ModelTemplate, counts: WordCounts, divisor: int) -> str:
    """Add a tokenizer, and the sum of a text's word vectors. Return the section that gives it."""
    tokens = counts.select_stems(_VOCABULARY // divisor)
    template.tokenizer = wordpiece_json(
        tokens, strip_accents=False, splits_unspaced=counts.has_unspaced_words, splits_stems=True
    )
    length = Noted(choose_length(counts, _MAX_LENGTH // divisor), "tokens; longer texts are truncated")
    template.add("Model", tokenizer=".", max_length=length)
    template.add("tokens", type="text_input")
    template.add("words", type="token_embedding", vocabulary=len(tokens), unit=_WIDTH // divisor)
    template.decided["model"] = f"a vector for each of {len(tokens)} words and subwords, trained from scratch"
    return template.add("pooled", type="token_pooling", pooling="mean_sqrt_len")


def add_selectors(template: ModelTemplate, encoder: str) -> str:
    """Make `encoder` run on each text of the pair. Return the `input_layers` of a layer that reads both results."""
    template.add("first", type=Noted("select_text", "the layers above run on both texts"), index=0)
    template.add("second", type="select_text", index=1, input_layers=encoder)
    return "first, second"


def group_by_query(job: Job) -> None:
    """Keep the rows of a repeated text on one side of the split, since a model is used on new queries."""
    query, request = min(job.texts, key=lambda each: each.distinct_count), job.request
    is_settled = "group" in job.validation.keys or request.group is not None or "valid" in job.sets
    if is_settled or request.overridden("train_set").keys() & {"group", "split"}:
        return
    if _MIN_QUERY_COUNT <= query.distinct_count <= job.profile.rows // 2:
        keys: dict[str, object] = {"group": Noted(written_name(query.name), "its texts repeat")}
        job.validation = Validation(keys, f"whole groups by {query.name}, about {VALID_SHARE:.0%} of them")


def _create_template(job: Job) -> ModelTemplate:
    template = create_text_template(job)
    template.add("train_set", pair=Noted(True, "the two columns are compared, not joined"))
    template.decided["text"] += ", as a pair (--set train_set.pair=false joins them)"
    return template


def _add_comparison(template: ModelTemplate, encoder: str) -> str:
    """Return the section that gives the features of the two embeddings of `encoder`."""
    if encoder != "scaled":
        encoder = template.add("scaled", type="rms_normalization", epsilon=1e-12, trainable="false")
    sources = add_selectors(template, encoder)
    template.add("compared", type="pair_features", input_layers=sources, embedding_scale=0.1)
    return template.add("drop", type="dropout", dropout_rate=0.3)


def _is_cross_encoder(job: Job, backbone: Backbone) -> bool:
    """A classifier reads pairs already. Another encoder can learn to, but for a score its cosine is better."""
    graph = backbone.model.graph
    can_learn = backbone.tuning != "head" and not all(head.is_regression for head in job.heads)
    return bool(backbone.tokens) and (can_learn or graph.features() is not graph.outputs[0])


def _on_backbone(job: Job, backbone: Backbone) -> Iterator[ModelTemplate]:
    entry = require_text_encoder(backbone).input
    length = choose_length(count_words(job), backbone.input_dims.width)
    for candidate, divisor in itertools.product(backbone.list_tunings(), (1, 2, 4, 16)):
        template, is_joint = _create_template(job), _is_cross_encoder(job, candidate)
        if is_joint and candidate.tuning != "head":
            candidate = replace(candidate, update_factor=_CROSS_ENCODER_UPDATE_FACTOR)
        candidate.add_training(
            template, job.usable_rows, 16, divisor, job.loss, length if is_joint else 2 * length
        )
        last = add_pretrained_encoder(template, candidate, length)
        template.decided["model"] += ", as a cross-encoder" if is_joint else ", as a bi-encoder"
        join_columns(template, job, entry, last if is_joint else _add_comparison(template, last))
        networks.add_output(template, job.output, weight_initializer="zeros")
        add_heads(template, job.heads)
        candidate.finish(template)
        yield template


def _from_scratch(job: Job) -> Iterator[ModelTemplate]:
    counts = count_words(job)
    for divisor, batch_divisor in networks.SIZES:
        template = _create_template(job)
        add_training(template, job.usable_rows, 32 // batch_divisor, job.loss, 0.001, 1000, (6, 30), 0.1)
        last = _add_comparison(template, add_word_encoder(template, counts, divisor))
        template.decided["model"] += ", as a bi-encoder"
        join_columns(template, job, "tokens", last)
        networks.add_output(template, job.output, weight_initializer="zeros")
        add_heads(template, job.heads)
        yield template


def create_templates(job: Job) -> Iterator[ModelTemplate]:
    require_extra("tokenizers")
    if not job.request.overridden("train_set").get("text"):
        job.texts.sort(key=job.profile.columns.index)
    group_by_query(job)
    return _on_backbone(job, backbone) if (backbone := Backbone.of(job.request)) else _from_scratch(job)
