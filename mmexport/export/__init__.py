"""Exports a checkpoint to a bundle, and checks that the two agree."""
