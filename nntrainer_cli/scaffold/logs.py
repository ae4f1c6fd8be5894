"""`init` for anomalies in a table."""

from nntrainer_cli.config.values import Dims
from nntrainer_cli.scaffold import networks
from nntrainer_cli.scaffold.columns import Features, written_name
from nntrainer_cli.scaffold.profiling.column_names import is_code_name, is_id_name
from nntrainer_cli.scaffold.profiling.time_columns import has_date_name
from nntrainer_cli.scaffold.seasonality import find_period
from nntrainer_cli.scaffold.table_job import Job
from nntrainer_cli.scaffold.template import ModelTemplate, Noted
from nntrainer_cli.scaffold.training import VALID_SHARE, add_training

_FALSE_ALARM_RATES = (0.01, 0.02, 0.05, 0.1)
#: The bounds on the window of a column that oscillates, and the longest period and the most columns that are examined.
_MIN_WINDOW, _MAX_WINDOW, _MAX_PERIOD, _MAX_COLUMNS = 16, 64, 100, 32
#: A constant column of text is watched only if it reads as a state. Any other is taken for a name.
_STATES = ("false", "true", "no", "yes", "off", "on", "normal", "ok", "good", "healthy", "running")


def choose_false_alarm_rate(valid_count: float) -> Noted:
    """The validation set must be large enough to show the rate, with a margin for an uneven split."""
    rate = next((rate for rate in _FALSE_ALARM_RATES if rate * valid_count >= 2), 0.2)
    return Noted(rate, "the share of normal samples that may score above the threshold")


def find_signal_window(job: Job) -> int | None:
    """Return a window of two periods if a column oscillates, since single rows cannot show a change of frequency."""
    columns = [each for each in job.profile.columns if written_name(each.name) in job.features.numbers]
    periods = ((each, find_period(each, job.profile, _MAX_PERIOD)) for each in columns[:_MAX_COLUMNS])
    # Integers that repeat exactly are a counter, such as the hour.
    signals = (
        period for each, period in periods if not each.numbers.whole or each.distinct_count > 2 * period
    )
    if (period := max(signals, default=1)) == 1:
        return None
    window = min(max(2 * period, _MIN_WINDOW), _MAX_WINDOW)
    series_count = max(job.profile.files, job.profile.groups)
    return window if job.usable_rows >= window * max(10, 2 * series_count) else None


def watch_silent_sensors(features: Features) -> None:
    """Add the columns that are constant in normal data, and an indicator for each number that may go missing."""
    for column in features.profile.columns:
        name = written_name(column.name)
        is_identifier = is_id_name(name) or is_code_name(name) or has_date_name(column)
        if features.left_out.get(column.name) != "which is constant" or is_identifier:
            continue
        if features.holds_numbers(column):
            features.add_quantity(column)
            features.numbers.append(name)
        elif all(text.strip().casefold() in _STATES for text in column.values):
            features.categories[name] = 1
        else:
            continue
        del features.left_out[column.name]
        features.use(name, column)
    features.flagged = list(features.numbers)


def anomalies(job: Job, divisor: int, batch_divisor: int) -> ModelTemplate:
    window, size = job.window, job.window * job.features.width
    stride = max(1, min(window // 4, job.profile.rows // 4000))
    samples = job.usable_rows // stride
    rate = choose_false_alarm_rate(VALID_SHARE * samples)
    template = job.template(
        f"Finds what is unlike the normal rows of {job.request.data_name}.",
        f"find anomalies among {f'windows of {window} rows' if window > 1 else 'single rows (see --window)'}, "
        f"with false alarms on {rate.value:.0%} of the normal ones",
        **({"window": window, "stride": stride} if window > 1 else {}),
        false_alarm_rate=rate,
        normalize=Noted("strict", "a constant that changes, or a missing reading, scores high"),
    )
    template.decided.pop("with gaps", None)
    add_training(template, samples, 32 // batch_divisor, "mse", updates=4000, epochs=(8, 100))
    networks.add_input(template, Dims(1, 1, size))
    narrow, wide = max(1, min((size - window * len(job.features.flagged)) // 3, 16)), 64 // divisor
    template.add("encode", type="fully_connected", unit=wide, activation="tanh")
    template.add(
        "narrow", type="fully_connected", unit=Noted(narrow, "too few to pass on what it has not seen")
    )
    template.add("decode", type="fully_connected", unit=wide, activation="tanh")
    networks.add_output(template, networks.Output(size, None), weight_initializer="zeros")
    template.decided["model"] = f"an autoencoder through {narrow} value(s)"
    return template
