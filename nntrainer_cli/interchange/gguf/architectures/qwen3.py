"""Qwen3."""

from nntrainer_cli.interchange.gguf.architecture import Architecture

ARCHITECTURE = Architecture("qwen3", "qwen3")
