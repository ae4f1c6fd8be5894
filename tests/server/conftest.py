from functools import cache

import pytest

from tests.released.projects import MODEL_FILE
from tests.server.models import MODELS


@pytest.fixture(scope="session")
def get_model(tmp_path_factory):
    """Return a function from a name in `MODELS` to its model file and its inputs. Tests must not change them."""

    @cache
    def create_model(name):
        directory = tmp_path_factory.mktemp(name)
        return directory / MODEL_FILE, MODELS[name](directory)

    return create_model
