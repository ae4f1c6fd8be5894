"""A trial's validation result, with its uncertainty, and whether one result is evidence against another."""

import math
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.runtime.metrics import UNDEFINED, MetricAccumulator, MetricCollection, Metrics
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system.memory_estimate import MemoryOverhead
from nntrainer_cli.tasks.monitor import select_validation_metrics
from nntrainer_cli.training.batching import create_batcher
from nntrainer_cli.training.data_loader import Samples
from nntrainer_cli.training.loop import Observer
from nntrainer_cli.training.monitor import Monitor
from nntrainer_cli.training.trainer import Trainer

#: A single validation set is scored in this many blocks of consecutive samples, which may be correlated within.
BLOCK_COUNT = 8
#: The rest of a metric's memory is for computing its result, which one collection does at a time.
_MAX_STATE_BYTES = 256 << 10


class Score(NamedTuple):
    #: The ranking metric, negated if higher is better.
    error: float
    #: Estimates of `error` that are about independent: one for each fold, or the jackknife's for each block.
    estimates: Sequence[float]
    sample_count: int
    #: The accuracy, if that selects epochs while the loss ranks trials. Otherwise 0.
    accuracy: float = 0.0


def combine_scores(scores: Sequence[Score]) -> Score:
    """Return the score over the samples of all folds."""
    sample_count = sum(each.sample_count for each in scores)
    return Score(
        sum(each.error * each.sample_count for each in scores) / sample_count,
        list(chain.from_iterable(each.estimates for each in scores)),
        sample_count,
        sum(each.accuracy * each.sample_count for each in scores) / sample_count,
    )


def is_significantly_better(score: Score, reference: Score, standard_errors: float) -> bool:
    """Compare paired estimates on the same samples. A gain in loss must not cost a standard error of accuracy."""
    gains = [old - new for old, new in zip(reference.estimates, score.estimates, strict=True)]
    if len(gains) < 2 or score.error >= reference.error:
        return False
    mean = sum(gains) / len(gains)
    variance = sum((gain - mean) ** 2 for gain in gains) / (len(gains) - 1) / len(gains)
    tolerance = math.sqrt(reference.accuracy * max(0.0, 1 - reference.accuracy) / reference.sample_count)
    return mean > standard_errors * math.sqrt(variance) and score.accuracy >= reference.accuracy - tolerance


def get_error(metrics: Metrics) -> float:
    """Return what early stopping minimizes. The loss stands in for a monitored metric that is undefined."""
    return metrics.loss if metrics.stopping_loss == -UNDEFINED else metrics.stopping_loss


def estimate_scoring_memory(model: CompiledModel) -> MemoryOverhead:
    metrics = (metric for task in model.tasks for metric in select_validation_metrics(task, model.monitored))
    return MemoryOverhead(
        "scores", BLOCK_COUNT * sum(min(metric.estimate_memory(), _MAX_STATE_BYTES) for metric in metrics)
    )


def score_samples(
    run: Run, monitor: Monitor, samples: Samples, positions: range, block_count: int, observer: Observer
) -> Score:
    """Validate `run` on the `samples` at `positions`, in at most `block_count` blocks."""
    trainer, block_count = Trainer(create_batcher(run)), min(block_count, len(positions))
    bounds = (len(positions) * index // block_count for index in range(block_count + 1))
    blocks: list[tuple[MetricAccumulator, MetricCollection]] = []
    for start, stop in pairwise(bounds):
        accumulator, collection = MetricAccumulator(), monitor.create_collection()
        for totals in trainer.evaluate("valid", samples, positions[start:stop], collection):
            accumulator.merge(totals)
            observer.batch_done(None)
        blocks.append((accumulator, collection))

    def summarize_blocks(left_out: int | None) -> Metrics:
        accumulator, collection = MetricAccumulator(), monitor.create_collection()
        for index, (block_accumulator, block_collection) in enumerate(blocks):
            if index != left_out:
                accumulator.merge(block_accumulator)
                for metric, other in zip(
                    *(chain(*each.metrics.values()) for each in (collection, block_collection)), strict=True
                ):
                    if metric.reads_outputs:
                        metric.merge(other)
        return monitor.summarize_pass(accumulator, collection)

    metrics = summarize_blocks(None)
    error = get_error(metrics)
    partial_errors = (
        get_error(summarize_blocks(index)) if block_count > 1 else 0.0 for index in range(block_count)
    )
    estimates = [block_count * error - (block_count - 1) * each for each in partial_errors]
    return Score(error, estimates, len(positions), 0.0 if run.plan.model.monitored else metrics.merit[0])
