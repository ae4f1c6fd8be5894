"""Estimators for scikit-learn: the model that `nntrainer init` chooses for a table, trained as `train` does."""

import csv
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from nntrainer_cli.api.arguments import RunOptions
from nntrainer_cli.api.commands import init_model
from nntrainer_cli.data.caller_data import is_frame
from nntrainer_cli.data.cells import Dialect, column_key
from nntrainer_cli.data.disk_arrays import Origin
from nntrainer_cli.data.sources.memory import ColumnSource
from nntrainer_cli.errors import InputError, warn
from nntrainer_cli.model import Model
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.scaffold.columns import written_name

_MODEL_FILE, _DATA_FILE, _LABEL = "model.ini", "train.csv", "target"
_KEPT_FILES = (_MODEL_FILE, "model.safetensors", "tokenizer.json")


class _TrainedFiles:
    """The files of a trained model, as a value that can be pickled. They do not include the training data."""

    def __init__(self, contents: dict[str, bytes], options: RunOptions) -> None:
        self._contents, self._options = contents, options

    def __reduce__(self) -> tuple[Any, ...]:
        return _TrainedFiles, (self._contents, self._options)

    @cached_property
    def model(self) -> Model:
        directory = Path(tempfile.mkdtemp())
        weakref.finalize(self, _remove_directory, directory, os.getpid())
        for name, content in self._contents.items():
            (directory / name).write_bytes(content)
        return Model.load(directory / _MODEL_FILE, **self._options).compile(training=False)


def _remove_directory(directory: Path, owner_id: int) -> None:
    if os.getpid() == owner_id:  # A forked worker shares it.
        shutil.rmtree(directory, ignore_errors=True)


def _write_table(path: Path, columns: Mapping[str, Any]) -> None:
    """Write the cells that prediction will read from the same `columns`."""
    source = ColumnSource([columns], Origin("X"), Dialect(",", False, 0, 0, 0), list(columns))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(source.read_rows())


class _Estimator(BaseEstimator):  # type: ignore[misc]
    _task: ClassVar[str]

    def __init__(
        self,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        overrides: Mapping[str, object] | None = None,
        memory_budget: int | str | None = None,
        threads: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.epochs, self.batch_size, self.overrides = epochs, batch_size, overrides
        self.memory_budget, self.threads, self.random_state = memory_budget, threads, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read_columns(self, X: Any, reset: bool) -> dict[str, Any]:
        """Return the columns by name or, if a model file cannot tell the names apart, by position."""
        if is_frame(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            columns = [values for _, values in X.items()]
        else:
            dtype = "numeric" if reset else None
            columns = list(validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite="allow-nan").T)
        names = getattr(self, "feature_names_in_", ())
        if len({column_key(name) for name in (*names, _LABEL) if name == written_name(name) != ""}) <= len(
            columns
        ):
            names = [f"x{index}" for index in range(len(columns))]
        return dict(zip(names, columns, strict=True))

    def fit(self, X: Any, y: Any) -> Self:
        labels = self._encode_labels(validate_data(self, y=y))
        columns = self._read_columns(X, reset=True)
        check_consistent_length(X, labels)
        if len(labels) < 2:
            raise ValueError(f"X has {len(labels)} sample; expected more, since some are for validation")
        seed = self.random_state
        options = RunOptions(
            threads=self.threads,
            seed=int(seed) if isinstance(seed, Integral) else check_random_state(seed).randint(2**31),
        )
        overrides = {
            "model.epochs": self.epochs,
            "model.batch_size": self.batch_size,
            "train_set.features": None if is_frame(X) else list(columns),
        }
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            _write_table(directory / _DATA_FILE, columns | {_LABEL: labels})
            try:
                created = init_model(
                    directory / _DATA_FILE,
                    directory,
                    label=_LABEL,
                    task=self._task,
                    memory_budget=self.memory_budget,
                    overrides={key: value for key, value in overrides.items() if value is not None}
                    | dict(self.overrides or {}),
                )
                Model.load(created.model, **options).train()
            except InputError as error:
                raise ValueError(str(error).replace(str(directory / _DATA_FILE), "X")) from None
            paths = filter(Path.exists, map(directory.joinpath, _KEPT_FILES))
            self._files = _TrainedFiles({path.name: path.read_bytes() for path in paths}, options)
        self.left_out_ = dict(created.left_out)
        for column, reason in created.left_out.items() if is_frame(X) else ():
            warn(f"left out {column}, {reason}")
        return self

    def _encode_labels(self, labels: Array) -> Array:
        raise NotImplementedError

    @property
    def model_(self) -> Model:
        """The trained model, with the weights of its best epoch."""
        check_is_fitted(self)
        return self._files.model

    def _predict_array(self, X: Any) -> Array:
        model, columns = self.model_, self._read_columns(X, reset=False)
        if len(columns[next(iter(columns))]) == 1 and not is_frame(X):  # One row has a faster path.
            columns = {name: values.tolist()[0] for name, values in columns.items()}
        try:
            return model.predict_array(columns)
        except InputError as error:
            raise ValueError(str(error)) from None


class NNTrainerClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """`overrides` are as for `nntrainer init --set`. None leaves `epochs` and `batch_size` to `init`."""

    _task = "classify"

    def _encode_labels(self, labels: Array) -> Array:
        check_classification_targets(labels)
        self.classes_, indices = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has one class; expected at least 2")
        return indices

    def predict_proba(self, X: Any) -> Array:
        return self._predict_array(X)

    def predict(self, X: Any) -> Array:
        indices = self.predict_proba(X).argmax(axis=1)
        classes: Array = self.classes_[indices]
        return classes


class NNTrainerRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """It has the parameters of `NNTrainerClassifier`."""

    _task = "regress"

    def _encode_labels(self, labels: Array) -> Array:
        return labels.astype(np.float64)

    def predict(self, X: Any) -> Array:
        return self._predict_array(X)[:, 0]
