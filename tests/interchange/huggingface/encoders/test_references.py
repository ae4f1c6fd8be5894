"""Transformers, sentence-transformers and timm still give the numbers in references.json."""

import pytest

from tests.interchange.huggingface.encoders import tiny
from tests.interchange.huggingface.encoders.support import assert_outputs, reference
from tests.oracles import call_peer, download_or_skip


@pytest.mark.peers
@pytest.mark.parametrize("name", [*tiny.MODELS, *tiny.PUBLISHED])
def test_the_reference_is_what_the_libraries_give(name, tmp_path):
    published_directory = download_or_skip(name) if name in tiny.PUBLISHED else None
    actual = call_peer("encoder_references:compute_reference", name, tmp_path, published_directory)
    assert actual.keys() == reference(name).keys()
    for key, expected in reference(name).items():
        if key in ("shapes", "tokens"):
            assert actual[key] == expected
        else:
            assert_outputs(actual[key], expected)
