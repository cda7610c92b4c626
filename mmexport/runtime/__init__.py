"""Everything needed to run a bundle. Imports no torch, transformers or onnx."""

__version__ = "0.2.0"
