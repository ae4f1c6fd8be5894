"""Features: one for each column type. A feature parses, fits, validates and encodes one input or one label."""

from typing import Any

from nntrainer_cli.system.lazy import import_member

#: The feature of each column type. Only the module of a type in use is imported.
FEATURES = {
    "category": "category:CategoryFeature",
    "datetime": "datetime:DatetimeFeature",
    "text": "text:TextFeature",
    "text_pair": "text_pair:TextPairFeature",
    "separate_texts": "text_pair:SeparateTextsFeature",
    "text_ids": "text_pair:TextIdsFeature",
    "mask": "mask:MaskFeature",
    "boxes": "boxes:BoxFeature",
    "flag": "flag:FlagFeature",
}


def create_feature(column_type: str, /, *arguments: Any, **options: Any) -> Any:
    return import_member(__name__, FEATURES[column_type])(*arguments, **options)
