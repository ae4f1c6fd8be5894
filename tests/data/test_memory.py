import sys

import pytest

from benchmarks.data_memory import CASES, measure
from nntrainer_cli.system.overheads import OTHER_DECODERS_BYTES


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("case", CASES)
def test_a_reader_stays_under_its_promise(case):
    added, promised, folio_bytes = measure(case, 3000 if case == "images" else 20_000)
    promised -= OTHER_DECODERS_BYTES if case == "images" else 0  # its JPEG, PNG and BMP files load none
    assert promised / 3 < added <= promised + folio_bytes
