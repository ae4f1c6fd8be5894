"""From an ONNX graph to layers and their weights."""
