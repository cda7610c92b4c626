"""Checkpoint writers and references for the families that transformers cannot run."""
