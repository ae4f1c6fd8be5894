import pytest

from tests.oracles import import_oracle


@pytest.fixture
def onnx_runtime():
    return import_oracle("onnxruntime")
