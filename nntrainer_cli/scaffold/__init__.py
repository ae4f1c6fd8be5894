"""`nntrainer init`: looks at data, and writes a model file for it."""
