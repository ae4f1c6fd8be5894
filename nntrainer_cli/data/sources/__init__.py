"""Sources: one for each file format. A source turns bytes into columns, and knows no model.

Tables, directories and recordings are read in order, as batches of columns. NumPy, IDX and raw files already hold
fixed-size samples, so their sources return each column as a `DiskArray`, which is read in place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from nntrainer_cli.data.disk_arrays import Origin, open_regular
from nntrainer_cli.data.sources.detection import detect_binary_format, detect_text_format, open_content
from nntrainer_cli.errors import InputError
from nntrainer_cli.system.lazy import import_member

if TYPE_CHECKING:
    from nntrainer_cli.data.cells import Dialect
    from nntrainer_cli.data.sources.table import TableSource

#: The source of each table format. Only the module of a format in use is imported.
TABLE_SOURCES = {
    "csv": "csv:CsvSource",
    "jsonl": "jsonl:JsonLinesSource",
    "json": "json_array:JsonArraySource",
    "parquet": "parquet:ParquetSource",
    "excel": "excel:ExcelSource",
    "lines": "lines:LineSource",
}
#: For each binary format, the function that bounds the memory which a file needs beyond that of plain text.
_ESTIMATORS = {
    "compressed": "compressed:estimate_decompression_bytes",
    "parquet": "parquet_layout:estimate_parquet_bytes",
    "excel": "excel_size:estimate_workbook_bytes",
}


def estimate_format_bytes(path: Path) -> int:
    """Return the memory that the format of `path` adds. It is 0 for a bad file, which opening it will report."""
    origin = Origin(str(path))
    with suppress(InputError), open_regular(path, origin) as file:
        if format_name := detect_binary_format(file, origin):
            return int(import_member(__name__, _ESTIMATORS[format_name])(file, origin))
    return 0


@contextmanager
def open_table(
    file: IO[bytes],
    origin: Origin,
    dialect: Dialect,
    required: Sequence[str],
    *,
    format_name: str = "",
    hint: str = "",
    on_bad_row: Callable[[InputError], None] | None = None,
) -> Iterator[TableSource]:
    """Read the header of the buffered `file`. Without `format_name`, its name and its first bytes select the format.

    See `TableSource` for the other parameters.
    """
    with open_content(file, origin) as (content, name, binary_format):
        format_name = binary_format or format_name or detect_text_format(content, name)
        source_class = import_member(__name__, TABLE_SOURCES[format_name])
        if dialect.directory_column or dialect.file_column:
            from nntrainer_cli.data.sources.recordings import RecordingSource, remove_path_columns

            table = source_class(
                content, origin, dialect, remove_path_columns(required, dialect), hint, on_bad_row
            )
            source = RecordingSource(table, origin, dialect, required, hint, on_bad_row)
        else:
            source = source_class(content, origin, dialect, required, hint, on_bad_row)
        source.file = file if file.seekable() and not binary_format else None
        yield source
