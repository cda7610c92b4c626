"""The front ends of the executor: an HTTP server, a Triton model and offline batches."""
