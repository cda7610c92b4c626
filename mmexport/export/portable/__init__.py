"""Exports torch blocks to a weights file, a portable ONNX graph and a probe."""
