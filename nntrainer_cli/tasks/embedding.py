"""An output that takes no label."""

from nntrainer_cli.tasks.task import Task


class Embedding(Task):
    """A vector of features. It has no metrics and no columns, and is reported as it is."""
