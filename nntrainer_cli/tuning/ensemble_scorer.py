"""Scoring and calibrating an ensemble from its members' stored outputs, through a model that has only the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Dataset, Preprocessing
from nntrainer_cli.engines.target import Target
from nntrainer_cli.jobs.calibration import create_calibrator
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.jobs.train import set_class_weights
from nntrainer_cli.jobs.workloads import plain_workload
from nntrainer_cli.memory.plan import MemoryOptions, make_plan
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.tasks.monitor import find_monitored
from nntrainer_cli.training.loop import Observer
from nntrainer_cli.training.monitor import Monitor
from nntrainer_cli.tuning.ensemble import create_loss_sections, get_head_name
from nntrainer_cli.tuning.outputs import AveragedOutputs
from nntrainer_cli.tuning.scoring import BLOCK_COUNT, Score, combine_scores, score_samples
from nntrainer_cli.tuning.sections import Sections, compile_sections, set_key

#: The values in a batch of outputs.
_BATCH_VALUES = 1 << 13


def _compile_loss(model: CompiledModel, sections: Sections) -> CompiledModel:
    dims, head = model.graph.labels[0].input_dims[0], get_head_name(model)
    own = {"model": sections["model"].only("loss", "label_smoothing", "class_weights")}
    own |= create_loss_sections(model, sections, "input")
    set_key(own, head, "input_shape", dims)
    set_key(own, "model", "batch_size", min(512, max(1, _BATCH_VALUES // dims.size)))
    return replace(compile_sections(model.file.path, own), tasks=model.tasks, monitored=model.monitored)


class EnsembleScorer:
    """`folds` has the sets of each fold of `model`. With `is_only_fold`, its validation set is scored in blocks."""

    def __init__(
        self,
        model: CompiledModel,
        sections: Sections,
        folds: Sequence[Mapping[str, Dataset]],
        is_only_fold: bool,
        preprocessing: Preprocessing,
        target: Target,
    ) -> None:
        self._outputs = AveragedOutputs([sets["valid"] for sets in folds])
        self._block_count = BLOCK_COUNT if is_only_fold else 1
        tasks = model.bind_tasks(preprocessing, list(folds[0].values()))
        self._monitor = Monitor(tasks, find_monitored(tasks, model.settings))
        loss = _compile_loss(model, sections)
        dense_labels = loss.signature.class_labels.intersection(
            compress(loss.signature.labels, self._outputs.dense_labels())
        )
        workload = replace(
            plain_workload(loss, "eval", "score"), smaller_batches=8, dense_labels=dense_labels
        )
        self._run = Run(make_plan(loss, workload, target, MemoryOptions()))
        self._run.preprocessing = preprocessing
        set_class_weights(self._run, folds[0]["train"])

    def score_ensemble(self, paths: Sequence[Sequence[Path]]) -> Score:
        """`paths` has, for each fold, the outputs of the members that were validated on it."""
        self._outputs.paths = list(paths)
        return combine_scores(
            [
                score_samples(
                    self._run, self._monitor, self._outputs, positions, self._block_count, Observer()
                )
                for positions in self._outputs.positions
            ]
        )

    def calibrate_ensemble(self, paths: Sequence[Sequence[Path]]) -> Preprocessing:
        """Return the preprocessing, with what the task fits on the outputs of all folds."""
        self._outputs.paths = list(paths)
        if any(task.needs_calibration for task in self._run.plan.model.tasks):
            create_calibrator(self._run, self._outputs)()
        return get_preprocessing(self._run)
