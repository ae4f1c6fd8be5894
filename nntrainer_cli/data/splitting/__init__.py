"""Dividing a data set for validation, so that no copy of a sample is on both sides."""
