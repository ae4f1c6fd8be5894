"""The directory that `tune` writes."""

from pathlib import Path

from nntrainer_cli.compiler.model import CompiledModel
from nntrainer_cli.errors import InputError
from nntrainer_cli.formats.atomic import transaction, write_file
from nntrainer_cli.interchange.files import check_targets
from nntrainer_cli.interchange.ini_text import ini_bytes
from nntrainer_cli.jobs.persistence.previous import retire_model, retire_weights
from nntrainer_cli.jobs.persistence.tokenizer import copy_tokenizer, list_tokenizer_copies
from nntrainer_cli.tuning.assembly import Assembly
from nntrainer_cli.tuning.report import format_plot, format_table
from nntrainer_cli.tuning.request import TuneRequest, TuneResult
from nntrainer_cli.tuning.sections import format_sections
from nntrainer_cli.tuning.store import Store, compute_checksum


class OutputDirectory:
    """Reserves the files of `request` for the enclosing `hold_locks`."""

    def __init__(self, request: TuneRequest, model: CompiledModel) -> None:
        self._request, self._directory = request, request.output_directory
        self.model, self.weights, self._last_weights, self.table, self.plot = (
            self._directory / name
            for name in ("model.ini", "model.safetensors", "last.safetensors", "trials.csv", "trials.svg")
        )
        # `init --force` may replace a tokenizer that lies beside the model file.
        tokenizer = model.settings.tokenizer
        self._tokenizer = (
            tokenizer if tokenizer and tokenizer.resolve() == request.model.parent.resolve() else None
        )
        self._files = [self.model, self.weights, self._last_weights, self.table, self.plot]
        self._files += list_tokenizer_copies(self._tokenizer, self._directory)
        self.store = Store(self._directory / "trials")
        is_own_result = request.resume and self.store.result_checksum == compute_checksum(self._files)
        check_targets([*self._files, self.store.state_path], model, request.plugins, True)
        if not (request.force or is_own_result) and (
            existing := next(filter(Path.exists, self._files), None)
        ):
            is_unchanged = self.store.result_checksum == compute_checksum(self._files)
            hint = ", --resume to continue its search" if is_unchanged else ""
            raise InputError(
                f"{existing} exists; pass --force to replace it{hint}, or choose another directory"
            )

    def open_search(self, identity: str) -> None:
        """Continue an unfinished search with this `identity`, and with `resume` a finished one."""
        store, request = self.store, self._request
        if store.identity == identity and (request.resume or store.result_checksum is None):
            store.resume_search()
        elif request.force or store.identity in (None, identity):
            store.start_search(identity)
        else:
            raise InputError(
                f"{store.directory} holds a search with another model file, data, seed, ranges or limits; "
                "pass --force to start afresh"
            )

    def write_result(self, assembly: Assembly, result: TuneResult, settings: dict[str, str]) -> None:
        """`settings` are further keys of [Model]. A trained model that was here is kept under its previous name."""
        sections = format_sections(assembly.sections, self._directory)
        sections["Model"] |= settings | {
            "save_best_path": self.weights.name,
            "save_path": self._last_weights.name,
        }
        if self._tokenizer:
            sections["Model"]["tokenizer"] = "."
        trials = ", ".join(map(str, dict.fromkeys(result.members)))
        comment = f"Written by 'nntrainer tune' from {self._request.model.name!r}, as trial(s) {trials}."
        if len(result.members) > 1:
            comment += "\nThe members were trained apart; 'nntrainer train' would train them as one."
        with transaction():
            retire_model(self.model)
            retire_weights(self.weights)
            retire_weights(self._last_weights)
            write_file(self.model, ini_bytes(sections, comment))
            assembly.write_weights(self.weights)
            copy_tokenizer(self._tokenizer, self._directory)
            write_file(self.table, format_table(result).encode(errors="backslashreplace"))
            write_file(self.plot, format_plot(result).encode(errors="backslashreplace"))
        self.store.write_state(compute_checksum(self._files))
