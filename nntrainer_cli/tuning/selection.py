"""Choosing the result among the trials: the first trial that trained, unless there is evidence for another."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nntrainer_cli.tuning.scoring import Score, is_significantly_better
from nntrainer_cli.tuning.search import Trial

#: Only so many of the best trials keep their files, and can be chosen.
_CANDIDATE_COUNT = 10
#: The evidence that an ensemble needs against its first trial, in standard errors.
_ENSEMBLE_STANDARD_ERRORS = 0.5


class Member(NamedTuple):
    """A trained network."""

    trial: Trial
    fold: int


def list_members(trial: Trial) -> list[Member]:
    return [Member(trial, fold) for fold in range(max(1, len(trial.scores)))]


def find_reference(trials: Sequence[Trial]) -> Trial | None:
    """Return the first trial with all folds or, if the time ran out before, with the most. It is normally trial 0."""
    usable = (trial for trial in trials if trial.scores and trial.status in ("complete", "unfinished"))
    return max(usable, key=lambda trial: len(trial.scores), default=None)


def list_candidates(trials: Sequence[Trial]) -> list[Trial]:
    """Return the best complete trials, in order, and then the reference if it is not among them."""
    complete = sorted(
        (trial for trial in trials if trial.status == "complete"), key=lambda trial: trial.score.error
    )
    return list(dict.fromkeys([*complete[:_CANDIDATE_COUNT], *filter(None, [find_reference(trials)])]))


def select_trial(candidates: Sequence[Trial], reference: Trial, trial_count: int) -> Trial:
    """The more trials there were, the likelier one is ahead by chance, so the more evidence it needs."""
    standard_errors = 0.5 + math.sqrt(math.log(trial_count) / 2)
    better = (
        each for each in candidates if is_significantly_better(each.score, reference.score, standard_errors)
    )
    return next(better, reference)


def select_members(
    first: Trial,
    others: Sequence[Trial],
    score_members: Callable[[Sequence[Member]], Score],
    may_fit: Callable[[Sequence[Member]], bool],
    deadline: float,
) -> list[Member]:
    """Start from the folds of `first`, and add those of each of `others` in turn if that lowers the error."""
    members, score = list_members(first), first.score
    for trial in others:
        extended = members + list_members(trial)
        if (
            time.monotonic() < deadline
            and may_fit(extended)
            and (new := score_members(extended)).error < score.error
        ):
            members, score = extended, new
    if not is_significantly_better(score, first.score, _ENSEMBLE_STANDARD_ERRORS):
        members = list_members(first)
    while len(members) > 1 and not may_fit(members):
        members.pop()
    return members
