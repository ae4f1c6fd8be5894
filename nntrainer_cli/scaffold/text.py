"""Chats, preferences or plain text: an adapter on a pretrained language model."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nntrainer_cli.config.model_file import read_model_file
from nntrainer_cli.config.section import Entry, Section, SourceLocation
from nntrainer_cli.data.dataset import Signature
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sources.text import holds_records, is_text_file, read_records
from nntrainer_cli.data.suffixes import JSON_SUFFIXES, TEXT_SUFFIXES, get_content_suffix
from nntrainer_cli.data.text_columns import ColumnMapping
from nntrainer_cli.errors import InputError, quietly, warn
from nntrainer_cli.interchange.backbones import compile_with_backbones
from nntrainer_cli.interchange.registry import find_importer
from nntrainer_cli.scaffold.language_model import open_language_model, prepare_tuning
from nntrainer_cli.scaffold.pretrained import model_file_of
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.table_files import find_table_sets
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, listed
from nntrainer_cli.scaffold.training import add_training, create_template

if TYPE_CHECKING:
    from nntrainer_cli.data.sections.text import TextSection
    from nntrainer_cli.scaffold.text_columns import ColumnChoice

_TASK = "preference"
#: Records with one of these sets of keys are for a language model, and no table with a label.
_RECORD_KEYS = (
    {"messages"},
    {"conversations"},
    {"prompt", "completion"},
    {"chosen", "rejected"},
    {"instruction"},
)
#: `max_length` leaves at least so many tokens for a prompt with its answer. Plain text is cut into samples of it.
DEFAULT_LENGTH = 256
DEFAULT_RANK, DEFAULT_BATCH_SIZE = 8, 4
#: Profiling has validated every record, so more samples than this are tokenised again only for a reason.
_MAX_REOPENED_SAMPLES = 1000
#: The first learning rate at a batch size of 1, by whether the samples are preference pairs.
_LEARNING_RATES = {False: 0.0005, True: 0.00005}


def _find_sets(request: Request) -> dict[str, Path]:
    sets = find_table_sets(request)
    return request.sets(*TEXT_SUFFIXES) if sets["train"].is_dir() else sets


def _read_first_keys(path: Path) -> set[str]:
    """Return the keys of the first record. If that is bad there are none, and a later read reports it."""
    with suppress(InputError), quietly(), closing(read_records(path, Origin(str(path)))) as records:
        _, record = next(records, (0, None))
        return set(record) if isinstance(record, dict) else set()
    return set()


def _list_files(directory: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)


def recognises(request: Request) -> bool:
    """Whatever has text is for the language model of --from. Without one, only JSON in a known form is recognised."""
    if request.task:
        return request.task == _TASK
    path = _find_sets(request)["train"]
    has_text = (
        any(map(is_text_file, _list_files(path)))
        if request.pretrained and path.is_dir()
        else is_text_file(path)
    )
    is_graph_file = find_importer(Path(request.pretrained or "")) in ("onnx", "tflite")
    if request.pretrained and not is_graph_file and (has_text or holds_records(path)):
        if compile_with_backbones(read_model_file(model_file_of(request))).signature.text:
            return True
        if has_text and path.is_file() and not request.label:
            return True
    if request.label or not (path.is_file() and get_content_suffix(path) in JSON_SUFFIXES):
        return False
    keys = _read_first_keys(path)
    return "label" not in keys and (keys == {"text"} or any(map(keys.issuperset, _RECORD_KEYS)))


def _create_reader(request: Request, path: Path, keys: Mapping[str, str]) -> TextSection:
    """Return a section for `path` with `keys`, over which the format keys of `--set` take precedence."""
    from nntrainer_cli.data.sections.text import TextSection

    location = SourceLocation(Path("--set"))
    overrides = {
        key: text for key, text in request.overridden("train_set").items() if key in TextSection.format_keys
    }
    entries = {
        key: Entry(text, location) for key, text in {**keys, **overrides, "path": str(path)}.items() if text
    }
    reader = TextSection(Section("train_set", location, entries))
    reader.split_name = ""
    return reader


def _read_any_records(request: Request, path: Path) -> Iterator[Any]:
    """Yield the records of `path`, before its columns are known. A table may have a title above its header."""
    from nntrainer_cli.scaffold.profiling.table_header import find_header

    dialect = _create_reader(request, path, {}).dialect
    if get_content_suffix(path) not in JSON_SUFFIXES:
        dialect = replace(dialect, skip_rows=find_header(path, dialect, ())[2])
    return (record for _, record in read_records(path, Origin(str(path)), dialect))


def _choose_columns(request: Request, sets: Mapping[str, Path]) -> ColumnChoice:
    from nntrainer_cli.scaffold.text_columns import ColumnChoice, choose_columns, profile_columns

    reader = _create_reader(request, sets["train"], {})
    if not holds_records(sets["train"]):
        request.accept("plain text", "pretrained", "chat_template", tasks=())
        return ColumnChoice({}, {})
    with quietly():
        tables = filter(holds_records, sets.values())
        types = profile_columns(chain.from_iterable(_read_any_records(request, path) for path in tables))
    needs_pairs = request.task == _TASK
    labelled = {"chosen" if needs_pairs else "completion": (request.label,)} if request.label else {}
    try:
        return choose_columns(types, {**labelled, **reader.declared_columns}, reader.ignore, needs_pairs)
    except InputError as error:
        raise InputError(f"{sets['train']}: {error}") from None


def _reject_table_directory(path: Path) -> None:
    """A downloaded data set has a README.md beside its tables, and is no directory of text."""
    sizes = {file: file.stat().st_size for file in _list_files(path) if file.is_file()}
    tables = list(filter(holds_records, sizes))
    if sum(map(sizes.__getitem__, tables)) > sum(sizes[file] for file in filter(is_text_file, sizes)):
        raise InputError(
            f"{path}: holds more in tables, such as {min(tables)}, than in text files; pass one table, or name the "
            "tables train, valid and test"
        )


def _format_columns(names: Iterable[str]) -> str:
    """A list cannot hold these characters, which match a space."""
    return listed(re.sub('[,|"\n]', " ", name).strip() for name in names)


@dataclass
class _Profile:
    sample_count: int = 0
    #: The most tokens that a sequence has.
    max_length: int = 0
    truncated_count: int = 0
    first_truncated_location: str = ""


def _profile_text(reader: TextSection, signature: Signature) -> _Profile:
    profile = _Profile()
    reader.bind(signature, "")
    with quietly():  # opening the data warns, once
        for location, sequences in reader.read_samples(reader.tokenizer(), masks_chats=False):
            profile.sample_count += 1
            profile.max_length = max([profile.max_length, *(len(each.tokens) for each in sequences)])
            if any(each.truncated for each in sequences):
                profile.truncated_count += 1
                profile.first_truncated_location = profile.first_truncated_location or location
    return profile


def _describe_columns(mapping: ColumnMapping) -> dict[str, str]:
    roles = (f"{role} from {' and '.join(map(repr, columns))}" for role, columns in mapping.items())
    return {"columns": ", ".join(roles)} if mapping else {}


def create_templates(request: Request) -> Iterator[ModelTemplate]:
    """Smaller ones drop the sums of a batch's gradients, then clipping, and then lower the rank and the length."""
    request.accept("text", "pretrained", "label", "chat_template", tasks=(_TASK,))
    sets, pretrained = _find_sets(request), open_language_model(request)
    is_plain = not holds_records(sets["train"])
    _reject_table_directory(sets["train"])
    mapping, ignored = _choose_columns(request, sets)
    keys = {role: _format_columns(columns) for role, columns in (*mapping.items(), ("ignore", ignored))}
    has_pairs = {"chosen", "rejected"} <= mapping.keys()
    signature, model_keys = prepare_tuning(request, pretrained, has_pairs)
    profiles = {
        name: _profile_text(_create_reader(request, path, keys), signature) for name, path in sets.items()
    }
    samples, longest = profiles["train"].sample_count, profiles["train"].max_length
    if not longest:
        raise InputError(f"{sets['train']}: holds no text")
    needed = 64 if is_plain else max(each.max_length for each in profiles.values())
    assert signature.text
    length = min(max(-(-needed // 64) * 64, DEFAULT_LENGTH), signature.text.max_length)
    minimum = min(max(-(-needed // 16) * 16, 16), length)
    # Opening the data reports truncated samples, and validates the keys of --set.
    reopens_data = samples <= _MAX_REOPENED_SAMPLES or is_plain or bool(request.overrides)
    for name, profile in profiles.items():
        if profile.truncated_count and not reopens_data:
            warn(
                f"{sets[name]}: {profile.truncated_count} sample(s) are cut to max_length = {length} tokens, the first "
                f"at {profile.first_truncated_location}; raise it to keep them whole"
            )
    title = f"An adapter that tunes {request.pretrained} on {request.data.name}."
    variants = (
        (DEFAULT_RANK, DEFAULT_BATCH_SIZE, length, 1),
        (DEFAULT_RANK, 1, length, 1),
        (DEFAULT_RANK, 1, length, None),
        (4, 1, minimum, None),
    )
    for default_rank, batch_size, max_length, max_gradient_norm in variants:
        rank = pretrained.settings.lora_rank or default_rank
        count = max(1, samples * longest // max_length) if is_plain else samples
        noun = "preference pairs, for DPO," if has_pairs else "samples"
        adapter = (
            "the adapter"
            if pretrained.settings.lora_rank
            else f"LoRA of rank {rank} on every dense projection"
        )
        decided = {
            "task": "continue the text" if is_plain else f"{samples} {noun} of up to {longest} tokens",
            **_describe_columns(mapping),
            "model": f"{adapter} of {request.pretrained}",
        }
        template = create_template(request, title, decided, "text", sets, **keys)
        template.opens_quickly = reopens_data
        lora_keys = {
            "lora_rank": Noted(rank, "more can learn more, and takes more memory"),
            "lora_alpha": 2 * rank,
        }
        template.add(
            "Model",
            **{"extends": None} | lora_keys | model_keys,
            max_length=Noted(max_length, "tokens in a sample"),
            clip_grad_by_norm=max_gradient_norm,
        )
        template.left_out |= {
            name: f"which {reason}, so 'ignore' lists it" for name, reason in ignored.items()
        }
        rate = _LEARNING_RATES[has_pairs] * batch_size**0.5
        add_training(template, count, batch_size, "", rate, 240 // batch_size, (1, 10), 0)
        yield template
