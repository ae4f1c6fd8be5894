"""Llama, and Mistral without its windows."""

from nntrainer_cli.interchange.gguf.architecture import Architecture
from nntrainer_cli.interchange.gguf.rope import DIVISORS, LONG_DIVISORS, SHORT_DIVISORS


class Llama(Architecture):
    interleaves_rotary_pairs = loads_optional_biases = ignores_windows = True
    rope_tensors = DIVISORS, SHORT_DIVISORS, LONG_DIVISORS


ARCHITECTURE = Llama("llama", "llama")
