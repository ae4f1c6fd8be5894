"""ONNX models: reading one into layers, and writing a model as one."""
