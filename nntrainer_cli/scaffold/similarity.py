"""`init --task similarity`: an embedding model, from scored pairs or from matching pairs."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nntrainer_cli.data.sections.table import CsvSection, TableSection
from nntrainer_cli.data.wordpiece import WordCounts
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold import networks
from nntrainer_cli.scaffold.columns import Features, written_name
from nntrainer_cli.scaffold.labels import Head, get_label_keys
from nntrainer_cli.scaffold.pretrained import Backbone
from nntrainer_cli.scaffold.profiling.column_names import is_id_name
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile, profile_table
from nntrainer_cli.scaffold.profiling.text_pairs import list_text_columns
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.sentences import count_words, require_text_encoder
from nntrainer_cli.scaffold.table_files import find_pattern, find_table_sets
from nntrainer_cli.scaffold.table_job import Job, find_named_columns, require_unquoted_header, tables_of
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, few, listed
from nntrainer_cli.scaffold.text_pairs import (
    add_pretrained_encoder,
    add_selectors,
    add_word_encoder,
    choose_length,
    group_by_query,
)
from nntrainer_cli.scaffold.training import add_training
from nntrainer_cli.scaffold.validation import choose_validation
from nntrainer_cli.system.extras import require_extra

_SCORE_NAME = re.compile(r"(?i)score|label|target|similar|related|relevan|duplicate|match|gold|quality|judg")
#: A batch of matching pairs runs whole, and has at most so many tokens.
_BATCH_TOKENS = 8192
#: With fewer distinct values, a column of single words holds categories.
_MIN_DISTINCT_WORDS = 20


def _choose_texts(
    request: Request, profile: TableProfile, columns: list[ColumnMetadata]
) -> list[ColumnMetadata]:
    if asked := request.overridden("train_set").get("text"):
        texts = find_named_columns(list(filter(None, map(str.strip, asked.split(",")))), profile, request)
    else:
        texts = list_text_columns(columns)
        if len(texts) < 2:
            words = [
                each
                for each in columns
                if each.distinct_count >= _MIN_DISTINCT_WORDS and 2 * each.texts > each.present
            ]
            texts = [
                each for each in columns if each in texts or (each in words and not is_id_name(each.name))
            ]
        elif len(texts) > 2:
            texts = [
                each for each in texts if each.distinct_count >= min(_MIN_DISTINCT_WORDS, profile.rows // 2)
            ]
    if len(texts) != 2:
        raise InputError(
            f"{request.data}: --task similarity needs two columns of text, and found "
            f"{few([each.name for each in texts]) or 'none'}; name them with --set train_set.text=A,B"
        )
    for metadata in texts:
        metadata.require_decoded()
    return texts


def _choose_score(request: Request, columns: list[ColumnMetadata]) -> str | None:
    """Return the column of scores among `columns`, or None if all pairs match."""
    varying = [each for each in columns if each.distinct_count > 1 and not is_id_name(each.name)]
    numeric = [each for each in varying if each.numbers.count > each.texts]
    named = [each for each in varying if _SCORE_NAME.search(each.name)]
    unnamed = [each for each in numeric if not (each.numbers.whole and each.is_unique)]
    candidates = [each for each in named if each in numeric] or named or unnamed
    if len(candidates) > 1:
        raise InputError(
            f"{request.data}: cannot tell which column has the scores; use --label with one of "
            f"{few([each.name for each in candidates])} or, if all pairs match, --set train_set.ignore=COLUMNS"
        )
    return candidates[0].name if candidates else None


def _create_score_head(label: ColumnMetadata, features: Features) -> Head:
    if not features.holds_numbers(label):
        raise InputError(
            f"--task similarity needs scores that are numbers, but {label.first_text} is none; use --task classify "
            f"or, if all pairs match, --set 'train_set.ignore={written_name(label.name)}'"
        )
    if label.numbers.low == label.numbers.high:
        raise InputError(f"--label {label.name}: all scores are equal; if all pairs match, leave out --label")
    features.add_quantity(label)
    return Head([label])


def _list_usable_columns(request: Request, profile: TableProfile, keys: TableSection) -> list[ColumnMetadata]:
    excluded = find_named_columns((*keys.ignore, *keys.keep), profile, request)
    return [each for each in profile.columns if each not in (*excluded, *profile.required)]


def _examine(request: Request, sets: dict[str, Path]) -> Job:
    paths, keys = tables_of(sets["train"]), CsvSection(request.train_section(path="-"))
    profile = profile_table(paths, keys, [request.label] if request.label else [], request.group)
    require_unquoted_header(request, profile)
    columns = _list_usable_columns(request, profile, keys)
    texts = _choose_texts(request, profile, columns)
    others = [each for each in columns if each not in texts]
    if not request.label and (score := _choose_score(request, others)):
        return _examine(replace(request, label=score), sets)
    features = Features(profile, False, None)
    features.left_out = {each.name: "which is neither a text nor the score" for each in others}
    heads = [_create_score_head(label, features) for label in profile.required]
    # The loss maps the scores to cosines itself.
    label_keys = get_label_keys(heads[0]) | {"normalize_labels": "false"} if heads else {}
    return Job(
        request=request,
        sets=sets,
        profile=profile,
        features=features,
        task="similarity",
        label=next(iter(profile.required), None),
        window=1,
        heads=heads,
        label_keys=label_keys,
        usable_rows=profile.rows - sum(head.missing_count for head in heads),
        texts=texts,
        validation=choose_validation(request, profile, keys, heads, "valid" not in sets),
    )


def _create_template(job: Job) -> ModelTemplate:
    names = [written_name(each.name) for each in job.texts]
    task = "similarity of matching pairs, with in-batch negatives"
    if job.label:
        numbers = job.label.numbers
        task = f"similarity by {job.label.name}, which runs from {numbers.low:g} to {numbers.high:g}"
    title = f"Embeds the texts of {job.request.data_name}, so that similar ones have a high cosine."
    template = job.template(title, task, "sentences", text=listed(names))
    template.decided["text"], template.opens_quickly = few(names), False
    return template


def _add_loss(template: ModelTemplate, job: Job, encoder: str) -> None:
    sources = add_selectors(template, encoder)
    if job.label:
        scores = Noted(
            f"{job.label.numbers.low:.9g}, {job.label.numbers.high:.9g}", "become the cosines 0 and 1"
        )
        template.add("similarity", type="cosine_loss", input_layers=sources, score_range=scores)
    else:
        template.add("similarity", type="in_batch_negatives", input_layers=sources)
    template.add(
        "Model",
        monitor="spearman" if job.label else "mrr",
        validate_first=Noted(True, "the untuned model is kept unless an epoch beats it"),
    )


def _on_backbone(job: Job, backbone: Backbone, counts: WordCounts) -> Iterator[ModelTemplate]:
    require_text_encoder(backbone)
    backbone, length = backbone.list_tunings()[0], choose_length(counts, backbone.input_dims.width)
    for divisor in (1, 2, 4, 16):
        template = _create_template(job)
        if job.label:
            backbone.add_training(template, job.usable_rows, 16, divisor, "", 2 * length)
        else:
            batch_size = max(2, min(32, _BATCH_TOKENS // (2 * length)) // divisor)
            backbone.add_training(template, job.usable_rows, batch_size, 1, "")
            template.sections["Model"].pop("micro_batch", None)
        if (encoder := add_pretrained_encoder(template, backbone, length)) == "scaled":
            encoder = "pretrained"  # The embedding keeps its unit length.
            del template.sections["scaled"]
        if backbone.tuning == "head":  # There is none, so the encoder itself trains.
            template.add("pretrained", trainable=True)
            del template.sections["Model"]["cache_features"]
        template.decided["model"] = f"{job.request.pretrained}, tuned as a bi-encoder"
        _add_loss(template, job, encoder)
        yield template


def _from_scratch(job: Job, counts: WordCounts) -> Iterator[ModelTemplate]:
    for divisor, batch_divisor in networks.SIZES:
        template = _create_template(job)
        batch_size = (32 if job.label else 128) // batch_divisor
        add_training(template, job.usable_rows, batch_size, "", 0.003, 1000, (6, 30), 0.1)
        _add_loss(template, job, add_word_encoder(template, counts, divisor))
        yield template


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    request.accept("--task similarity", "label", "group", "pretrained", tasks=("similarity",))
    require_extra("tokenizers")
    sets = {
        name: pattern for name, path in find_table_sets(request).items() if (pattern := find_pattern(path))
    }
    if "train" not in sets:
        raise InputError(f"{request.data}: --task similarity needs a table with two columns of text")
    job = _examine(request, sets)
    group_by_query(job)
    counts, backbone = count_words(job), Backbone.of(request)
    return _on_backbone(job, backbone, counts) if backbone else _from_scratch(job, counts)
