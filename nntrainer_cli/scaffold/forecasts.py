"""`init` for forecasts."""

import math
from dataclasses import replace

from nntrainer_cli.config.values import Dims
from nntrainer_cli.data.clock import TimeStep
from nntrainer_cli.errors import InputError
from nntrainer_cli.scaffold import networks
from nntrainer_cli.scaffold.profiling.table_profile import TableProfile, profile_table
from nntrainer_cli.scaffold.seasonality import find_period
from nntrainer_cli.scaffold.table_job import Job, tables_of
from nntrainer_cli.scaffold.template import ModelTemplate, Noted, listed
from nntrainer_cli.scaffold.training import VALID_SHARE, add_training

_QUANTILES = (0.1, 0.5, 0.9)
#: The usual cycle for each range of days from one row to the next.
_SEASONS = ((0.9, 1.1, 7), (6, 8, 52), (27, 32, 12), (85, 95, 4))
_MIN_WINDOW, _MAX_WINDOW = 12, 336
#: On fewer rows, a network that is trained for long fits the few validation windows, and harms the linear forecast.
_MIN_NETWORK_ROWS = 600
#: The values of a window, those of its labels, and those that the model reads of the covariates.
_MAX_WINDOW_VALUES, _MAX_LABEL_VALUES, _MAX_COVARIATE_VALUES = 8192, 1200, 240


def _count_series_rows(profile: TableProfile) -> int:
    return profile.rows // max(profile.files, profile.groups)


def _find_season(job: Job) -> int:
    """Return the rows in a cycle: by the clock if it implies one, and else by the first label."""
    if job.profile.keys.season:
        return job.profile.keys.season
    clock, row_count = job.features.clock, 0.0
    step = TimeStep(clock.step) if clock and clock.step else None
    if step and step.unit == "business day":
        row_count = 5 / step.count
    elif step and not step.unit:  # Years, as in 1990.25.
        row_count = 1 / step.size if round(1 / step.size) in (4, 7, 12, 24, 52) else 0
    elif clock and (days := clock.step_days) and not (step and step.hours):
        row_count = next((season for low, high, season in _SEASONS if low <= days <= high), 1 / days)
    if 2 <= round(row_count) <= _MAX_WINDOW:
        return round(row_count)
    return 1 if job.classes else find_period(job.profile.required[0], job.profile, _MAX_WINDOW // 2)


def _find_window(job: Job, season: int, horizon: int) -> int:
    """Several cycles, as far as each set's series are long enough."""
    row_count, cycle_count = (
        _count_series_rows(job.profile),
        1 if job.classes else 7 if season % 24 == 0 else 4,
    )
    shortest = max(season + 1, _MIN_WINDOW)
    by_size = min(_MAX_WINDOW_VALUES // job.features.width, _MAX_LABEL_VALUES // len(job.profile.required))
    by_rows = max(row_count // 4, min(shortest, (row_count - 2 * horizon) // 2))
    window = min(
        max(cycle_count * season, 2 * horizon, _MIN_WINDOW), _MAX_WINDOW, max(by_size, shortest), by_rows
    )
    for pattern in (pattern for name, pattern in job.sets.items() if name != "train"):
        profile = profile_table(tables_of(pattern), job.profile.keys, [], job.request.group)
        spare_count = _count_series_rows(profile) - horizon
        window = min(window, max(spare_count // 2, min(shortest, spare_count)))
    if clock := job.features.clock:  # Long gaps may leave only shorter windows.
        (trial := replace(clock)).drop_sparse_step(max(1, window), horizon)
        window = window if trial.step == clock.step else min(window, max(shortest, 2 * horizon))
    return max(1, window)


def choose_window(job: Job, season: int) -> None:
    """Set `job.window`, and keep the clock's step only if its gaps leave enough such windows."""
    horizon = job.request.horizon or 1
    job.window = job.request.window or _find_window(job, season, horizon)
    if job.features.clock:
        job.features.clock.drop_sparse_step(job.window, horizon)


def _add_linear_forecast(template: ModelTemplate, job: Job, season: int, divisor: int) -> None:
    request, features, label_count = job.request, job.features, job.output.units
    covariate_count, horizon = len(features.numbers) - label_count, request.horizon or 1
    quantiles = _QUANTILES if request.first_step else (0.5,)
    step_count = horizon - (request.first_step or horizon) + 1
    lag_count = max(1, min(24, _MAX_COVARIATE_VALUES // max(1, len(features.numbers) - 1)) // divisor)
    networks.add_input(template, Dims(1, job.window, features.width), "1:window:inputs")
    template.add(
        "linear",
        type=Noted("linear_forecast", "fitted by ridge regression before the first epoch"),
        horizon=horizon,
        first_step=request.first_step,
        season=season,
        labels=label_count,
        covariates=Noted(covariate_count or None, "the columns of numbers after the labels"),
        lags=Noted(lag_count if len(features.numbers) > 1 else None, "their rows that it reads"),
        epsilon=Noted(1 if job.window < 4 else None, "so few rows have no useful deviation"),
    )
    width = 128 // divisor
    for number in (1, 2):
        template.add(f"hidden{number}", type="fully_connected", unit=width, activation="relu")
        template.add(f"drop{number}", type="dropout", dropout_rate=0.1)
    unit_count = step_count * len(quantiles) * label_count
    networks.add_output(template, networks.Output(unit_count, None), weight_initializer="zeros")
    template.add(
        "forecast",
        type="quantile_forecast",
        input_layers=Noted("output, linear(1), linear(2)", "the network corrects the linear forecast"),
        quantiles=Noted(listed(quantiles), "[output] has a unit for each step, quantile and label"),
    )
    template.decided["model"] = f"a linear map of the window, corrected by two dense layers of {width} units"


def _create_template(job: Job, season: int) -> ModelTemplate:
    request, name, horizon = job.request, job.label_names, job.request.horizon or 1
    steps = f"{request.first_step} to {horizon} rows" if request.first_step else f"{horizon} row(s)"
    keys: dict[str, object] = {
        "window": Noted(job.window, "rows that it looks at"),
        "horizon": Noted(horizon, "rows from the last of those to the forecast"),
        "first_step": Noted(request.first_step, "it forecasts every step from this one"),
        "season": Noted(None if job.classes else season, "rows in a cycle, for the baselines of eval"),
    }
    row_count = _count_series_rows(job.profile)
    share = max(VALID_SHARE, math.ceil(100 * (horizon + horizon // 4) / row_count) / 100)
    if "valid" not in job.sets:
        if share > 0.5:
            raise InputError(
                f"--horizon {horizon}: a series has about {row_count} rows, which are too few to train and to "
                f"validate on; expected at most {max(1, 2 * row_count // 5 - 1)}"
            )
        keys["valid_split"] = share
    template = job.template(
        f"Forecasts {name} from {request.data_name}.",
        f"forecast {name}, {steps} ahead, from the {job.window} rows up to now",
        **keys,
    )
    if "valid" not in job.sets:
        template.decided["validation"] = f"the latest {share:.0%} of the rows"
    if season > 1:
        template.decided["season"] = f"{season} rows"
    return template


def create_template(job: Job, divisor: int, batch_divisor: int) -> ModelTemplate:
    request, features, horizon = job.request, job.features, job.request.horizon or 1
    if job.classes and request.first_step:
        raise InputError(
            f"--horizon {request.first_step}..{horizon}: '{job.label_names}' holds classes, of which a model "
            f"forecasts one step; use --horizon {horizon}"
        )
    choose_window(job, season := _find_season(job))
    if not job.classes:  # The labels are the first numbers.
        features.names.sort(key=lambda name: name not in features.numbers)
    template, row_count = _create_template(job, season), job.profile.rows
    if job.classes:
        add_training(template, row_count, 32 // batch_divisor, "cross", 0.002, weight_decay=0.3)
        size = job.window * features.width
        networks.add_input(template, Dims(1, 1, size), f"{job.window} rows of {features.width} inputs")
        networks.add_dense(template, job.output, row_count, 2 * divisor)
        return template
    batch_size = (32 if row_count < 8000 else 64) // batch_divisor
    rate, max_epochs = (0.001, 120) if row_count >= _MIN_NETWORK_ROWS else (0.0002, 20)
    add_training(template, row_count, batch_size, "", rate, 4000, (2, max_epochs), weight_decay=0.3)
    _add_linear_forecast(template, job, season, divisor)
    return template
