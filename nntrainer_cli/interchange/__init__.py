"""Models and weights on their way in and out: ONNX, PyTorch state dicts, and compiled model files."""
