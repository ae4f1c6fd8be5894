"""Optimizers, rate schedules, the epoch loop and metrics."""
