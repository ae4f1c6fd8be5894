"""Engines run kernels."""
