"""Checks a bundle against its probes and against transformers."""
