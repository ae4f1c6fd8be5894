"""The cycles of a column: finding a period, and finding that a label with a trend has no yearly one."""

import numpy as np

from nntrainer_cli.data.features.datetime import CYCLES
from nntrainer_cli.data.times import parse_times
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.columns import Features, written_name
from nntrainer_cli.scaffold.profiling.column_profile import ColumnMetadata
from nntrainer_cli.scaffold.profiling.sample_statistics import compute_intraclass_correlations, encode_values
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile

_MONTH_COUNT, _MIN_ROWS = 12, 64
#: The share of the label's variance that a linear trend must explain.
_MIN_TREND_SHARE = 0.5
#: Without a season, the F statistic of the months exceeds this in under 1% of tables.
_MAX_F_STATISTIC = 2.5
#: Values that are a period apart differ by less than this fraction of the most that they do at a shorter lag.
_MAX_PERIOD_RATIO = 0.7
_MIN_PAIRS = 32


def find_period(column: ColumnMetadata, profile: TableProfile, max_period: int) -> int:
    """Return the rows in a cycle of the numbers in `column`, or 1 if they have none of at most `max_period`."""
    values, rows = column.parse_sample(), profile.sample.row_indices
    spreads = []
    for lag in range(1, min(max_period + 1, len(values) // 3) + 1):
        changes = (values[lag:] - values[:-lag])[rows[lag:] - rows[:-lag] == lag]
        if len(changes := changes[~np.isnan(changes)]) < _MIN_PAIRS:
            break
        spreads.append(np.abs(changes - changes.mean()).mean())
    rounding = 1e-9 * np.abs(np.nan_to_num(values)).max()
    minima = {
        lag: spreads[lag - 1]
        for lag in range(2, len(spreads))
        if spreads[lag - 1] <= min(spreads[lag - 2], spreads[lag])
        and spreads[lag - 1] + rounding < _MAX_PERIOD_RATIO * max(spreads[:lag])
    }
    # A multiple of the period fits about as well as the period.
    limit = min(minima.values(), default=0) + 0.1 * max(spreads, default=0)
    return next((lag for lag, spread in minima.items() if spread <= limit), 1)


def _is_trend_without_season(days: Array, labels: Array) -> bool:
    is_present = ~np.isnan(days + labels)
    days, labels = days[is_present], labels[is_present]
    if len(days) < _MIN_ROWS or not np.ptp(days):
        return False
    centred = days - days.mean()
    residuals = labels - labels.mean() - centred * (centred * labels).sum() / (centred**2).sum()
    if residuals.var() >= (1 - _MIN_TREND_SHARE) * labels.var():
        return False
    months = encode_values(np.floor(days / CYCLES["year"] % 1 * _MONTH_COUNT))
    correlation = compute_intraclass_correlations(residuals[:, None], months)[0]
    return bool(correlation * len(days) < (_MAX_F_STATISTIC - 1) * months.max() * (1 - correlation))


def remove_absent_seasons(features: Features, labels: list[ColumnMetadata]) -> None:
    """Remove `year` from each of `features.dates` along which all `labels` have a trend and no season.

    With few years of training rows, a network fits part of the trend with that cycle, and then extrapolates badly.
    """
    for column in features.profile.columns:
        parts = features.dates.get(written_name(column.name), [])
        if {"trend", "year"} <= set(parts):
            days = parse_times(column.sample, features.date_order).local_days
            if all(_is_trend_without_season(days, label.parse_sample()) for label in labels):
                parts.remove("year")
