"""Writers of one table, given as a dict of columns, in each format."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile
from compression import zstd

import xlsxwriter
from arro3.core import Array, DataType, Table
from arro3.io import write_parquet

_ARROW_TYPES = {
    float: DataType.float64(),
    int: DataType.int64(),
    bool: DataType.bool(),
    str: DataType.string(),
}


def get_rows(columns):
    return [list(columns), *zip(*columns.values(), strict=True)]


def to_csv(columns):
    text = io.StringIO()
    csv.writer(text).writerows(get_rows(columns))
    return text.getvalue().encode()


def to_records(columns):
    return [dict(zip(columns, row, strict=True)) for row in get_rows(columns)[1:]]


def to_jsonl(columns):
    return "".join(json.dumps(record, default=str) + "\n" for record in to_records(columns)).encode()


def to_json(columns):
    return json.dumps(to_records(columns), default=str, indent=1).encode()


def to_arrow(values):
    if isinstance(values, Array):
        return values
    if isinstance(values[0], datetime.date):
        return Array(list(map(str, values)), DataType.string()).cast(DataType.date32())
    return Array(values, _ARROW_TYPES[type(values[0])])


def to_parquet(columns, **options):
    file = io.BytesIO()
    write_parquet(
        Table.from_pydict({name: to_arrow(each) for name, each in columns.items()}), file, **options
    )
    return file.getvalue()


def to_workbook(sheets):
    """`sheets` has the rows of each sheet, by its name."""
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"in_memory": True, "default_date_format": "dd/mm/yy"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return file.getvalue()


def to_zip(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


WRITERS = {
    ".csv": to_csv,
    ".jsonl": to_jsonl,
    ".json": to_json,
    ".parquet": lambda columns: to_parquet(columns, compression="snappy"),
    ".xlsx": lambda columns: to_workbook({"Data": [["Two\nlines of title"], [], *get_rows(columns)]}),
    ".csv.gz": lambda columns: gzip.compress(to_csv(columns), mtime=0),
    ".csv.bz2": lambda columns: bz2.compress(to_csv(columns)),
    ".jsonl.xz": lambda columns: lzma.compress(to_jsonl(columns)),
    ".json.zst": lambda columns: zstd.compress(to_json(columns)),
    ".zip": lambda columns: to_zip({"a/t.csv": to_csv(columns), "__MACOSX/a/._t.csv": b"\0"}),
}
