"""A module for each `general.architecture` that can be read and written. It has that name, and an `ARCHITECTURE`."""
