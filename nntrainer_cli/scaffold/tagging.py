"""`init` for tagged texts: adapters and a new head on a pretrained encoder, or a recurrent network from scratch."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from pathlib import Path

from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sections.tags import TagSection
from nntrainer_cli.data.sources.conll import is_conll
from nntrainer_cli.data.sources.tag_records import TAG_KEYS, AnnotationFormat
from nntrainer_cli.data.sources.text import read_records
from nntrainer_cli.data.suffixes import CONLL_SUFFIXES, JSON_SUFFIXES, get_content_suffix
from nntrainer_cli.data.tags import TagCounts, TaggedText, TagSet
from nntrainer_cli.data.wordpiece import WordCounts, get_word_pattern, wordpiece_json
from nntrainer_cli.errors import InputError, quietly
from nntrainer_cli.scaffold import networks
from nntrainer_cli.scaffold.pretrained import Backbone
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.tag_names import find_tag_names
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, class_list, few
from nntrainer_cli.scaffold.training import add_training, create_template
from nntrainer_cli.system.extras import require_extra

_TASK, _LOSS = "tag", "cross_token"
_RECORD_SUFFIXES = (*JSON_SUFFIXES, ".parquet")
#: What the name of each split's file has, as in `wnut17train.conll`, `eng.testa` and `en_ewt-ud-dev.conllu`.
_SPLIT_PATTERNS = {"train": "train", "valid": r"(?<![a-z])(dev|val)|valid|testa\b", "test": r"test(?!a\b)"}
#: The files with a split's name, and the records of each, that are searched for tags.
_MAX_FILES, _SAMPLE_RECORDS = 16, 200
#: With a larger fraction of spans that end inside a word, subword tokens are tagged.
_MAX_MISALIGNED_FRACTION = 0.03
#: The batch size, and the tokens that an encoder runs at once. More would take more memory, and be no faster.
_BATCH_SIZE, _TOKENS_AT_ONCE = 16, 1024
_LORA_RANK = 16
#: The first learning rate of adapters or of a head alone, and that of pretrained layers that `--set` unfreezes.
_ADAPTER_RATE, _UNFROZEN_RATE = 0.002, 0.0002
#: Of a model that is trained from scratch: the most tokens that it knows, and the width of its layers.
_VOCABULARY, _WIDTH = 16_000, 64


def _create_section(request: Request) -> TagSection:
    keys = {"tag_column": request.label} if request.label else {}
    section = TagSection(request.train_section(path="-", **keys))
    section.text = (request.overridden("train_set").get("text", "text"),)
    return section


def _has_tags(request: Request, path: Path) -> bool:
    """Whether the start of the file at `path` has tagged texts."""
    suffix = get_content_suffix(path)
    if suffix not in _RECORD_SUFFIXES:
        accepts_plain_tags = suffix in CONLL_SUFFIXES or request.task == _TASK or suffix == ".txt"
        return suffix != ".csv" and is_conll(path, accepts_plain_tags)
    keys = request.overridden("train_set")
    annotations = AnnotationFormat(
        keys.get("text", "text"), keys.get("token_column"), request.label or keys.get("tag_column")
    )
    with suppress(InputError), quietly(), closing(read_records(path, Origin(str(path)))) as records:
        return any(annotations.has_annotations(record) for _, record in islice(records, _SAMPLE_RECORDS))
    return False


def _find_sets(request: Request) -> dict[str, Path]:
    """Return the file of each split, or none. Of several files with a split's name, the one with tags is taken."""
    if not request.data.is_dir():
        return {"train": request.data}
    sets: dict[str, Path] = {}
    for split_name, pattern in _SPLIT_PATTERNS.items():
        paths = [path for path in request.data.glob("[!.]*") if re.search(pattern, path.name.lower())]
        paths = sorted(path for path in paths if path.is_file() and path not in sets.values())[:_MAX_FILES]
        tagged = [path for path in paths if _has_tags(request, path)]
        if len(tagged) > 1:
            names = few([path.name for path in tagged])
            raise InputError(
                f"{request.data}: several files could be the {split_name} set ({names}); keep one"
            )
        # A file whose start has no entity, or an error, still belongs to the data set.
        others = (
            [path for path in paths if path.suffix == sets["train"].suffix]
            if sets
            else paths * bool(request.task)
        )
        if tagged or len(others) == 1:
            sets[split_name] = (tagged or others)[0]
        elif not sets:
            break
    return sets


def recognises(request: Request) -> bool:
    if request.task:
        return request.task == _TASK
    path = _find_sets(request).get("train")
    return path is not None and (get_content_suffix(path) in CONLL_SUFFIXES or _has_tags(request, path))


@dataclass
class _Profile:
    """What one pass over the sets finds. All but the tags are of the training set."""

    tags: TagCounts = field(default_factory=TagCounts)
    words: WordCounts = field(default_factory=lambda: WordCounts(lowercase=False))
    #: The number of texts that have each number of words.
    lengths: Counter[int] = field(default_factory=Counter)
    span_count: int = 0
    misaligned_count: int = 0

    def add_training_text(self, text: TaggedText) -> None:
        self.words.add(text.text)
        matches = [match.span() for match in get_word_pattern(text.text).finditer(text.text)]
        self.lengths[len(matches)] += 1
        bounds = {bound for span in matches for bound in span} if text.spans else ()
        self.span_count += len(text.spans)
        self.misaligned_count += sum(
            span.start not in bounds or span.end not in bounds for span in text.spans
        )

    def select_length(self, fraction: float, maximum: int) -> int:
        """Return a `max_length` that holds about this `fraction` of the texts."""
        lengths = sorted(self.lengths)
        totals = zip(lengths, accumulate(map(self.lengths.__getitem__, lengths)), strict=True)
        word_count = next(length for length, total in totals if total >= fraction * self.lengths.total())
        return min(maximum, max(32, 16 * math.ceil((1.3 * word_count + 2) / 16)))

    def count_windows(self, max_length: int) -> int:
        return sum(count * max(1, round(1.7 * length / max_length)) for length, count in self.lengths.items())


@dataclass(frozen=True)
class _Job:
    request: Request
    sets: dict[str, Path]
    profile: _Profile
    classes: tuple[str, ...]
    is_plain: bool
    #: The keys of [train_set] that say where the words and the tags are.
    format_keys: dict[str, object]

    def create_template(self) -> ModelTemplate:
        profile, types = self.profile, sorted(TagSet(self.classes, self.is_plain).types)
        task = (
            f"tag each word with one of {len(types)} tags"
            if self.is_plain
            else f"find entities of {len(types)} types"
        )
        has_subwords = profile.misaligned_count > _MAX_MISALIGNED_FRACTION * profile.span_count
        return create_template(
            self.request,
            f"Tags the words of {self.request.data_name}.",
            {"task": f"{task}: {few(types)}"},
            "tags",
            self.sets,
            **self.format_keys,
            classes=class_list(self.classes),
            plain_tags=self.is_plain,
            subwords=Noted(has_subwords, "many spans start or end inside a word"),
        )

    def add_training(
        self,
        template: ModelTemplate,
        max_length: int,
        batch_size: int,
        rate: float,
        updates: int,
        epochs: tuple[int, int],
    ) -> None:
        add_training(
            template, self.profile.count_windows(max_length), batch_size, _LOSS, rate, updates, epochs
        )
        patience = template.sections["Model"]["early_stopping_patience"]
        template.add(
            "Model",
            early_stopping_patience=Noted(patience, "epochs without a higher validation F1"),
            monitor="f1",
            max_length=Noted(max_length, "tokens; a longer text runs in overlapping windows"),
        )


def _read_job(request: Request) -> _Job:
    if "train" not in (sets := _find_sets(request)):
        raise InputError(
            f"{request.data}: expected a file of tagged texts, or a directory in which one is named train"
        )
    section, profile = _create_section(request), _Profile()
    if not section.tag_names:
        section.tag_names = find_tag_names(
            sets["train"], [section.tag_column] if section.tag_column else TAG_KEYS
        )
    for split_name, path in sets.items():
        for text in filter(None, section.read_texts(path, Origin(str(path)))):
            profile.tags.add(text)
            if split_name == "train":
                profile.add_training_text(text)
    is_plain = section.plain_tags if section.given("plain_tags") else profile.tags.are_plain
    classes = section.classes or profile.tags.create_classes(is_plain)
    if len(classes) < 2 or not profile.lengths:
        raise InputError(f"{sets['train']}: has no entities, or only one tag")
    keys: dict[str, object] = {"tag_column": request.label, "tag_names": class_list(section.tag_names)}
    if section.has_columns(sets["train"]):
        source = section.open_columns(sets["train"], Origin(str(sets["train"])), True)
        keys = {"token_column": source.token_index + 1, "tag_column": source.tag_index + 1}
    return _Job(request, sets, profile, classes, is_plain, keys)


def _on_backbone(job: _Job, backbone: Backbone) -> Iterator[ModelTemplate]:
    request, graph = job.request, backbone.model.graph
    if not (sentences := backbone.model.signature.sentences):
        raise InputError(
            f"--from {request.pretrained}: expected an encoder of texts with its tokenizer, such as "
            "hf:sentence-transformers/all-MiniLM-L6-v2"
        )
    last = graph.by_name[next(node for node in graph.nodes if node.layer.pools_tokens).inputs[0].name]
    backbone = replace(backbone, prefers_lora=True)
    length = job.profile.select_length(0.99, min(128, backbone.input_dims.width))
    for divisor in (1, 2, 4, 16):
        template = job.create_template()
        backbone.add_section(template, last)
        keys = template.sections["Model"]
        rate = _ADAPTER_RATE if keys.keys() & {"lora_rank", "cache_features"} else _UNFROZEN_RATE
        job.add_training(template, length, _BATCH_SIZE, rate, 600, (3, 20))
        micro_batch = max(1, _TOKENS_AT_ONCE // length // divisor)
        template.add(
            "Model",
            micro_batch=Noted(micro_batch < _BATCH_SIZE and micro_batch, "samples at once, to save memory"),
            tokenizer=request.written(sentences.tokenizer),
            lora_rank="lora_rank" in keys and _LORA_RANK,
        )
        template.add("padded", type="token_pooling", pooling="none")
        template.add("output", type="fully_connected", unit=len(job.classes), weight_initializer="zeros")
        backbone.finish(template)
        yield template


def _from_scratch(job: _Job) -> Iterator[ModelTemplate]:
    words, length = job.profile.words, job.profile.select_length(0.9, 96)
    word_count = sum(length * count for length, count in job.profile.lengths.items())
    for divisor, batch_divisor in networks.SIZES:
        template, width = job.create_template(), _WIDTH // divisor
        # A vocabulary below the number of words spells the rare ones, so that unknown words are learnt too.
        tokens = words.vocabulary(min(_VOCABULARY // divisor, max(1024, word_count - 1)))
        template.tokenizer = wordpiece_json(tokens, lowercase=False, splits_unspaced=words.has_unspaced_words)
        batch_size = 32 if job.profile.lengths.total() > 4000 else 16
        job.add_training(template, length, batch_size // batch_divisor, 0.01, 2000, (6, 40))
        template.add("Model", tokenizer=".")
        template.add("tokens", type="text_input")
        template.add("words", type="token_embedding", vocabulary=len(tokens), unit=width)
        template.add("padded", type="token_pooling", pooling="none")
        template.add("words_drop", type="dropout", dropout_rate=0.5)
        template.add("context", type="lstm", unit=width, bidirectional=True, return_sequences=True)
        template.add("drop", type="dropout", dropout_rate=0.3)
        template.add("output", type="fully_connected", unit=len(job.classes))
        template.decided["model"] = (
            f"a bidirectional LSTM on {len(tokens)} words and subwords, trained from scratch"
        )
        yield template


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    request.accept("tagged texts", "label", "pretrained", tasks=(_TASK,))
    require_extra("tokenizers")
    job = _read_job(request)
    return _on_backbone(job, backbone) if (backbone := Backbone.of(request)) else _from_scratch(job)
