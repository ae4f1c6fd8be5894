"""A language model, whose label is the next token. Its loss is the mean over the supervised tokens."""

import math
from collections.abc import Sequence
from typing import Any

from nntrainer_cli.tasks.metrics.metric import Metric, Scalar, Totals
from nntrainer_cli.tasks.task import Task


class Perplexity(Metric):
    """e to the power of the loss."""

    scalars = (Scalar("tokens", "tokens", "d"), Scalar("perplexity", "perplexity", goal="min"))
    reads_outputs = False

    def compute(self, totals: Totals) -> dict[str, Any]:
        perplexity = math.exp(totals.loss) if totals.loss < 700 else math.inf
        return {"tokens": int(totals.counters["tokens"]), "perplexity": perplexity}


class CausalLanguageModel(Task):
    def create_metrics(self) -> Sequence[Metric]:
        return (Perplexity(),)
