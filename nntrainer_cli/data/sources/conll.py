"""CoNLL columns: a word on each line, and a blank line after each sentence."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from io import TextIOWrapper
from itertools import groupby, islice
from pathlib import Path

from nntrainer_cli.data.disk_arrays import Origin, open_regular
from nntrainer_cli.data.progress import report_file_position
from nntrainer_cli.data.sources.detection import open_content
from nntrainer_cli.data.sources.text import MAX_LINE_CHARACTERS, read_lines
from nntrainer_cli.data.tags import OUTSIDE, TaggedText, has_prefix
from nntrainer_cli.errors import InputError

_DOCUMENT_START = "-DOCSTART-"
_HEADER = re.compile(r"(?i)(word|token)s?\s(.*\s)?(\w+_)?(tag|label|ner)s?\s*")
#: The columns of CoNLL-U, the indices of FORM and UPOS, and the ids of its multiword tokens and empty nodes.
_CONLLU_COLUMN_COUNT, _CONLLU_COLUMNS, _CONLLU_EXTRA_ID = 10, (1, 3), re.compile(r"\d+[-.]\d+")
#: The rows from which the layout is detected.
_SAMPLE_ROWS = 500

#: A line's number and its cells, of which a blank line has none.
type Row = tuple[int, list[str]]


def _split_line(line: str) -> list[str]:
    """Tabs separate the cells if there are any. A word may be any other whitespace, such as a no-break space."""
    line = line.rstrip(" \t\n").removeprefix("\ufeff")
    return (
        [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else [*filter(None, line.split(" "))]
    )


def _is_comment(line: str, cells: list[str], column_count: int) -> bool:
    """A word may start with `#` too. Its row has all columns, and tabs or a cell that looks like a tag."""
    if not cells[0].startswith("#"):
        return False
    if column_count not in (0, len(cells)) or (cells[0] == "#" and "=" in cells[1:]):
        return True
    is_tag = cells[-1].isupper() or has_prefix(cells[-1])
    return not is_tag and (not column_count or (cells[0] == "#" and "\t" not in line))


def _read_rows(path: Path, origin: Origin) -> Generator[Row]:
    """Yield the rows, without a header and the comments before each sentence."""
    with open_regular(path, origin) as file, open_content(file, origin) as (content, _, binary_format):
        if binary_format:
            raise origin.error(
                f"is not text, but in the format {binary_format}; give it that format's suffix"
            )
        column_count, is_in_sentence = 0, False
        for number, line in read_lines(TextIOWrapper(content, "utf-8-sig", "surrogateescape"), origin):
            cells = _split_line(line)
            if not cells or cells[0] == _DOCUMENT_START:
                is_in_sentence = False
                report_file_position(origin.name, file)
            elif (number == 1 and _HEADER.fullmatch(line)) or (
                not is_in_sentence and _is_comment(line, cells, column_count)
            ):
                continue
            else:
                column_count, is_in_sentence = column_count or len(cells), True
            yield number, cells


def _read_sample(path: Path, origin: Origin) -> list[list[str]]:
    with closing(_read_rows(path, origin)) as rows:
        return [cells for _, cells in islice(rows, _SAMPLE_ROWS) if cells[:1] != [_DOCUMENT_START]]


def _is_entity_column(cells: tuple[str, ...]) -> bool:
    """A few cells may be wrong, which reading then reports."""
    return sum(cell == OUTSIDE or has_prefix(cell) for cell in cells) > 0.8 * len(cells)


def _is_conllu(rows: list[list[str]]) -> bool:
    return bool(rows) and len(rows[0]) == _CONLLU_COLUMN_COUNT and rows[0][0][:1].isdecimal()


def _detect_columns(rows: list[list[str]]) -> tuple[int, int]:
    """Return the indices of the words and of the tags. The words may follow their tags or their numbers."""
    if _is_conllu(rows):
        return _CONLLU_COLUMNS
    columns = list(zip(*(cells for cells in rows if len(cells) == len(rows[0])), strict=True))
    if len(columns) > 1 and _is_entity_column(columns[0]):
        return len(columns) - 1, 0
    token_index = int(len(columns) > 2 and all(map(str.isdecimal, columns[0])))
    tag_indices = [index for index, cells in enumerate(columns) if _is_entity_column(cells)]
    # After numbers, further columns of tags hold nested entities. Otherwise the earlier ones are chunks.
    return token_index, tag_indices[0 if token_index else -1] if tag_indices else len(columns) - 1


def is_conll(path: Path, accepts_plain_tags: bool = False) -> bool:
    """Whether the first lines of `path` are columns with entity tags or, if accepted, sentences of plain tags.

    A table may have identifiers such as `S-001`, but it has neither blank lines between its rows nor `O` among them.
    """
    try:
        sample = _read_sample(path, Origin(str(path)))
    except InputError:
        return False
    rows = list(filter(None, sample))
    complete_rows = [cells for cells in rows if len(cells) == len(rows[0]) > 1]
    if len(complete_rows) <= 0.9 * len(rows):
        return False
    tags = tuple(zip(*complete_rows, strict=True))[_detect_columns(rows)[1]]
    has_sentences = sum(is_row for is_row, _ in groupby(sample, bool)) > 1
    if _is_conllu(rows) and has_sentences:
        return True
    if _is_entity_column(tags):
        return has_sentences or OUTSIDE in tags
    has_names = any(map(str.isalpha, tags)) and 2 * len(set(tags)) < len(rows)
    return accepts_plain_tags and has_sentences and has_names


class ConllSource:
    """`token_column` and `tag_column` count from 1, and None is detected. Without `labelled`, no tags are read."""

    def __init__(
        self, path: Path, origin: Origin, token_column: int | None, tag_column: int | None, labelled: bool
    ) -> None:
        self._path, self._origin, self._labelled = path, origin, labelled
        rows = list(filter(None, _read_sample(path, origin)))
        if not rows:
            raise origin.error("has no words; expected a word and its tag on each line")
        self._is_conllu = _is_conllu(rows)
        self._column_count = max({len(cells) for cells in rows}, key=[*map(len, rows)].count)
        token_index, tag_index = _detect_columns(
            [cells for cells in rows if len(cells) == self._column_count]
        )
        self.token_index = token_column - 1 if token_column else token_index
        self.tag_index = tag_column - 1 if tag_column else tag_index
        if labelled and self._column_count == 1:
            raise origin.error(
                "has one column; expected a word and its tag on each line, with a tab or spaces"
            )
        if (column := max(self.token_index, self.tag_index * labelled) + 1) > self._column_count:
            raise origin.error(f"has {self._column_count} columns, and none with the number {column}")
        if labelled and self.token_index == self.tag_index:
            raise origin.error(f"'token_column' and 'tag_column' are both {self.tag_index + 1}")

    def read_texts(self) -> Iterator[TaggedText]:
        words: list[str] = []
        tags: list[str] = []
        lines: list[int] = []
        document_index = character_count = 0

        def create_text() -> TaggedText:
            own_tags = tags if self._labelled else None
            return TaggedText(
                " ".join(words), self._origin, lines[0], words, own_tags, (), lines, document_index
            )

        for number, cells in _read_rows(self._path, self._origin):
            if not cells or cells[0] == _DOCUMENT_START:
                if words:
                    yield create_text()
                words, tags, lines, character_count = [], [], [], 0
                document_index += bool(cells)
            elif not (self._is_conllu and _CONLLU_EXTRA_ID.fullmatch(cells[0])):
                character_count += sum(map(len, cells)) + len(cells)
                self._check_row(number, cells, character_count)
                words.append(cells[self.token_index])
                tags.append(cells[self.tag_index * self._labelled])
                lines.append(number)
        if words:
            yield create_text()

    def _check_row(self, number: int, cells: list[str], character_count: int) -> None:
        if len(cells) != self._column_count:
            cause = f"has {len(cells)} column(s), and the other lines have {self._column_count}"
        elif self._labelled and not cells[self.tag_index]:
            cause = "has no tag"
        elif character_count > MAX_LINE_CHARACTERS:
            cause = f"the sentence has over {MAX_LINE_CHARACTERS} characters; end each with a blank line"
        else:
            return
        raise self._origin.within(f"line {number}").error(cause)
