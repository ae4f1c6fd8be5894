"""The process and its machine: memory estimates, cgroup limits, the heap, file status, extras and lazy imports."""
