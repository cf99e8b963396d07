"""The architectures, their cost, and their export to ONNX."""
