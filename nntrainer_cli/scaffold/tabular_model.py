"""The layers and the training for a table whose rows are samples. benchmarks/tables.py measures these choices."""

import math

from nntrainer_cli.config.values import Dims
from nntrainer_cli.scaffold import networks
from nntrainer_cli.scaffold.labels import Head
from nntrainer_cli.scaffold.table_job import Job
from nntrainer_cli.scaffold.template import ModelTemplate, Noted
from nntrainer_cli.scaffold.training import add_training

#: The batch size and the width of the hidden layers, by the number of rows from which they apply.
_SIZES_BY_ROW_COUNT = {0: (16, 64), 150: (32, 64), 300: (64, 64), 20_000: (128, 96), 200_000: (256, 128)}
_HIDDEN_LAYER_COUNT = 3
#: An ensemble has as many members as keep a run's forward passes within so many multiplications.
_MIN_MEMBERS, _MAX_MEMBERS, _MAX_MULTIPLICATIONS = 2, 8, 4e10
#: From this divisor of `networks.SIZES` on, the model is no ensemble, which needs fewer kernels.
_PLAIN_DIVISOR = 4
#: The highest learning rate and the weight decay. A classifier overfits sooner.
_REGRESSION_OPTIMIZER, _CLASSIFICATION_OPTIMIZER = (0.01, 0.1), (0.005, 0.3)
#: An Adam update moves a unit in proportion to its inputs, so their number times the rate is bounded.
_MIN_RATE, _MAX_RATE_TIMES_INPUTS = 0.002, 2.0
#: With fewer rows, a regression's validation loss is mostly noise, and would select an epoch that has not converged.
_NOISY_VALIDATION_ROW_COUNT = 5000
#: Label smoothing is at most the first, and adds to a class at most the second times its share of the rows.
_MAX_SMOOTHING, _MAX_RELATIVE_SMOOTHING = 0.02, 0.05


def _choose_smoothing(head: Head) -> float:
    """Return 0 unless `head` has classes."""
    if not head.classes:
        return 0.0
    counts = head.columns[0].values.values()
    rarest_share = min(counts) / sum(counts)
    return round(min(_MAX_SMOOTHING, _MAX_RELATIVE_SMOOTHING * rarest_share * len(head.classes)), 3)


def _add_ensemble(template: ModelTemplate, member_count: int, width: int) -> None:
    members = Noted(member_count, "each sees the inputs at its own scales")
    template.add("members", type="member_scale", members=members)
    for number in range(1, _HIDDEN_LAYER_COUNT + 1):
        template.add(f"hidden{number}", type="fully_connected", unit=width, activation="relu")
        template.add(f"drop{number}", type="dropout", dropout_rate=0.05)
    template.add("member_heads", type="member_scale")
    template.add("mean", type=Noted("member_mean", "in training, each member has its own loss"))
    template.decided["model"] = (
        f"an ensemble of {member_count} that shares {_HIDDEN_LAYER_COUNT} dense layers of {width} units"
    )


def add_tabular_model(template: ModelTemplate, job: Job, divisor: int, batch_divisor: int) -> None:
    """`divisor` and `batch_divisor` are an item of `networks.SIZES`."""
    row_count, input_width = job.usable_rows, job.features.width
    batch_size, width = _SIZES_BY_ROW_COUNT[max(each for each in _SIZES_BY_ROW_COUNT if each <= row_count)]
    is_regression = job.heads[0].is_regression
    max_rate, weight_decay = _REGRESSION_OPTIMIZER if is_regression else _CLASSIFICATION_OPTIMIZER
    rate = min(max(_MAX_RATE_TIMES_INPUTS / input_width, _MIN_RATE), max_rate)
    add_training(
        template,
        row_count,
        batch_size // batch_divisor,
        job.output.loss,
        rate=round(rate / math.sqrt(batch_divisor), 4),
        updates=batch_divisor * min(max(20 * math.isqrt(row_count), 1500), 8000),
        epochs=(3, 60),
        weight_decay=weight_decay,
    )
    template.add("Model", label_smoothing=min(map(_choose_smoothing, job.heads)) or None)
    epoch_count = int(template.sections["Model"]["epochs"])
    if not is_regression:
        template.add("Model", monitor=Noted("loss", "less noisy than the accuracy"))
    elif row_count < _NOISY_VALIDATION_ROW_COUNT and not any(head.classes for head in job.heads):
        template.add(
            "Model", early_stopping_start=Noted(epoch_count // 2, "earlier epochs win only by chance")
        )
    networks.add_input(template, Dims(1, 1, input_width))
    if divisor >= _PLAIN_DIVISOR:
        networks.add_dense(template, job.output, row_count, divisor)
        return
    member_cost = row_count * epoch_count * width * (input_width + (_HIDDEN_LAYER_COUNT - 1) * width)
    member_count = max(int(_MAX_MULTIPLICATIONS / member_cost), _MIN_MEMBERS)
    _add_ensemble(template, min(member_count, _MAX_MEMBERS // divisor), width // divisor)
    if input_width < row_count:  # Otherwise a linear map would fit the noise.
        template.add("both", type="concat", input_layers=Noted("input, mean", "a straight path"), axis=3)
        template.decided["model"] += ", beside a linear path"
    networks.add_output(template, job.output, weight_initializer="zeros")
