"""Language models in the one-file format of llama.cpp."""
