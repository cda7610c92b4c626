"""ONNX Runtime's real CUDA provider, over CUDA libraries that log each call and compute nothing.

The provider's host code is all real: optimisers, placement, argument checks, choice of kernel and
arena. `provider.Provider` builds the stand-ins, and runs bundles over them in another process.
"""
