"""Strict imitations of the GPU libraries. They compute with ONNX Runtime on the CPU."""
