"""From an ONNX file, a PyTorch module or a Python function to a model, and `compile`."""
