"""Turns the decoder's logits into tokens and text."""
