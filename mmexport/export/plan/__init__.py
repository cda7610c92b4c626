"""Settles targets, limits, stages and memory before any weight is read."""
