"""From chat messages to token ids and positions."""
