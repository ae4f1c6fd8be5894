"""Ministral, as which Transformers also loads a Mistral that has `layer_types`."""

from nntrainer_cli.interchange.huggingface.families.mistral import describe_mistral
from nntrainer_cli.interchange.huggingface.family import Family

FAMILY = Family("MinistralForCausalLM", describe_mistral, "llama")
