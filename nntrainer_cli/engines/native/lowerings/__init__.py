"""A module for each family of C kernels. `routines.ROUTINES` finds them, and imports those that are needed."""
