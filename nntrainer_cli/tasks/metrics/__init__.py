"""The metrics of training, validation and `eval`."""
