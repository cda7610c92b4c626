"""Runs the tower and the decoder on their backends, and checks them against their probes."""
