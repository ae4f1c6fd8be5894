"""The estimators for scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from nntrainer_cli import NNTrainerWarning
from nntrainer_cli.sklearn import NNTrainerClassifier, NNTrainerRegressor
from tests.support import ROOT

PENGUINS = pd.read_csv(ROOT / "datasets/penguins/penguins.csv")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::nntrainer_cli.NNTrainerWarning")
@parametrize_with_checks([NNTrainerClassifier(threads=1), NNTrainerRegressor(threads=1)])
def test_check_of_scikit_learn(estimator, check):
    check(estimator)


def test_column_names_are_checked():
    check_dataframe_column_names_consistency("classifier", NNTrainerClassifier(epochs=1, threads=1))


def test_regressor_in_a_cross_validated_pipeline():
    pipeline = make_pipeline(PCA(6), NNTrainerRegressor(epochs=10, threads=1))
    assert cross_val_score(pipeline, *load_diabetes(return_X_y=True), cv=2).min() > 0.35


def test_data_frame_with_categories_and_gaps_survives_pickling():
    inputs, labels = PENGUINS.drop(columns="species").assign(id=range(344)), PENGUINS["species"]
    with pytest.warns(NNTrainerWarning, match="left out id"):
        fitted = NNTrainerClassifier(threads=1).fit(inputs[::2], labels[::2])
    restored = pickle.loads(pickle.dumps(fitted))
    assert restored.score(inputs[1::2], labels[1::2]) > 0.95
    np.testing.assert_array_equal(restored.predict_proba(inputs), fitted.predict_proba(inputs))


@pytest.mark.parametrize("names", [["a", "A"], ["target", "b"], ["a,b", "c\n[Model]"], ["1", "2"], [0, 1]])
def test_any_column_names_and_many_classes(names):
    labels = np.repeat(np.arange(12), 20)
    inputs = pd.DataFrame(np.random.default_rng(0).normal(labels[:, None], 0.05, (240, 2)), columns=names)
    assert NNTrainerClassifier(threads=1).fit(inputs, labels).score(inputs, labels) > 0.9


def test_every_column_of_an_array_is_used():
    inputs = np.random.default_rng(0).permutation(200)[:, None]
    assert NNTrainerRegressor(threads=1).fit(inputs, 3 * inputs[:, 0]).score(inputs, 3 * inputs[:, 0]) > 0.99
