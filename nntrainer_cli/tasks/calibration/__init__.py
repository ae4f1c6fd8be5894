"""Fitting a classifier's probabilities and decision thresholds on the validation set."""
