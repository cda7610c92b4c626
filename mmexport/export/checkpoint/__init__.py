"""Finds and reads a source model."""
