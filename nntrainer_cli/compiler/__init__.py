"""From a model file to schedules: the compiled model, and the passes in their order."""
