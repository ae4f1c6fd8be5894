"""The keys of every data section, and of arrays and their labels."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from nntrainer_cli.config.properties import prop
from nntrainer_cli.config.values import ValueType, parse_float
from nntrainer_cli.data.keys.stored import HEAD, SOURCE, Stored, are_positive

_SCALING, _LATER_HEADS = Stored("array", "statistics"), Stored("later_heads", "classes")


def _parse_factor(text: str) -> float:
    numerator, slash, denominator = (part.strip() for part in text.partition("/"))
    divisor = parse_float(denominator) if slash else 1.0
    if not divisor or not 1e-37 < abs(parse_float(numerator) / divisor) < 3.4e38:
        raise ValueError("expected a factor other than 0, such as 0.5 or 1/255")
    return parse_float(numerator) / divisor


Factor = Annotated[float, ValueType("float or fraction", _parse_factor)]


class CommonKeys:
    #: The keys that describe the file format. They pass between sections of one type, and are not stored.
    format_keys: ClassVar[tuple[str, ...]] = ()
    #: The keys that have an effect only in [train_set].
    training_keys: ClassVar[tuple[str, ...]] = ("valid_split", "drop_last", "flip", "shift", "refit")

    path: Path = prop(doc="The data file.")
    classes: tuple[str, ...] = HEAD.prop((), doc="The class names, in the order of the model's outputs.")
    head_classes: tuple[str, ...] = _LATER_HEADS.prop(
        (),
        doc="The same for the heads after the first, each led by its head's name: `size:small, size:large`.",
    )
    scale: tuple[Factor, ...] = _SCALING.prop(
        (),
        unapplied=(),
        doc="Multiplies the input, as in `1/255`. One factor for all inputs, or one for each.",
    )
    mean: tuple[float, ...] = _SCALING.prop(
        (),
        unapplied=(),
        doc="Subtracted from the first input after `scale`: one number, or one per channel or column.",
    )
    std: tuple[float, ...] = _SCALING.prop(
        (), are_positive, unapplied=(), min=1e-30, doc="Divides the first input after `mean`; likewise."
    )
    refit: tuple[Literal["statistics", "columns", "classes"], ...] = prop(
        (), doc="Training from weights takes these from this section and its data, not from the weight file."
    )
    valid_split: float | None = prop(
        None,
        above=0,
        below=1,
        doc="Hold out this fraction of the training set for validation, class by class. Copies stay on one side.",
    )
    flip: bool = prop(
        False,
        doc="Mirror half of the training images left to right, redrawn each epoch, with any label of that shape.",
    )
    shift: int = prop(
        0, min=0, doc="Move each training image by up to this many pixels each way, repeating its edge."
    )
    drop_last: bool = prop(
        False, doc="Leave out the last training batch if it is not full, as NNTrainer does."
    )
    buffer_size: int | None = prop(
        None, min=1, doc="A value above 1 prefetches even a large batch. It changes no result."
    )


class LabelScaling:
    """The statistics of a regression's first label."""

    label_mean: tuple[float, ...] = HEAD.field()
    label_std: tuple[float, ...] = HEAD.field(are_positive)


class AnomalyKeys:
    false_alarm_rate: float | None = HEAD.prop(
        None,
        lambda rate: 0 < rate < 1,
        above=0,
        below=1,
        doc="Find anomalies by their reconstruction error. This fraction of normal validation samples raises an alarm.",
    )


class ArrayKeys(LabelScaling):
    layout: Literal["NCHW", "NHWC"] | None = SOURCE.prop(
        None, doc="`NHWC` if the file has the channels last. The model's shapes stay channel:height:width."
    )

    label_mean: tuple[float, ...] = prop(
        (), doc="Subtracted from a regression's first label for training: one number, or one for each value."
    )
    label_std: tuple[float, ...] = prop(
        (), min=1e-30, doc="Divides it after that. Errors and predictions are in the label's own units."
    )


class RunState:
    """Fields that no section adopts as its keys."""

    #: The names of the arrays in an archive.
    inputs: tuple[str, ...] = SOURCE.field()
    labels: tuple[str, ...] = SOURCE.field()
    split_seed: Any = Stored("source", "split").field(lambda value: type(value) is int)
    #: Whether the training set had duplicates, which the split kept together.
    split_duplicates: bool = Stored("source", "split").field()
    #: The score above which a sample is an anomaly.
    threshold: float = HEAD.field()
    #: A classifier's `DecisionRule`, and the fields of its `Calibrate`.
    class_thresholds: tuple[float, ...] = HEAD.field(are_positive)
    calibration_scale: float = HEAD.field(lambda value: 0 < value < 1e3)
    calibration_offsets: tuple[float, ...] = HEAD.field()
    calibration_floor: float = HEAD.field(lambda value: 1e-30 < value < 1)
    #: The heads whose classes are not exclusive.
    multi_label: tuple[str, ...] = _LATER_HEADS.field()
