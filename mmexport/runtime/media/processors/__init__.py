"""Turns decoded media into a tower's inputs, with one processor for each preprocessing method."""
