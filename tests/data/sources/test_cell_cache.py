import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nntrainer_cli.data.sources import cell_cache
from nntrainer_cli.data.sources.delimited import split_rows

#: Prefixes of each other, around the sizes of the index's words.
CELLS = st.builds(
    lambda count, end: "a" * count + end, st.sampled_from([0, 7, 8, 15, 31, 70]), st.text("ab\0é", max_size=2)
)


@settings(max_examples=200, deadline=None)
@given(st.lists(st.lists(CELLS, min_size=1, max_size=8), max_size=6), st.booleans())
def test_each_distinct_cell_is_parsed_once_in_order(batches, hashes_collide):
    cache, parsed = cell_cache.CellCache(), []

    def parse(cell):
        parsed.append(cell)
        return len(parsed) - 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cell_cache, "_MIN_INDEXED_ROWS", 1)
        if hashes_collide:
            patch.setattr(cell_cache, "_hash_words", lambda words: np.zeros(len(words), np.uint64))
        for cells in batches:
            column = split_rows("".join(f"{cell}\n" for cell in cells).encode(), ",", 100).cells
            assert [parsed[int(index)] for index in cache.map_cells(column, parse, "owner")] == cells
    assert parsed == list(dict.fromkeys(cell for cells in batches for cell in cells))
