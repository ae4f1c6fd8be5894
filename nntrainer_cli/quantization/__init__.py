"""The types in which a weight can be stored: their table, and the NumPy code that encodes and decodes each."""
