"""Kernels, a file per family: each has its shape rule, NumPy body and gradient rule."""
