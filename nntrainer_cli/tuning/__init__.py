"""`tune`: a search over the keys of a model file, within limits on time and memory."""
