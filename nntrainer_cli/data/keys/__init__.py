"""The INI keys of each feature, and its stored state. Reading a weight file needs these, and no feature's code."""

from nntrainer_cli.data.keys import common, media, table, table_inputs, tags  # noqa: F401  (They fill FIELDS.)
from nntrainer_cli.data.keys.stored import FIELDS

__all__ = ["FIELDS"]
