"""Rewrites a portable graph for each target."""
