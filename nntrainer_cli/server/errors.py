"""Errors as a client gets them: OpenAI's error object, without any of the server's paths."""

import json
import os
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from nntrainer_cli.errors import InputError, NNTrainerError


class HttpError(Exception):
    """`param` names the field of the request that is wrong, and `code` is a constant for programs to test."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    def to_json(self) -> bytes:
        error_type = "invalid_request_error" if self.status < 500 and self.status != 429 else "server_error"
        fields = {"message": self.message, "type": error_type, "param": self.param, "code": self.code}
        return json.dumps({"error": fields}).encode()


#: A message may quote a part of the request, whose size the client chooses.
_MAX_MESSAGE_CHARACTERS = 1000


class ErrorReporter:
    """Turns exceptions into `HttpError`s. What is not the client's fault goes to `log`, and not to the client."""

    def __init__(self, private_directories: Iterable[Path], log: Callable[[str], None]) -> None:
        spellings = {
            spell(path) for path in private_directories for spell in (str, os.path.abspath, os.path.realpath)
        }
        names = "|".join(map(re.escape, sorted(spellings - {".", "/"}, key=len, reverse=True))) or "(?!)"
        self._directory_pattern = re.compile(rf"(?<![\w./-])(?:{names})/")
        self._absolute_pattern = re.compile(rf"(?<![\w./-])(?=/)(?:{names})(?![\w.-])")
        self.log = log

    def remove_paths(self, message: str, file_names: Mapping[str, str]) -> str:
        """`file_names` has the replacement of each temporary file's path."""
        for path, name in file_names.items():
            message = message.replace(path, name)
        message = self._directory_pattern.sub("", message)
        return self._absolute_pattern.sub("the model's directory", message)[:_MAX_MESSAGE_CHARACTERS]

    def convert_error(self, error: Exception, file_names: Mapping[str, str]) -> HttpError:
        if isinstance(error, HttpError):
            return HttpError(
                error.status, self.remove_paths(error.message, file_names), error.param, error.code
            )
        if isinstance(error, InputError):
            return HttpError(400, self.remove_paths(str(error), file_names))
        is_expected = isinstance(error, NNTrainerError | OSError)
        self.log(f"error: {error}" if is_expected else "".join(traceback.format_exception(error)))
        return HttpError(500, "the server failed; its log has the cause")
