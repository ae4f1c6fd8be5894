"""Turning the trials into the result: one trial's model file, or an ensemble that keeps the limits."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.data import Preprocessing
from nntrainer_cli.errors import InputError, quietly
from nntrainer_cli.formats.atomic import copy_file
from nntrainer_cli.formats.sources import WeightSource, array_source, source_chunks
from nntrainer_cli.formats.weights import open_weights, save_weights, stored_preprocessing
from nntrainer_cli.tuning.ensemble import create_ensemble_sections, get_head_name, get_member_name
from nntrainer_cli.tuning.ensemble_scorer import EnsembleScorer
from nntrainer_cli.tuning.planner import count_weight_bytes
from nntrainer_cli.tuning.request import Sizes
from nntrainer_cli.tuning.scoring import Score
from nntrainer_cli.tuning.search import Trial
from nntrainer_cli.tuning.sections import Sections, compile_sections, set_key
from nntrainer_cli.tuning.selection import Member, list_candidates, select_members
from nntrainer_cli.tuning.session import Session


def _get_sizes(trial: Trial) -> Sizes:
    assert trial.sizes
    return trial.sizes


@dataclass(frozen=True)
class Assembly:
    members: Sequence[Member]
    sections: Sections
    score: Score | None
    weight_bytes: int
    #: Where the members' files are.
    directory: Path
    #: Of an ensemble.
    model: CompiledModel | None = None
    preprocessing: Preprocessing | None = None

    def write_weights(self, path: Path) -> None:
        files = [
            member.trial.create_job(member.fold).get_weights_path(self.directory) for member in self.members
        ]
        if not (self.model and self.preprocessing):
            copy_file(files[0], path)
            return
        is_held_out = np.array([not member.fold for member in self.members], np.float32)
        head, graph = get_head_name(self.model), self.model.graph
        sources: dict[str, WeightSource] = {
            f"{head}:coefficients": array_source(np.ones_like(is_held_out)),
            f"{head}:validation_coefficients": array_source(is_held_out / is_held_out.mean()),
        }
        counters = None
        for index, file in enumerate(open_weights(each, (), "last") for each in files):
            sources |= {get_member_name(index, name): file.source(name) for name in file.tensors}
            counters = counters or file.counters
        record = self.preprocessing.to_record()
        save_weights(
            path, graph, lambda name: source_chunks(sources[name], graph.weights[name].size), record, counters
        )


def assemble_trial(session: Session, trial: Trial, directory: Path) -> Assembly:
    """The network of the first fold is the one that `train` would make of the trial's model file."""
    sections = session.space.create_sections(trial.point)
    score = trial.score if trial.scores else None
    return Assembly([Member(trial, 0)], sections, score, _get_sizes(trial).weight_bytes, directory)


def _gains_from_calibration(model: CompiledModel) -> bool:
    """Whether the outputs of all folds should calibrate it, as they can undo label smoothing. The file may decide."""
    (node,) = model.graph.labels
    is_undecided = "calibrate" in node.layer.properties() and not node.layer.given("calibrate")
    return (
        is_undecided
        and node.input_dims[0].size == node.input_dims[0].width
        and "class_weights" not in node.weights
    )


class _EnsembleBuilder:
    def __init__(self, session: Session, first: Trial, directory: Path) -> None:
        self._session, self._first, self._directory = session, first, directory
        self._plan = session.candidates.plan_point(first.point).plan
        self._model, self._sections = self._plan.model, session.space.create_sections(first.point)
        if len(first.scores) > 1 and _gains_from_calibration(self._model):
            set_key(self._sections, "model", "calibrate", "true")
            self._model = compile_sections(session.space.path, self._sections)
        path = first.create_job(0).get_weights_path(directory)
        self._scorer = EnsembleScorer(
            self._model,
            self._sections,
            session.data.get_variant(self._model).folds[: len(first.scores)],
            session.data.fold_count == 1,
            Preprocessing.from_record(stored_preprocessing(path), str(path)),
            session.planner.target,
        )

    def _get_output_paths(self, members: Sequence[Member]) -> list[list[Path]]:
        paths: list[list[Path]] = [[] for _ in self._first.scores]
        for trial, fold in members:
            paths[fold].append(trial.create_job(fold).get_outputs_path(self._directory))
        # A fold whose network did not fit still has outputs of that trial, which are as good to calibrate on.
        return [
            each or [self._first.create_job(fold).get_outputs_path(self._directory)]
            for fold, each in enumerate(paths)
        ]

    def _score_members(self, members: Sequence[Member]) -> Score:
        return self._scorer.score_ensemble(self._get_output_paths(members))

    def _may_fit(self, members: Sequence[Member]) -> bool:
        """Add up the members' sizes, since planning an ensemble that is far too large would itself exceed a budget."""
        layout, limits, first = (
            self._plan.layout,
            self._session.request.export_limits,
            _get_sizes(self._first),
        )
        own_bytes = layout.arena_bytes + layout.estimate.by_cause(layout.arena_bytes)["schedules"]
        others = [_get_sizes(member.trial) for member in members[1:]]
        added_bytes = sum(each.weight_bytes for each in others)
        sizes = Sizes(
            first.weight_bytes + added_bytes,
            first.peak_bytes + sum(own_bytes + max(0, each.peak_bytes - first.peak_bytes) for each in others),
            first.ram_bytes and first.ram_bytes + (0 if limits.inference_only else added_bytes),
            first.flash_bytes and first.flash_bytes + added_bytes,
        )
        return len(members) <= self._session.request.max_members and not self._session.planner.compute_excess(
            sizes
        )

    def _is_compatible(self, trial: Trial) -> bool:
        """Members share their input, and their loss unless a range sets a key of it."""
        if trial is self._first or len(trial.scores) > len(self._first.scores):
            return False
        space = self._session.space
        sections = space.create_sections(trial.point)
        shared = [
            (name, key)
            for name, key in space.ranged_keys
            if name == "train_set" or key in ("loss", "max_length", "model_tensor_type")
        ]
        return all(
            sections[name].text(key) == self._sections[name].text(key)
            for name, key in (*shared, ("train_set", "window"))
        )

    def build_ensemble(self, trials: Sequence[Trial]) -> Assembly | None:
        """Trials that the time limit cut short add the folds that they have."""
        session, planner = self._session, self._session.planner
        unfinished = [trial for trial in trials if trial.status == "unfinished" and trial.scores]
        others = list(filter(self._is_compatible, dict.fromkeys([*list_candidates(trials), *unfinished])))
        deadline = (time.monotonic() + session.time_limit.end_time) / 2
        members = select_members(self._first, others, self._score_members, self._may_fit, deadline)
        while len(members) > 1:
            later = (session.space.create_sections(each.trial.point) for each in members[1:])
            sections = create_ensemble_sections(self._model, [self._sections, *later])
            with suppress(InputError):  # It has more layers than a model file may.
                model = compile_sections(session.space.path, sections)
                if not (
                    planner.has_limits
                    and planner.compute_excess(planner.measure_plan(planner.plan_training(model)))
                ):
                    preprocessing = self._scorer.calibrate_ensemble(self._get_output_paths(members))
                    score = self._score_members(members)
                    return Assembly(
                        members,
                        sections,
                        score,
                        count_weight_bytes(model),
                        self._directory,
                        model,
                        preprocessing,
                    )
            has_time = session.time_limit.remaining_seconds > 0
            members = members[: 2 * len(members) // 3 if has_time else 1]
        return None


def assemble_result(session: Session, first: Trial, trials: Sequence[Trial], directory: Path) -> Assembly:
    """Return the ensemble that starts from the trial `first` or, if there is none, that trial."""
    ensemble = None
    if session.has_ensembles and first.scores and sum(len(trial.scores) for trial in trials) > 1:
        with quietly():
            ensemble = _EnsembleBuilder(session, first, directory).build_ensemble(trials)
    return ensemble or assemble_trial(session, first, directory)
