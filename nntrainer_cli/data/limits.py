"""The stated limits on data, each above anything real. Past one, the rejection comes at once."""

MAX_SAMPLES = 2**32 - 1
#: One array, after unpacking.
MAX_ARRAY_BYTES = 1 << 40
#: The list of an archive's members: room for about 2,000 arrays.
MAX_ARCHIVE_INDEX_BYTES = 128 << 10
MAX_PIXELS = 120_000_000
#: The default memory for decoding one image, without a memory budget and under one.
DECODING_BYTES, BUDGETED_DECODING_BYTES = 64 << 20, 16 << 20
#: Of an image after resizing.
MAX_SIDE = 16_384
MAX_MASK_CLASSES = 256
#: The different tags in a data set of tagged texts.
MAX_TAGS = 2000
#: Under a memory budget, the entities that inference may find in one text.
MAX_BUDGETED_ENTITIES = 10_000
MAX_AUDIO_CHANNELS = 64
#: Between an audio clip's sample rate and the model's, either way.
MAX_RATE_RATIO = 64
MAX_DIRECTORY_DEPTH = 32
#: Tables that one pattern matches.
MAX_FILES = 10_000
#: A CSV row may have this many characters, and `MAX_CELL_CHARACTERS` more for each column that is used.
MAX_ROW_CHARACTERS = 32_768
MAX_CELL_CHARACTERS = 32
#: A table is read in blocks of this size, and split into about this many cells at a time.
TEXT_BLOCK_BYTES = 256 << 10
BLOCK_CELLS = 32_768
#: Threads read ahead only in tables whose files are larger than this on average.
MIN_READ_AHEAD_BYTES = 2 << 20
#: Where threads read ahead, blocks are this many times as large, so that they seldom wait for the GIL.
THREADED_BLOCK_FACTOR = 4
#: In place of the first, for a table with a column of texts.
MAX_TEXT_ROW_CHARACTERS = 100_000
MAX_UNUSED_COLUMNS = 2000
MAX_CLASS_NAME_CHARACTERS = 255
#: A page of a Parquet file, decompressed, and an Excel workbook, loaded.
MAX_PARQUET_PAGE_BYTES = 512 << 20
MAX_WORKBOOK_BYTES = 4 << 30
#: Lines in which a table's header is looked for.
MAX_TITLE_LINES = 50
#: The last rows of a table, which may hold totals or means.
MAX_SUMMARY_ROWS = 3
#: Inputs that one column of categories may have, and the characters that are stored of each.
MAX_CATEGORIES = 100_000
MAX_CATEGORY_CHARACTERS = 100
#: A batch whose rows pass on this much text to their predictions is run before it is full.
MAX_KEPT_CHARACTERS = 65_536
#: The batches in flight for each decoding thread.
PREFETCH_DEPTH = 6
#: A recording with more windows is not decoded ahead.
MAX_PREFETCHED_WINDOWS = 8
#: Boxes in one image, and their classes.
MAX_BOXES, MAX_BOX_CLASSES = 50_000, 5000
#: One image's XML file, a data.yaml, and one element of a COCO file's arrays.
MAX_ANNOTATION_BYTES, MAX_YAML_BYTES, MAX_COCO_ELEMENT_CHARACTERS = 2 << 20, 128 << 10, 512 << 10
