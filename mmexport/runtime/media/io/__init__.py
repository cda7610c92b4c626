"""Decodes image, video and audio files, and reads and writes saved embeddings."""
