"""Keeping a run's files in step with it: the checkpoint, the weights, the best weights and the log."""

import os
from itertools import count
from pathlib import Path
from typing import Any

from nntrainer_cli.data import Preprocessing
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.formats.atomic import copy_file, remove_file, transaction
from nntrainer_cli.formats.weights import weight_files
from nntrainer_cli.jobs.persistence.checkpoint import Saved, read_checkpoint, save_checkpoint
from nntrainer_cli.jobs.persistence.identity import Identity
from nntrainer_cli.jobs.persistence.outputs import Outputs
from nntrainer_cli.jobs.persistence.previous import get_previous_path, keep_previous_weights
from nntrainer_cli.jobs.persistence.weights import save
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system.file_status import same_file
from nntrainer_cli.training.log import Log
from nntrainer_cli.training.loop import Checkpointer


class FileCheckpointer(Checkpointer):
    """Saves the checkpoint and the weights in one transaction.

    The checkpoint's directory switches first. Files in other directories, and the log's later lines, can be made
    again from the checkpoint, so resuming repairs them after a kill.
    """

    def __init__(
        self,
        run: Run,
        outputs: Outputs,
        identity: Identity,
        inherited: Preprocessing,
        settings: dict[str, Any],
    ) -> None:
        self._run, self._outputs, self._identity, self._inherited = run, outputs, identity, inherited
        self._log = outputs.log and Log(outputs.log, settings)
        self._is_first_save = True
        #: What the first save does about an earlier run: the checkpoint's new name, the weights to keep as the
        #: previous ones, and the best weights that this run will never replace.
        self._checkpoint_backup: Path | None = None
        self._previous_weights: Path | None = None
        self._stale_best: Path | None = None

    def save(self, best: bool = False, finished: bool = False) -> None:
        with transaction():
            if self._outputs.checkpoint:
                save_checkpoint(
                    self._run, self._outputs.checkpoint, self._identity, self._inherited, best, finished
                )
            self._save_weights(best)
            if self._is_first_save:
                self._retire_earlier_run()
                self._update_log()
        if not self._is_first_save:
            self._update_log()
        self._is_first_save = False

    def _update_log(self) -> None:
        if self._log:
            self._log.show(self._run.progress.history)

    def _retire_earlier_run(self) -> None:
        if self._checkpoint_backup and self._outputs.checkpoint and self._outputs.checkpoint.exists():
            copy_file(self._outputs.checkpoint, self._checkpoint_backup)
        if self._previous_weights:
            keep_previous_weights(self._previous_weights)
        for file in weight_files(self._stale_best) if self._stale_best else ():
            remove_file(file)

    def _save_weights(self, best: bool) -> None:
        if best and self._outputs.best:
            save(self._run, self._outputs.best)
        if self._outputs.weights:
            save(self._run, self._outputs.weights)
            self.saved_iteration = self._run.progress.iteration

    def catch_up(self, saved: Saved) -> None:
        """Make the other files agree with the checkpoint that the run was just put back to."""
        with transaction():
            self._save_weights(saved.best)
            if self._log:
                self._log.catch_up(saved.progress.history)

    def make_way(self, has_validation: bool, has_trained: bool) -> None:
        """Before a fresh run: decide what its first save keeps of an earlier run. Nothing changes until then.

        `has_trained` says that the files may be from an earlier call of `train` on the same run.
        """
        outputs = self._outputs
        was_complete = self._inspect_checkpoint()
        used = next((path for path in (outputs.best, outputs.weights) if path and path.is_file()), None)
        if used is None:
            return
        previous = get_previous_path(used)
        if outputs.start and same_file(outputs.start, previous):
            is_kept = False
        elif used == outputs.best and outputs.weights and not has_validation:
            is_kept = True
        else:  # An aborted run, or a further call of `Model.train`, must not push out the model kept before it.
            is_kept = not has_trained and (was_complete or not previous.exists())
        self._previous_weights = used if is_kept else None
        self._stale_best = outputs.best if outputs.weights and not has_validation else None

    def _inspect_checkpoint(self) -> bool:
        """Choose a backup name for a checkpoint that may yet be resumed. Returns False if its run was cut short."""
        path, settings = self._outputs.checkpoint, self._run.plan.model.settings
        if path is None or not path.exists():
            return True
        try:
            saved = read_checkpoint(path)[1]
        except InputError:
            what = "cannot be read"
        else:
            if saved.finished:
                stopped_early = saved.progress.is_out_of_patience(settings.early_stopping_patience)
                return stopped_early or saved.progress.epoch >= settings.epochs
            what = f"is of an unfinished run, at update {saved.progress.iteration}, which --resume would continue"
        backups = (Path(f"{path}.{number}") for number in count(1))
        self._checkpoint_backup = next(name for name in backups if not os.path.lexists(name))
        warn(f"{path} {what}. Starting afresh; it will be kept as {self._checkpoint_backup}")
        return False
