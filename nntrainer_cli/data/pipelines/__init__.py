"""Pipelines connect a source to features: they store a data set for training, or stream samples for inference."""
