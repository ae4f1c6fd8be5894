"""Finding out whether a table is a log, in which a row's label can be told from its neighbours'.

Its label comes in runs, and its features change slowly. A table that is merely sorted, by any column, is no log.
"""

import numpy as np

from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.profiling.sample_statistics import SampleTable, compute_similarity, subtract_means
from nntrainer_cli.scaffold.profiling.time_columns import has_sorted_times, parse_sample_times

#: The similarity of neighbouring rows from which a column is autocorrelated, and from which it is strongly so.
_WEAK, _STRONG = 0.5, 0.8
#: A column changes slowly if rows so far apart differ by this factor more than neighbours do.
_LAG, _GROWTH = 16, 2.0
_MIN_ROWS, _MIN_RUNS = 64, 8
#: A column with at most so many values may be what a table is sorted by, or what a log interleaves.
_MAX_CATEGORIES = 20
_MAX_CATEGORY_COLUMNS = 16


def _is_monotonic(values: Array, lag: int = 1) -> Array:
    """Whether each column seldom changes direction, as a counter or a sort key does."""
    steps = values[lag:] - values[:-lag]
    rises, falls = (steps > 0).sum(axis=0), (steps < 0).sum(axis=0)
    return np.asarray(np.minimum(rises, falls) <= 0.3 * np.maximum(rises, falls))


def _is_slow(ranks: Array) -> bool:
    """Whether a column moves in many small steps, which add up. A sorted table has a few large jumps."""
    near, far = (np.abs(ranks[lag:] - ranks[:-lag]) for lag in (1, _LAG))
    if np.count_nonzero(near) < 2 * _LAG or np.median(near[near > 0]) > 0.1:
        return False
    limit = np.percentile(far[far > 0], 75) if far.any() else 0  # so that the jumps between runs count little
    return bool(np.minimum(far, limit).mean() > _GROWTH * np.minimum(near, limit).mean())


def _find_autocorrelated(ranks: Array, categories: list[Array]) -> Array:
    """Return whether each column is autocorrelated, even without the means of any one of `categories`."""
    is_autocorrelated = np.ones(ranks.shape[1], bool)
    for codes in categories:
        residuals = subtract_means(ranks, codes)
        distances = (np.diff(residuals, axis=0) ** 2).mean(axis=0)
        is_autocorrelated &= compute_similarity(distances, 2 * residuals.var(axis=0)) >= _WEAK
    return is_autocorrelated


def _is_log(table: SampleTable, order: Array, categories: list[Array], has_clock: bool) -> bool:
    """Whether the rows are a log in `order`."""
    label = table.label
    labels, similarity = label.values[order], label.compare_rows(order[:-1], order[1:])
    if similarity < _WEAK:
        return False
    run_count = 1 + np.count_nonzero(np.diff(labels))
    is_sorted = run_count <= labels.max() + 1 if label.has_classes else bool(_is_monotonic(labels))
    if has_clock:
        return True
    ranks = table.ranks[order]
    ranks = ranks[:, ~np.any([_is_monotonic(ranks, lag) for lag in (1, _LAG // 4, _LAG // 2)], axis=0)]
    if not ranks.size or (is_sorted and not label.has_classes):
        return False
    has_runs = not is_sorted and similarity >= _STRONG and _MIN_RUNS <= run_count <= len(order) / 4
    slow_count = sum(map(_is_slow, ranks.T))
    if slow_count >= (1 if has_runs else ranks.shape[1] / 2):
        return True
    # Recordings that each have an offset of their own, or slow drift under noise.
    classes = labels if label.has_classes else np.zeros(len(order), np.intp)
    return bool(
        has_runs
        and _find_autocorrelated(ranks, [classes, *(each[order] for each in categories)]).mean() >= 0.5
    )


def has_time_order(table: SampleTable) -> bool:
    """Whether the table is a log, or interleaves the logs of a few sources that a column names."""
    row_count, label = len(table.rows), table.label
    if row_count < _MIN_ROWS:
        return False
    columns = [each for each in table.columns if 1 < each.distinct_count <= _MAX_CATEGORIES]
    categories = [table.get_codes(each) for each in columns[:_MAX_CATEGORY_COLUMNS]]
    rows = np.arange(row_count)
    if _is_log(table, rows, categories, any(has_sorted_times(each) for each in table.columns)):
        return True
    if label.compare_rows(rows[:-1], rows[1:]) >= _WEAK:
        return False
    if (times := parse_sample_times(table.columns)) is not None:  # The rows of a log may have been shuffled.
        order = times[table.rows].argsort(kind="stable")
        if label.compare_rows(order[:-1], order[1:]) >= _WEAK:
            return True
    orders = (each.argsort(kind="stable") for each in categories if np.diff(each).astype(bool).mean() > 0.4)
    return any(
        label.compare_rows(order[:-1], order[1:]) >= _STRONG and _is_log(table, order, categories, False)
        for order in orders
    )
