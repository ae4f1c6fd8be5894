"""Corrupt files give a result or an InputError, and nothing else."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.specimens import SPECIMENS

TOKENS = [
    b"\0",
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b'"',
    b",",
    b"\n",
    b"-",
    b"nan",
    b"9" * 12,
    b"(",
    b"O",
]
#: Where (in thousandths of the file), how many bytes to drop (None: as many as are put in), and what to put there.
EDITS = st.tuples(
    st.integers(0, 1000),
    st.sampled_from([None, None, None, 0, 1, 10**6]),
    st.one_of(st.binary(max_size=4), st.sampled_from(TOKENS)),
)


@pytest.mark.parametrize("kind", SPECIMENS)
def test_mutated_files(tmp_path, kind):
    specimen = SPECIMENS[kind]
    assert specimen.try_with(tmp_path, specimen.content) == 2

    @settings(max_examples=50, derandomize=True, database=None, deadline=None)
    @given(st.lists(EDITS, min_size=1, max_size=3))
    def mutate(edits):
        content = bytearray(specimen.content)
        for place, dropped, inserted in edits:
            start = len(content) * place // 1000
            content[start : start + (len(inserted) if dropped is None else dropped)] = inserted
        specimen.try_with(tmp_path, content)

    mutate()
