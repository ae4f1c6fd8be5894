"""The inference graph as ONNX. Kernels are translated, not layers, so a plug-in made of them exports too."""
