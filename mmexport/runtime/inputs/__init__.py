"""Turns JSON requests and chat messages into token ids and positions."""
