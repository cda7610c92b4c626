"""The model that Triton's Python backend runs."""
