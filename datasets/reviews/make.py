"""Writes train.csv and test.csv from the R package modeldata, as Debian's r-cran-modeldata installs it.

pip install rdata
python datasets/reviews/make.py /usr/lib/R/site-library/modeldata/data
"""

import lzma
import sys
from pathlib import Path

import rdata

ROWS = {"train": ("training_data", 1200), "test": ("testing_data", 600)}

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    index, packed = (
        rdata.read_rds(directory / "Rdata.rdx")["variables"],
        (directory / "Rdata.rdb").read_bytes(),
    )
    for split_name, (name, rows) in ROWS.items():
        start, size = index[name]
        # An entry is its unpacked length in four bytes, the letter Z, and a raw LZMA2 stream.
        unpacker = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2}])
        parsed = rdata.parser.parse_data(
            unpacker.decompress(packed[start + 5 : start + size]), extension=".rds"
        )
        table = rdata.conversion.convert(parsed, default_encoding="utf-8")
        table[:rows].to_csv(Path(__file__).with_name(f"{split_name}.csv"), index=False)
