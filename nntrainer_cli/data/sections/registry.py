"""The types of data section."""

from nntrainer_cli.config.registry import Registry
from nntrainer_cli.data.sections.section import DataSection

SECTIONS: Registry[DataSection] = Registry("data")
register_section = SECTIONS.register
#: The module of each type. Only that of a type in use is imported.
_MODULES = {
    "file": "raw",
    "numpy": "npy",
    "idx": "idx",
    "images": "images",
    "masks": "masks",
    "boxes": "boxes",
    "sound": "sound",
    "csv": "table",
    "files": "file_table",
    "sentences": "sentences",
    "tags": "tags",
    "text": "text",
}
SECTIONS.set_package("nntrainer_cli.data.sections", _MODULES)
