"""Decodes image, video and audio files."""
