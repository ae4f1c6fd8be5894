"""The stated limits on a model, each above anything real. Past one, the rejection comes at once."""

MAX_INI_BYTES = 4 << 20
MAX_LAYERS = 20_000
#: In one file: the layers, and room for the reserved sections. Parsing a section takes some kilobytes.
MAX_SECTIONS = MAX_LAYERS + 100
MAX_SECTION_KEYS = 256
MAX_FILE_KEYS = 10 * MAX_LAYERS
#: How deep `backbone` and `extends` may nest.
MAX_NESTING = 16
#: Elements of one weight, or of one sample of one tensor, also with the padding that a window puts around it.
MAX_ELEMENTS = 2**31 - 1
MAX_INTEGER = 2**32 - 1
#: Inputs, or outputs, of one layer.
MAX_CONNECTIONS = 20_000
MAX_THREADS = 256
#: Of an int8 tensor's scale. Its reciprocal and 255 times it are then normal float32 numbers.
MIN_SCALE, MAX_SCALE = 1e-35, 1e35
