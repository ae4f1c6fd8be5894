"""A module for each `model_type` that can be imported. It has that name, and a `FAMILY`."""
