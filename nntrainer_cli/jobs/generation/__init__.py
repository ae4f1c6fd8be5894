"""Batched text generation: requests, the slots of the KV cache, and the processing of the output."""
