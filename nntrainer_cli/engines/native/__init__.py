"""The native engine: threaded SIMD kernels in C. Importing it raises ImportError where it was not built."""

from nntrainer_cli.engines.native.engine import NativeEngine
from nntrainer_cli.engines.native.library import instruction_sets

__all__ = ["NativeEngine", "instruction_sets"]
