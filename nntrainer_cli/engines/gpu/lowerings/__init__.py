"""For each family of kernels, the launches that carry them out. Their routines are in `../kernels`."""
