"""The torch modules that are traced to ONNX, and how each model family maps onto them."""
