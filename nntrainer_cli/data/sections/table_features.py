"""The features that the keys of a table's section describe."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.cells import Dialect, column_key
from nntrainer_cli.data.features import create_feature
from nntrainer_cli.data.features.class_name import ClassNameFeature
from nntrainer_cli.data.features.column import BinnedFeature, ColumnFeature
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.number import NumberFeature, NumberParser
from nntrainer_cli.data.features.scaling import Scaling
from nntrainer_cli.data.features.table import TableFeature
from nntrainer_cli.data.features.transforms import Standardize
from nntrainer_cli.data.keys.table import split_count, split_date
from nntrainer_cli.data.preprocessing import split_head_items
from nntrainer_cli.errors import InputError, suggest, warn

if TYPE_CHECKING:
    from nntrainer_cli.data.clock import Clock
    from nntrainer_cli.data.sections.table import TableSection

_MISSING_HEAD_LABEL = "the label is missing; only the first head's may be"


def _find_feature(section: TableSection, key: str, name: str) -> int:
    """Return the index in `features` of the column `name`, which `key` lists."""
    if name in section.features:
        return section.features.index(name)
    keys = list(map(column_key, section.features))
    if column_key(name) not in keys:
        raise section.error(key, f"'{name}' is not among the features; {suggest(name, section.features)}")
    return keys.index(column_key(name))


def _fits_specs(specs: Sequence[str], fitted: Sequence[Sequence[object]], extra_count: int) -> bool:
    """Whether `fitted` is empty, or has for each `column:count` at most `extra_count` more items than that count."""
    pairs = zip(specs, fitted, strict=False)
    return len(fitted) in (0, len(specs)) and all(
        len(own) <= split_count(spec)[1] + extra_count for spec, own in pairs
    )


def _is_listed(column: str, names: Sequence[str]) -> bool:
    return column_key(column) in map(column_key, names)


def _get_matching(section: TableSection, column: str) -> str:
    """A fitted vocabulary keeps the matching that it was fitted with."""
    if _is_listed(column, section.exact_categories if section.vocabulary else section.exact_spelling):
        return "exact"
    return "spelled" if _is_listed(column, section.spelled_categories) else "value"


def _create_typed_columns(section: TableSection, dialect: Dialect) -> Iterator[tuple[str, Any]]:
    """Yield the feature of each column that is not a plain number, after the key that lists it."""
    for index, spec in enumerate(section.categories):
        vocabulary = section.vocabulary[index] if section.vocabulary else ()
        name, width = split_count(spec)
        matching = _get_matching(section, name)
        yield (
            "categories",
            create_feature("category", name, width, vocabulary, dialect, section.is_training, matching),
        )
    for index, spec in enumerate(section.bins):
        edges = section.edges[index] if section.edges else None
        yield "bins", BinnedFeature(*split_count(spec), edges, section.balance_bins)
    for spec in section.dates:
        yield "dates", create_feature("datetime", *split_date(spec), section.date_order, dialect)


def create_table_feature(section: TableSection, name: str) -> TableFeature:
    """Return the feature of the input `name`, which `features` feed."""
    if not (
        len(section.fill) in (0, len(section.features))
        and _fits_specs(section.categories, section.vocabulary, 0)
        and _fits_specs(section.bins, section.edges, 1)
    ):
        hint = "set 'refit = columns, statistics'"
        raise InputError(f"{section.adopted.origin}: what was fitted does not suit these columns; {hint}")
    dialect, unfitted_categories = section.dialect, {}
    typed_columns: dict[int, ColumnFeature] = {}
    for key, column in _create_typed_columns(section, dialect):
        index = _find_feature(section, key, column.name)
        if index in typed_columns:
            raise section.error(key, f"the column '{column.name}' is given a kind twice")
        column.name, typed_columns[index] = section.features[index], column
        if key == "categories" and not section.vocabulary:
            unfitted_categories[index] = column
    signature = section.signature
    scale = section.scale[0] if section.scale else 1.0
    transform = Standardize(signature.inputs[name], scale, section.mean, section.std, signature.rounds_inputs)
    feature = TableFeature(
        section.features,
        typed_columns,
        NumberParser(dialect, dialect.allows_missing, "fill_missing"),
        Scaling(transform, signature.indices.get(name), signature.index_parts.get(name, ())),
        window=section.window,
        flagged=[_find_feature(section, "flag_missing", column) for column in section.flag_missing],
        fill_values=section.fill,
        unfitted_categories=unfitted_categories,
        fits_fill_values=section.fill_missing and not section.fill,
        normalization=None if section.normalize == "false" or section.mean else section.normalize,
    )
    _check_input_shape(section, feature)
    return feature


def _check_input_shape(section: TableSection, feature: TableFeature) -> None:
    dims, width, window, names = feature.dims, feature.width, section.window, section.features
    is_row_major = dims.size == width * window and (window == 1 or dims.width in (width, dims.size))
    if feature.channels_last or is_row_major:
        return
    expected = (
        f"1:1:{width}" if window == 1 else f"{width}:1:{window} (conv1d) or 1:{window}:{width} (recurrent)"
    )
    hint = section.get_column_hint() or (
        "" if section.given("features") else "; the key 'features' chooses the columns"
    )
    encoded = f", which give {width} values," if width != len(names) else ""
    raise section.error(
        "features" if section.given("features") else "path",
        f"{len(names)} features ({', '.join(names):.200}){encoded} with 'window = {window}' "
        f"need an input of {expected}, but the model's is {dims}{hint}",
    )


def create_clock(section: TableSection, is_sequential: bool) -> Clock | None:
    """Without `time`, a model of sequences looks for a clock among its `dates` and its kept columns."""
    candidates = (*(split_date(spec)[0] for spec in section.dates), *section.keep) if is_sequential else ()
    if not (section.time or candidates):
        return None
    from nntrainer_cli.data.clock import Clock, ImplicitClock

    if section.time:
        return Clock(section.time, section.time_step, section.date_order, section.dialect)
    return ImplicitClock(candidates, None, section.date_order, section.dialect)


def require_fitted(section: TableSection, labelled: bool) -> None:
    """Only the training set may have keys that remain to be fitted."""
    is_unfitted = {
        "categories": section.categories and not section.vocabulary,
        "fill_missing": section.fill_missing and not section.fill,
        "bins": section.bins and not section.edges,
        "normalize": section.normalize != "false" and not section.mean,
        "normalize_labels": labelled and section.normalize_labels and not section.label_std,
    }
    for key in filter(is_unfitted.get, () if section.is_training else is_unfitted):
        raise section.error(key, "the statistics come from the training rows; set it in [train_set]")


def _create_first_label(section: TableSection, dims: Dims) -> Feature:
    if section.has_classes:
        return ClassNameFeature(
            dims,
            section.label[0],
            section.classes,
            section.dialect,
            stores_output_ids=section.given("classes"),
            is_inherited=section.inherits("classes"),
            is_training=section.is_training,
            is_exact=_is_listed(section.label[0], section.exact_spelling),
            allows_missing=section.skip_unlabelled,
        )

    def warn_scale(cause: str) -> None:
        warn(section.about("label", f"{cause}; set 'normalize_labels = true'"))

    is_new = (
        section.is_regression and section.is_training and not (section.inherits("label") or section.label_std)
    )
    return NumberFeature(
        dims,
        section.label,
        NumberParser(section.dialect, section.skip_unlabelled, "skip_unlabelled"),
        Scaling(Standardize(dims, 1.0, section.label_mean, section.label_std)),
        is_probability=section.signature.classifies,
        normalize=section.normalize_labels and not section.label_std,
        warn_scale=warn_scale if is_new and not section.given("normalize_labels") else None,
    )


def _create_head_label(section: TableSection, name: str, head: str) -> Feature:
    """Return the feature of the label `name`, of a `head` after the first."""
    signature, columns = section.signature, split_head_items(section.head_labels).get(head, ())
    dims, kind = signature.labels[name], signature.head(name)
    if len(columns) == 1 and kind != "values" and dims.size == dims.width:
        classes = split_head_items(section.head_classes).get(head, ())
        return ClassNameFeature(
            dims,
            columns[0],
            classes,
            section.dialect,
            is_training=section.is_training,
            is_exact=_is_listed(columns[0], section.exact_spelling),
            missing_error=_MISSING_HEAD_LABEL,
        )
    if len(columns) != dims.size:
        raise section.error(
            "head_labels",
            f"expected {1 if kind == 'classes' else dims.size} item(s) such as '{head}:COLUMN'; "
            f"'label' is for the first head, '{signature.head_names()[0]}'",
        )
    parser = NumberParser(section.dialect, False, "head_labels", _MISSING_HEAD_LABEL)
    return NumberFeature(dims, columns, parser, is_probability=kind != "values")


def create_labels(section: TableSection) -> list[Feature]:
    """Return the feature of each of the model's labels."""
    names, heads = list(section.signature.labels), section.signature.head_names()
    labels = [_create_first_label(section, dims) for dims in section.first_label]
    labels += [
        _create_head_label(section, name, head) for name, head in zip(names[1:], heads[1:], strict=True)
    ]
    if labels and split_head_items(section.head_labels).keys() - heads[1:]:
        others = ", ".join(heads[1:]) or "none"
        raise section.error("head_labels", f"expected HEAD:COLUMN; the heads after the first are: {others}")
    return labels
