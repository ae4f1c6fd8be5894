"""What is to be learnt from a table: the task, the label, the features and the window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nntrainer_cli.data.cells import column_key
from nntrainer_cli.data.features.flag import normalize_flag
from nntrainer_cli.data.keys.table import DEFAULT_GROUND_TRUTHS
from nntrainer_cli.data.sections.table import CsvSection, TableSection
from nntrainer_cli.data.sources.patterns import matches
from nntrainer_cli.errors import InputError, suggest
from nntrainer_cli.scaffold.columns import FREE_TEXT, Features, written_name
from nntrainer_cli.scaffold.labels import Head, choose_heads, get_label_keys, profile_with_labels
from nntrainer_cli.scaffold.networks import Output
from nntrainer_cli.scaffold.profiling.clocks import ClockFinder
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile, profile_table
from nntrainer_cli.scaffold.profiling.text_pairs import find_text_pair
from nntrainer_cli.scaffold.request import Request
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, few, listed
from nntrainer_cli.scaffold.training import create_template
from nntrainer_cli.scaffold.validation import Validation, choose_validation

#: For a regression on up to this many different integers, the report mentions classification.
_MAX_SUGGESTED_CLASSES = 50
#: Rows in a window of a log whose label stays the same for long.
_WINDOW = 32
#: Free text of so many words a row is used, whatever other columns there are. Names and addresses have fewer.
_PROSE_WORDS = 12
#: Beside so few other columns, half as many words are enough.
_FEW_COLUMNS = 3


@dataclass
class Job:
    """All that does not depend on the size of the model."""

    request: Request
    sets: dict[str, Path]
    profile: TableProfile
    features: Features
    task: str
    #: For anomalies, the column that marks them, if the training data has one.
    label: ColumnMetadata | None
    window: int
    #: Empty for anomalies. `label` is the first column of the first.
    heads: list[Head]
    #: The keys that say what the label is.
    label_keys: dict[str, object]
    #: The rows that have a label or, for anomalies, are normal.
    usable_rows: int
    #: The columns that together make the text of a model of texts.
    texts: list[ColumnMetadata]
    validation: Validation

    @property
    def classes(self) -> list[str]:
        """Those of the first head; empty for a regression."""
        return self.heads[0].classes if self.heads else []

    @property
    def output(self) -> Output:
        return self.heads[0].output

    @property
    def loss(self) -> str:
        return "mse" if self.heads[0].is_regression else "cross"

    @property
    def label_names(self) -> str:
        return few([metadata.name for metadata in self.profile.required])

    def task_in_words(self) -> str:
        assert self.label
        task, numbers = "; ".join(head.describe_task() for head in self.heads), self.label.numbers
        if len(self.profile.required) > 1:
            return task
        is_guessed = not self.request.task and not self.label.texts and numbers.whole
        if self.classes:
            return task + " (or use --task regress)" * (is_guessed and len(self.classes) > 2)
        could_classify = is_guessed and self.label.distinct_count <= _MAX_SUGGESTED_CLASSES
        return (
            f"{task}, which runs from {numbers.low:g} to {numbers.high:g}"
            + " (or use --task classify)" * could_classify
        )

    def template(self, title: str, task: str, reader: str = "csv", /, **keys: object) -> ModelTemplate:
        """With the data sections, to which `keys` are added."""
        request, found = self.request, self.profile
        decided = {
            "data": f"{found.rows} rows" + f" in {found.files} files" * (found.files > 1),
            "task": task,
        }
        decided |= self.features.decided() | self.validation.decided()
        own = self.label_keys | self.validation.keys
        columns = self.features.keys()
        if not self.features.names:
            columns = {"keep": columns["keep"]} | self.features.get_cell_keys()
        template = create_template(request, title, decided, reader, self.sets, **own | columns | keys)
        template.left_out = dict(self.features.left_out)
        # The profile has checked every training row against the keys that it chose, but no other set or key.
        has_other_keys = request.overridden("train_set").keys() - set(TableSection.format_keys)
        template.opens_quickly = len(found.sample) == found.rows or len(self.sets) > 1 or bool(has_other_keys)
        if request.group and self.features.over_time:  # Opening the table locates an empty group.
            template.opens_quickly |= bool(find_named_columns([request.group], found, request)[0].blank_count)
        if unused := found.rows - self.usable_rows:
            reason = "which are not normal" if self.task == "anomaly" else "whose label is missing"
            is_lower_bound = sum(bool(metadata.missing_count) for metadata in found.required) > 1
            template.left_out[f"{'at least ' * is_lower_bound}{unused} row(s)"] = reason
        is_last_used = written_name(found.columns[-1].name) in self.features.names or found.columns[-1] in (
            self.label,
            *found.required,
            *self.texts,
        )
        if not (
            found.dialect.has_header or is_last_used
        ):  # Otherwise a file without the label would be misaligned.
            template.add("train_set", column_names=listed(metadata.name for metadata in found.columns))
        return template


def _truth(
    request: Request, found: TableProfile, keys: TableSection
) -> tuple[ColumnMetadata | None, dict[str, object], int]:
    """For anomalies: the column that marks them, its keys, and the number of normal rows."""
    names = [column_key(request.label)] if request.label else DEFAULT_GROUND_TRUTHS
    ground_truth = next((metadata for metadata in found.columns if column_key(metadata.name) in names), None)
    own: dict[str, object] = {
        "truth": Noted(written_name(request.label or ""), "what eval holds the alarms against")
    }
    if not ground_truth:
        return None, own, found.rows
    if len(ground_truth.values) == 1 and not keys.given("normal"):
        return ground_truth, own | {"normal": written_name(next(iter(ground_truth.values)))}, found.rows
    normal = set(map(normalize_flag, keys.normal))
    others = sum(count for text, count in ground_truth.values.items() if normalize_flag(text) not in normal)
    if others == found.rows:
        raise InputError(
            f"{request.data}: cannot tell which of the values of '{ground_truth.name}' "
            f"({few(list(ground_truth.values))}) is "
            "normal; use --set train_set.normal=VALUE"
        )
    return ground_truth, own, found.rows - others


def find_named_columns(names: Sequence[str], found: TableProfile, request: Request) -> list[ColumnMetadata]:
    by_key = {column_key(metadata.name): metadata for metadata in found.columns}
    for name in names:
        if column_key(name) not in by_key:
            raise InputError(f"{request.data}: has no column '{name}'; {suggest(name, by_key)}")
    return [by_key[column_key(name)] for name in names]


def _likely_texts(columns: list[ColumnMetadata]) -> list[ColumnMetadata]:
    """Those of free text, or else the wordiest. Short ones come first, since a long text is cut at its end."""
    wordy = sorted((each for each in columns if each.words > 1.5 * each.present), key=lambda each: each.words)
    return [each for each in wordy if each.is_free_text] or wordy[-1:]


def _find_pair(profile: TableProfile, excluded: Sequence[ColumnMetadata]) -> list[ColumnMetadata]:
    """A column that groups the rows counts too, as a query does for its passages."""
    columns = [each for each in profile.columns if each not in (*profile.required, *excluded)]
    return find_text_pair(columns, profile)


def _add_features(
    features: Features, request: Request, keys: TableSection, label: ColumnMetadata | None
) -> list[ColumnMetadata]:
    """Returns the columns that make a text. Beside a pretrained encoder, others are used only if they are named."""
    found, asked = features.profile, request.overridden("train_set").get("text", "")
    texts = find_named_columns([name.strip() for name in asked.split(",") if name.strip()], found, request)
    for metadata in find_named_columns((*keys.ignore, *keys.keep), found, request):
        features.left_out[metadata.name] = "as asked"
    taken = {
        *features.left_out,
        *(
            metadata.name
            for metadata in find_named_columns([request.group] if request.group else [], found, request)
        ),
    }
    columns = [
        each for each in found.columns if each not in (label, *found.required) and each.name not in taken
    ]
    if features.over_time and (texts or request.pretrained):
        option = "--from" if request.pretrained else "train_set.text"
        raise InputError(
            f"{option} does not apply to a log; it is for a table with a text and a label in each row"
        )
    likely = [] if features.over_time else _likely_texts(columns)
    if not (texts or features.over_time or request.overridden("train_set").get("features")):
        texts = _find_pair(found, find_named_columns((*keys.ignore, *keys.keep), found, request))
    minimum = _PROSE_WORDS if len(columns) - len(likely) > _FEW_COLUMNS else _PROSE_WORDS / 2
    is_prose = any(metadata.is_free_text and metadata.words > minimum * found.rows for metadata in likely)
    if not texts and (request.pretrained or is_prose):
        texts = likely
    if request.pretrained and not texts:
        raise InputError(
            f"--from does not apply to {request.data}, which seems to have no column of texts or of image files; "
            "name one with --set train_set.text=COLUMN"
        )
    named = find_named_columns(keys.features, found, request)
    requested = named if request.pretrained or named else columns
    candidates = set(columns).difference(texts)
    for metadata in filter(candidates.__contains__, dict.fromkeys(requested)):
        features.add(metadata, is_named=bool(named))
    reason = "as asked" if named else "which is not the text; --set train_set.features=COLUMN adds it"
    unrequested = candidates.difference(requested)
    features.left_out |= {each.name: reason for each in columns if each in unrequested}
    if not (features.names or texts):
        texts = likely
    if not (features.names or texts):
        reasons = "; ".join(f"{name}, {reason}" for name, reason in features.left_out.items())
        raise InputError(
            f"{request.data}: no column is left to learn from{f' ({reasons:.500})' * bool(reasons)}"
        )
    for metadata in texts:
        metadata.require_decoded()
        if features.left_out.pop(metadata.name, None):
            features.kept = [name for name in features.kept if name != written_name(metadata.name)]
    for metadata in likely:
        if features.left_out.get(metadata.name) == FREE_TEXT:
            features.left_out[metadata.name] += "; --set train_set.text=COLUMN uses it, with the extra 'text'"
    return texts


def _add_forecast_labels(features: Features, heads: list[Head]) -> None:
    """The labels of a forecast are also its first features."""
    if len(heads) > 1:
        raise InputError(
            "--label: a forecast of several columns needs quantities; forecast a column of classes alone"
        )
    for label in heads[0].columns:
        features.use(name := written_name(label.name), label)
        if heads[0].classes:
            features.categories[name] = len(heads[0].classes)
        else:
            features.numbers.append(name)


def require_unquoted_header(request: Request, profile: TableProfile) -> None:
    """Reject a detected `quoting = none` if the header has quotes, since the file's writer then does quote cells."""
    if "quoting" in request.detected and any('"' in metadata.name for metadata in profile.columns):
        raise InputError(f"{request.data}: its header has quotes")


def tables_of(pattern: Path) -> list[Path]:
    directory, names = matches(pattern)
    return [directory / name for name in names]


def examine(request: Request, sets: dict[str, Path]) -> Job:
    """`sets` are files or patterns, by role."""
    paths, keys = tables_of(sets["train"]), CsvSection(request.train_section(path="-"))
    task = request.task or ("forecast" if request.horizon else None)
    if request.horizon and task != "forecast":
        raise InputError(f"--horizon is for --task forecast, not {task}")
    if task == "anomaly":
        found = profile_table(paths, keys, [], request.group)
    else:
        found = profile_with_labels(request, paths, keys)
    require_unquoted_header(request, found)
    is_log = (request.group or sets["train"].name.startswith("*")) and task != "anomaly"
    is_log = is_log and not any(metadata.words > _PROSE_WORDS * found.rows for metadata in found.columns)
    window = request.window or (_WINDOW if is_log and found.rows >= 2 * _WINDOW * found.changes else 1)
    features = Features(found, task in ("forecast", "anomaly") or window > 1, keys.date_order)
    heads: list[Head] = []
    if task == "anomaly":
        label, label_keys, usable_rows = _truth(request, found, keys)
    else:
        heads = choose_heads(found.required, features, task)
        label, label_keys = heads[0].columns[0], get_label_keys(heads[0])
        usable_rows = found.rows - heads[0].missing_count
    if task == "forecast":
        _add_forecast_labels(features, heads)
    examined = [] if task == "forecast" else heads
    validation = choose_validation(request, found, keys, examined, "valid" not in sets, window > 1)
    if validation.group and window > 1:  # The groups determine the windows and the clock.
        job = examine(replace(request, group=validation.group), sets)
        job.features.left_out[validation.group] = validation.left_out[validation.group]
        return replace(job, validation=validation)
    features.left_out |= validation.left_out
    if task == "forecast" or window > 1:
        features.clock = ClockFinder(paths, found, keys, request.group).find_clock()
    elif "split" in validation.keys:
        features.clock = ClockFinder(paths, found, keys, request.group, is_sequential=False).find_clock()
    texts = _add_features(features, request, keys, label)
    if "split" in validation.keys and features.dates and all(head.is_regression for head in heads):
        from nntrainer_cli.scaffold.seasonality import remove_absent_seasons

        remove_absent_seasons(features, found.required)
    task = task or ("regress" if heads[0].is_regression else "classify")
    return Job(
        request, sets, found, features, task, label, window, heads, label_keys, usable_rows, texts, validation
    )
