"""Writing a model as a TensorFlow Lite graph, with operators that TFLite Micro has."""
