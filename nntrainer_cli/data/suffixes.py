"""The file name suffixes of each kind of data."""

from pathlib import PurePath

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json")
#: Tables that are read as they are.
PLAIN_TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
TABLE_SUFFIXES = (
    *(".zip", ".xls", ".xlsm", ".xlsx", ".pq", ".parquet"),
    *(plain + compression for plain in PLAIN_TABLE_SUFFIXES for compression in COMPRESSION_SUFFIXES),
    *PLAIN_TABLE_SUFFIXES,
)
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst")
CONLL_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bioes", ".bmes")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".w64")


def get_content_suffix(path: PurePath) -> str:
    """Return the suffix in lower case, after that of compression is removed: `.csv` for `log.CSV.gz`."""
    return (PurePath(path.stem) if path.suffix.lower() in COMPRESSION_SUFFIXES else path).suffix.lower()


def get_table_suffix(path: PurePath) -> str:
    """Return the longest of `TABLE_SUFFIXES` that ends `path`, in the path's letter case, or else an empty string."""
    candidates = ("".join(path.suffixes[-2:]), path.suffix)
    return next((suffix for suffix in candidates if suffix.lower() in TABLE_SUFFIXES), "")
