"""`split_rows` against the standard library's reader."""

import csv
import io

from hypothesis import example, given, settings
from hypothesis import strategies as st

from nntrainer_cli.data.sources.delimited import split_rows

TEXTS = st.text(',,"""\n  aé\t\0', max_size=30).map(lambda text: text + "\n")


def read_with_csv(text, **options):
    """Return each row before the first error, with the index of its first line."""
    reader = csv.reader(io.StringIO(text, newline="\n"), skipinitialspace=True, strict=True, **options)
    rows, line_index = [], 0
    try:
        for cells in reader:
            rows.append((line_index, cells or [""]))
            line_index = reader.line_num
    except csv.Error:
        pass
    return rows


def list_rows(block):
    return [(block.line_offsets[index], block.get_cells(index)) for index in range(len(block))]


@settings(max_examples=1500, deadline=None)
@given(TEXTS, st.sampled_from(",\t"))
@example('a,"b ""c"", d"\n"""",""\n5" pipe, "e\nf"\n', ",")
def test_rows_equal_those_of_the_csv_module(text, delimiter):
    assert list_rows(split_rows(text.encode(), delimiter, 100)) == read_with_csv(text, delimiter=delimiter)


@settings(max_examples=200, deadline=None)
@given(TEXTS)
def test_without_quoting_a_quote_is_text(text):
    block = split_rows(text.encode(), ",", 100, has_quotes=False)
    assert list_rows(block) == read_with_csv(text, quoting=csv.QUOTE_NONE)


@settings(max_examples=300, deadline=None)
@given(TEXTS, st.integers(1, 12))
def test_a_token_limit_gives_the_rows_that_fit(text, max_tokens):
    whole, block = split_rows(text.encode(), ",", 100), split_rows(text.encode(), ",", max_tokens)
    prefixes = (text.encode()[:offset] for offset in whole.byte_offsets[1:])
    fitting_count = sum(sum(map(prefix.count, b',"\n')) <= max_tokens for prefix in prefixes)
    assert list_rows(block) == list_rows(whole)[:fitting_count]
