"""The features of a trained model, for callers that have no file: exporters, and `Model` on arrays."""

from pathlib import Path

from nntrainer_cli.data.features.array import ArrayFeature
from nntrainer_cli.data.features.feature import Feature
from nntrainer_cli.data.features.transforms import Destandardize, ModelTransforms, Standardize
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.data.sections.data_sections import DataSections
from nntrainer_cli.data.sections.section import create_scaling
from nntrainer_cli.errors import InputError

#: The stored keys that the transforms implement, apart from the `edges` of `bins`.
TRANSFORM_KEYS = (
    *("categories", "bins", "dates", "flag_missing", "fill"),
    *("scale", "mean", "std", "label_mean", "label_std"),
)


def has_file_columns(stored: Preprocessing) -> bool:
    return bool(stored.get_input("image").get("pictures") or stored.get_input("audio").get("sounds"))


def get_label_columns(stored: Preprocessing) -> tuple[str, ...]:
    """Return the columns in which a row holds its own sample's first label. Empty if the model read no table."""
    head = stored.get_head()
    if head.get("horizon"):
        raise InputError("pass the labels too: a forecast's lie after its rows")
    return tuple(head.get("label", ()))


def _create_inputs(sections: DataSections, stored: Preprocessing) -> list[Feature]:
    signature, has_features = sections.signature, bool(stored.get_input("table").get("features"))
    is_mixed = has_file_columns(stored) or (has_features and stored.get_input("text").get("text"))
    if is_mixed or (has_features and len(signature.inputs) == 1):
        from nntrainer_cli.data.sections.table import TableSection

        if is_mixed and sections.type_of(Path("-")) not in ("files", "sentences"):
            raise InputError(
                f"{stored.origin} was trained on a table of files; keep its [train_set] in the model"
            )
        section = sections.create_section_for(Path("-"), stored)
        if isinstance(section, TableSection):
            return list(map(section.create_inputs().__getitem__, signature.inputs))
    keys = stored.get_input("array")
    return [
        ArrayFeature(dims, create_scaling(signature, name, keys)) for name, dims in signature.inputs.items()
    ]


def get_model_transforms(sections: DataSections, stored: Preprocessing) -> ModelTransforms:
    """Return the transforms that `stored` defines for the model of `sections`."""
    inputs = [feature.get_transforms() for feature in _create_inputs(sections, stored)]
    if len(inputs) > 1:  # An exported model with several inputs takes a table's columns already encoded.
        inputs = [transforms[-1:] for transforms in inputs]
    head = stored.get_head()
    std = head.get("label_std", ())
    mean = head.get("label_mean") or (0.0,) if std else ()
    labels = tuple(
        (Standardize(dims) if index else Standardize(dims, 1.0, mean, std),)
        for index, dims in enumerate(sections.signature.labels.values())
    )
    return ModelTransforms(tuple(inputs), labels, (Destandardize(mean, std),) if std else ())
