"""Everything needed to run a bundle. Imports no torch, transformers or onnx."""
