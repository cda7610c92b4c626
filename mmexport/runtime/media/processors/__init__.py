"""Turns decoded media into a tower's inputs, with one class for each way to do so."""
