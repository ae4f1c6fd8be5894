"""From a table's files to its data sets: which rows start a sample, and on which side of the split."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from nntrainer_cli.data.dataset import Dataset
from nntrainer_cli.data.disk_arrays import DiskArray, Origin, Spool
from nntrainer_cli.data.features.class_name import ClassNameFeature
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.number import NumberFeature
from nntrainer_cli.data.features.table import TableFeature
from nntrainer_cli.data.fields import Field
from nntrainer_cli.data.label_history import LabelHistory
from nntrainer_cli.data.pipelines.table import Sampling, TablePipeline
from nntrainer_cli.data.pipelines.table_store import StoredTable
from nntrainer_cli.data.sources.table import TableSource
from nntrainer_cli.data.splitting.split import Splitter, chunk_indices
from nntrainer_cli.errors import warn
from nntrainer_cli.ops.tensor import Array


def _get_field(feature: Feature, table: StoredTable) -> Field:
    """Return the stored values of `feature` in each row."""
    values, store = table.get_values(feature), table.stores.get(feature)
    if store:
        return Field(store.to_array(), feature, values)
    return Field(replace(values, origin=values.origin.within(f"column '{feature.columns[0]}'")), feature)


def _split_rows(
    pipeline: TablePipeline, table: StoredTable, splitter: Splitter | None
) -> Iterator[tuple[range | Array, bool]]:
    """Yield rows, and whether they are held out. They are consecutive if a sample spans or skips rows."""
    sampling, series = pipeline.sampling, table.series
    if not splitter:
        return series.runs()
    label, classes, class_count = next(iter(pipeline.labels), None), None, 1
    if isinstance(label, ClassNameFeature):
        classes, class_count = table.labels, len(label.classes) + sampling.drops_unlabelled
    if sampling.split == "latest":

        def get_runs(fraction: float, lead_rows: int) -> Iterator[tuple[range, bool]]:
            if sampling.label_offset or series.groups > 1:
                return series.latest_runs(fraction, lead_rows)
            return series.split_latest(classes, class_count, fraction)

        split = splitter.fraction, sampling.window if sampling.label_offset else 0
        return splitter.fold.select_latest_runs(get_runs, *split) if splitter.fold else get_runs(*split)
    # A fold's `valid_split` is small, and needs normal rows. Without folds, stored weights rely on the plain draw.
    if pipeline.flags and splitter.fold:
        classes, class_count = table.labels, 3  # normal, flagged and blank
    inputs = [_get_field(each, table) for each in pipeline.inputs.values()]
    is_by_row = sampling.stride == 1 and not sampling.is_sequential
    if series.groups == sampling.window == sampling.stride == 1:
        return series.split_rows(inputs, classes, class_count, splitter)
    runs = series.split_runs(inputs, classes, class_count, splitter)
    return splitter.drop_training_copies(runs, inputs) if is_by_row else runs


def _get_windows(rows: DiskArray, window: int, size: int) -> DiskArray:
    """Return the overlapping windows of `rows`, with the first `size` values of each row."""
    return replace(
        rows, samples=rows.samples - window + 1, shape=(window, size), stride_bytes=rows.sample_bytes
    )


def _get_sample_labels(sampling: Sampling, labels: DiskArray) -> DiskArray:
    """Return the labels of each sample, by the index of its first row."""
    first_row = sampling.window + sampling.label_offset - sampling.step_count
    labels = replace(labels, samples=labels.samples - first_row, offset_bytes=first_row * labels.sample_bytes)
    return _get_windows(labels, sampling.step_count, labels.size) if sampling.step_count > 1 else labels


def _drop_flagged(flags: DiskArray, indices: Array) -> Array:
    unflagged: Array = indices[~(flags.take(indices) == 1).any(axis=1)]
    return unflagged


def _select_samples(
    pipeline: TablePipeline, table: StoredTable, files: ExitStack, splitter: Splitter | None
) -> tuple[list[DiskArray], list[int], DiskArray]:
    """Return the first row of each sample and the skipped count, for each side of the split, and the fitted rows."""
    sampling, origin, labels = pipeline.sampling, table.rows.origin, table.labels
    span = sampling.window + sampling.label_offset
    starts, training_rows = [Spool(files) for _ in range(2 if splitter else 1)], Spool(files)
    flags = labels if pipeline.flags else None
    window_flags = _get_windows(flags, sampling.window, 1) if flags and sampling.drops_flagged else None
    sample_bytes = 8 * max(labels.size * sampling.step_count if labels else 1, span if flags else 1)
    skipped_counts = [0] * len(starts)
    for rows, is_held_out in _split_rows(pipeline, table, splitter):
        skipped_counts[is_held_out] += len(rows) if len(rows) < span else 0
        for indices in chunk_indices(rows[: max(0, len(rows) - span + 1) : sampling.stride], sample_bytes):
            if not len(indices := table.drop_imputed(indices)):
                continue
            candidate_count = len(indices)
            if labels and sampling.step_count > 1:  # Its loss skips the steps that have no label.
                indices = indices[~np.isnan(_get_sample_labels(sampling, labels).take(indices)).all(axis=1)]
            elif labels and sampling.drops_unlabelled:
                indices = indices[~np.isnan(labels.take(indices + span - 1)).any(axis=1)]
            if window_flags and len(indices):
                indices = _drop_flagged(window_flags, indices)
            starts[is_held_out].write(indices.data)
            skipped_counts[is_held_out] += candidate_count - len(indices)
        for indices in () if is_held_out else chunk_indices(rows):
            training_rows.write((_drop_flagged(flags, indices) if flags else indices).data)
    if not all(spool.size_bytes for spool in starts):
        condition = " with a label" if sampling.drops_unlabelled else ""
        condition += " on each side of 'valid_split'" if splitter else ""
        condition += f" and of each of {splitter.fold.total} folds" if splitter and splitter.fold else ""
        condition += (
            f" that is normal ('normal = {', '.join(pipeline.flags.normal)}')" if pipeline.flags else ""
        )
        raise origin.error(f"its {table.series.rows} rows do not give one sample of {span} rows{condition}")
    if short_count := table.series.shorter_than(span):
        parts = ", or parts of them between gaps," if table.times else ""
        cause = f"{short_count} file(s) or group(s){parts} have fewer than {span} rows, and give no sample"
        warn(origin.about(f"{cause}; lower 'window' or remove them"))
    return (
        [spool.array(origin, np.int64) for spool in starts],
        skipped_counts,
        training_rows.array(origin, np.int64),
    )


def _fit_field(feature: Feature, table: StoredTable, training_rows: DiskArray, sample_count: int) -> Field:
    """Fit an input, or a label after the first."""
    if isinstance(feature, TableFeature):
        feature.fit(table.rows, training_rows)
        windows = _get_windows(table.rows, feature.window, len(feature.columns))
        field = Field(replace(windows, samples=sample_count), feature)
        if feature.is_identity and feature.scaling.gives_indices:
            field.validate()
        return field
    field = _get_field(feature, table)
    feature.fit(field.array)
    return field


def _get_label_history(sampling: Sampling, table: StoredTable, starts: DiskArray) -> LabelHistory:
    assert table.labels
    span = sampling.window + sampling.label_offset
    is_imputed = table.is_imputed and _get_windows(table.is_imputed, span, 1)
    return LabelHistory(_get_windows(table.labels, span, table.labels.size), is_imputed, starts)


def open_table_sets(
    pipeline: TablePipeline,
    sources: Iterable[TableSource],
    files: ExitStack,
    origin: Origin,
    splitter: Splitter | None = None,
) -> list[Dataset]:
    """Store `sources` and fit the features. Return the set or, with `splitter`, its training and validation parts."""
    sampling, label = pipeline.sampling, next(iter(pipeline.labels), None)
    with ExitStack() as resources:
        for feature in pipeline.inputs.values():
            feature.prepare_fit(resources)
        table = StoredTable(pipeline, sources, files, origin)
        if isinstance(label, ClassNameFeature) and table.labels:  # The split is stratified by its classes.
            label.fit(table.labels)
        sides, skipped_counts, training_rows = _select_samples(pipeline, table, files, splitter)
        # A sample has the label of its last row, or of the row `label_offset` after that.
        label_row = sampling.window + sampling.label_offset - 1
        sample_count = table.series.rows - label_row
        inputs = [
            _fit_field(pipeline.inputs[name], table, training_rows, sample_count)
            for name in pipeline.input_names
        ]
    inputs[0].locator = table.locate_sample
    labels, ground_truth = [], None
    if pipeline.flags and table.labels:
        labels, ground_truth = inputs, _get_windows(table.labels, sampling.window, 1)
    elif label and table.labels:
        if isinstance(label, NumberFeature):
            label.fit(table.labels, training_rows)
        labels = [Field(_get_sample_labels(sampling, table.labels), label)]
        labels += [_fit_field(feature, table, training_rows, sample_count) for feature in pipeline.labels[1:]]
    checksums = {f"files of {feature.columns[-1]}": store.checksum for feature, store in table.stores.items()}
    checksums["rows"] = table.checksum
    sets = [
        Dataset(
            inputs, labels, files, starts, checksums, ground_truth=ground_truth, skipped_rows=skipped_count
        )
        for starts, skipped_count in zip(sides, skipped_counts, strict=True)
    ]
    if splitter and sampling.split != "latest":
        sets[0].select_fold = lambda fold: _select_samples(
            pipeline, table, files, replace(splitter, fold=fold)
        )[0]
    if (
        sampling.label_offset
        and table.labels
        and isinstance(label, NumberFeature)
        and not label.is_probability
    ):
        for dataset, starts in zip(sets, sides, strict=True):
            dataset.label_history = _get_label_history(sampling, table, starts)
    return sets
