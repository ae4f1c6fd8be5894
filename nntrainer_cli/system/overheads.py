"""The measured memory overheads: what the interpreter, the libraries and our Python objects keep resident.

Each is an upper bound in bytes that holds on Python 3.14 and 3.15. `python -m benchmarks.overheads` measures them
again. Sizes that follow from the code, such as a buffer's, are computed beside that code instead.
"""

_KIB, _MIB = 1 << 10, 1 << 20

# The process

#: The interpreter, NumPy and this package once imported, with the code that running and saving page in.
PROCESS_BYTES = 42 * _MIB + 512 * _KIB
#: The part of that which becomes resident after planning starts.
PROCESS_GROWTH_BYTES = 5 * _MIB
#: The part of `PROCESS_BYTES` that is mapped from files once NumPy is imported.
STARTUP_CODE_BYTES = 13 * _MIB

# Libraries: their modules, their code, and their own buffers

#: NumPy's loops and the BLAS kernels, as the NumPy engine uses them, and threadpoolctl.
NUMPY_ENGINE_BYTES = 6 * _MIB
NATIVE_ENGINE_BYTES = 832 * _KIB
#: NumPy's loops, for the calls that the native engine has no kernel for.
NUMPY_FALLBACK_BYTES = 1536 * _KIB
#: The float64 kernels of BLAS and LAPACK, and the touched part of their buffer.
LINEAR_ALGEBRA_BYTES = 4 * _MIB
#: The modules of the int8 pass and kernels, and NumPy's loops and temporaries that derive their constants.
INT8_BYTES = 4 * _MIB
#: The touched part of a native worker thread's stack.
THREAD_STACK_BYTES = 32 * _KIB
#: pyopencl and the modules that it imports.
OPENCL_BYTES = 16 * _MIB
#: MPICH, and the shared memory that a rank maps for each other rank on its machine.
MPI_BYTES = 19 * _MIB
MPI_BYTES_PER_PEER = 512 * _KIB
#: tqdm.
PROGRESS_BAR_BYTES = 5632 * _KIB
#: The transfer thread, and the modules that it and the swap file need.
SWAP_BYTES = 1536 * _KIB
#: A decoding thread's stack and malloc arena, and `concurrent.futures`.
DECODING_THREAD_BYTES = 1536 * _KIB
#: The modules that a `Spool` imports.
SPOOL_IMPORT_BYTES = 1280 * _KIB
#: Finding duplicate samples: NumPy's sorting loops, which stay resident, and the blocks that are being sorted.
#: The readers of YOLO, COCO and Pascal VOC with PyYAML and Expat, and what they parse at once.
ANNOTATION_IMPORT_BYTES, ANNOTATION_PARSER_BYTES = 3 * _MIB, 6 * _MIB
#: A labelled box as Python objects, and a detection while it is suppressed, matched and written.
BYTES_PER_BOX, BYTES_PER_DETECTION = 512, 8192
#: Pillow's drawing and font modules, and its encoders.
DRAWING_BYTES = 5 * _MIB
#: Sorting a detector's records on disk.
AVERAGE_PRECISION_BYTES = 4 * _MIB
DUPLICATE_SEARCH_CODE_BYTES, DUPLICATE_SEARCH_BYTES = 1 * _MIB, 2 * _MIB
#: SQLite, its page cache and its sorter's buffer.
DATABASE_BYTES = 3 * _MIB
#: Pillow with its JPEG, PNG and BMP decoders.
IMAGE_LIBRARY_BYTES = 6400 * _KIB
#: Pillow's other decoders, which stay resident once a file has needed them.
OTHER_DECODERS_BYTES = 12 * _MIB
#: soundfile and soxr, with the buffers of a decoder and a resampler.
AUDIO_LIBRARY_BYTES = 8 * _MIB
#: The buffers of each further decoder and resampler.
AUDIO_DECODER_BYTES = 2 * _MIB
#: tokenizers and Jinja.
TOKENIZER_IMPORT_BYTES = 13 * _MIB
#: llguidance; what it takes for a token of the vocabulary; and a grammar with the state of one output, at its limits.
GRAMMAR_LIBRARY_BYTES, GRAMMAR_BYTES_PER_TOKEN, MATCHER_BYTES = 8 * _MIB, 600, 16 * _MIB
#: The modules of the TFLite schema and importer.
TFLITE_IMPORT_BYTES = 6 * _MIB
#: arro3, with the decoders and casts that it pages in.
PARQUET_LIBRARY_BYTES = 16 * _MIB
#: python-calamine, and `zipfile`.
WORKBOOK_LIBRARY_BYTES = 7 * _MIB
#: A module of the package `compression` with its buffers, apart from the window; and what `zipfile` adds.
DECOMPRESSOR_BYTES = 2 * _MIB
ZIP_READER_BYTES = 2 * _MIB
#: asyncio with OpenSSL, uvicorn, uvloop, httptools and multipart; the server's modules, threads and sockets.
SERVER_BYTES = 18 * _MIB

# This package's lazily imported parts, with the NumPy code that they are the first to use

#: The planner's modules for recomputing and swapping.
EVICTION_BYTES = 1 * _MIB
READER_BYTES = 384 * _KIB
RAW_READER_BYTES = 256 * _KIB
IDX_READER_BYTES = 1280 * _KIB
NPY_READER_BYTES = 1792 * _KIB
TABLE_READER_BYTES = 1536 * _KIB
#: Splitting and parsing one block of a table: its arrays, the cache of parsed cells, and NumPy's loops.
TABLE_BLOCK_BYTES = 3584 * _KIB
#: That, with splitting and sorting the stored rows: for a tiny file, for each byte of the file, and at most.
SMALL_TABLE_BYTES, BYTES_PER_TABLE_BYTE, LARGE_TABLE_BYTES = 2304 * _KIB, 5, 6400 * _KIB
#: The thread that parses a large table ahead: its heap, and the larger blocks in flight.
TABLE_READ_AHEAD_BYTES = 36 * _MIB
#: Parsing numbers with units or separators: the modules, a chunk's arrays, and the cache of patterns.
FORMATTED_NUMBER_BYTES = 1 * _MIB
#: Encoding categories, bins, dates and missing values: rows in flight, NumPy's searching and trigonometry, `datetime`.
TABLE_ENCODING_BYTES = 2 * _MIB
TEXT_READER_BYTES = 1 * _MIB
SAMPLING_BYTES = 1 * _MIB
#: `quantize`: its modules, the chunks of the weights that it derives, and the temporaries of a histogram.
QUANTIZER_BYTES = 4 * _MIB
#: `train --folds`: its modules, and the heap that earlier folds leave fragmented.
CROSS_VALIDATION_BYTES = 2 * _MIB
#: `tune`: its modules, the open variants of the data, the trials' records, and the heap that earlier trials leave.
TUNING_BYTES = 5 * _MIB
#: Fitting a classifier's calibration and thresholds: the modules, and a block of validation samples.
CALIBRATION_BYTES = 768 * _KIB
#: `eval --report`: its modules and the importance's samples, and one head's sections and figures.
REPORT_BYTES, REPORT_BYTES_PER_HEAD = 2 * _MIB, 1 * _MIB
PREDICTION_WRITER_BYTES = 768 * _KIB

# Objects, for each item that they describe

BYTES_PER_LAYER = 2000
BYTES_PER_GRAPH_NODE = 3500
#: A persistent tensor's description, its offset, and its entry in a weight file's header.
BYTES_PER_PARAMETER_TENSOR = 600
#: An operand of a call: in the plan, in a program's bound arguments, and while a smaller batch is traced.
BYTES_PER_PLANNED_OPERAND = 340
BYTES_PER_BOUND_OPERAND = 310
BYTES_PER_RETRACED_OPERAND = 220
#: A recomputation or transfer that the planner added, in the plan and in a program.
BYTES_PER_PLANNED_ADDED_CALL = 1100
BYTES_PER_BOUND_ADDED_CALL = 700
#: In `quantize`: a node of the rewritten models and of the earlier steps' plans, and a channel's factors and biases.
QUANTIZER_BYTES_PER_NODE, QUANTIZER_BYTES_PER_CHANNEL = 6 * _KIB, 64
#: In `serve`: a node of a bi-encoder, in the plan of its embeddings.
SECOND_PLAN_BYTES_PER_NODE = 8 * _KIB
BYTES_PER_TFLITE_OPERATOR = 12 * _KIB
#: A byte of a Parquet file's footer, parsed, and a column's decoder and decompressor.
BYTES_PER_PARQUET_FOOTER_BYTE = 12
BYTES_PER_PARQUET_COLUMN = 16 * _KIB
#: A workbook's cell while its sheet is loaded, apart from its text, and a byte of an .xls file.
BYTES_PER_WORKBOOK_CELL = 40
BYTES_PER_XLS_BYTE = 24
#: A character of a data section's values, parsed.
BYTES_PER_DATA_KEY_CHARACTER = 40
#: A character of a class name, printed in a table or as JSON.
BYTES_PER_CLASS_NAME_CHARACTER = 40
#: A class's counts and metrics, and a cell of the confusion matrix, as objects and as printed text.
BYTES_PER_CLASS_METRICS = 1024
BYTES_PER_CONFUSION_CELL = 64
#: A byte of a weight file's JSON header, parsed. `PROCESS_BYTES` includes the first `PARSED_HEADER_INCLUDED_BYTES`.
BYTES_PER_HEADER_BYTE = 16
PARSED_HEADER_INCLUDED_BYTES = 512 * _KIB
#: A string of `tokenizer.json`: what stays resident, by the tokenizer's model, and how much more loading takes.
BYTES_PER_BPE_STRING = 230
BYTES_PER_WORDPIECE_STRING = 290
BYTES_PER_UNIGRAM_STRING = 1350
LOADING_BYTES_PER_TOKENIZER_STRING = 180
#: A character of a prompt, and of a training sample, while it is tokenized.
BYTES_PER_PROMPT_CHARACTER = 300
BYTES_PER_SAMPLE_CHARACTER = 600
#: A character of a tagged text: its line as Python objects, and the offsets and tags of its words.
BYTES_PER_TAGGED_CHARACTER = 64
#: A token of the vocabulary, while the next token is sampled.
SAMPLING_BYTES_PER_TOKEN = 48
