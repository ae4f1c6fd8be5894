"""`init` for a table with free text: a new head on a pretrained encoder, or word vectors that are learnt afresh."""

import itertools
from collections.abc import Iterator

from nntrainer_cli.data.dataset import SentenceSettings
from nntrainer_cli.data.wordpiece import WordCounts, wordpiece_json
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold import networks
from nntrainer_cli.scaffold.columns import written_name
from nntrainer_cli.scaffold.labels import add_heads
from nntrainer_cli.scaffold.pretrained import Backbone
from nntrainer_cli.scaffold.profiling.table_profile import cells_of
from nntrainer_cli.scaffold.table_job import Job, tables_of
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, few, listed
from nntrainer_cli.scaffold.training import add_training
from nntrainer_cli.system.extras import require_extra

#: Of a model that is trained from scratch: the most tokens that it knows, and that it reads of a text.
_VOCABULARY, _MAX_LENGTH = 16_000, 1024
#: Bounds on its table of bigrams, all of which each update rewrites: on the rows, and on the values.
_MAX_BUCKETS, _BIGRAM_VALUES = 1 << 15, 1 << 20
#: Less than for other data, since each text that is held out has words that no other teaches.
_VALID_SHARE = 0.1


def create_text_template(job: Job, **keys: object) -> ModelTemplate:
    names = [written_name(metadata.name) for metadata in job.texts]
    title = f"Predicts {job.label_names} from the texts of {job.request.data_name}."
    template = job.template(title, job.task_in_words(), "sentences", text=listed(names), **keys)
    template.add("Model", monitor=Noted("loss", "less noisy than the accuracy on few texts"))
    if len(names) == 2:
        template.add("train_set", pair=Noted("false", "the columns are joined into one text"))
    template.decided["text"], template.opens_quickly = few(names), False
    return template


def join_columns(template: ModelTemplate, job: Job, entry: str, last: str) -> None:
    """The table's other columns join the text's vector."""
    if job.features.names:
        networks.add_columns(template, job.features.width)
        template.add("columns_drop", type="dropout", dropout_rate=0.3)
        template.add("joined", type="concat", input_layers=f"{last}, columns_drop", axis=3)
        template.add("Model", input_layers=f"{entry}, columns")


def require_text_encoder(backbone: Backbone) -> SentenceSettings:
    if not (sentences := backbone.model.signature.sentences):
        raise InputError(
            f"--from {backbone.request.pretrained}: expected an encoder of texts with its tokenizer, such as "
            "hf:sentence-transformers/all-MiniLM-L6-v2"
        )
    return sentences


def _on_backbone(job: Job, backbone: Backbone) -> Iterator[ModelTemplate]:
    request, sentences = job.request, require_text_encoder(backbone)
    for candidate, divisor in itertools.product(backbone.list_tunings(), (1, 2, 4, 16)):
        template = create_text_template(job)
        candidate.add_training(template, job.usable_rows, 16, divisor, job.loss)
        length = Noted(backbone.input_dims.width, "tokens; the rest of a text is left out")
        template.add("Model", tokenizer=request.written(sentences.tokenizer), max_length=length)
        join_columns(template, job, sentences.input, candidate.add_layers(template))
        networks.add_output(template, job.output, weight_initializer="zeros")
        add_heads(template, job.heads)
        candidate.finish(template)
        yield template


def count_words(job: Job) -> WordCounts:
    counts = WordCounts()
    for cells in cells_of(
        tables_of(job.sets["train"]), job.profile, [metadata.name for metadata in job.texts]
    ):
        counts.add(" ".join(cells))
    return counts


def _from_scratch(job: Job) -> Iterator[ModelTemplate]:
    """A linear model of tokens and bigrams, of low rank. Its tables start at zero, so an unseen token has no effect."""
    counts = count_words(job)
    output_count, is_large = sum(head.output.units for head in job.heads), job.usable_rows >= 5000
    split = {} if job.validation.description or "valid" in job.sets else {"valid_split": _VALID_SHARE}
    full_width = 16 if output_count < 8 else 32 if output_count < 32 else 64
    for divisor, batch_divisor in networks.SIZES:
        template = create_text_template(job, **split)
        tokens, width = counts.select_stems(_VOCABULARY // divisor), full_width // divisor
        template.tokenizer = wordpiece_json(
            tokens, strip_accents=False, splits_unspaced=counts.has_unspaced_words, splits_stems=True
        )
        batch_size, rate = (128 if is_large else 32) // batch_divisor, 0.002 if output_count < 4 else 0.01
        add_training(template, job.usable_rows, batch_size, job.loss, rate, 1000, (10, 60), 0.1)
        first_epoch = int(template.sections["Model"]["epochs"]) // 4
        template.add(
            "Model", early_stopping_start=Noted(first_epoch, "the accuracy still rises after the lowest loss")
        )
        length = min(max(128, 2 * counts.longest), _MAX_LENGTH // divisor)
        template.add(
            "Model", tokenizer=".", max_length=Noted(length, "tokens; the rest of a text is left out")
        )
        template.add("tokens", type="text_input")
        table = {"unit": width, "weight_initializer": "zeros"}
        template.add("words", type="token_embedding", vocabulary=len(tokens), **table)
        buckets = min(
            _BIGRAM_VALUES // full_width // divisor, _MAX_BUCKETS, 1 << (8 * len(tokens)).bit_length()
        )
        template.add(
            "bigrams", type="bigram_embedding", input_layers="tokens", vocabulary=buckets, scale=0.6, **table
        )
        template.add("both", type="concat", input_layers="words, bigrams", axis=3)
        template.add("pooled", type="token_pooling", pooling="mean_sqrt_len")
        join_columns(template, job, "tokens", template.add("drop", type="dropout", dropout_rate=0.3))
        networks.add_output(template, job.output)
        add_heads(template, job.heads)
        template.decided["model"] = (
            f"a vector for each of {len(tokens)} words and parts of words, and for their bigrams, trained from scratch"
        )
        yield template


def create_templates(job: Job) -> Iterator[ModelTemplate]:
    require_extra("tokenizers")
    return _on_backbone(job, backbone) if (backbone := Backbone.of(job.request)) else _from_scratch(job)
