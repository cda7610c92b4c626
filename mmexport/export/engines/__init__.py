"""The TensorRT builder and its cache."""
