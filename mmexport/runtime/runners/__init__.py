"""Runs the tower and the decoder on their backends."""
