"""The GPU engine: the arena is in device memory, and a whole step runs there."""
